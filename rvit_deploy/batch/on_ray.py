"""Spreads a run over Ray Data. Each worker reads its videos and writes their features itself."""

import logging
import os
import pickle
import platform
import re
import signal
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeAlias

from rvit_deploy.backends import GPU_BACKENDS, uses_gpu, without_gpu
from rvit_deploy.batch.run import Run
from rvit_deploy.batch.worker import FolderStore, Job, OnSeconds, Outcome, Worker
from rvit_deploy.bundle import Bundle
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import BackendError, OptionError, OutputError, RvitError, mention
from rvit_deploy.options import EncoderOptions, SourceOptions, among
from rvit_deploy.runtime import Settings
from rvit_deploy.utils import held_file, logger, require_extra, usable_cores
from rvit_deploy.video import is_url, source_name

_MOST_FILES_A_TASK = 32
_MOST_DEFAULT_THREADS = 4
_GPU_UNITS = 10_000
_RETRIES = 3  # not for ever, since a file may crash every worker that opens it
_Reply: TypeAlias = Outcome | RvitError | logging.LogRecord
_LOCAL = "local"
_ADDRESS = re.compile(r"auto|(\[[0-9a-fA-F:]+\]|[\w.-]+):\d{1,5}")
_QUIET = {"RAY_DATA_LOG_LEVEL": "CRITICAL", "RAY_BACKEND_LOG_LEVEL": "fatal"}  # unless the user sets them
# Despite its name, this is what keeps Ray on loopback on Linux too. Ray reads it when it is imported.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Pool:
    workers: int
    threads: int
    gpus: float  # for each worker


