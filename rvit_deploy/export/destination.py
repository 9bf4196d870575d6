"""Where a bundle goes, and whether it may replace what is there."""

import json
import re
from pathlib import Path

from rvit_deploy.backends import is_build_output
from rvit_deploy.bundle import DEFAULT_FOLDER, MANIFEST
from rvit_deploy.errors import OutputError
from rvit_deploy.utils import check_writable


def default_destination(backbone: str) -> Path:
    """`L/14` goes to engines/l14, and `facebook/dinov2-small` to engines/dinov2-small."""
    name = backbone.replace("/", "") if re.fullmatch(r"\w/\d+", backbone) else Path(backbone).resolve().name
    return DEFAULT_FOLDER / re.sub(r"[^\w.]+", "-", name.lower()).strip("-.")


def check_destination(path: Path) -> None:
    """Raise unless the folder is new, empty, or only a bundle and its plans: export replaces all of it."""
    check_writable(path.resolve().parent)
    if not path.exists():
        return
    if not path.is_dir():
        raise OutputError(f"Cannot write the bundle {path}: it is a file. Choose another -o.")
    if Path.cwd().is_relative_to(path.resolve()):
        raise OutputError(f"Cannot write the bundle {path}: it is the working folder. Choose another -o.")
    try:
        ours = {MANIFEST, *json.loads((path / MANIFEST).read_bytes())["files"].keys()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        ours = set()
    try:
        others = sorted(file.name for file in path.iterdir() if file.name not in ours)
    except OSError as error:
        raise OutputError(f"Cannot write the bundle {path}: {error.strerror}.") from error
    # Without a manifest, the plans are an engine cache's, and may be of any bundle.
    if others := [name for name in others if not (ours and is_build_output(name))]:
        raise OutputError(
            f"Cannot write the bundle {path}: it holds {others[0]}, which would be lost. "
            "Remove the folder, or choose another -o."
        )
