"""Makes a search count each video once, however many files hold its features."""

import hashlib
import json
import logging
import os
import re
import sys
from dataclasses import replace

from rvit_deploy.batch import Found
from rvit_deploy.grounding import Similarity
from rvit_deploy.utils import SEARCHABLE_SUFFIXES
from rvit_deploy.video import has_changed, is_url, recorded_path, source_name

logger = logging.getLogger(__name__)


def named(found: Found, similarities: list[Similarity]) -> list[Similarity]:
    """Replace a placeholder video name, such as <frames>, with the name of the feature file."""
    name = similarities[0].video
    if found.name.suffix.lower() in SEARCHABLE_SUFFIXES and re.fullmatch("(<.*>)?", name):
        return [replace(each, video=source_name(found.source)) for each in similarities]
    return similarities


class Seen:
    """Detects a video that has already been searched: through a link, in a copy or in another format."""

    def __init__(self) -> None:
        self._files: set[bytes] = set()
        self._formats: dict[bytes, str] = {}
        self._repeated: list[str] = []
        self._changed: list[str] = []

    def is_new(self, found: Found, video: Similarity) -> bool:
        if not self._add(found, video):
            self._repeated.append(found.source)
            return False
        if has_changed(video.metadata.get("source_file"), beside=_without_suffix(found)):
            self._changed.append(found.source)
        return True

    def report(self) -> None:
        if self._repeated:
            logger.info(
                "Passed over %d files whose video had been searched, such as %s.",
                len(self._repeated),
                source_name(self._repeated[0]),
            )
        if self._changed:
            logger.warning(
                "The videos of %d feature files, such as %s, have changed since they were encoded, so their "
                "moments may be wrong. Run encode again.",
                len(self._changed),
                source_name(self._changed[0]),
            )

    def _add(self, found: Found, video: Similarity) -> bool:
        metadata, settings = video.metadata, video.metadata["settings"]
        view = [
            settings.get("region"),
            settings.get("fit"),
            settings.get("video_stream") or 0,
            metadata.get("start_utc"),
            round(float(video.times_seconds[0]), 3),
            round(video.end_seconds, 3),
        ]
        path, before = recorded_path(metadata.get("source_file")), len(self._files)
        if path:
            self._files.add(_digest(metadata["source_file"] | {"path": os.path.realpath(path)}, view))
            return len(self._files) > before
        self._files.add(_digest(os.path.realpath(found.source)))
        # A URL has lost its query, so two videos may share it. With no name, files must lie side by side.
        key = _digest(video.video if is_url(video.video) else _without_suffix(found), view)
        suffix = sys.intern(found.name.suffix.lower())
        return len(self._files) > before and self._formats.setdefault(key, suffix) == suffix


def _without_suffix(found: Found) -> str:
    """The path without a feature file's suffix, which is where a video beside it would be."""
    searchable = found.name.suffix.lower() in SEARCHABLE_SUFFIXES
    return found.source.removesuffix(found.name.suffix) if searchable else found.source


def _digest(*values: object) -> bytes:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=16).digest()
