"""From evidence to a confidence between 0 and 1. docs/search.md says what each level means."""

from collections.abc import Iterable

import numpy as np

from rvit_deploy.errors import OptionError
from rvit_deploy.features import Query
from rvit_deploy.utils import Array, check_number

WEAK = 0.5  # a hit under this is marked
_SLOPE = 2


def confidence_of(evidence: Array | float) -> Array:
    """`evidence` is a match that is averaged over time, as in `shots.py`."""
    confidence: Array = np.exp(-np.logaddexp(0, -_SLOPE * evidence))
    return confidence


def check_min_confidence(value: object, queries: Iterable[Query]) -> float:
    least = check_number("min_confidence", value, 0, 1)
    if not all(query.calibration for query in queries):
        raise OptionError(
            "This query has no confidence, since it is a bare vector or its bundle has no calibration.",
            "Export the bundle again, which keeps its features valid, or do without {option}.",
            option="min_confidence",
        )
    return least
