"""Captures FFmpeg's log, to count the errors that it recovers from without an error code.

The log is one for the whole process, and a line does not say which file it is about. So a line belongs to
whoever owns the thread that wrote it.
"""

import logging
import re
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

from av import logging as av_logging
from av.container import InputContainer

# The level, the name of the demuxer or decoder, and the text.
Line = tuple[int, str, str]


class WorkerLog(deque[Line]):
    """The lines that one decoder's own threads log. It stays empty except on Linux."""

    @contextmanager
    def adopting_new_threads(self) -> Iterator[None]:
        with _adoption:
            before = _thread_ids()
            yield
            owners.update(dict.fromkeys(_thread_ids() - before, self))

    def take(self) -> list[Line]:
        return [self.popleft() for _ in range(len(self))]


_adoption = threading.Lock()
owners: WeakValueDictionary[int, WorkerLog] = WeakValueDictionary()


def _thread_ids() -> set[int]:
    try:
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}
    except OSError:
        return set()


_ERROR, _INFO = 16, 32
# Lets through the same lines as _INFO, and tells our setting from a host's.
_OUR_LEVEL = _INFO + 1
# The lines below the level of an error that mean damage: concealed blocks, and HLS's lost segments.
_LOSSES = re.compile(r"concealing|Segment \d+ of playlist \d+ failed too many times|skipping \d+ segments")
# Logged as errors, but about metadata that good files often get wrong.
_HARMLESS = ("timescale not set", "chapter track", "UDTA parsing", "APP fields", "EXIF", "buffering period")
_raising_level = threading.Lock()


@contextmanager
def listening() -> Iterator[list[Line]]:
    """Capture the lines that FFmpeg logs in this thread. They may hold a URL's credentials."""
    _hear_other_threads()
    if av_logging.get_level() is None:
        av_logging.set_level(_OUR_LEVEL)
        logging.getLogger("libav.h264").setLevel(logging.INFO)
    # A line that repeats the last would be held back, and come out during some other file.
    av_logging.set_skip_repeated(False)
    with av_logging.Capture() as lines:
        yield lines


@contextmanager
def hearing_everything() -> Iterator[list[Line]]:
    """`listening`, for facts that FFmpeg gives only as information, which a host's level may hide."""
    with _raising_level, listening() as lines:
        level = av_logging.get_level()
        av_logging.set_level(max(level or 0, _INFO))
        try:
            yield lines
        finally:
            av_logging.set_level(level)


def summary_of(container: InputContainer) -> str:
    """What the ffmpeg program prints about its input."""
    with hearing_everything():
        return str(container.dumps_format())  # type: ignore[attr-defined]  # missing from PyAV's stubs


def refused_size(lines: list[Line]) -> tuple[int, int]:
    """The size of a picture that a decoder refused, or zeros. Its error code does not give the cause."""
    size = re.search(r"Picture size (\d+)x(\d+)", "".join(text for _, _, text in lines))
    return (int(size[1]), int(size[2])) if size else (0, 0)


def count_errors(lines: list[Line], writers: Collection[str]) -> int:
    return sum(
        (level <= _ERROR or bool(_LOSSES.match(text))) and not any(words in text for words in _HARMLESS)
        for level, writer, text in lines
        if writer in writers
    )


class _OtherThreads(logging.Handler):
    """Routes log lines from threads with no capture, such as a decoder's workers, to their owner."""

    def emit(self, record: logging.LogRecord) -> None:
        if (owner := owners.get(threading.get_native_id())) is not None:
            level = _ERROR if record.levelno >= logging.ERROR else _INFO
            owner.append((level, record.name.removeprefix("libav."), record.getMessage()))
        # PyAV stays as quiet as it is by default, until the host sets a level of its own.
        logging.getLogger("libav").propagate = av_logging.get_level() != _OUR_LEVEL


@cache
def _hear_other_threads() -> None:
    logging.getLogger("libav").addHandler(_OtherThreads())
