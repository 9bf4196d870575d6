"""Builds one plan from one graph, with TensorRT 10, TensorRT 11 or TensorRT-RTX."""

import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

from rvit_deploy.backends.cuda.probe import Gpu, use_gpu
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.backends.tensorrt.plans import SMALL_BATCH_SIZE, Plans, read_cache, write_cache
from rvit_deploy.bundle import Role, input_ports
from rvit_deploy.errors import BackendError, mention

# Called with the name of the builder's present phase, its steps that are done, and all its steps.
Progress: TypeAlias = Callable[[str, int, int], object]


def compile_plan(
    plans: Plans, role: Role, max_batch_size: int, threads: int, progress: Progress | None
) -> tuple[memoryview, int | None]:
    """The plan, and how many attention layers it fuses, if the library's log tells. Hold the folder's lock.

    It is built in a worker thread: in this one, Ctrl-C would be swallowed by a callback.
    """
    monitor = _monitor(plans.library.module, progress)

    def work() -> tuple[memoryview, int | None]:
        with use_gpu(plans.gpu) if plans.gpu else nullcontext():
            return _compile(plans, role, max_batch_size, threads, monitor)

    with ThreadPoolExecutor(1, thread_name_prefix="rvit-build") as pool:
        try:
            return pool.submit(work).result()
        except BaseException as error:
            monitor.stopped_by = error
            raise


def _compile(
    plans: Plans, role: Role, max_batch_size: int, threads: int, monitor: Any
) -> tuple[memoryview, int | None]:
    library, bundle, trt = plans.library, plans.bundle, plans.library.module
    graph, timing_cache = bundle.graph(role, plans.precision), plans.folder / plans.name(role).timing_cache
    with library.listening() as transcript:
        try:
            builder = trt.Builder(library.log)
        except TypeError as error:  # how the bindings report a null pointer
            raise BackendError(f"{library} could not start: {transcript.cause}.") from error
        builder.max_threads = threads
        # Precision comes from the graph. TensorRT 10 needs to be told so, and 11 knows no other way.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, library.log)  # owns the weights until the build ends
        bundle.verified(graph.weights)
        if not parser.parse_from_file(str(bundle.verified(graph.file))):
            transcript.errors[:] = [str(parser.get_error(0))] if parser.num_errors else []
            raise BackendError(f"{library} could not read {bundle.path / graph.file}: {transcript.cause}.")
        sum_in_fp32(trt, network, weights_only=not library.fuses_fp32_attention)

        config = builder.create_builder_config()
        # TF32 rounds as coarsely as FP16, and an FP16 graph's FP32 layers are those that cannot bear it.
        config.clear_flag(trt.BuilderFlag.TF32)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # logs the layers, to count fused ones
        if library.is_rtx:
            _configure_rtx(library, config, plans.gpu)
        profiles = _profiles(role, max_batch_size)
        for batches in profiles:
            profile = builder.create_optimization_profile()
            for port in input_ports(bundle.manifest, role):
                profile.set_shape(port.name, *((rows, *port.shape) for rows in batches))
            if config.add_optimization_profile(profile) < 0:
                raise BackendError(f"{library} refused batches of 1 to {batches[-1]}.")
        # TensorRT-RTX times nothing while it builds, and has deprecated the cache.
        timings = None if library.is_rtx else _load_timings(config, timing_cache)
        config.progress_monitor = monitor

        transcript.errors.clear()
        plan = builder.build_serialized_network(network, config)
        if monitor.stopped_by:
            raise monitor.stopped_by
        if plan is None:
            remedy = f"Try a smaller {mention('max_batch_size')}." if transcript.out_of_memory else ""
            raise BackendError(f"{library} could not build {graph.file}: {transcript.cause}.", remedy)
        if timings is not None and (serialized := timings.serialize()) is not None:
            write_cache(timing_cache, bytes(serialized))
    if transcript.layers is None:
        return memoryview(plan), None
    fused = re.findall(r"^Name: (?:.*, TacticName: )?[^,\n]*mha", transcript.layers, re.M)
    return memoryview(plan), len(fused) // len(profiles)  # each profile has its own layers


def _profiles(role: Role, most: int) -> list[tuple[int, int, int]]:
    """Each profile's least, usual and largest batch. The builder picks its kernels for the usual one.

    Queries mostly come alone. Frames come in large batches from many files, and a few at a time from one.
    """
    if role == "text":
        return [(1, 1, most)]
    return [(1, (top + 1) // 2, top) for top in dict.fromkeys((most, min(most, SMALL_BATCH_SIZE)))]


def _configure_rtx(library: TensorRt, config: Any, gpu: Gpu | None) -> None:
    trt = library.module
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or no CUDA graph can capture it
    if gpu:
        target = library.rtx_target(gpu.compute_capability)
        config.num_compute_capabilities = 1
        if target is None or not config.set_compute_capability(target, 0):
            raise BackendError(
                f"{library} does not support {gpu}.", 'For TensorRT: pip install "rvit-deploy[tensorrt]"'
            )


def _load_timings(config: Any, path: Path) -> Any:
    for candidate in dict.fromkeys((read_cache(path), b"")):
        timings = config.create_timing_cache(candidate)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None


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


def sum_in_fp32(trt: Any, network: Any, *, weights_only: bool) -> None:
    """Cast the inputs of each FP16 matrix product to FP32, and its result back.

    A strongly typed network has no other way to ask. TensorRT fuses the casts into the product, so weights
    and activations stay in FP16. In the ONNX graph itself, ONNX Runtime would really run the casts.
    `weights_only` leaves out the products of two activations, which are attention's.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    readers = defaultdict(list)
    activations = {network.get_input(index).name for index in range(network.num_inputs)}
    for layer in layers:  # the parser adds each after those that it reads
        for index in range(layer.num_inputs):
            if (tensor := layer.get_input(index)) is not None:  # an optional input may be absent
                readers[tensor.name].append((layer, index))
                if tensor.name in activations:
                    activations.update(layer.get_output(each).name for each in range(layer.num_outputs))
    products = [
        layer
        for layer in layers
        if layer.type == trt.LayerType.MATRIX_MULTIPLY
        and layer.get_output(0).dtype == trt.DataType.HALF
        and not layer.get_output(0).is_network_output  # whose type must stay
        and not (weights_only and all(layer.get_input(index).name in activations for index in (0, 1)))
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
