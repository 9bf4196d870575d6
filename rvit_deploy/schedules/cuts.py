"""Finds cuts from pixels. The constants were fitted on the tuning clips of docs/measurements.md."""

import math

import numpy as np

from rvit_deploy.schedules.appearance import NOISE_VARIANCE, Appearance
from rvit_deploy.utils import Array, Floats

# No pair of frames from two different tuning clips scores under 0.36. Without colour there is less to
# differ in, so the score that makes a cut falls with the colourfulness.
_COLOURFULNESS, _CUT_SCORES = (0, 0.06), (0.17, 0.32)
# Two blank pictures have nothing to differ in but their level.
_BLANK_SPREAD, _BLANK_STEP = 4, 48
# A new slide has the palette and layout of the last, and is told by the stillness before it.
_STILL, _JUMP = 0.002, 0.2
_STILL_SECONDS = 1
# Beside a speaker's inset, this share of the cells is still. Then most of those with any detail change.
_STILL_CELLS, _CHANGED_CELLS = 0.7, 0.6
_BLACK_LEVEL, _SPREAD = 24, 2
# Of a thumbnail. The bars may carry a logo or subtitles, and the picture may have some of their colour.
_LEAST_BARS, _LEAST_PICTURE, _LEAST_LINES = 0.1, 0.1, 8
_PLAIN_BARS, _FILLED_PICTURE = 0.8, 0.95


class CutFinder:
    """Takes one video's frames, in order."""

    def __init__(self, fps: float) -> None:
        self._least_still_steps = max(2, math.ceil(_STILL_SECONDS * fps))
        self._still_steps = 0
        self._still_steps_of_cells: Array = np.zeros(1, int)
        self._before: Appearance | None = None

    def follows_cut(self, frame: Appearance) -> bool:
        before, self._before = self._before, frame
        if before is None:
            return True
        change = _change(before.detail, frame.detail)
        jumps = change > _JUMP and self._still_steps >= self._least_still_steps
        self._still_steps = self._still_steps + 1 if change < _STILL else 0
        return self._jumps_beside_an_inset(before.detail, frame.detail) or jumps or is_cut(before, frame)

    def _jumps_beside_an_inset(self, before: Array, after: Array) -> bool:
        changed = _has_detail(after - before)
        still = self._still_steps_of_cells >= self._least_still_steps
        self._still_steps_of_cells = np.where(changed, 0, self._still_steps_of_cells + 1)
        if still.mean() < _STILL_CELLS or not (marked := still & _has_detail(before)).any():
            return False
        return changed[marked].mean() > _CHANGED_CELLS and _change(before[marked], after[marked]) > _JUMP


def is_cut(before: Appearance, after: Appearance) -> bool:
    """A pan keeps the palette, and a change of light keeps the layout. A cut keeps nothing."""
    # Bars are the same on both sides of a cut, and would outweigh the picture between them.
    if picture := find_picture(before.thumbnail, after.thumbnail):
        before, after = before.within(*picture), after.within(*picture)
    greys = [each.thumbnail.mean(0) for each in (before, after)]
    if max(map(np.std, greys)) < _BLANK_SPREAD and abs(greys[0].mean() - greys[1].mean()) > _BLANK_STEP:
        return True
    summary, layout, palette = (
        float(np.square(getattr(after, name) - getattr(before, name)).sum())
        for name in ("summary", "layout", "palette")
    )
    least = np.interp(max(before.colourfulness, after.colourfulness), _COLOURFULNESS, _CUT_SCORES)
    return bool((summary**0.6 * (layout + 0.05) ** 0.5 * palette) ** (1 / 2.1) > least)


def _has_detail(cells: Array) -> Array:
    above_noise: Array = np.square(cells).mean(1) > NOISE_VARIANCE
    return above_noise


def _change(before: Array, after: Array) -> float:
    """0 for the same detail under any exposure, and about 1 for unrelated detail."""
    # With the exposure taken out, each has unit length, or less where it is mostly noise.
    pair = [each / np.sqrt(np.square(each).sum() + NOISE_VARIANCE * each.size) for each in (before, after)]
    return float(np.square(pair[1] - pair[0]).sum()) / 2


def find_picture(before: Floats, after: Floats) -> tuple[slice, slice] | None:
    """The picture's rows and columns in two `[3, side, side]` thumbnails, or None if they have no bars."""
    both = np.concatenate([before, after])
    if picture := _on_plain_ground(both):
        return picture
    # A dark picture fills no rectangle, but black bars of one width at both ends still give it away.
    rows, columns = _between_black_bars(both, (0, 2)), _between_black_bars(both, (0, 1))
    return (rows or slice(None), columns or slice(None)) if rows or columns else None


def _on_plain_ground(planes: Array) -> tuple[slice, slice] | None:
    """A rectangle anywhere, with the colour of a corner all around it."""
    colours = [planes[:, y, x, None, None] for y in (0, -1) for x in (0, -1)]
    if not (colours := [each for each in colours if abs(each[:3] - each[3:]).max() < _SPREAD]):
        return None
    shown = min((abs(planes - each).max(0) >= _SPREAD for each in colours), key=np.count_nonzero)
    if not _LEAST_PICTURE < shown.mean() < 1 - _LEAST_BARS:
        return None
    rows, columns = _fullest_run(shown.mean(1)), _fullest_run(shown.mean(0))
    inside = shown[rows, columns]
    if (
        min(inside.shape) < _LEAST_LINES
        or inside.mean() < _FILLED_PICTURE
        or shown.sum() - inside.sum() >= (1 - _PLAIN_BARS) * (shown.size - inside.size)
    ):
        return None
    return _without_edges(rows, len(shown)), _without_edges(columns, len(shown))


def _fullest_run(shares: Array) -> slice:
    """The longest run of lines that show nearly as much as any."""
    edges = np.flatnonzero(np.diff(shares > 0.8 * shares.max(), prepend=False, append=False))
    first, after = max(edges.reshape(-1, 2).tolist(), key=lambda run: run[1] - run[0])
    return slice(first, after)


def _between_black_bars(planes: Array, across: tuple[int, int]) -> slice | None:
    """None unless there is a bar at both ends, and a quarter of the picture between them."""
    is_bar = (planes.max(across) < _BLACK_LEVEL) & (np.ptp(planes, across) < _SPREAD)
    width, lines = min(int(is_bar.argmin()), int(is_bar[::-1].argmin())), len(is_bar)
    return _without_edges(slice(width, lines - width), lines) if 0 < width < 3 * lines // 8 else None


def _without_edges(picture: slice, lines: int) -> slice:
    """The line after a bar is partly bar."""
    return slice(picture.start + (picture.start > 0), picture.stop - (picture.stop < lines))
