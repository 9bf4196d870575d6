"""Gathers a stream's parts into segments of a fixed length, and gives each a file name of its own."""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from rvit_deploy.errors import RvitError
from rvit_deploy.features import Features
from rvit_deploy.utils import Array


def segment_paths(path: Path) -> Iterator[Path]:
    """`live.npz` gives `live.<time of the run>-<random>.000000.npz` and so on, which no other run shares."""
    run = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"
    return (path.with_name(f"{path.stem}.{run}.{number:06}{path.suffix}") for number in count())


def into_segments(parts: Iterable[Features | None], seconds: float) -> Iterator[Features]:
    """Regroup parts into segments of `seconds`, each yielded as soon as it is complete.

    An outage (None), an error or the end of the stream ends a segment early.
    """
    held: list[Features] = []

    def release() -> Iterator[Features]:
        if held:
            yield Features.concatenate(held)
            held.clear()

    try:
        for part in parts:
            if part is None:
                yield from release()
                continue
            for piece in _split(part, _numbers(part, seconds)):
                number = _numbers(piece, seconds)[0]
                if held and _numbers(held[0], seconds)[0] != number:
                    yield from release()
                held.append(piece)
                if _numbers(piece, seconds, later=1 / piece.fps)[-1] != number:
                    yield from release()
    except RvitError:
        yield from release()
        raise
    yield from release()


def _numbers(part: Features, seconds: float, later: float = 0) -> Array:
    """The segment number of each row, or of the time `later` seconds after it."""
    start: float = part.metadata["settings"]["start"]
    return np.floor((part.times_seconds + later - start) / seconds + 1e-6)


def _split(part: Features, numbers: Array) -> Iterator[Features]:
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(part)]
    for first, after in pairwise(edges):
        times = part.times_seconds[first:after]
        end = part.end_seconds if after == len(part) else times[-1] + 1 / part.fps
        metadata = part.metadata | {"duration_seconds": float(end - times[0])}
        if first and "live" in metadata:  # counted once, with the first piece
            metadata["live"] = dict.fromkeys(part.metadata["live"], 0)
        rows = slice(first, after)
        yield Features(
            features=part.features[rows], times_seconds=times, kinds=part.kinds[rows], metadata=metadata
        )
