"""Progress bars, which are drawn on a terminal only."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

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


def follow(run: Run, results: TextIO, *, names_outputs: bool) -> int:
    """Do a run's work under a bar, and return the exit code."""
    encoded_seconds, lock = 0.0, threading.Lock()

    def advance(seconds: float, files: int = 0) -> None:
        """The seconds keep the bar moving during a long file."""
        nonlocal encoded_seconds
        with lock:
            encoded_seconds += seconds
            bar.set_postfix_str(f"{encoded_seconds:,.0f} s of video", refresh=False)
            bar.update(files)

    def echo(text: str) -> None:
        with tqdm.external_write_mode():
            click.echo(text, results)

    def report(outcome: Outcome) -> None:
        advance(0, files=1)
        if names_outputs and outcome.state == "encoded":
            echo(click.format_filename(outcome.output))

    with tqdm(total=run.total, unit="file", leave=False, disable=None, miniters=0) as bar:
        outcomes = run.follow(report, echo, advance)
    return int(bool(run.errors) or any(outcome.state == "failed" for outcome in outcomes))
