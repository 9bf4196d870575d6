"""Finds the videos and feature files that a command's arguments name, and names their outputs."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TypeAlias
from unicodedata import normalize

from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.utils import (
    ARRAY_SUFFIX,
    FEATURES_SUFFIX,
    SEARCHABLE_SUFFIXES,
    VIDEO_SUFFIXES,
    ignores_case,
    logger,
)
from rvit_deploy.video import is_camera, is_url, source_name, url_file_name

STANDARD_INPUT = "-"
_SUFFIXES_NAMED = 12
_NAME_BYTES = 255
# The previews, recycle bins and snapshots of NAS systems, Windows, macOS and editors. Most others are hidden.
_HOUSEKEEPING = re.compile(
    r"@(eaDir|Recycle|Recently-Snapshot|sharebin|sharesnap|tmp|Transcode|thumbs?|__thumb|Syno\w+)"
    r"|#(recycle|snapshot)|~snapshot|\$Recycle\.Bin|Recycler|Recycled|System Volume Information"
    r"|Network Trash Folder|Temporary Items|lost\+found|__MACOSX|found\.\d{3}",
    re.IGNORECASE,
)

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_OnError: TypeAlias = Callable[[VideoError], object]


@dataclass(frozen=True, slots=True)
class Found:
    source: str
    name: PurePosixPath  # below the folder that was named, or the file's own name


def find_files(
    arguments: Paths, suffixes: Collection[str] = VIDEO_SUFFIXES, *, unlisted: _OnError | None = None
) -> list[Found]:
    """Each argument, with a folder replaced by its files that have one of `suffixes`.

    A subfolder that cannot be listed is an error, which goes to `unlisted` if that is given.
    """
    found = []
    for argument in map(os.fsdecode, [arguments] if isinstance(arguments, str | os.PathLike) else arguments):
        if argument == STANDARD_INPUT:
            found.append(Found(argument, PurePosixPath("stdin")))
        elif is_url(argument):
            found.append(Found(argument, PurePosixPath(url_file_name(argument).replace("\0", ""))))
        elif os.path.isdir(argument):  # noqa: PTH112 (never raises)
            found += _in_folder(Path(argument), suffixes, unlisted)
        else:
            found.append(Found(argument, PurePosixPath(Path(argument).name)))
    return found


def name_urls_apart(sources: list[Found]) -> list[Found]:
    """URLs may end alike. Name those by all that can be shown of them, and then by number."""
    alike: dict[PurePosixPath, list[str]] = {}
    for each in dict.fromkeys(sources):
        alike.setdefault(each.name, []).append(each.source)

    def renamed(each: Found) -> Found:
        if len(alike[each.name]) == 1 or not is_url(each.source):
            return each
        address = source_name(each.source)
        words = re.findall(r"\w[\w.]*", address.rpartition("://")[2]) or ["video"]
        channels = [other for other in alike[each.name] if source_name(other) == address]
        number = f"#{channels.index(each.source) + 1}" if len(channels) > 1 else ""
        return Found(each.source, PurePosixPath("-".join(words) + number))

    return [renamed(each) for each in sources]


def reads_once(source: str) -> bool:
    """Whether the source is a pipe or a camera, which cannot be read a second time."""
    with suppress(OSError):  # a long URL is no path, and opening a bad path reports the cause
        return source == STANDARD_INPUT or is_camera(source) or Path(source).is_fifo()
    return False


def holds_videos(folder: Path) -> bool:
    """Whether a folder is in use, unlike the place of a disk that is not mounted."""
    with suppress(VideoError):
        files = (path for path in _walk(folder, set(), bool) if not path.name.startswith("."))
        return any(
            path.suffix.lower() in VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES and path.exists() for path in files
        )
    return False


def output_paths(
    videos: Iterable[Found], folder: Path, suffix: str = FEATURES_SUFFIX, spare_bytes: int = 0
) -> dict[Path, str]:
    """The source of each file to write. Two sources may not share one; the same source twice counts once.

    A name is shortened if it would be too long with `spare_bytes` more.
    """
    sources: dict[Path, str] = {}
    real_folder, folds = cache(os.path.realpath), cache(lambda: ignores_case(folder))
    places: dict[str, str] = {}  # the source of each file on the disk, however its path is spelled
    spellings: dict[str, str] = {}
    for video in videos:
        # The programs that read plain arrays ask for `talk.npy`, by the video's name in their annotations.
        name = video.name.parent / video.name.stem if suffix == ARRAY_SUFFIX else video.name
        path = folder / name.parent / f"{_fitted(name.name, _NAME_BYTES - len(suffix) - spare_bytes)}{suffix}"
        place = f"{real_folder(path.parent)}/{path.name}"
        alike = spellings.setdefault(normalize("NFC", place).casefold(), place)
        if alike != place and folds():
            place = alike
        if (earlier := places.get(place)) is None:
            places[place] = sources[path] = video.source
        elif earlier != video.source and os.path.realpath(earlier) != os.path.realpath(video.source):
            apart = suffix != ARRAY_SUFFIX and sources.get(path) == earlier and not is_url(video.source)
            rename = "Name one, as NAME=URL" if is_url(video.source) else "Rename one"
            raise OptionError(
                f"{source_name(earlier)} and {source_name(video.source)} would both be written to {path}. "
                f"{'Name the folder that holds both' if apart else rename}, "
                "or encode them into different folders."
            )
    return sources


def _fitted(name: str, most_bytes: int) -> str:
    if len(whole := os.fsencode(name)) <= most_bytes:
        return name
    mark = f"~{hashlib.sha256(whole).hexdigest()[:12]}"
    return whole[: most_bytes - len(mark)].decode(errors="ignore") + mark


def _in_folder(folder: Path, suffixes: Collection[str], unlisted: _OnError | None) -> list[Found]:
    found, hidden, others = list[Found](), list[str](), list[str]()
    for path in _walk(folder, set(), unlisted):
        wanted = path.suffix.lower() in suffixes or (".gif" in suffixes and _is_animated(path))
        if path.name.startswith("."):
            if wanted and not path.name.startswith("._"):  # macOS keeps a file's attributes under that name
                hidden.append(str(path))
        elif wanted:
            found.append(Found(str(path), PurePosixPath(path.relative_to(folder).as_posix())))
        elif path.suffix not in {*SEARCHABLE_SUFFIXES, ARRAY_SUFFIX}:
            others.append(str(path))
    if not found:
        examples = ".mp4, .npz or .parquet" if FEATURES_SUFFIX in suffixes else ".mp4"
        raise VideoError(f"{folder} holds no file with a suffix such as {examples}. Name each file itself.")
    if others:
        counts = Counter(Path(path).suffix.lower() or "with none" for path in others).most_common()
        listed = [f"{count} {suffix}" for suffix, count in counts[:_SUFFIXES_NAMED]]
        kinds = ", ".join(listed + ["..."] * (len(counts) > _SUFFIXES_NAMED))
        _pass_over(f"{len(others)} of the files in {folder} with no video suffix ({kinds})")
    if hidden:
        _pass_over(f"{len(hidden)} hidden files, such as {hidden[0]}")
    return found


def _pass_over(files: str) -> None:
    logger.warning("Passed over %s. To read one, name it itself.", files)


def _is_animated(path: Path) -> bool:
    """Whether this is a WebP or AVIF that moves. Most are stills, so their suffixes are not a video's."""
    if path.suffix.lower() in (".webp", ".avif"):
        with suppress(OSError), path.open("rb") as file:
            head = file.read(64).ljust(64, b"\0")
            if head[8:16] == b"WEBPVP8X":
                return bool(head[20] & 2)
            return head[4:8] == b"ftyp" and b"avis" in head
    return False


def _walk(folder: Path, above: set[Path], unlisted: _OnError | None) -> Iterator[Path]:
    """Yield files in name order. It follows symlinks, but skips their cycles, hidden folders and bins."""
    real = folder.resolve()
    if real in above:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, _kind(entry)) for entry in listing)
    except OSError as error:
        failure = VideoError(f"Cannot list {folder}: {error.strerror}.")
        if not (above and unlisted):
            raise failure from error
        unlisted(failure)
        return
    for name, kind in entries:
        if kind == "file":
            yield folder / name
        elif name.startswith(".") or _HOUSEKEEPING.fullmatch(name):
            continue
        elif kind == "folder":
            yield from _walk(folder / name, above | {real}, unlisted)
        else:
            _pass_over(f"{folder / name}, a pipe or a device")


def _kind(entry: os.DirEntry[str]) -> str:
    with suppress(OSError):  # a broken link counts as a file, so that opening it reports the cause
        if entry.is_dir():
            return "folder"
        if not entry.is_file() and entry.stat():
            return "other"
    return "file"
