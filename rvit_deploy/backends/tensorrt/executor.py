"""Runs TensorRT engines for the scheduler."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from rvit_deploy.backends.cuda.device import Device, Launch
from rvit_deploy.backends.cuda.executor import Program
from rvit_deploy.backends.tensorrt.plans import EngineCache
from rvit_deploy.backends.tensorrt.runtime import Engine, load_engine
from rvit_deploy.bundle import Bundle, Role
from rvit_deploy.errors import BackendError

logger = logging.getLogger(__name__)


class TensorRtExecutor:
    name = "tensorrt"

    def __init__(self, device: Device, bundle: Bundle, precision: str, engine_cache: EngineCache) -> None:
        self._device, self._bundle = device, bundle
        self._precision, self._engine_cache = precision, engine_cache

    def load(self, role: Role, stream: int, owner: ExitStack) -> Program:
        engine = load_engine(self._bundle, role, self._precision, self._device.gpu, self._engine_cache)
        owner.callback(engine.close)
        return _Program(self._device, role, engine, stream, owner)


class _Program:
    """Each batch size has its own context. They run on one stream, so they share their scratch memory."""

    def __init__(self, device: Device, role: Role, engine: Engine, stream: int, owner: ExitStack) -> None:
        self.max_batch_size: int | None = engine.max_batch_size
        self._device, self._engine, self._stream, self._owner = device, engine, stream, owner
        self._scratch = device.allocate(max(1, engine.scratch_bytes), owner)
        self._role, self._captures = role, device.has_graphs

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        launches = {rows: self._bind(rows, addresses) for rows in sizes}
        self._engine.save_kernels()  # now, and not on closing, which a killed process never does
        return launches

    def _bind(self, rows: int, addresses: Mapping[str, int]) -> Launch:
        context = self._engine.context(self._scratch)
        context.bind(rows, addresses)
        launch = partial(context.enqueue, self._stream)
        launch()  # a context's first run sets it up, which a capture does not allow
        self._device.synchronize_stream(self._stream)
        if self._captures:
            try:
                return self._device.capture(launch, self._stream, self._owner)
            except BackendError as error:
                self._captures = False
                logger.warning(
                    "Going on without CUDA graphs for %s, so small batches are slower. %s", self._role, error
                )
        return launch
