"""Backend selection: opens the requested backend, or picks one for `auto` and logs the reason."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, Unpack, cast

from rvit_deploy.backends.cpu import CpuBackend
from rvit_deploy.backends.cuda.backend import DEFAULT_BATCH_SIZE, GpuBackend
from rvit_deploy.backends.cuda.drivers import CUDA_DRIVERS, open_device
from rvit_deploy.backends.cuda.onnx_executor import OnnxProgram, check_provider
from rvit_deploy.backends.cuda.probe import Gpu, NoGpuError, check_driver, find_gpu
from rvit_deploy.backends.cuda.protocols import Executor
from rvit_deploy.backends.protocol import Backend
from rvit_deploy.backends.self_check import read_reference
from rvit_deploy.backends.tensorrt.bindings import load_tensorrt
from rvit_deploy.backends.tensorrt.executor import TensorRtProgram
from rvit_deploy.backends.tensorrt.plans import (
    MAX_BATCH_SIZE,
    EngineCache,
    PlanError,
    Plans,
    check_precision,
    gpu_precision,
)
from rvit_deploy.bundle import Bundle, roles
from rvit_deploy.errors import BackendError, OptionError, mention
from rvit_deploy.options import BackendOptions
from rvit_deploy.utils import check_choice, check_threads, logger, lowered

_CPU_BATCH_SIZE, _MOST_ON_A_CPU = 24, 256  # a larger batch is no faster, and each row may hold a cache
_GPU_OPTIONS = ("device", "cuda_driver", "engine_cache")
Faults: TypeAlias = dict[str, BackendError]  # why each backend was passed over


@dataclass(frozen=True)
class OnGpu:
    """A backend under the CUDA scheduler. `check` raises unless its library is installed and can start."""

    check: Callable[[Gpu], None]
    executor: Callable[[Bundle, str, Gpu, EngineCache], Executor]
    has_plans: bool = False


def _check_torch(gpu: Gpu) -> None:
    try:
        from rvit_deploy.backends.torch.executor import check_torch
    except (ImportError, OSError) as error:
        raise BackendError(f"torch does not load: {error}.", "Install it with: pip install torch") from error
    check_torch(gpu)


def _torch_executor(bundle: Bundle, precision: str, *_: object) -> Executor:
    from rvit_deploy.backends.torch.executor import TorchExecutor
    from rvit_deploy.model.rebuild import rebuild_tower

    return TorchExecutor(partial(rebuild_tower, bundle, precision=precision), bundle.manifest.p_encoder)


# One that needs no NVIDIA GPU is a class that takes the bundle, `precision`, `batch_size` and `threads`.
# On a GPU, `auto` prefers them in this order.
BACKENDS: dict[str, Callable[..., Backend] | OnGpu] = {
    "cpu": CpuBackend,
    "tensorrt": OnGpu(
        lambda gpu: check_driver(gpu, load_tensorrt().name.lower()),
        lambda *target: partial(TensorRtProgram, Plans(load_tensorrt(), *target)),
        has_plans=True,
    ),
    "cuda": OnGpu(check_provider, lambda bundle, precision, *_: partial(OnnxProgram, bundle, precision)),
    "torch": OnGpu(_check_torch, _torch_executor),
}
BACKEND_NAMES = ("auto", *BACKENDS)
GPU_BACKENDS = {name: each for name, each in BACKENDS.items() if isinstance(each, OnGpu)}


def uses_gpu(name: str) -> bool:
    """`auto` does, where there is one."""
    return name in GPU_BACKENDS or name not in BACKENDS


def check_library(name: str, gpu: Gpu) -> None:
    GPU_BACKENDS[name].check(gpu)


def without_gpu(cause: str, faults: str = "") -> BackendError:
    return BackendError(cause, f"To use the CPU, pass {mention('backend', 'cpu')}." + faults)


def open_backend(bundle: Bundle, **options: Unpack[BackendOptions]) -> Backend:
    name = options.get("backend", "auto")
    precision, engine_cache = options.get("precision"), options.get("engine_cache")
    check_choice("backend", name, BACKEND_NAMES)
    for_gpu = _check_gpu_options(name, options)
    if precision is not None:
        check_precision(bundle, precision)
    if (gpu := _gpu_for(name, options.get("device") or 0, for_gpu)) is None:
        return cast(Callable[..., Backend], BACKENDS["cpu" if name == "auto" else name])(
            bundle,
            precision=check_precision(bundle, precision or bundle.manifest.defaults.cpu_precision),
            batch_size=lowered("batch_size", options.get("batch_size") or _CPU_BATCH_SIZE, _MOST_ON_A_CPU),
            threads=check_threads(options.get("threads")),
        )

    precision = gpu_precision(bundle, precision)
    try:
        cuda = open_device(gpu, options.get("cuda_driver"))
    except BackendError as error:
        raise without_gpu(str(error)) from error
    if name == "auto":
        name, faults = choose(gpu, bundle, precision, engine_cache)
        reason = f"it is the first that can run:{_listed(faults)}" if faults else "TensorRT is ready."
        logger.info("Backend: %s in %s on %s, because %s", name, precision, gpu, reason)
        for fault in faults.values():
            if isinstance(fault, PlanError) and fault.state != "missing":  # someone built it
                logger.warning("Using the %s backend, not TensorRT: %s", name, fault)
    else:
        check_library(name, gpu)
    return GpuBackend(
        name,
        cuda,
        GPU_BACKENDS[name].executor(bundle, precision, gpu, engine_cache),
        bundle.manifest,
        partial(read_reference, bundle),
        precision=precision,
        batch_size=lowered("batch_size", options.get("batch_size") or DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE),
    )


def choose(gpu: Gpu, bundle: Bundle | None, precision: str, engine_cache: EngineCache) -> tuple[str, Faults]:
    """The first GPU backend that can start. With no bundle, TensorRT's plans are not checked."""
    faults: Faults = {}
    for name, backend in GPU_BACKENDS.items():
        try:
            check_library(name, gpu)
            if backend.has_plans and bundle:
                for role in roles(bundle.manifest):
                    Plans(load_tensorrt(), bundle, precision, gpu, engine_cache).find(role)
            return name, faults
        except BackendError as error:
            faults[name] = error
    raise without_gpu(f"No backend can use {gpu}.", _listed(faults))


