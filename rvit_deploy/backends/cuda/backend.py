"""The GPU backend, over any executor: self-checks, batch splitting and out-of-memory recovery."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import TypeAlias

import numpy as np

from rvit_deploy.backends import self_check
from rvit_deploy.backends.cuda.protocols import Device, Executor
from rvit_deploy.backends.cuda.scheduler import Scheduler
from rvit_deploy.backends.protocol import MAX_LANES, Inputs, Step, role_of
from rvit_deploy.bundle import Manifest, Role
from rvit_deploy.errors import BackendError, mention
from rvit_deploy.utils import Floats, logger

DEFAULT_BATCH_SIZE = 64
_GROUP: tuple[Step, ...] = ("I", "P")
_Parts: TypeAlias = dict[int, Future[Floats]]  # the launches of one call, by the row after each one's last


class GpuBackend:
    def __init__(
        self,
        name: str,
        device: Device,
        executor: Executor,
        manifest: Manifest,
        reference: Callable[[], self_check.Reference],
        *,
        precision: str,
        batch_size: int,
    ) -> None:
        self.name, self.precision, self.batch_size = name, precision, batch_size
        self._device, self._manifest, self._reference = device, manifest, cache(reference)
        self._checks: dict[Role, tuple[float, int]] = {}  # the worst cosine, and its batch size
        self._closed = False
        try:
            with device.current():
                self._scheduler = Scheduler(device, executor, manifest, precision, batch_size)
        except MemoryError as error:
            raise self._out_of_memory() from error

    def submit(self, step: Step, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        if self._closed:
            raise BackendError(f"This {self.name} backend is closed.")
        role = role_of(step, slots, self._manifest.p_encoder)
        with self._device.current():
            if step == "P":
                self._check_p_step(inputs, slots)
            try:
                return self._start(role, inputs, slots)
            except BaseException:
                for slot in slots:  # some may be half written
                    self.release(slot)
                raise

    def release(self, slot: int) -> None:
        self._scheduler.pool.release(slot)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._device.current():
                self._scheduler.close()

    def _check_p_step(self, inputs: Inputs, slots: Sequence[int]) -> None:
        """Validate slots and positions on the host: a bad index would overwrite another group's state."""
        self._scheduler.pool.find(slots)
        positions, patches = np.array(inputs["positions"]), self._manifest.vision.patches
        if positions.min() < 0 or positions.max() >= patches:
            raise BackendError(f"A P step named a position outside the {patches} patches.")
        if len(slots) != len(positions):
            raise BackendError(f"A P step named {len(slots)} slots for {len(positions)} rows.")
        if self._manifest.p_encoder == "cached" and len(set(slots)) < len(slots):
            raise BackendError("A P step named a slot twice, although it updates its slots.")

    def _prepare(self, role: Role, *, with_slots: bool) -> None:
        """Load, capture and check the graphs that a step needs, unless an earlier step has.

        A step with slots also prepares the P graph and the slots, so that no load falls inside a group.
        """
        needed = [role_of(step, [0], self._manifest.p_encoder) for step in _GROUP] if with_slots else [role]
        if not (together := [each for each in needed if each not in self._checks]):
            return
        logger.info("Loading on %s: %s.", self._device.gpu, ", ".join(together))
        sizes = {each: self._scheduler.load(each).sizes for each in together}
        reference = self._reference()
        try:
            checks = {
                each: self_check.worst_cosine(each, sizes[each], self._manifest, reference, self._launch)
                for each in together
            }
        finally:
            for slot in self_check.private_slots(reference):
                self.release(slot)
        logger.debug("The worst cosines to the reference, with their batch sizes: %s", checks)
        if with_slots:
            self._scheduler.pool.reserve(self.batch_size + MAX_LANES)
        self._checks |= checks

    def _refuse_if_wrong(self, role: Role) -> None:
        cosine, size = self._checks[role]
        if not cosine >= self_check.MIN_COSINE:
            found = "NaN" if math.isnan(cosine) else f"cosine {cosine:.4f}, under {self_check.MIN_COSINE},"
            remedy = "fp32, or another" if self.precision == "fp16" else "another"
            raise BackendError(
                f"The {role} graph gave {found} on the reference inputs (batch of {size}, {self.name}, "
                f"{self.precision}, {self._device.gpu}), so it is not used.",
                f"Try {remedy} {mention('backend')}.",
            )

    def _start(self, role: Role, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        parts: _Parts = {}
        while True:
            try:
                self._prepare(role, with_slots=bool(slots))
                self._refuse_if_wrong(role)
                return self._launch(role, inputs, slots, parts)
            except MemoryError as error:
                if self._scheduler.halved or self.batch_size == 1:
                    raise self._out_of_memory() from error
            self._halve()  # out here, where the traceback no longer holds the executor's memory

    def _launch(
        self, role: Role, inputs: Inputs, slots: Sequence[int], parts: _Parts | None = None
    ) -> Future[Floats]:
        """Queue the rows that `parts` does not yet have, in parts that the graph can take."""
        parts = {} if parts is None else parts
        stage = self._scheduler.load(role)
        for first in range(max(parts, default=0), len(next(iter(inputs.values()))), stage.capacity):
            part = slice(first, first + stage.capacity)
            rows = {name: values[part] for name, values in inputs.items()}
            parts[part.stop] = self._scheduler.launch(stage, rows, slots[part])
        return self._scheduler.join(list(parts.values()))

    def _halve(self) -> None:
        self.batch_size //= 2
        logger.warning(
            "%s is out of memory. Halving the batch size to %d.", self._device.gpu, self.batch_size
        )
        self._scheduler.halve()
        self._checks.clear()  # every graph is captured anew

    def _out_of_memory(self) -> BackendError:
        return BackendError(
            f"{self._device.gpu} is out of memory at batch size {self.batch_size}.",
            f"Free some (see nvidia-smi), or use a smaller {mention('batch_size')} or backbone.",
        )
