"""Compares queries with feature files a piece at a time, and with each video only once."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from rvit_deploy.features import Features, Query
from rvit_deploy.folders import SEARCHABLE_SUFFIXES, Found
from rvit_deploy.grounding.moments import Similarity, compare
from rvit_deploy.video.sources import is_url


def compare_pieces(pieces: Iterable[Features], queries: Sequence[Query]) -> list[Similarity]:
    """One video's similarity to each query. Of a row it keeps the time, and a number for each query."""
    times, cosines = bytearray(), [bytearray() for _ in queries]
    first: list[Similarity] = []
    for piece in pieces:
        latest = [compare(piece, query) for query in queries]
        first = first or latest
        times += piece.times_seconds.tobytes()
        for kept, similarity in zip(cosines, latest, strict=True):
            kept += similarity.cosines.tobytes()
    # A duration counts from the first row. Without one, the video ends a step after its last.
    end = (first if "duration_seconds" in first[0].metadata else latest)[0].end_seconds
    return [
        replace(
            each, times_seconds=np.frombuffer(times), cosines=np.frombuffer(kept, np.float32), end_seconds=end
        )
        for each, kept in zip(first, cosines, strict=True)
    ]


def without_twins(found: list[Found]) -> list[Found]:
    """Each file once, and no video whose feature file lies beside it and is searched too."""
    by_path = {os.path.abspath(each.source): each for each in found}  # noqa: PTH100 (it folds `..`)
    return [
        each
        for path, each in by_path.items()
        if not any(path + suffix in by_path for suffix in SEARCHABLE_SUFFIXES)
    ]


class Seen:
    """Tells a video that has already been searched in another format, wherever that file lay."""

    def __init__(self) -> None:
        self._formats: dict[bytes, str] = {}

    def is_new(self, found: Found, video: Similarity) -> bool:
        source, settings = video.metadata.get("source_file"), video.metadata["settings"]
        if not source:  # a name such as <frames> tells nothing, so then the files must lie side by side
            source = video.video if is_url(video.video) else os.path.splitext(found.source)[0]  # noqa: PTH122
        view = [settings.get("region"), settings.get("video_stream") or 0, video.metadata.get("start_utc")]
        span = [round(float(video.times_seconds[0]), 3), round(video.end_seconds, 3)]
        key = hashlib.blake2b(json.dumps([source, view, span]).encode(), digest_size=16).digest()
        suffix = sys.intern(found.name.suffix.lower())
        return self._formats.setdefault(key, suffix) == suffix
