"""Builds a bundle's missing or stale plans, under a file lock on their folder."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from rvit_deploy.backends.cuda.probe import Gpu, NoGpuError, check_driver, find_gpu
from rvit_deploy.backends.tensorrt.bindings import load_tensorrt
from rvit_deploy.backends.tensorrt.compiler import Progress, compile_plan
from rvit_deploy.backends.tensorrt.plans import (
    LOCK,
    MAX_BATCH_SIZE,
    EngineCache,
    PlanError,
    Plans,
    gpu_precision,
)
from rvit_deploy.bundle import Bundle, Role, roles
from rvit_deploy.errors import BackendError, OutputError, mention
from rvit_deploy.utils import check_threads, check_writable, logger


@dataclass(frozen=True)
class Outcome:
    role: Role
    path: Path
    built: bool  # False if it was up to date
    fused_attention: int | None = None

    def describe(self, bundle: Bundle) -> str:
        text = bundle.manifest.text if self.role == "text" else None
        layers = text.layers if text else bundle.manifest.vision.attention_layers
        fused = f" ({self.fused_attention} of {layers} attention layers fused)"
        line = f"{'Built' if self.built else 'Up to date:'} {self.path}"
        return line if self.fused_attention is None else line + fused


def choose_gpu(device: int | None) -> Gpu | None:
    """The GPU to build for. With none, TensorRT-RTX builds plans that run on many."""
    library = load_tensorrt()
    try:
        return find_gpu(device or 0)
    except NoGpuError as error:
        if device is not None:
            raise
        if not library.is_rtx:
            raise BackendError(
                f"{error} {library} builds only on the GPU that will run the plans: copy the bundle there."
            ) from error
        logger.info("%s The plans are for any GPU that %s supports, from Ampere on.", error, library.name)
        return None


def build_plans(
    bundle: Bundle,
    *,
    gpu: Gpu | None,
    precision: str | None = None,
    engine_cache: EngineCache = None,
    max_batch_size: int | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Outcome]:
    """Build the plans that are not ready. Without `max_batch_size`, a ready plan of any size will do."""
    plans = Plans(load_tensorrt(), bundle, gpu_precision(bundle, precision), gpu, engine_cache)
    if gpu:
        check_driver(gpu, plans.library.name.lower())

    def up_to_date(role: Role) -> Outcome | None:
        with suppress(PlanError):
            if not force and (name := plans.find(role)) and max_batch_size in (None, name.max_batch_size):
                return Outcome(role, plans.path(name), built=False)
        return None

    def build(role: Role) -> Outcome:
        name = plans.name(role, max_batch_size or MAX_BATCH_SIZE)
        logger.info("Building %s with %s.", bundle.graph(role, plans.precision).file, plans.library)
        plan, fused = compile_plan(plans, role, name.max_batch_size, check_threads(threads), progress)
        return Outcome(role, plans.publish(name, plan), built=True, fused_attention=fused)

    # Looked for before the lock too, so that a read-only folder whose plans are ready is no fault.
    ready = {role: up_to_date(role) for role in roles(bundle.manifest)}
    with nullcontext() if all(ready.values()) else _lock(plans.folder):
        return [outcome or up_to_date(role) or build(role) for role, outcome in ready.items()]


def _lock(folder: Path) -> AbstractContextManager[object]:
    """Lock the folder for a whole build. A second process waits, and then finds the plans ready.

    It guards the timing cache too, and two builders on one GPU would spoil each other's timings.
    """
    from filelock import FileLock, Timeout

    lock, remedy = FileLock(folder / LOCK), f"Give {mention('engine_cache')} a folder that can be written."
    try:
        check_writable(folder)
        with suppress(Timeout):
            return lock.acquire(timeout=0)
        logger.info("Waiting for another build in %s.", folder)
        return lock.acquire()
    except OutputError as error:
        raise OutputError(str(error), remedy) from error
    except OSError as error:
        raise OutputError(f"Cannot lock {folder / LOCK}: {error.strerror}.", remedy) from error
