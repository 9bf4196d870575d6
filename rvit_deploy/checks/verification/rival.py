"""The baseline for any P-encoder: encode fewer frames, and interpolate between them."""

import math

import numpy as np

from rvit_deploy.utils import Floats, check_count

_ROWS_AT_ONCE = 1024


def passes_for(cost: float, frames: int) -> int:
    """The number of full passes that `cost` pays for, rounded up, and at least one for each end."""
    return min(frames, max(2, math.ceil(cost * frames - 1e-9)))


def interpolate(full_features: Floats, passes: int) -> Floats:
    """`[T, D]` unit rows, made from only `passes` evenly spaced rows, the first and last among them."""
    frames = len(full_features)
    passes = min(check_count("passes", passes), frames)
    known = np.rint(np.linspace(0, frames - 1, passes)).astype(np.intp)
    place = np.interp(np.arange(frames), known, np.arange(passes))
    before, after = known[np.floor(place).astype(np.intp)], known[np.ceil(place).astype(np.intp)]
    share = (place % 1).astype(np.float32)[:, None]
    unit: Floats = np.empty(full_features.shape, np.result_type(full_features, share))
    for start in range(0, frames, _ROWS_AT_ONCE):  # so that a long video's features are copied only once
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = (1 - share[part]) * full_features[before[part]] + share[part] * full_features[after[part]]
        unit[part] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return unit
