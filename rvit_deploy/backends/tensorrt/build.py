"""Builds a bundle's missing or stale plans, under a file lock on their folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from rvit_deploy.backends.cuda.probe import Gpu, NoGpuError, check_driver, find_gpu
from rvit_deploy.backends.tensorrt import plans
from rvit_deploy.backends.tensorrt.bindings import load_tensorrt
from rvit_deploy.backends.tensorrt.compiler import Compiler, Progress
from rvit_deploy.bundle import Bundle, Role, roles
from rvit_deploy.errors import BackendError, OptionError, OutputError
from rvit_deploy.utils import check_count, check_threads, check_writable, logger, staged_file

LARGEST_BATCH_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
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
    engine_cache: plans.EngineCache = None,
    max_batch_size: int | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Outcome]:
    """Build the plans that are not ready. Without `max_batch_size`, a ready plan of any size will do."""
    library, folder = load_tensorrt(), plans.plan_folder(bundle, engine_cache)
    precision = plans.gpu_precision(bundle, precision)
    if gpu:
        check_driver(gpu, library.name.lower())
    size = plans.MAX_BATCH_SIZE if max_batch_size is None else check_count("max_batch_size", max_batch_size)
    if size > LARGEST_BATCH_SIZE:
        raise OptionError(f"max_batch_size cannot be {size}. Give at most {LARGEST_BATCH_SIZE}.")

    def up_to_date(role: Role) -> Outcome | None:
        if force:
            return None
        found = plans.plan_state(bundle, role, precision, gpu, library, engine_cache)
        if found.path and found.state == "ready" and max_batch_size in (None, found.max_batch_size):
            return Outcome(role=role, path=found.path, built=False)
        return None

    def build(role: Role) -> Outcome:
        name = plans.plan_name(bundle, role, precision, gpu, library, size)
        logger.info("Building %s with %s.", bundle.graph(role, precision).file, library)
        compiler = Compiler(
            library=library,
            gpu=gpu,
            max_batch_size=size,
            timing_cache=folder / name.timing_cache,
            threads=check_threads(threads),
            progress=progress,
        )
        plan = compiler.build(bundle, role, precision)
        path = _publish(plan.data, name, folder)
        return Outcome(role=role, path=path, built=True, fused_attention=plan.fused_attention)

    # Looked for before the lock too, so that a read-only folder whose plans are ready is no fault.
    ready = {role: up_to_date(role) for role in roles(bundle.manifest)}
    with nullcontext() if all(ready.values()) else _locked(folder):
        return [outcome or up_to_date(role) or build(role) for role, outcome in ready.items()]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder for a whole build. A second process waits, and then finds the plans ready.

    It guards the timing cache too, and two builders on one GPU would spoil each other's timings.
    """
    from filelock import FileLock, Timeout

    remedy = "Give --engine-cache a folder that can be written."
    lock = FileLock(folder / plans.LOCK)
    try:
        check_writable(folder)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another build in %s.", folder)
            lock.acquire()
    except OutputError as error:
        raise OutputError(f"{error} {remedy}") from error
    except OSError as error:
        raise OutputError(f"Cannot lock {folder / plans.LOCK}: {error.strerror}. {remedy}") from error
    try:
        yield
    finally:
        lock.release()


def _publish(plan: memoryview, name: plans.PlanName, folder: Path) -> Path:
    """Write the plan, and remove those that it replaces. Others stay: other machines may share the folder."""
    name = name.holding(plan)
    with staged_file(folder / str(name)) as stream:
        stream.write(plan)
    for other in plans.list_plans(folder):
        if other != name and other.serves_as(name):
            with suppress(OSError):
                (folder / str(other)).unlink()
    return folder / str(name)
