"""Loads TensorRT's plans, and runs them for the scheduler."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rvit_deploy.backends.cuda.probe import use_gpu
from rvit_deploy.backends.cuda.protocols import GraphSetup, Launch
from rvit_deploy.backends.tensorrt.bindings import Transcript
from rvit_deploy.backends.tensorrt.plans import SMALL_BATCH_SIZE, Plans, read_cache, write_cache
from rvit_deploy.errors import BackendError, OutputError
from rvit_deploy.utils import logger


class TensorRtProgram:
    """Each batch size has its own context. They run on one stream, so they share their scratch memory."""

    def __init__(self, plans: Plans, setup: GraphSetup) -> None:
        self._library, self._setup = plans.library, setup
        self._contexts: dict[int, Any] = {}
        self._rtx_config: Any = None
        self._rtx_kernels: Any = None
        name = plans.find(setup.role)
        path = plans.path(name)
        self.max_batch_size: int | None = name.max_batch_size
        self._runtime_cache = path.with_name(plans.name(setup.role).runtime_cache(setup.device.gpu))
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise BackendError(f"Cannot read {path}: {error.strerror}.") from error
        with use_gpu(setup.device.gpu), self._library.listening() as transcript:
            try:
                self._runtime = self._library.module.Runtime(self._library.log)
            except TypeError as error:  # how the bindings report a null pointer
                raise _failure("start", transcript) from error
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise _failure(f"load {path}", transcript, f"{plans.remedy(name)} --force")
            self._scratch_bytes = self._engine.device_memory_size_v2
        setup.owner.callback(self._close)
        self._scratch = setup.device.allocate(max(1, self._scratch_bytes), setup.owner)

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        launches = {rows: self._bind(rows, addresses) for rows in sizes}
        self._save_kernels()  # now, and not on closing, which a killed process never does
        return launches

    def _bind(self, rows: int, addresses: Mapping[str, int]) -> Launch:
        setup = self._setup
        self._create_context(rows, addresses)
        launch = partial(self._enqueue, rows)
        launch()  # a context's first run sets it up, which a capture does not allow
        setup.device.synchronize_stream(setup.stream)
        if setup.captures:
            try:
                return setup.device.capture(launch, setup.stream, setup.owner)
            except BackendError as error:
                setup.stop_capturing(error)
        return launch

    def _create_context(self, rows: int, addresses: Mapping[str, int]) -> None:
        """Contexts share the plan's optimisation profiles, as they may since TensorRT 10.0."""
        settings = self._settings()  # out here: a saved cache that is refused logs an error, and is no fault
        with self._library.listening() as transcript:
            context = self._contexts[rows] = self._engine.create_execution_context(settings)
            if context is None:
                raise _failure("create an execution context", transcript)
            is_small = rows <= SMALL_BATCH_SIZE and self._engine.num_optimization_profiles > 1
            if is_small and not context.set_optimization_profile_async(1, self._setup.stream):
                raise _failure("take its profile for small batches", transcript)
            context.set_device_memory(self._scratch, self._scratch_bytes)
            if transcript.errors:  # it returns nothing
                raise _failure("take its scratch memory", transcript)
            for port in self._setup.inputs:
                if not context.set_input_shape(port.name, (rows, *port.shape)):
                    raise _failure(f"take a batch of {rows} for {port.name}", transcript)
            for port in self._setup.inputs + self._setup.outputs:
                if not context.set_tensor_address(port.name, addresses[port.name]):
                    raise _failure(f"take the address of {port.name}", transcript)

    def _enqueue(self, rows: int) -> None:
        with self._library.listening() as transcript:
            if not self._contexts[rows].execute_async_v3(self._setup.stream):
                raise _failure("run a batch", transcript)

    def _settings(self) -> Any:
        """The argument of `create_execution_context`: an allocation strategy, or RTX's runtime config."""
        trt = self._library.module
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._library.is_rtx:
            return strategy
        # TensorRT-RTX compiles its kernels at run time. All contexts share one config, and so one cache.
        if self._rtx_config is None:
            config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(strategy)
            # By default a slow kernel stands in while the fast one compiles, and a CUDA graph would keep it.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._rtx_kernels = config.create_runtime_cache()
            # It checks the GPU, the driver and its own version, and stays empty if they do not fit.
            if (saved := read_cache(self._runtime_cache)) and not self._rtx_kernels.deserialize(saved):
                logger.info("%s is for another driver, so its kernels compile again.", self._runtime_cache)
            if not config.set_runtime_cache(self._rtx_kernels):
                raise BackendError(f"{self._library} refused a cache for its kernels.")
            self._rtx_config = config
        return self._rtx_config

    def _save_kernels(self) -> None:
        """Save what TensorRT-RTX has compiled so far, for the next start. TensorRT compiles nothing here."""
        if self._rtx_kernels is None or (serialized := self._rtx_kernels.serialize()) is None:
            return
        if (data := bytes(serialized)) == (saved := read_cache(self._runtime_cache)):
            return
        try:
            write_cache(self._runtime_cache, data)
        except OutputError as error:
            level = logging.DEBUG if saved else logging.WARNING  # a read-only folder may have a good cache
            logger.log(level, "%s So each start compiles again. Build into a writable engine cache.", error)

    def _close(self) -> None:
        """TensorRT needs this order: contexts, engine, runtime."""
        while self._contexts:
            self._contexts.popitem()
        del self._rtx_config, self._rtx_kernels, self._engine, self._runtime


def _failure(what: str, transcript: Transcript, remedy: str = "") -> Exception:
    if transcript.out_of_memory:
        return MemoryError(f"The GPU has too little free memory to {what}.")
    return BackendError(f"TensorRT could not {what}: {transcript.cause}.", remedy)
