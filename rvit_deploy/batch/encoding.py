"""Encodes files and folders into feature files, whole or in segments, and resumes an earlier run."""

import os
import re
import sys
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path, PurePosixPath
from typing import Literal, Unpack

from rvit_deploy.batch.folders import STANDARD_INPUT, Found, Paths, find_files, output_paths
from rvit_deploy.batch.on_ray import LOCAL, check_address, run_on_ray
from rvit_deploy.batch.run import Run
from rvit_deploy.batch.worker import Job, Outcome, Worker, is_stream
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, VideoError, mention
from rvit_deploy.features import FORMATS, require_parquet
from rvit_deploy.live import POLL_SECONDS, Stream, into_segments, is_live, parts_and_outages, segment_paths
from rvit_deploy.options import EncoderOptions, LiveOptions, LiveRunOptions, SourceOptions, among, validated
from rvit_deploy.utils import (
    check_choice,
    check_number,
    check_writable,
    clear_leftovers,
    logger,
    require_extra,
    stopping_on_signals,
)
from rvit_deploy.video import is_url, source_name

_LONGEST_SEGMENT_SECONDS = 7 * 24 * 3600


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
    if isinstance(ray, str):
        check_address(ray)
    address = LOCAL if ray is True else ray or None
    return FolderRun(
        videos,
        Path(output),
        options,
        overwrite=overwrite,
        file_format=format,
        ray=address,
        ray_workers=ray_workers,
    ).complete()


class FolderRun(Run):
    """A run into a folder of feature files."""

    def __init__(
        self,
        videos: Paths,
        output: Path,
        keywords: Mapping[str, object],
        *,
        overwrite: bool,
        file_format: str,
        ray: str | None,
        ray_workers: int | None,
        segment_seconds: float | None = None,
    ) -> None:
        check_choice("format", file_format, FORMATS)
        given = validated(LiveRunOptions, keywords)
        self._arguments, self._options = among(EncoderOptions, given), among(SourceOptions, given)
        self._streaming = among(LiveOptions, given)
        self._output, self._ray, self._ray_workers = output, ray, ray_workers
        self._overwrite, self.errors = overwrite, []
        found = find_files(videos, unlisted=self.errors.append)
        if segment_seconds is not None:  # which no rerun looks up by name
            found = name_urls_apart(found)
        paths = output_paths(found, output, f".{file_format}")
        sources = {path: sys.stdin.buffer if name == STANDARD_INPUT else name for path, name in paths.items()}
        self.jobs = [Job(source_name(source), source, path) for path, source in sources.items()]
        self.total = len(self.jobs)
        self._live = live = [job for job in self.jobs if is_live(job.source, self._streaming.get("live"))]
        if segment_seconds is not None:
            check_number("segment_seconds", segment_seconds, least=0.001, most=_LONGEST_SEGMENT_SECONDS)
            if ray or file_format != "npz":
                raise OptionError(
                    "Segments are npz files, written without Ray.",
                    f"Leave out {mention('ray' if ray else 'format')}.",
                )
        elif live and "end" not in self._options:
            raise OptionError(
                f"{live[0].name} is live, so it has no end.",
                f"Give {mention('end')} a time to stop at, or run: rvit-deploy encode --segment-seconds 60",
            )
        if live and file_format == "npy":
            raise OptionError(f"{live[0].name} is live and may have gaps, which npy cannot show. Use npz.")
        if file_format == "parquet":
            require_parquet()
        if ray_workers and not ray:
            raise OptionError("Workers are for Ray.", f"Add {mention('ray')}.")
        if ray:
            self._check_fit_for_ray()

    def outcomes(self, on_seconds: Callable[[float], object]) -> Generator[Outcome, None, None]:
        if not self._ray:
            with Encoder(**self._arguments) as encoder:
                worker = Worker(encoder, self._options, streaming=self._streaming, overwrite=self._overwrite)
                self._prepare()
                yield from worker.run(self.jobs, on_seconds)
        else:
            self._prepare()
            try:
                yield from run_on_ray(
                    self.jobs,
                    self._arguments,
                    self._options,
                    folder=self._output,
                    overwrite=self._overwrite,
                    address=self._ray,
                    workers=self._ray_workers,
                )
            finally:
                self._clear()  # after workers that died

    def write_segments(self, seconds: float, on_file: Callable[[Path], object]) -> int:
        """Run the jobs as streams, writing a file for each span of `seconds`. Returns the exit code."""
        with Encoder(**self._arguments) as encoder:
            self._prepare()
            streams = {
                job.output: encoder.stream(job.source, **self._options, **self._streaming)
                for job in self.jobs
            }
            return write_segments(streams, {job.output for job in self._live}, seconds, on_file)

    def _check_fit_for_ray(self) -> None:
        if "device" in self._arguments:
            raise OptionError(
                "Ray gives each worker its GPU.",
                f"Leave out {mention('device')}, or set CUDA_VISIBLE_DEVICES.",
            )
        for job in self.jobs:
            if is_stream(job.source, self._streaming.get("live")):
                raise OptionError(
                    f"{job.name} is a pipe or is live, and Ray takes files.", f"Leave out {mention('ray')}."
                )
        require_extra("ray", "ray", "pyarrow", "pandas")

    def _prepare(self) -> None:
        self._clear()  # first, since leftovers may be what fills the disk
        check_writable(self._output)

    def _clear(self) -> None:
        for folder in {self._output} | {job.output.parent for job in self.jobs}:
            clear_leftovers(folder)


def name_urls_apart(sources: list[Found]) -> list[Found]:
    """Cameras of one make have URLs that end alike. Name those by host and path, and then by number."""
    alike: dict[PurePosixPath, list[str]] = {}
    for each in dict.fromkeys(sources):
        alike.setdefault(each.name, []).append(each.source)

    def renamed(each: Found) -> Found:
        if len(alike[each.name]) == 1 or not is_url(each.source):
            return each
        address = source_name(each.source)
        words = re.findall(r"\w[\w.]*", address.partition("://")[2]) or ["video"]
        channels = [other for other in alike[each.name] if source_name(other) == address]
        number = f"#{channels.index(each.source) + 1}" if len(channels) > 1 else ""
        return Found(each.source, PurePosixPath("-".join(words) + number))

    return [renamed(each) for each in sources]


def write_segments(
    streams: dict[Path, Stream], live: Collection[Path], seconds: float, on_file: Callable[[Path], object]
) -> int:
    """Run live streams concurrently and the others in turn beside them. Returns the exit code."""
    stopping = False

    def stop() -> None:
        nonlocal stopping
        stopping = True
        for stream in streams.values():
            stream.stop()

    def write(path: Path) -> int:
        try:
            with streams[path] as stream:
                segments = into_segments(() if stopping else parts_and_outages(stream), seconds)
                for segment, target in zip(segments, segment_paths(path), strict=False):
                    segment.save(target)
                    on_file(target)
        except VideoError as error:
            logger.error("%s", error)
            return 1
        except BaseException:  # a full disk or a failed backend must stop the other streams too
            stop()
            raise
        # A signal is the normal end of a live stream, but for a file it is an interruption.
        return 128 + signals[0] if signals and path not in live else 0

    with stopping_on_signals(stop) as signals, ThreadPoolExecutor(len(live) + 1, "rvit-segments") as pool:
        try:
            runs = [pool.submit(write, path) for path in sorted(streams, key=lambda path: path not in live)]
            # A signal that another thread catches does not wake this one, and only this one can handle it.
            while wait(runs, POLL_SECONDS).not_done:
                pass
        finally:
            stop()
    return max(run.result() for run in runs)
