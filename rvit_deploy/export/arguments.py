"""Checks export's precisions and destination. It imports no torch, so that a bad value fails quickly."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from rvit_deploy.backends import is_build_output
from rvit_deploy.bundle import DEFAULT_FOLDER, MANIFEST
from rvit_deploy.errors import OptionError, OutputError, mention
from rvit_deploy.utils import check_choice, check_writable, logger

PRECISIONS = ("fp32", "fp16", "int8")


def check_precisions(precisions: Iterable[str]) -> tuple[str, ...]:
    """The precisions to write, from a list or a text with commas. They always include FP32."""
    asked = precisions.lower().replace(" ", "").split(",") if isinstance(precisions, str) else [*precisions]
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
    if path.exists() and (obstacle := _obstacle(path)):
        raise OutputError(f"Cannot write the bundle {path}: {obstacle}. Choose another {mention('output')}.")


def _obstacle(path: Path) -> str | None:
    if not path.is_dir():
        return "it is a file"
    if Path.cwd().is_relative_to(path.resolve()):
        return "it is the working folder"
    try:
        ours = {MANIFEST, *json.loads((path / MANIFEST).read_bytes())["files"].keys()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        ours = set()
    try:
        others = {file.name for file in path.iterdir()} - ours
    except OSError as error:
        return error.strerror
    # Without a manifest, the plans are an engine cache's, and may be of any bundle.
    lost = [name for name in others if not (ours and is_build_output(name))]
    return f"it holds {min(lost)}, which would be lost" if lost else None
