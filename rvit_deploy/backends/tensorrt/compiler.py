"""Builds one plan from one graph, with TensorRT 10, TensorRT 11 or TensorRT-RTX."""

import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from rvit_deploy.backends.cuda.probe import Gpu, use_gpu
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.backends.tensorrt.plans import read_cache, write_cache
from rvit_deploy.bundle import Bundle, GraphEntry, Role, input_ports
from rvit_deploy.errors import BackendError

# Called with the name of the builder's present phase, its steps that are done, and all its steps.
Progress: TypeAlias = Callable[[str, int, int], object]


@dataclass(frozen=True)
class BuiltPlan:
    data: memoryview
    fused_attention: int | None  # how many layers; None where the library's log does not tell


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """The settings of a build. The caller must hold the lock on the timing cache."""

    library: TensorRt
    gpu: Gpu | None
    max_batch_size: int
    timing_cache: Path
    threads: int
    progress: Progress | None

    def build(self, bundle: Bundle, role: Role, precision: str) -> BuiltPlan:
        """Build one plan, in a worker thread: in this one, Ctrl-C would be swallowed by a callback."""
        monitor = _monitor(self.library.module, self.progress)

        def work() -> BuiltPlan:
            with use_gpu(self.gpu) if self.gpu else nullcontext():
                return self._build(bundle, role, precision, monitor)

        with ThreadPoolExecutor(1, thread_name_prefix="rvit-build") as pool:
            try:
                return pool.submit(work).result()
            except BaseException as error:
                monitor.stopped_by = error
                raise

    def _build(self, bundle: Bundle, role: Role, precision: str, monitor: Any) -> BuiltPlan:
        trt, graph = self.library.module, bundle.graph(role, precision)
        with self.library.listening() as transcript:
            try:
                builder = trt.Builder(self.library.log)
            except TypeError as error:  # how the bindings report a null pointer
                raise BackendError(f"{self.library} could not start: {transcript.cause}.") from error
            builder.max_threads = self.threads
            # Precision comes from the graph. TensorRT 10 needs to be told so, and 11 knows no other way.
            network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
            parser = trt.OnnxParser(network, self.library.log)  # owns the weights until the build ends
            self._parse(parser, bundle, graph)
            sum_in_fp32(trt, network)

            config = builder.create_builder_config()
            # TF32 rounds as coarsely as FP16, and an FP16 graph's FP32 layers are those that cannot bear it.
            config.clear_flag(trt.BuilderFlag.TF32)
            if self.library.is_rtx:
                self._configure_rtx(config)
            self._add_profile(builder, config, bundle, role)
            # TensorRT-RTX times nothing while it builds, and has deprecated the cache.
            timings = None if self.library.is_rtx else self._load_timings(config)
            config.progress_monitor = monitor

            transcript.errors.clear()
            plan = builder.build_serialized_network(network, config)
            if monitor.stopped_by:
                raise monitor.stopped_by
            if plan is None:
                remedy = " Try a smaller --max-batch-size." if transcript.out_of_memory else ""
                raise BackendError(
                    f"{self.library} could not build {graph.file}: {transcript.cause}.{remedy}"
                )
            self._save_timings(timings)
        layers = transcript.layers
        fused = len(re.findall(r"^Name: [^,]*mha", layers, re.M)) if layers and self.library.is_rtx else None
        return BuiltPlan(memoryview(plan), fused)

    def _parse(self, parser: Any, bundle: Bundle, graph: GraphEntry) -> None:
        bundle.verified(graph.weights)
        if not parser.parse_from_file(str(bundle.verified(graph.file))):
            cause = (
                " ".join(str(parser.get_error(0)).split())[:300] if parser.num_errors else "no cause given"
            )
            raise BackendError(f"{self.library} could not read {bundle.path / graph.file}: {cause}")

    def _configure_rtx(self, config: Any) -> None:
        trt = self.library.module
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or no CUDA graph can capture it
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # logs the layers, to count fused ones
        if self.gpu:
            target = self.library.rtx_target(self.gpu.compute_capability)
            config.num_compute_capabilities = 1
            if target is None or not config.set_compute_capability(target, 0):
                raise BackendError(
                    f'{self.library} does not support {self.gpu}. Install TensorRT: pip install ".[tensorrt]"'
                )

    def _add_profile(self, builder: Any, config: Any, bundle: Bundle, role: Role) -> None:
        # Queries mostly come alone. A batch of frames is shared between the I graph and the P graph.
        usual = 1 if role == "text" else (self.max_batch_size + 1) // 2
        profile = builder.create_optimization_profile()
        for port in input_ports(bundle.manifest, role):
            profile.set_shape(port.name, *((rows, *port.shape) for rows in (1, usual, self.max_batch_size)))
        if config.add_optimization_profile(profile) < 0:
            raise BackendError(f"{self.library} refused batches of 1 to {self.max_batch_size}.")

    def _load_timings(self, config: Any) -> Any:
        for candidate in dict.fromkeys((read_cache(self.timing_cache), b"")):
            timings = config.create_timing_cache(candidate)
            if timings is not None and config.set_timing_cache(timings, False):
                return timings
        return None

    def _save_timings(self, timings: Any) -> None:
        if timings is not None and (serialized := timings.serialize()) is not None:
            write_cache(self.timing_cache, bytes(serialized))


def _monitor(trt: Any, progress: Progress | None) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Reports progress, and ends the build at its next step once `stopped_by` is set."""

        def __init__(self) -> None:
            super().__init__()
            self.steps: dict[str, int] = {}
            self.stopped_by: BaseException | None = None

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps
            self.report(phase, 0)

        def step_complete(self, phase: str, step: int) -> bool:
            self.report(phase, step + 1)
            return self.stopped_by is None

        def phase_finish(self, phase: str) -> None:
            pass

        def report(self, phase: str, done: int) -> None:
            try:
                if progress:
                    progress(phase, done, self.steps[phase])
            except Exception as error:  # it cannot pass through TensorRT
                self.stopped_by = error

    return Monitor()


def sum_in_fp32(trt: Any, network: Any) -> None:
    """Cast the inputs of each FP16 matrix product to FP32, and its result back.

    A strongly typed network has no other way to ask. TensorRT fuses the casts into the product, so weights
    and activations stay in FP16. In the ONNX graph itself, ONNX Runtime would really run the casts.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    readers = defaultdict(list)
    for layer in layers:
        for index in range(layer.num_inputs):
            if (tensor := layer.get_input(index)) is not None:  # an optional input may be absent
                readers[tensor.name].append((layer, index))
    products = [
        layer
        for layer in layers
        if layer.type == trt.LayerType.MATRIX_MULTIPLY
        and layer.get_output(0).dtype == trt.DataType.HALF
        and not layer.get_output(0).is_network_output  # whose type must stay
    ]
    # Results first: one product may read another's.
    for product in products:
        narrowed = network.add_cast(product.get_output(0), trt.DataType.HALF).get_output(0)
        for layer, index in readers[product.get_output(0).name]:
            layer.set_input(index, narrowed)
    for product in products:
        for index in (0, 1):
            widened = network.add_cast(product.get_input(index), trt.DataType.FLOAT).get_output(0)
            product.set_input(index, widened)
