"""The free rival of any P-encoder: encode fewer frames, and interpolate between them."""

import math

import numpy as np

from rvit_deploy.arrays import Floats
from rvit_deploy.validation import check_count


def passes_for(cost: float, frames: int) -> int:
    """The full passes that `cost` buys, rounded in the rival's favour, and at least one for each end."""
    return min(frames, max(2, math.ceil(cost * frames - 1e-9)))


def interpolate(full_features: Floats, passes: int) -> Floats:
    """`[T, D]` unit rows, made from only `passes` evenly spaced rows, the first and last among them."""
    frames = len(full_features)
    passes = min(check_count("passes", passes), frames)
    known = np.rint(np.linspace(0, frames - 1, passes)).astype(np.intp)
    place = np.interp(np.arange(frames), known, np.arange(passes))
    before, after = known[np.floor(place).astype(np.intp)], known[np.ceil(place).astype(np.intp)]
    share = (place % 1).astype(np.float32)[:, None]
    rows = (1 - share) * full_features[before] + share * full_features[after]
    unit: Floats = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return unit
