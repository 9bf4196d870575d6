"""The precisions that export writes. It imports no torch, so that a bad value fails quickly."""

import logging
from collections.abc import Iterable

from rvit_deploy.errors import OptionError
from rvit_deploy.utils import check_choice

logger = logging.getLogger(__name__)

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