def _listed(faults: Faults) -> str:
    return "".join(f"\n  {name}: {' '.join(str(error).split())}" for name, error in faults.items())


def _check_gpu_options(name: str, options: BackendOptions) -> list[str]:
    """The names of the options that were given and are for a GPU."""
    if driver := options.get("cuda_driver"):
        check_choice("cuda_driver", driver, CUDA_DRIVERS)
    given = [option for option in _GPU_OPTIONS if options.get(option) is not None]
    if given and not uses_gpu(name):
        raise OptionError(f"{mention(given[0])} is for a GPU, and the backend is {name}.", "Leave it out.")
    if "engine_cache" in given and name in GPU_BACKENDS and not GPU_BACKENDS[name].has_plans:
        cause = f"{mention('engine_cache')} holds TensorRT's plans, and the backend is {name}."
        raise OptionError(cause, "Leave it out.")
    return given


def _gpu_for(name: str, device: int, for_gpu: list[str]) -> Gpu | None:
    """The GPU to run on, or None for the CPU."""
    if not uses_gpu(name):
        return None
    try:
        return find_gpu(device)
    except BackendError as error:
        if name == "auto" and isinstance(error, NoGpuError) and not for_gpu:
            logger.info("Backend: cpu, because there is no NVIDIA GPU.")
            return None
        asked = f"The {name} backend" if name != "auto" else f"The option {for_gpu[0]}" if for_gpu else None
        need = f"{asked} needs an NVIDIA GPU." if asked else "There is an NVIDIA driver, but it is unusable."
        raise without_gpu(f"{need} {error}") from error
