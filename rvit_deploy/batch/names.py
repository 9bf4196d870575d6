"""Pairs the names that a data set gives its videos with the files that hold them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from rvit_deploy.batch.folders import Found
from rvit_deploy.errors import RvitError
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES
from rvit_deploy.video import is_url, source_name

_ACTIVITYNET_PREFIX = "v_"
_KINETICS_TIMES = re.compile(r"_\d{6}_\d{6}$")


def plain_name(name: str) -> str:
    """A video's name without its folder, its suffix and ActivityNet's prefix."""
    stem = _without_suffix(PurePosixPath(_spelling(name)).name)
    while stem.startswith(_ACTIVITYNET_PREFIX):  # a YouTube id may itself begin so
        stem = stem.removeprefix(_ACTIVITYNET_PREFIX)
    return stem


def match_videos(names: Iterable[str], files: Iterable[Found]) -> dict[str, Found]:
    """The video or feature file of each name that has one. A name that fits several is an error."""
    spelled: dict[str, list[str]] = defaultdict(list)
    for name in names:
        spelled[_spelling(name)].append(name)
    fitting: dict[str, list[Found]] = defaultdict(list)
    closest: dict[Found, str] = {}
    for file in files:
        for spelling in dict.fromkeys(_spellings_of(file)):
            if spelling in spelled:
                fitting[spelling].append(file)
                closest.setdefault(file, spelling)
    matches: dict[str, Found] = {}
    for spelling, candidates in fitting.items():
        # Beside "b/a.mp4", "a.mp4" means the other one.
        candidates = [file for file in candidates if closest[file] == spelling] or candidates
        if len(candidates) > 1:
            one, other = (source_name(file.source) for file in candidates[:2])
            raise RvitError(
                f"The video {spelled[spelling][0]!r} could be {one} or {other}. Move one of them away."
            )
        matches |= dict.fromkeys(spelled[spelling], candidates[0])
    return matches


def full_path(file: Found) -> PurePosixPath:
    """The absolute path, without resolving symlinks."""
    if is_url(file.source):
        return file.name
    return PurePosixPath(Path(os.path.abspath(file.source)).as_posix())  # noqa: PTH100 (follows no link)


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _without_suffix(name: str) -> str:
    """Strip a video suffix and no other, since QVHighlights' names hold dots."""
    stem, _, suffix = name.rpartition(".")
    return stem if stem and f".{suffix.lower()}" in VIDEO_SUFFIXES else name


def _spellings_of(file: Found) -> Iterator[str]:
    """The names by which a data set might refer to this file, the most exact first."""
    *folders, name = _spelling(str(full_path(file))).split("/")
    if PurePosixPath(name).suffix.lower() in SEARCHABLE_SUFFIXES:
        name = PurePosixPath(name).stem
    stem = _without_suffix(name)
    exact = [name, stem, _KINETICS_TIMES.sub("", stem)]
    prefixed = [_ACTIVITYNET_PREFIX + each for each in exact]
    for endings in (exact, prefixed + [each.removeprefix(_ACTIVITYNET_PREFIX) for each in exact]):
        for first in range(len(folders) + 1):
            yield from ("/".join([*folders[first:], ending]) for ending in endings)
