"""Encodes files and folders into feature files, whole or in segments, and resumes an earlier run."""

import os
import sys
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

from rvit_deploy.batch.folders import STANDARD_INPUT, Paths, find_files, name_urls_apart, output_paths
from rvit_deploy.batch.on_ray import check_fit_for_ray, run_on_ray
from rvit_deploy.batch.run import Run
from rvit_deploy.batch.worker import FolderStore, Job, OnSeconds, Outcome, Worker
from rvit_deploy.errors import OptionError, VideoError, mention
from rvit_deploy.features import FORMATS, require_parquet
from rvit_deploy.live import Stream, into_segments, is_live, parts_and_outages, segment_paths
from rvit_deploy.options import LiveRunOptions, StreamOptions, among, validated
from rvit_deploy.utils import (
    POLL_SECONDS,
    check_choice,
    check_number,
    check_writable,
    clear_leftovers,
    logger,
    stopping_on_signals,
)
from rvit_deploy.video import source_name

_LONGEST_SEGMENT_SECONDS = 7 * 24 * 3600
# What a segment's name adds to its output's, and a plain array's record.
_SEGMENT_MARK_BYTES, _RECORD_MARK_BYTES = 36, 6


def encode_folder(
    videos: Paths,
    output: str | os.PathLike[str],
    *,
    format: Literal["npz", "parquet", "npy"] = "npz",
    overwrite: bool = False,
    ray: str | bool | None = None,
    ray_workers: int | None = None,
    **options: Unpack[LiveRunOptions],
) -> list[Outcome]:
    """Write each video's features to `output/<file name>.npz`. A rerun skips those that are finished.

    Args:
        videos: A video, a folder of them, or several of either.
        output: The folder for the feature files.
        format: `npz`, `parquet` or `npy`.
        overwrite: Also encode the videos whose features are finished.
        ray: A Ray cluster's `HOST:PORT` or `auto`; or True, to start a local Ray.
        ray_workers: By default, one for each GPU, or for every few cores.
        **options: The arguments of `Encoder`, such as `bundle`, and the options of `Encoder.encode`.

    Returns:
        For each video, in order of completion: its `name`, its `output`, a `state` of `encoded`,
        `skipped` or `failed`, and the `reason`. A failure is also logged, and the run continues.

    Raises:
        OptionError: An option is not valid, or two videos would share an output.
        VideoError: A folder holds no video, or cannot be listed.
        OutputError: No file can be written, as on a full disk.
        BundleError, BackendError: As from `Encoder`.
    """
    return FolderRun(videos, Path(output), options, overwrite, format, ray, ray_workers).complete()


@dataclass
class FolderRun(Run):
    """A run into a folder of feature files. Its arguments are those of `encode_folder`."""

    format: str = "npz"
    ray: str | bool | None = None
    ray_workers: int | None = None
    segment_seconds: float | None = None  # for `write_segments`

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        self.options = validated(LiveRunOptions, self.options)
        found = find_files(self.videos, unlisted=self.errors.append)
        if self.segment_seconds is not None:  # which no rerun looks up by name
            found = name_urls_apart(found)
        self.jobs = []
        spare = _SEGMENT_MARK_BYTES if self.segment_seconds else _RECORD_MARK_BYTES * (self.format == "npy")
        for path, name in output_paths(found, self.output, f".{self.format}", spare).items():
            source = sys.stdin.buffer if name == STANDARD_INPUT else name
            live = is_live(source, self.options.get("live"))
            self.jobs.append(Job(source_name(source), source, path, live))
        self.total = len(self.jobs)
        self._check_arguments()

    def outcomes(self, on_seconds: OnSeconds) -> Generator[Outcome, None, None]:
        if not self.ray:
            with self.open_encoder() as encoder:
                worker = Worker(encoder, self.options, FolderStore(), self.overwrite)
                self._prepare()
                yield from worker.run(self.jobs, on_seconds)
            return
        self._prepare()
        try:
            yield from run_on_ray(self, self.jobs, self.ray, self.ray_workers, on_seconds)
        finally:
            self._clear()  # after workers that died

    def write_segments(self, seconds: float, on_file: Callable[[Path], object]) -> int:
        """Run the jobs as streams, writing a file for each span of `seconds`. Returns the exit code."""
        with self.open_encoder() as encoder:
            self._prepare()
            options = among(StreamOptions, self.options)
            streams = {job: encoder.stream(job.source, **options) for job in self.jobs}
            return _write_segments(streams, seconds, on_file)

    def _check_arguments(self) -> None:
        live = next((job.name for job in self.jobs if job.live), None)
        if self.segment_seconds is not None:
            check_number("segment_seconds", self.segment_seconds, least=0.001, most=_LONGEST_SEGMENT_SECONDS)
            if self.ray or self.format != "npz":
                option = mention("ray" if self.ray else "format")
                raise OptionError("Segments are npz files, written without Ray.", f"Leave out {option}.")
        elif live and "end" not in self.options:
            raise OptionError(
                f"{live} is live, so it has no end.",
                f"Give {mention('end')} a time to stop at, or run: rvit-deploy encode --segment-seconds 60",
            )
        if live and self.format == "npy":
            raise OptionError(f"{live} is live and may have gaps, which npy cannot show. Use npz.")
        if self.format == "parquet":
            require_parquet()
        if self.ray == "":
            raise OptionError("Ray's address is empty.", f"Give {mention('ray')} HOST:PORT or auto.")
        if self.ray:
            check_fit_for_ray(self.jobs, self.options, self.ray)
        elif self.ray_workers:
            raise OptionError("Workers are for Ray.", f"Add {mention('ray')}.")

    def _prepare(self) -> None:
        self._clear()  # first, since leftovers may be what fills the disk
        check_writable(self.output)

    def _clear(self) -> None:
        for folder in {self.output} | {job.output.parent for job in self.jobs}:
            clear_leftovers(folder)


def _write_segments(streams: dict[Job, Stream], seconds: float, on_file: Callable[[Path], object]) -> int:
    """Run live streams concurrently and the others in turn beside them. Returns the exit code."""
    stopping = False

    def stop() -> None:
        nonlocal stopping
        stopping = True
        for stream in streams.values():
            stream.stop()

    def write(job: Job) -> int:
        try:
            with streams[job] as stream:
                segments = into_segments(() if stopping else parts_and_outages(stream), seconds)
                for segment, target in zip(segments, segment_paths(job.output), strict=False):
                    segment.save(target)
                    on_file(target)
        except VideoError as error:
            logger.error("%s", error)
            return 1
        except BaseException:  # a full disk or a failed backend must stop the other streams too
            stop()
            raise
        # A signal is the normal end of a live stream, but for a file it is an interruption.
        return 128 + signals[0] if signals and not job.live else 0

    threads = sum(job.live for job in streams) + 1
    with stopping_on_signals(stop) as signals, ThreadPoolExecutor(threads, "rvit-segments") as pool:
        try:
            runs = [pool.submit(write, job) for job in sorted(streams, key=lambda job: not job.live)]
            # A signal that another thread catches does not wake this one, and only this one can handle it.
            while wait(runs, POLL_SECONDS).not_done:
                pass
        finally:
            stop()
    return max(run.result() for run in runs)
