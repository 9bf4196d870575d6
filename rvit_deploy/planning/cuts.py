"""Finds cuts from pixels. The constants were fitted on the tuning clips of docs/fidelity.md."""

import math

import numpy as np

from rvit_deploy.arrays import Array
from rvit_deploy.planning.appearance import NOISE_VARIANCE, Appearance

# No pair of frames from two different tuning clips scores under 0.36. Without colour there is less to
# differ in, so the score that makes a cut falls with the colourfulness.
_COLOURFULNESS, _CUT_SCORES = (0, 0.06), (0.17, 0.32)
_BAR_LEVEL, _BAR_SPREAD = 24, 2
# A new slide has the palette and layout of the last, and is told by the stillness before it.
_STILL, _JUMP = 0.002, 0.2
_STILL_SECONDS = 1


class CutFinder:
    """Takes one video's frames, in order."""

    def __init__(self, fps: float) -> None:
        self._least_still_steps = max(2, math.ceil(_STILL_SECONDS * fps))
        self._still_steps = 0
        self._before: Appearance | None = None

    def follows_cut(self, frame: Appearance) -> bool:
        before, self._before = self._before, frame
        if before is None:
            return True
        change = float(np.square(_pattern(frame) - _pattern(before)).sum()) / 2
        jumps = change > _JUMP and self._still_steps >= self._least_still_steps
        self._still_steps = self._still_steps + 1 if change < _STILL else 0
        return jumps or is_cut(before, frame)


def is_cut(before: Appearance, after: Appearance) -> bool:
    """A pan keeps the palette, and a change of light keeps the layout. A cut keeps nothing."""
    # Black bars are the same on both sides of a cut, and would outweigh the picture between them.
    both = np.concatenate([before.thumbnail, after.thumbnail])
    rows, columns = _between_bars(both, (0, 2)), _between_bars(both, (0, 1))
    if (rows, columns) != (None, None):
        before, after = (each.within(rows or slice(None), columns or slice(None)) for each in (before, after))
    summary, layout, palette = (
        float(np.square(getattr(after, name) - getattr(before, name)).sum())
        for name in ("summary", "layout", "palette")
    )
    least = np.interp(max(before.colourfulness, after.colourfulness), _COLOURFULNESS, _CUT_SCORES)
    return bool((summary**0.6 * (layout + 0.05) ** 0.5 * palette) ** (1 / 2.1) > least)


def _between_bars(planes: Array, across: tuple[int, int]) -> slice | None:
    """None unless there is a bar at both ends, and a quarter of the picture between them."""
    is_bar = (planes.max(across) < _BAR_LEVEL) & (np.ptp(planes, across) < _BAR_SPREAD)
    width = min(int(is_bar.argmin()), int(is_bar[::-1].argmin()))
    # The line after a bar is partly bar.
    return slice(width + 1, -width - 1) if 0 < width < 3 * len(is_bar) // 8 else None


def _pattern(frame: Appearance) -> Array:
    """The detail with the exposure taken out: of unit length, or shorter where it is mostly noise."""
    energy = np.square(frame.detail).sum() + NOISE_VARIANCE * frame.detail.size
    pattern: Array = frame.detail / np.sqrt(energy)
    return pattern
