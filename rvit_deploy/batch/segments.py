"""Writes each stream's segments until it ends, or a signal stops it."""

import logging
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path, PurePosixPath

from rvit_deploy.batch.folders import Found
from rvit_deploy.errors import VideoError
from rvit_deploy.live import POLL_SECONDS, Stream, into_segments, parts_and_outages, segment_paths
from rvit_deploy.utils import stopping_on_signals
from rvit_deploy.video import is_url, source_name

logger = logging.getLogger(__name__)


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
