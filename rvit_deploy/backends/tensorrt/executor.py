"""Loads TensorRT's plans, and runs them for the scheduler."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rvit_deploy.backends.cuda.probe import Gpu, use_gpu
from rvit_deploy.backends.cuda.protocols import Device, Launch, Program
from rvit_deploy.backends.tensorrt.bindings import TensorRt, Transcript, load_tensorrt
from rvit_deploy.backends.tensorrt.plans import (
    EngineCache,
    build_command,
    plan_name,
    plan_state,
    read_cache,
    write_cache,
)
from rvit_deploy.bundle import Bundle, Port, Role, input_ports, output_ports
from rvit_deploy.errors import BackendError, OutputError
from rvit_deploy.utils import logger


def _failure(what: str, transcript: Transcript, remedy: str = "") -> Exception:
    if transcript.out_of_memory:
        return MemoryError(f"The GPU has too little free memory to {what}.")
    return BackendError(f"TensorRT could not {what}: {transcript.cause}.{remedy}")


class Context:
    """An execution context, for one stream or one CUDA graph. Run it once before a capture."""

    def __init__(self, library: TensorRt, context: Any, inputs: list[Port], outputs: list[Port]) -> None:
        self._library, self._context = library, context
        self._inputs, self._ports = inputs, inputs + outputs

    def bind(self, batch_size: int, addresses: Mapping[str, int]) -> None:
        """Set the batch size, and the address of every input and output, each aligned to 256 bytes.

        It is apart from `enqueue`, because the first run after a change of shape cannot be captured.
        """
        context = self._open()
        with self._library.listening() as transcript:
            for port in self._inputs:
                if not context.set_input_shape(port.name, (batch_size, *port.shape)):
                    raise _failure(f"take a batch of {batch_size} for {port.name}", transcript)
            for port in self._ports:
                if not context.set_tensor_address(port.name, addresses[port.name]):
                    raise _failure(f"take the address of {port.name}", transcript)

    def enqueue(self, stream: int) -> None:
        with self._library.listening() as transcript:
            if not self._open().execute_async_v3(stream):
                raise _failure("run a batch", transcript)

    def close(self) -> None:
        self._context = None

    def _open(self) -> Any:
        if self._context is None:
            raise BackendError("The engine is closed.")
        return self._context


class Engine:
    """A deserialised plan. Its methods, and its contexts', need its GPU's CUDA context to be current."""

    def __init__(
        self,
        library: TensorRt,
        runtime: Any,
        engine: Any,
        *,
        max_batch_size: int,
        inputs: list[Port],
        outputs: list[Port],
        runtime_cache: Path,
    ) -> None:
        self.max_batch_size = max_batch_size
        self.scratch_bytes: int = engine.device_memory_size_v2
        self._library, self._runtime, self._engine = library, runtime, engine
        self._inputs, self._outputs = inputs, outputs
        self._contexts: list[Context] = []
        self._rtx_config: Any = None
        self._rtx_kernels: Any = None
        self._runtime_cache = runtime_cache

    def context(self, scratch_address: int) -> Context:
        """A new context on `scratch_bytes` of memory, which contexts that never overlap in time may share.

        All use the plan's one optimisation profile: contexts may share one since TensorRT 10.0.
        """
        if self._engine is None:
            raise BackendError("The engine is closed.")
        settings = self._settings()  # out here: a saved cache that is refused logs an error, and is no fault
        with self._library.listening() as transcript:
            context = self._engine.create_execution_context(settings)
            if context is None:
                raise _failure("create an execution context", transcript)
            context.set_device_memory(scratch_address, self.scratch_bytes)
            if transcript.errors:  # it returns nothing
                raise _failure("take its scratch memory", transcript)
        self._contexts.append(Context(self._library, context, self._inputs, self._outputs))
        return self._contexts[-1]

    def save_kernels(self) -> None:
        """Save what TensorRT-RTX has compiled so far, for the next start. TensorRT compiles nothing here."""
        if self._rtx_kernels is None or (serialized := self._rtx_kernels.serialize()) is None:
            return
        if (data := bytes(serialized)) == (saved := read_cache(self._runtime_cache)):
            return
        try:
            write_cache(self._runtime_cache, data)
        except OutputError as error:
            logger.log(
                logging.DEBUG if saved else logging.WARNING,  # a read-only folder may have a good cache
                "%s So each start compiles the kernels again. Build into a writable engine cache.",
                error,
            )

    def close(self) -> None:
        """Free it, once its queued work is done. TensorRT needs this order: contexts, engine, runtime."""
        while self._contexts:
            self._contexts.pop().close()
        self._rtx_config = None
        self._rtx_kernels = None
        self._engine = None
        self._runtime = None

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
            config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            self._rtx_kernels = config.create_runtime_cache()
            # It checks the GPU, the driver and its own version, and stays empty if they do not fit.
            if (saved := read_cache(self._runtime_cache)) and not self._rtx_kernels.deserialize(saved):
                logger.info(
                    "%s is for another driver, so the kernels are compiled again.", self._runtime_cache
                )
            if not config.set_runtime_cache(self._rtx_kernels):
                raise BackendError(f"{self._library} refused a cache for its kernels.")
            self._rtx_config = config
        return self._rtx_config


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


def load_engine(bundle: Bundle, role: Role, precision: str, gpu: Gpu, engine_cache: EngineCache) -> Engine:
    library = load_tensorrt()
    found = plan_state(bundle, role, precision, gpu, library, engine_cache)
    if found.state != "ready":
        raise BackendError(f"{found.cause}. Run: {found.remedy}")
    assert found.path
    assert found.max_batch_size
    try:
        plan = found.path.read_bytes()
    except OSError as error:
        raise BackendError(f"Cannot read {found.path}: {error.strerror}.") from error
    graph, name = bundle.graph(role, precision), plan_name(bundle, role, precision, gpu, library)
    with use_gpu(gpu), library.listening() as transcript:
        try:
            runtime = library.module.Runtime(library.log)
        except TypeError as error:  # how the bindings report a null pointer
            raise _failure("start", transcript) from error
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            command = build_command(bundle, precision, gpu, engine_cache, found.max_batch_size)
            raise _failure(f"load {found.path}", transcript, f"\nRun: {command} --force")
        return Engine(
            library,
            runtime,
            engine,
            max_batch_size=found.max_batch_size,
            inputs=input_ports(bundle.manifest, role, graph.precision),
            outputs=output_ports(bundle.manifest, role, graph.precision),
            runtime_cache=found.path.with_name(name.runtime_cache(gpu)),
        )
