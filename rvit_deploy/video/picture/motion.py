"""Turns a frame's codec motion vectors into a map of motion per patch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rvit_deploy.utils import Array, Floats, Indices
from rvit_deploy.video.picture.geometry import Axis, Layout

# FFmpeg exports whole macroblocks, halves and quarters. So along each axis a block is the first cell of its
# macroblock, both cells or the second, and its centre (4, 8 or 12 pixels in) says which.
_CELL = 8
_MACROBLOCK = 16


class _Bins(NamedTuple):
    """A lookup table from a block's centre to its bin, along one axis.

    The `macroblocks` that show have three runs of bins: first cell, both cells, second cell. Then come a bin
    for the picture that does not show, and a bin for the coded margin beyond the picture.
    """

    macroblocks: int
    of_centre: Indices
    shares: Floats  # [grid, 2 * macroblocks]: each patch's shares of the first cells, then of the second


def patch_motions(frames: Sequence[Array], layout: Layout, grid: int) -> list[Floats]:
    """For each frame, [grid, grid]: each patch's mean L1 motion, in pixels of the square.

    A frame is its vectors, with these fields of FFmpeg's AVMotionVector: dst_x, dst_y, motion_x, motion_y,
    and motion_scale, which is the same for all. Several frames at once hold Python's lock for far less time.
    """

    def joined(field: str, kind: type) -> Array:
        return np.concatenate([vectors[field] for vectors in frames], dtype=kind)

    left, top = layout.shape.coded_corner
    down = _axis_bins(layout.y, top, layout.shape.height, layout.size, grid)
    across = _axis_bins(layout.x, left, layout.shape.width, layout.size, grid)
    rows, columns = down.macroblocks, across.macroblocks
    scale, count = int(frames[0]["motion_scale"][0]), len(frames)
    moved, moved_down = joined("motion_x", np.float32), joined("motion_y", np.float32)
    np.abs(moved, out=moved)
    moved *= layout.x.zoom / scale
    np.abs(moved_down, out=moved_down)
    moved_down *= layout.y.zoom / scale
    moved += moved_down

    bins = np.full((count, 3 * rows + 2, 3 * columns + 2), -1, np.float32)
    places = (down.of_centre * bins.shape[2]).take(joined("dst_y", np.intp), mode="clip")
    places += across.of_centre.take(joined("dst_x", np.intp), mode="clip")
    first = 0
    for frame_bins, vectors in zip(bins.reshape(count, -1), frames, strict=True):
        own = slice(first, first := first + len(vectors))
        # A block predicted from both sides appears twice, and an unused side has a zero vector.
        np.maximum.at(frame_bins, places[own], moved[own])

    runs = bins[:, :-2].reshape(count, 3, rows, -1)
    runs = np.maximum(runs[:, ::2], runs[:, 1:2])[..., :-2].reshape(count, 2 * rows, 3, columns)
    cells = np.maximum(runs[:, :, ::2], runs[:, :, 1:2]).reshape(count, 2 * rows, 2 * columns)
    # A block with no vector was intra-coded because nothing matched it: it changed most, by a pixel or more.
    fastest = np.maximum(bins[:, :-1, :-1].max(axis=(1, 2)), max(layout.x.zoom, layout.y.zoom))
    np.copyto(cells, fastest[:, None, None], where=cells < 0)

    # einsum, because a matrix product would wake BLAS's threads for every frame.
    patches = np.einsum("fic,jc->fij", np.einsum("ir,frc->fic", down.shares, cells), across.shares)
    return list(map(layout.shape.orientation.apply, patches))


@lru_cache(maxsize=64)
def _axis_bins(axis: Axis, cropped: int, pixels: int, size: int, grid: int) -> _Bins:
    axis, pixels = replace(axis, start=cropped + axis.start), cropped + pixels
    coded = -(-pixels // _MACROBLOCK)
    shares = axis.patch_shares(size, grid, _CELL, 2 * coded).reshape(grid, coded, 2)
    used = np.flatnonzero(shares.any(axis=(0, 2)))
    first, count = int(used[0]), int(used[-1] - used[0] + 1)

    # It reaches into the margin, so that clipping sends all centres beyond it there too.
    centres = np.arange((coded + 1) * _MACROBLOCK)
    macroblock, within = centres // _MACROBLOCK - first, centres % _MACROBLOCK
    bins = (np.sign(within - _CELL) + 1) * count + macroblock
    bins[(macroblock < 0) | (macroblock >= count)] = 3 * count
    bins[centres - within + _CELL * (within > _CELL) >= pixels] = 3 * count + 1
    return _Bins(count, bins, shares[:, first : first + count].swapaxes(1, 2).reshape(grid, -1))
