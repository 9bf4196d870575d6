"""Finds cuts from pixels. The constants were fitted on the tuning clips of docs/measurements.md."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rvit_deploy.schedules.appearance import (
    NOISE_VARIANCE,
    Appearance,
    Box,
    details_of,
    stretched,
    thumbnails_of,
)
from rvit_deploy.utils import Array, Floats, Pixels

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


class Step(NamedTuple):
    """What a frame and the one before it show, by themselves."""

    thumbnail: Floats  # the later one's
    details: Floats  # of both
    change: float
    changed_cells: Array
    looks_like_cut: bool


class CutFinder:
    """Takes one video's frames, in order."""

    def __init__(self, fps: float) -> None:
        self._least_still_steps = max(2, math.ceil(_STILL_SECONDS * fps))
        self._still_steps = 0
        self._still_steps_of_cells: Array = np.zeros(1, int)
        self._before: Floats | None = None

    def follows_cut(self, pixels: Pixels) -> bool:
        return self.is_cut(self.steps_to(thumbnails_of(pixels[None]))[0])

    def steps_to(self, thumbnails: Floats) -> list[Step]:
        """For the next few frames. Give each to `is_cut`."""
        frames = np.concatenate([thumbnails[:1] if self._before is None else self._before[None], thumbnails])
        details = details_of(frames)
        pairs = [details[at : at + 2] for at in range(len(thumbnails))]
        changed = _has_detail(np.diff(details, axis=0))
        return list(map(Step, thumbnails, pairs, _changes(details), changed, _are_cuts(frames)))

    def is_cut(self, step: Step, rows: int = 1) -> bool:
        """The step is `rows` long."""
        before, self._before = self._before, step.thumbnail
        if before is None:
            return True
        jumps = step.change > _JUMP and self._still_steps >= self._least_still_steps
        self._still_steps = self._still_steps + rows if step.change < _STILL else 0
        return self._jumps_beside_an_inset(step, rows) or jumps or step.looks_like_cut

    def _jumps_beside_an_inset(self, step: Step, rows: int) -> bool:
        still = self._still_steps_of_cells >= self._least_still_steps
        self._still_steps_of_cells = np.where(step.changed_cells, 0, self._still_steps_of_cells + rows)
        if np.count_nonzero(still) < _STILL_CELLS * still.size:
            return False
        marked = still & _has_detail(step.details[0])
        is_wide = np.count_nonzero(marked & step.changed_cells) > _CHANGED_CELLS * np.count_nonzero(marked)
        return bool(is_wide) and _changes(step.details[:, marked])[0] > _JUMP


def _are_cuts(thumbnails: Floats) -> list[bool]:
    """Between each two in a row. Bars are the same on both sides, and would outweigh the picture."""
    pairs_by_box = defaultdict(list)
    for at, box in enumerate(_find_pictures(np.concatenate([thumbnails[:-1], thumbnails[1:]], 1))):
        pairs_by_box[box].append(at)
    insides: list[Floats] = []
    firsts = np.zeros(len(thumbnails) - 1, int)  # each pair's place among them
    for box, pairs in pairs_by_box.items():
        places = sorted({*pairs, *(at + 1 for at in pairs)})
        firsts[pairs] = sum(map(len, insides)) + np.searchsorted(places, pairs)
        insides.append(stretched(thumbnails[places], box) if box else thumbnails[places])
    return list(map(bool, _differ_in_all(Appearance.of(np.concatenate(insides)))[firsts]))


def _differ_in_all(frames: Appearance) -> Array:
    """A pan keeps the palette, and a change of light keeps the layout. A cut keeps nothing."""
    is_blank, levels = frames.grey.std((1, 2)) < _BLANK_SPREAD, frames.grey.mean((1, 2))
    summary, layout, palette = (
        np.square(each[1:] - each[:-1]).sum(1) for each in (frames.summary, frames.layout, frames.palette)
    )
    colourfulness = np.maximum(frames.colourfulness[:-1], frames.colourfulness[1:])
    least = np.interp(colourfulness, _COLOURFULNESS, _CUT_SCORES)
    differ: Array = (summary**0.6 * (layout + 0.05) ** 0.5 * palette) ** (1 / 2.1) > least
    differ |= is_blank[:-1] & is_blank[1:] & (abs(np.diff(levels)) > _BLANK_STEP)
    return differ


