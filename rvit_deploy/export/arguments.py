"""Checks export's precisions and destination. It imports no torch, so that a bad value fails quickly."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from rvit_deploy.backends import is_build_output
from rvit_deploy.bundle import DEFAULT_FOLDER, MANIFEST
from rvit_deploy.errors import OptionError, OutputError
from rvit_deploy.utils import check_choice, check_writable, logger

PRECISIONS = ("fp32", "fp16", "int8")


def check_precisions(precisions: Iterable[str]) -> tuple[str, ...]:
    """The precisions to write, which always include FP32."""
    asked = [precisions] if isinstance(precisions, str) else list(precisions)
    if not asked:
        raise OptionError(f"No precision was given. Choose from: {', '.join(PRECISIONS)}.")
    for precision in asked:
        check_choice("precision", precision, PRECISIONS)
    if "fp32" not in asked:
        logger.info("The FP32 graphs are written too: the others are made from them.")
    return tuple(precision for precision in PRECISIONS if precision in ("fp32", *asked))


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
