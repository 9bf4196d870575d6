"""Hears the errors that FFmpeg logs and then works around, of which its return codes say nothing.

The log is one for the whole process, and a line does not say which file it is about. So only lines written
by the calling thread count. That is all of a demuxer's, and all of a decoder's unless it has threads.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache

_ERROR = 16
# Lets through the same lines as _ERROR, and tells our setting from a host's.
_OUR_LEVEL = _ERROR + 1
# Logged as errors, but about metadata that good files often get wrong.
_HARMLESS = ("timescale not set", "chapter track", "UDTA parsing", "APP fields", "EXIF", "buffering period")

# The level, the name of the demuxer or decoder, and the text.
Line = tuple[int, str, str]


@contextmanager
def listening() -> Iterator[list[Line]]:
    """The lines that FFmpeg logs in this thread meanwhile. They may hold a URL's secrets."""
    from av import logging as av_logging

    if av_logging.get_level() is None:
        _mute_other_threads()
        av_logging.set_level(_OUR_LEVEL)
    # A line that repeats the last would be held back, and come out during some other file.
    av_logging.set_skip_repeated(False)
    with av_logging.Capture() as lines:
        yield lines


def count_errors(lines: list[Line], writers: Collection[str]) -> int:
    return sum(
        level <= _ERROR and writer in writers and not any(words in text for words in _HARMLESS)
        for level, writer, text in lines
    )


class _Mute(logging.Handler):
    """Keeps PyAV as quiet as it is by default, until the host sets a level of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        from av import logging as av_logging

        logging.getLogger("libav").propagate = av_logging.get_level() != _OUR_LEVEL


@cache
def _mute_other_threads() -> None:
    logging.getLogger("libav").addHandler(_Mute())
