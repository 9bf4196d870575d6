"""Chooses the passes for a window of frames that give the least expected error within an allowance.

Give a full pass a price, in units of error. The plan with the least error + price x cost is then a shortest
path from I-frame to I-frame. It is found for a ladder of prices at once, and the lowest price whose plan can
be afforded wins.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rvit_deploy.utils.arrays import Array

# A full pass must save at least the first price, so a still video leaves its budget unspent. At the last,
# only the forced passes are left.
_PRICES = np.append(np.geomspace(0.01, 3, 40), 1e4)
# While the video goes on, whatever is wrong in the window's last frame stays wrong for a while.
_LINGERING = 3
# Of two plans that are nearly as good, the one whose I-frames come later leaves less to pay afterwards.
_PATIENCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Window:
    """Frame 0 is the latest I-frame, and is paid for. The others are undecided."""

    indices: Array  # each frame's number in the video
    distances: Array
    coverages: Array
    cuts: Array  # whether a cut comes before each frame
    ends_video: bool

    def p_gain(self, i_frames: Array | int, frames: Array | int) -> Array:
        """The share of its error that a P pass is expected to save a frame."""
        gain: Array = 0.7 * self.coverages[i_frames, frames] ** 3
        return gain

    def blend(self, before: Array | int, frames: Array | int, after: int) -> Array:
        """Where each frame lies on the line from `before` to `after`. It is 0 where nothing may blend."""
        if after == len(self.indices) or self.cuts[after]:
            return np.zeros(np.broadcast(before, frames).shape)
        d = self.distances
        along: Array = 0.5 + (d[before, frames] - d[frames, after]) / (2 * d[before, after] + 1e-6)
        return along.clip(0, 1)

    def unaided_error(self, before: Array | int, frames: Array, after: int) -> Array:
        """The expected error of frames with no pass, between I-frames at `before` and `after`."""
        d = self.distances
        if after == len(self.indices):
            error: Array = d[before, frames] * np.where(frames < after - 1 + self.ends_video, 1, _LINGERING)
            return error
        w = self.blend(before, frames, after)
        error = (1 - w) * d[before, frames] + w * d[frames, after] - w * (1 - w) * d[before, after]
        return np.asarray(error.clip(0))


def allocate(window: Window, *, allowance: float, p_cost: float, longest_group: int) -> str:
    """The kind of each frame: I, P or S. Cuts and `longest_group` get their I-frames whatever it costs."""
    end = len(window.indices)  # stands for an I-frame that costs nothing, just after the window
    indices = np.append(window.indices, window.indices[-1] + 1)
    totals, costs = np.zeros((2, end + 1, len(_PRICES)))
    previous = np.zeros(totals.shape, np.intp)
    prices = np.arange(len(_PRICES))
    last_cut = 0
    for after in range(1, end + 1):
        first = max(last_cut, int(np.searchsorted(indices, indices[after] - longest_group)))
        starts, frames = np.arange(first, after)[:, None], np.arange(first + 1, after)
        error = window.unaided_error(starts, frames, after) * (frames > starts)
        profit = (error * window.p_gain(starts, frames))[..., None] - p_cost * _PRICES
        total = totals[first:after] + error.sum(1)[:, None] - profit.clip(0).sum(1)
        best = (total - _PATIENCE * starts).argmin(0)
        previous[after] = first + best
        totals[after] = total[best, prices] + _PRICES * (after < end)
        costs[after] = (
            costs[first + best, prices] + p_cost * (profit > 0).sum(1)[best, prices] + (after < end)
        )
        if after < end and window.cuts[after]:
            last_cut = after

    affordable = np.flatnonzero(costs[end] <= allowance + 1e-9)
    price = affordable[0] if len(affordable) else -1
    i_frames = [end]
    while i_frames[0]:
        i_frames.insert(0, int(previous[i_frames[0], price]))

    # Between two prices the cost can jump by many passes. What is left over goes to the worst frames.
    kinds, errors = _fill_groups(window, i_frames, p_cost * _PRICES[price])
    while errors.max() > _PRICES[0]:
        i_frames = sorted([*i_frames, int(errors.argmax())])
        richer, errors = _fill_groups(window, i_frames, p_cost * _PRICES[price])
        if richer.count("I") - 1 + p_cost * richer.count("P") > allowance + 1e-9:
            break
        kinds = richer
    return kinds


def _fill_groups(window: Window, i_frames: list[int], least_saving: float) -> tuple[str, Array]:
    """Each frame's kind and expected error, given the I-frames and what a P pass must save."""
    kinds, errors = np.full(i_frames[-1], "I"), np.zeros(i_frames[-1])
    for before, after in pairwise(i_frames):
        frames = np.arange(before + 1, after)
        error = window.unaided_error(before, frames, after)
        saving = error * window.p_gain(before, frames)
        kinds[frames] = np.where(saving > least_saving, "P", "S")
        errors[frames] = error - saving * (saving > least_saving)
    return "".join(kinds), errors
