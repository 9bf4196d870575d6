"""What it takes to find a local source again, and to tell that it has not changed."""

import os
from pathlib import Path
from typing import Any

from rvit_deploy.video import Source


def describe_source_file(source: Source) -> dict[str, Any] | None:
    """None unless `source` is the path of a regular file."""
    if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):  # noqa: PTH113 (never raises)
        return None
    try:
        path = Path(source).absolute()
        status = path.stat()
    except OSError:  # it has just gone, as opening it will report
        return None
    return {"path": str(path), "size_bytes": status.st_size, "modified_ns": status.st_mtime_ns}


def is_same_file(recorded: object, source: Source) -> bool:
    """Whether an earlier `describe_source_file` was of this file as it is now, by whichever path."""
    now = describe_source_file(source)
    if not (now and isinstance(recorded, dict) and isinstance(path := recorded.get("path"), str)):
        return False
    same_place = path == now["path"] or os.path.realpath(path) == os.path.realpath(now["path"])
    return same_place and recorded | {"path": now["path"]} == now
