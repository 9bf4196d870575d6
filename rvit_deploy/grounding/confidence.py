"""From evidence to a confidence between 0 and 1. docs/guide/04-search.md says what each level means."""

from collections.abc import Iterable
from numbers import Real

import numpy as np

from rvit_deploy.errors import OptionError
from rvit_deploy.features.results import Query
from rvit_deploy.utils.arrays import Array

WEAK = 0.5  # a hit under this is marked
_SLOPE = 2


def confidence_of(evidence: Array | float) -> Array:
    """`evidence` is a match that is averaged over time, as in `shots.py`."""
    confidence: Array = np.exp(-np.logaddexp(0, -_SLOPE * evidence))
    return confidence


def check_min_confidence(value: object, queries: Iterable[Query]) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise OptionError(
            f"min_confidence cannot be {value!r}.", "Give a number from 0 to 1.", option="min_confidence"
        )
    if not all(query.calibration for query in queries):
        raise OptionError(
            "This query has no confidence, since it is a bare vector or its bundle has no calibration.",
            "Export the bundle again, which keeps its features valid, or do without {option}.",
            option="min_confidence",
        )
    return float(value)
