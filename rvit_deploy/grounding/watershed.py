"""The paper's watershed: smooth the scores, set a threshold, and take the runs that reach it."""

import numpy as np

from rvit_deploy.grounding.presets import Preset
from rvit_deploy.grounding.smoothing import Scores, moving_average
from rvit_deploy.utils import Array, Indices

# Equal pictures give cosines that differ by about this much, which must not split a run.
_ROUNDING = 1e-6


def smooth(scores: Array, window: int, breaks: Indices) -> Scores:
    """As in the paper, a video that is no longer than the window is left as it is."""
    return scores.astype(np.float64) if len(scores) <= window else moving_average(scores, window // 2, breaks)


def threshold(scores: Scores, preset: Preset) -> float:
    if preset.rule == "range":
        return float(scores.min() + preset.level * np.ptp(scores))
    # A share of a negative mean can lie above every score.
    return float(min(preset.level * scores.mean(), scores.max()))


def runs(scores: Scores, level: float, breaks: Indices) -> tuple[Indices, Indices, Scores]:
    """The first row, last row and highest score of each run at or above `level`. A break ends a run."""
    above = scores >= level - _ROUNDING
    joined = above[:-1] & above[1:]
    joined[breaks - 1] = False
    first = np.flatnonzero(above & ~np.append(False, joined))
    last = np.flatnonzero(above & ~np.append(joined, False))
    # What lies between two runs is lower than both, so it does not affect the maximum.
    return first, last, np.maximum.reduceat(scores, first)
