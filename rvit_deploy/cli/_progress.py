"""A progress bar that counts seconds of video."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from rvit_deploy.encoder import Progress

_KNOWN = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
_UNKNOWN = "{desc}: {n:.0f} s [{elapsed}]"


@contextmanager
def video_progress(name: str) -> Iterator[Progress]:
    """Drawn on a terminal only."""
    with tqdm(desc=name, bar_format=_UNKNOWN, leave=False, disable=None) as bar:

        def report(seconds: float, expected: float | None) -> None:
            if expected and not bar.disable:
                bar.total, bar.bar_format = max(expected, seconds), _KNOWN
            bar.update(seconds - bar.n)

        yield report
