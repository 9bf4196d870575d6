"""A moving average that crosses no break."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from rvit_deploy.utils import Array, Indices

Scores: TypeAlias = NDArray[np.float64]

_STRETCH_ROWS = 1 << 16  # at a time, since each takes 64 bytes


def moving_average(scores: Array, reach: int, breaks: Indices, penalty: float = 0) -> Scores:
    """The mean of each row and `reach` on either side, less `penalty` over the root of their number.

    The window shrinks at the ends, and at each row in `breaks`.
    """
    edges, averages = np.concatenate([[0], breaks, [len(scores)]]), np.empty(len(scores))
    for start in range(0, len(scores), _STRETCH_ROWS):
        rows = np.arange(start, min(start + _STRETCH_ROWS, len(scores)))
        part = np.searchsorted(breaks, rows, side="right")
        first, after = np.maximum(rows - reach, edges[part]), np.minimum(rows + reach + 1, edges[part + 1])
        sums = np.concatenate([[0], np.cumsum(scores[first[0] : after[-1]], dtype=np.float64)])
        counts = after - first
        averages[rows] = (sums[after - first[0]] - sums[first - first[0]]) / counts - penalty / np.sqrt(
            counts
        )
    return averages