def plan_pool(
    nodes: list[dict[str, float]], *, backend: str, workers: int | None, threads: int | None, grows: bool
) -> Pool:
    """One worker for each GPU, or else as many as the cores allow. `nodes` are Ray's resources.

    More `workers` than GPUs share them, if the cores have room for all. If not, each waits for its own.
    """
    has_gpu = any(node.get("GPU") for node in nodes)
    if backend in GPU_BACKENDS and not has_gpu and not (grows and workers):
        raise without_gpu(f"The {backend} backend needs an NVIDIA GPU, and Ray has none.")
    gpus = int(backend in GPU_BACKENDS or (uses_gpu(backend) and has_gpu))
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    sizes = [(cpus, cards) for cpus, cards in sizes if cpus and (cards or not gpus)]

    def room(each: int, sharing: int) -> int:
        return sum(min(cpus // each, cards * sharing) if gpus else cpus // each for cpus, cards in sizes)

    wanted = workers or 1
    sharing = next((count for count in range(1, wanted + 1) if room(threads or 1, count) >= wanted), 1)
    if threads is None:
        shares = [
            cpus // (cards * sharing) if gpus else min(cpus // 2, _MOST_DEFAULT_THREADS)
            for cpus, cards in sizes
        ]
        threads = max(min(shares, default=1), 1)
        while workers and threads > 1 and room(threads, sharing) < workers:
            threads -= 1
    most = room(threads, sharing)
    if not (workers or most):
        raise OptionError(
            f"No node of Ray has room for a worker of {threads} threads.",
            f"Ask for fewer, or give {mention('ray_workers')} if the cluster grows on demand.",
        )
    if workers and workers > most:
        if not grows:
            remedy = f"This machine has room for {room(threads, workers)}."
            raise OptionError(f"{mention('ray_workers')} cannot be {workers}.", remedy)
        logger.warning("Ray has room for %d of %d workers. The rest wait for it to grow.", most, workers)
    # Rounded down to Ray's unit, or the last share might not fit.
    return Pool(workers or most, threads, gpus * (_GPU_UNITS // sharing) / _GPU_UNITS)


def run_on_ray(
    run: Run, jobs: Sequence[Job], cluster: str | bool, workers: int | None, on_seconds: OnSeconds
) -> Iterator[Outcome]:
    """As `Worker.run`. The bundle, the videos and the output must be at the same paths on every node."""
    options, address = run.options, cluster if isinstance(cluster, str) else _LOCAL
    bundle, cache = Bundle(options.get("bundle")), options.get("engine_cache")
    Settings.resolve(among(SourceOptions, options), SourceOptions, bundle.manifest)  # fail before Ray starts
    paths = {"bundle": bundle.folder, "engine_cache": cache and Path(cache).absolute()}
    backend, threads = options.get("backend", "auto"), options.get("threads")
    workers = workers and min(workers, len(jobs))  # or a few would share one GPU while others stood idle
    cpus = max(usable_cores(), (workers or 1) * (threads or 1))
    with ray_session(address, cpus) as nodes, held_file(run.output.absolute() / "marker") as (marker, _):
        pool = plan_pool(nodes, backend=backend, workers=workers, threads=threads, grows=address != _LOCAL)
        pool = replace(pool, workers=min(pool.workers, len(jobs)))
        logger.info("Ray: %d workers of %d threads and %g GPUs each.", pool.workers, pool.threads, pool.gpus)
        setup = marker, {**options, **paths, "threads": pool.threads}, run.overwrite
        waiting, logged = {job.output.absolute(): job for job in jobs}, set[str]()
        for reply in _in_rounds(waiting.values(), pool, setup):
            if isinstance(reply, RvitError):
                raise reply
            if isinstance(reply, Outcome):
                if job := waiting.pop(reply.output, None):
                    on_seconds(reply.video_seconds)
                    reason = reply.reason.replace(source_name(_anywhere(job).source), job.name, 1)
                    yield replace(reply, output=job.output, reason=reason)
            elif (message := reply.getMessage()) not in logged:  # every worker warns of the same bundle
                logged.add(message)
                logger.log(reply.levelno, "%s", message)
    for job in waiting.values():
        reason = f"{job.name}: Its Ray worker failed or kept dying. Try it without Ray."
        yield Outcome(name=job.name, output=job.output, state="failed", reason=reason)


def _in_rounds(waiting: Collection[Job], pool: Pool, setup: tuple[Any, ...]) -> Iterator[_Reply]:
    """Run the jobs, then retry the lost ones. The caller removes finished jobs from `waiting`.

    A file that crashes its worker loses the rest of its task too, and would on every rerun. So each job
    that did not return is retried in a task of its own.
    """
    size = min(max(len(waiting) // (4 * pool.workers), 1), _MOST_FILES_A_TASK)
    yield from _replies(list(waiting), pool, setup, size)
    if waiting and size > 1:
        logger.warning("Workers kept dying. Trying %d files again, one at a time.", len(waiting))
        yield from _replies(list(waiting), replace(pool, workers=min(pool.workers, len(waiting))), setup, 1)


def _replies(jobs: Sequence[Job], pool: Pool, setup: tuple[Any, ...], size: int) -> Iterator[_Reply]:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_errored_blocks = -1  # the caller reports the jobs that never come back
    # Pickled, since Arrow's strings cannot hold a file name that is not UTF-8.
    tasks = [
        {"jobs": pickle.dumps([_anywhere(job) for job in jobs[first : first + size]])}
        for first in range(0, len(jobs), size)
    ]
    # Ray has deprecated max_task_retries here, and names no other way to bound the retries.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    replies: Any = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
        _RayWorker,
        fn_constructor_args=setup,
        batch_size=1,  # one task. Ray demands a size from workers that have a GPU.
        batch_format="pyarrow",
        # A task that was queued behind another would use up its retries on that one's crashes.
        compute=ray.data.ActorPoolStrategy(size=pool.workers, max_tasks_in_flight_per_actor=1),
        num_cpus=pool.threads,
        num_gpus=pool.gpus,
        max_task_retries=_RETRIES,
    )
    try:
        for table in replies.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from map(pickle.loads, table["reply"].to_pylist())
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise BackendError(f"Ray failed: {cause}\nEvery node needs this release of rvit-deploy.") from error


def _anywhere(job: Job) -> Job:
    """The job with absolute paths, since a Ray worker has its own working folder."""
    assert isinstance(job.source, str)
    source = job.source if is_url(job.source) else str(Path(job.source).absolute())
    return Job(job.name, source, job.output.absolute())


class _RayWorker:
    """The Ray actor. It returns errors and log records as replies, so the output is as without Ray."""

    def __init__(self, marker: Path, options: Mapping[str, Any], overwrite: bool) -> None:
        self._log: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logger.addHandler(QueueHandler(self._log))
        logger.setLevel(logging.INFO)
        self._worker: Worker | RvitError
        try:
            if not os.path.exists(marker):  # noqa: PTH110 (never raises)
                raise OutputError(
                    f"The Ray node {platform.node()} does not see the same {marker.parent}. "
                    "Write to a file system that every node shares."
                )
            encoder = Encoder(**among(EncoderOptions, options))
            self._worker = Worker(encoder, options, FolderStore(), overwrite)
        except RvitError as error:
            self._worker = error

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        jobs = [job for task in table["jobs"].to_pylist() for job in pickle.loads(task)]
        results: list[Outcome | RvitError] = []
        try:
            if isinstance(self._worker, RvitError):
                raise self._worker
            results.extend(self._worker.run(jobs))
        except RvitError as error:
            results.append(error)
        records = [self._log.get() for _ in range(self._log.qsize())]
        return pa.table({"reply": [pickle.dumps(reply) for reply in [*records, *results]]})


def check_fit_for_ray(jobs: Sequence[Job], options: Mapping[str, Any], cluster: str | bool) -> None:
    if isinstance(cluster, str):
        check_address(cluster)
    if "device" in options:
        remedy = f"Leave out {mention('device')}, or set CUDA_VISIBLE_DEVICES."
        raise OptionError("Ray gives each worker its GPU.", remedy)
    if stream := next((job.name for job in jobs if job.is_stream), None):
        remedy = f"Leave out {mention('ray')}."
        raise OptionError(f"{stream} is a pipe or is live, and Ray takes files.", remedy)
    require_extra("ray", "ray", "pyarrow", "pandas")


def check_address(address: str) -> None:
    if address.startswith("ray://"):
        cause = "Ray Data does not run over ray://."
        raise OptionError(cause, f"Run on a node of the cluster, with {mention('ray', 'auto')}.")
    cause = f"{mention('ray')} took {source_name(address)} for its address"
    remedy = "If it is a video, put it before that option."
    if not _ADDRESS.fullmatch(address):
        raise OptionError(f"{cause}, which must be HOST:PORT or auto.", remedy)
    if os.path.exists(address):  # noqa: PTH110 (never raises)
        remedy += " If not, run from another folder."
        raise OptionError(f"{cause}, but there is also such a file or folder.", remedy)


@contextmanager
def ray_session(address: str, local_cpus: int) -> Iterator[list[dict[str, float]]]:
    """Join a cluster or start a local one. Yields each node's resources."""
    from unittest.mock import patch

    forced = {"RAY_USAGE_STATS_ENABLED": "0"} | (_LOOPBACK if address == _LOCAL else {})
    with patch.dict(os.environ, _QUIET | dict(os.environ) | forced), ExitStack() as stack:
        import ray

        stack.callback(ray.shutdown)
        before = signal.getsignal(signal.SIGTERM)
        try:
            if address == _LOCAL:
                _start_local(local_cpus)
            else:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has no common base for these
            cause = " ".join(str(error).split()).rstrip(".")
            raise BackendError(f"Cannot use Ray at {address}: {cause}.") from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)  # Ray has put its own in place
        yield [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _start_local(cpus: int) -> None:
    from unittest.mock import patch

    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("it was imported too early to be kept on loopback")
    # Even with the dashboard and usage reporting off, Ray starts an API server that asks the metadata
    # addresses of three clouds where it is running. No option stops that, and Ray Data needs no such server.
    with patch.object(node.Node, "start_api_server", lambda *_, **__: None):
        ray.init(
            _LOCAL,
            num_cpus=cpus,
            resources={"TPU": 0},  # finding one would also ask a metadata address
            object_store_memory=256 << 20,  # it holds only the names of files
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
