"""From a frame's motion vectors to motion per patch."""

from functools import lru_cache

import numpy as np

from rvit_deploy.arrays import Array, Floats
from rvit_deploy.video.geometry import Layout

# FFmpeg's decoders that export vectors. The others give none, and no error.
MOTION_CODECS = frozenset(
    {"h264", "mpeg1video", "mpeg2video", "mpeg4", "h263", "flv", "msmpeg4v2", "msmpeg4", "wmv1", "wmv2"}
)

# FFmpeg exports blocks of 8 or 16 pixels a side.
_CELL = 8


def patch_motion(vectors: Array, layout: Layout, grid: int) -> Floats:
    """[grid, grid]: each patch's mean L1 motion, in pixels of the square.

    `vectors` has the fields of FFmpeg's AVMotionVector: w, h, dst_x, dst_y, motion_x, motion_y, motion_scale.
    """
    rows, down, columns, across = _patch_shares(layout, grid)
    cells = _cell_motion(vectors, layout)[rows, columns]
    # einsum, because a matrix product would wake BLAS's threads for every frame.
    patches = np.einsum("ic,jc->ij", np.einsum("ir,rc->ic", down, cells), across)
    return layout.shape.orientation.apply(patches)


def _cell_motion(vectors: Array, layout: Layout) -> Floats:
    moved = np.abs(vectors["motion_x"].astype(np.float32)) * np.float32(layout.x.zoom)
    moved += np.abs(vectors["motion_y"].astype(np.float32)) * np.float32(layout.y.zoom)
    moved /= vectors["motion_scale"].astype(np.float32)

    # Each block is put in its top left cell, on the plane for its shape, and spread from there afterward.
    # Blocks in the coded margin beyond the picture fall into a spare last row and column.
    rows, columns = _cells_in(layout.shape.height), _cells_in(layout.shape.width)
    places = (vectors["h"] > _CELL) * np.int32(2) + (vectors["w"] > _CELL)
    places = places * (rows + 1) + _first_cell(vectors["dst_y"], rows)
    places = places * (columns + 1) + _first_cell(vectors["dst_x"], columns)
    planes = np.full((4, (rows + 1) * (columns + 1)), -1, np.float32)
    # A block predicted from both sides appears twice, and an unused side has a zero vector.
    np.maximum.at(planes.reshape(-1), places.astype(np.intp), moved)
    small, wide, tall, large = planes
    _spread(large, tall, 1)
    _spread(wide, small, 1)
    _spread(tall, small, columns + 1)

    cells: Floats = small.reshape(rows + 1, columns + 1)[:rows, :columns]
    # A block with no vector was intra-coded because nothing matched it: it changed most, by a pixel or more.
    np.copyto(cells, max(cells.max(), layout.x.zoom, layout.y.zoom), where=cells < 0)
    return cells


def _cells_in(pixels: int) -> int:
    return -(-pixels // _CELL)


def _first_cell(centres: Array, spare: int) -> Array:
    cells: Array = np.minimum(np.maximum(centres - 1, 0) // _CELL, spare)
    return cells


def _spread(source: Floats, target: Floats, step: int) -> None:
    """Raise each cell of `target`, and the one `step` after it, to the value in `source`."""
    np.maximum(target, source, out=target)
    np.maximum(target[step:], source[:-step], out=target[step:])


@lru_cache(maxsize=32)
def _patch_shares(layout: Layout, grid: int) -> tuple[slice, Floats, slice, Floats]:
    """The rows of cells that show and each patch's shares of them, then the same for columns."""
    return (
        *_shown(layout.y.patch_shares(layout.size, grid, _CELL, _cells_in(layout.shape.height))),
        *_shown(layout.x.patch_shares(layout.size, grid, _CELL, _cells_in(layout.shape.width))),
    )


def _shown(shares: Floats) -> tuple[slice, Floats]:
    used = np.flatnonzero(shares.any(axis=0))
    span = slice(used[0], used[-1] + 1)
    return span, shares[:, span].copy()
