"""Crop, scale and rotation from a stored picture to the model's square input, for pixels and motion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rvit_deploy.errors import OptionError
from rvit_deploy.options import Fit, Region
from rvit_deploy.utils import Array, Floats, Pixels

Span: TypeAlias = tuple[float, float]
# The part of the displayed picture to use, across and then down, as shares of its width and height.
View: TypeAlias = tuple[Span, Span]
WHOLE: View = ((0.0, 1.0), (0.0, 1.0))

# CLIP scales the whole picture and then crops. Past this many squares, the ends are cut off before scaling.
_LONGEST_IN_SQUARES = 4
# The largest shift that trimming may cause, in pixels of the square.
_UNSEEN_SHIFT = 0.02


@dataclass(frozen=True)
class Orientation:
    """One of the eight ways to show a picture: transpose, then flip. `skewed` if it is none of them."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False
    skewed: bool = False

    @classmethod
    def from_matrix(cls, matrix: Sequence[int]) -> "Orientation":
        """FFmpeg's display matrix sends (x, y) to (a x + c y, b x + d y)."""
        a, b, _, c, d = matrix[:5]
        straight, turned = abs(a) + abs(d), abs(b) + abs(c)
        skewed = min(straight, turned) > math.tan(math.radians(1)) * max(straight, turned)
        if turned > straight:
            return cls(True, c < 0, b < 0, skewed)
        return cls(False, a < 0, d < 0, skewed)

    def apply(self, stored: Array) -> Array:
        turned = stored.swapaxes(0, 1) if self.transpose else stored
        return turned[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


@dataclass(frozen=True)
class Shape:
    """A stored picture's size, less the container's crop, and how it is meant to be shown."""

    width: int
    height: int
    pixel_aspect: float = 1.0
    orientation: Orientation = Orientation()
    corner: tuple[int, int] = (0, 0)  # where the picture begins in the decoded frame
    coded_corner: tuple[int, int] = (0, 0)  # and on the grid of the motion vectors
    peak: float | None = None  # an HDR picture's brightest light, if stated, in units of 100 nits

    @property
    def displayed(self) -> tuple[int, int]:
        width = max(1, round(self.width * self.pixel_aspect))
        return (self.height, width) if self.orientation.transpose else (width, self.height)

    def view_of(self, region: Region | None) -> View:
        if region is None:
            return WHOLE
        x, y, w, h = region
        width, height = self.displayed
        if x + w > width or y + h > height:
            raise OptionError(f"The region {x},{y},{w},{h} reaches outside the {width}x{height} picture.")
        return (x / width, (x + w) / width), (y / height, (y + h) / height)


@dataclass(frozen=True)
class Axis:
    """`length` stored pixels from `start` are scaled to `scaled`, and begin at `offset` in the square."""

    start: int
    length: int
    scaled: int
    offset: int

    @property
    def zoom(self) -> float:
        return self.scaled / self.length

    def visible(self, size: int) -> tuple[slice, slice]:
        """The part of the scaled picture that shows, and the part of the square that it covers."""
        first, last = max(self.offset, 0), min(self.offset + self.scaled, size)
        return slice(first - self.offset, last - self.offset), slice(first, last)

    def patch_shares(self, size: int, grid: int, cell: int, cells: int) -> Floats:
        """[grid, cells]: how much of each patch is covered by each run of `cell` stored pixels."""
        stored = np.clip(np.arange(cells + 1) * cell - self.start, 0, self.length)
        edges = (stored * self.zoom + self.offset) * grid / size
        covered = np.clip(edges - np.arange(grid)[:, None], 0, 1)
        return np.asarray(np.diff(covered, axis=1), np.float32)


@dataclass(frozen=True)
class Layout:
    """How a stored picture maps to the square. Axes are the stored ones: rotation comes last, when small."""

    shape: Shape
    size: int
    x: Axis
    y: Axis

    def place(self, scaled: Array) -> Pixels:
        """Crop or pad the scaled picture, and turn it upright."""
        rows, to_rows = self.y.visible(self.size)
        columns, to_columns = self.x.visible(self.size)
        square = scaled[rows, columns]
        if square.shape != (self.size, self.size, 3):
            shown, square = square, np.zeros((self.size, self.size, 3), np.uint8)
            square[to_rows, to_columns] = shown
        return self.shape.orientation.apply(square).copy()


def plan_layout(shape: Shape, *, size: int, fit: Fit, view: View = WHOLE) -> Layout:
    (left, right), (top, bottom) = view
    width = max(1, round((right - left) * shape.displayed[0]))
    height = max(1, round((bottom - top) * shape.displayed[1]))
    turn = shape.orientation
    stored = (shape.height, shape.width) if turn.transpose else (shape.width, shape.height)
    across, down = _scaled_sides(width, height, size, fit)
    x = _plan_axis(view[0], stored[0], across, size, turn.flip_x)
    y = _plan_axis(view[1], stored[1], down, size, turn.flip_y)
    return Layout(shape, size, y, x) if turn.transpose else Layout(shape, size, x, y)


def _scaled_sides(width: int, height: int, size: int, fit: Fit) -> tuple[int, int]:
    if fit == "stretch":
        return size, size
    if fit == "crop":
        # Rounded down, as in CLIP's preprocessing.
        return size * width // min(width, height), size * height // min(width, height)
    longer = max(width, height)
    return max(1, round(size * width / longer)), max(1, round(size * height / longer))


def _plan_axis(span: Span, stored: int, scaled: int, size: int, flipped: bool) -> Axis:
    first, last = (1 - span[1], 1 - span[0]) if flipped else span
    start = min(round(first * stored), stored - 1)
    length = max(1, round(last * stored) - start)
    if scaled > _LONGEST_IN_SQUARES * size:
        cut = int(length * (1 - _LONGEST_IN_SQUARES * size / scaled) / 2)
        kept = length - 2 * cut
        scaled = min(round(scaled * kept / length), 2 * _LONGEST_IN_SQUARES * size)
        start, length = start + cut, kept
    offset = round((size - scaled) / 2)
    axis = Axis(start, length, scaled, size - scaled - offset if flipped else offset)

    # Trim what the crop would drop before scaling, if that leaves the other pixels in place.
    kernel_reach = math.ceil(2 * max(1, axis.zoom))
    for dropped in range((scaled - size) // 2 - kernel_reach, 0, -1):
        # Even, so that chroma stays in step.
        cut = 2 * round(dropped / axis.zoom / 2)
        if abs(cut * axis.zoom - dropped) < _UNSEEN_SHIFT:
            return Axis(start + cut, length - 2 * cut, scaled - 2 * dropped, axis.offset + dropped)
    return axis
