"""Records a source file's path, size and modification time, to detect later that it has changed."""

import filecmp
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rvit_deploy.video.options import Source
from rvit_deploy.video.source.urls import is_url, source_name


def describe_source_file(source: Source) -> dict[str, Any] | None:
    """The file's absolute path, size and modification time, or None if it is no regular file."""
    if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):  # noqa: PTH113 (never raises)
        return None
    try:
        path = Path(source).absolute()
        status = path.stat()
    except OSError:  # it has just gone, as opening it will report
        return None
    return {"path": str(path), "size_bytes": status.st_size, "modified_ns": status.st_mtime_ns}


def recorded_path(recorded: object) -> str | None:
    """The path in an earlier `describe_source_file`, which comes from a file and so may be anything."""
    path = recorded.get("path") if isinstance(recorded, dict) else None
    return path if isinstance(path, str) and "\0" not in path else None


def is_same_file(recorded: Any, source: Source) -> bool:
    """Whether an earlier `describe_source_file` was of this file as it is now, by whichever path."""
    now, path = describe_source_file(source), recorded_path(recorded)
    if not (now and path):
        return False
    same_place = path == now["path"] or os.path.realpath(path) == os.path.realpath(now["path"])
    return same_place and bool(recorded | {"path": now["path"]} == now)


def has_changed(recorded: Any, *, beside: str) -> bool:
    """Whether the source video, at `beside` or at its recorded path, has changed since it was encoded."""
    if not (path := recorded_path(recorded)):
        return False
    if copy := describe_source_file(beside):  # copying need not keep the time
        if copy["size_bytes"] != recorded.get("size_bytes"):
            return True
        if os.path.realpath(beside) != os.path.realpath(path):
            return False
    return describe_source_file(path) not in (None, recorded)


def other_video(metadata: dict[str, Any], source: Source) -> str | None:
    """The name of the video that the features came from, if that is not `source` or a copy of it.

    None too if that video has since changed or gone.
    """
    ours, recorded = describe_source_file(source), metadata.get("source_file")
    if not (ours or is_url(source)):
        return None
    if not (path := recorded_path(recorded)):
        name = metadata.get("source", "")
        return source_name(name) if is_url(name) and source_name(name) != source_name(source) else None
    if not is_same_file(recorded, path):
        return None
    with suppress(OSError):
        if ours and (Path(path).samefile(ours["path"]) or filecmp.cmp(path, ours["path"], shallow=False)):
            return None
    return source_name(path)