def _has_detail(cells: Array) -> Array:
    above_noise: Array = np.vecdot(cells, cells) > NOISE_VARIANCE * cells.shape[-1]
    return above_noise


def _changes(details: Array) -> list[float]:
    """Between each two in a row: 0 for the same detail under any exposure, and about 1 for unrelated."""
    # With the exposure taken out, each has unit length, or less where it is mostly noise.
    rows = details.reshape(len(details), -1)
    rows = rows / np.sqrt(np.square(rows).sum(1, keepdims=True) + NOISE_VARIANCE * rows.shape[1])
    return list(map(float, np.square(rows[1:] - rows[:-1]).sum(1) / 2))


def _find_pictures(pairs: Floats) -> list[Box | None]:
    """The picture between the bars in each of `[N, 6, side, side]` pairs of thumbnails, if they have any."""
    side = pairs.shape[2]
    corners = pairs[:, :, :: side - 1, :: side - 1].reshape(-1, 6, 4).swapaxes(1, 2)
    is_ground = abs(corners[..., :3] - corners[..., 3:]).max(2) < _SPREAD
    # What differs from each corner's colour. The ground is the corner with the least of it.
    shown = np.stack([abs(pairs - corners[:, at, :, None, None]).max(1) >= _SPREAD for at in range(4)], 1)
    areas = np.where(is_ground, shown.sum((2, 3)), side**2)
    shown = shown[np.arange(len(pairs)), areas.argmin(1)]
    is_likely = (_LEAST_PICTURE * side**2 < areas.min(1)) & (areas.min(1) < (1 - _LEAST_BARS) * side**2)
    rows, columns = _fullest_runs(shown.sum(2)), _fullest_runs(shown.sum(1))
    # A dark picture fills no rectangle, but black bars of one width at both ends still give it away.
    black_rows, black_columns = _black_bars(pairs, (1, 3)), _black_bars(pairs, (1, 2))
    boxes: list[Box | None] = []
    for at in range(len(pairs)):
        if is_likely[at] and _is_filled(shown[at], rows[at], columns[at]):
            boxes.append((_without_edges(*rows[at], side), _without_edges(*columns[at], side)))
        elif any(bars := (black_rows[at], black_columns[at])):
            down, across = (_without_edges(width, side - width, side) for width in bars)
            boxes.append((down, across))
        else:
            boxes.append(None)
    return boxes


def _is_filled(shown: Array, rows: tuple[int, int], columns: tuple[int, int]) -> bool:
    """Whether a rectangle holds a picture, with plain ground all around it."""
    inside = shown[slice(*rows), slice(*columns)]
    filled = np.count_nonzero(inside)
    is_plain = np.count_nonzero(shown) - filled < (1 - _PLAIN_BARS) * (shown.size - inside.size)
    return bool(min(inside.shape) >= _LEAST_LINES and filled >= _FILLED_PICTURE * inside.size and is_plain)


def _fullest_runs(counts: Array) -> list[tuple[int, int]]:
    """In each row of counts, the longest run of lines that show nearly as much as any."""
    after = np.arange(1, counts.shape[1] + 1)
    lengths = after - np.maximum.accumulate(after * (counts <= 0.8 * counts.max(1, keepdims=True)), 1)
    ends = lengths.argmax(1) + 1
    return list(zip((ends - lengths.max(1)).tolist(), ends.tolist(), strict=True))


def _black_bars(pairs: Array, across: tuple[int, int]) -> list[int]:
    """Their width, or 0 unless there is a bar at both ends, and a quarter of the picture between them."""
    brightest = pairs.max(across)
    is_bar = (brightest < _BLACK_LEVEL) & (brightest - pairs.min(across) < _SPREAD)
    widths = np.minimum(is_bar.argmin(1), is_bar[:, ::-1].argmin(1))
    return list(map(int, widths * (widths < 3 * is_bar.shape[1] // 8)))


def _without_edges(first: int, after: int, lines: int) -> tuple[int, int]:
    """The line after a bar is partly bar."""
    return first + (first > 0), after - (after < lines)
