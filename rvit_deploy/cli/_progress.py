"""Progress bars, which are drawn on a terminal only."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import click
from tqdm import tqdm

from rvit_deploy.batch import Outcome, Run
from rvit_deploy.runtime import Progress

_KNOWN = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
_UNKNOWN = "{desc}: {n:.0f} s [{elapsed}]"


@contextmanager
def video_progress(name: str) -> Iterator[Progress]:
    with tqdm(desc=name, bar_format=_UNKNOWN, leave=False, disable=None) as bar:

        def report(seconds: float, expected: float | None) -> None:
            if expected and not bar.disable:
                bar.total, bar.bar_format = max(expected, seconds), _KNOWN
            bar.update(seconds - bar.n)

        yield report


def follow(run: Run, results: TextIO, *, names_outputs: bool, counts_seconds: bool = False) -> int:
    """Do a run's work under a bar, and return the exit code. On Ray, seconds are counted by the file."""
    failed = False

    def say(text: str) -> None:
        with tqdm.external_write_mode():
            click.echo(text, results)

    def report(outcome: Outcome) -> None:
        nonlocal failed
        failed |= outcome.state == "failed"
        progress.advance(outcome.video_seconds * counts_seconds, files=1)
        if names_outputs and outcome.state == "encoded":
            say(click.format_filename(outcome.output))

    with tqdm(total=run.total, unit="file", leave=False, disable=None, miniters=0) as bar:
        progress = _RunProgress(bar)
        run.follow(report, say, progress.advance)
    return int(failed or bool(run.errors))


class _RunProgress:
    """Thread-safe updates of a run's bar: files done, and seconds of video to move during a long file."""

    def __init__(self, bar: "tqdm[Any]") -> None:
        self._bar = bar
        self._seconds, self._lock = 0.0, threading.Lock()

    def advance(self, seconds: float = 0, *, files: int = 0) -> None:
        with self._lock:
            self._seconds += seconds
            self._bar.set_postfix_str(f"{self._seconds:,.0f} s of video", refresh=False)
            self._bar.update(files)
