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
    down, across = _patch_shares(layout, grid)
    cells = _cell_motion(vectors, layout, down.shape[1], across.shape[1])
    # einsum, because a matrix product would wake BLAS's threads for every frame.
    patches = np.einsum("ic,jc->ij", np.einsum("ir,rc->ic", down, cells), across)
    return layout.shape.orientation.apply(patches)


def _cell_motion(vectors: Array, layout: Layout, rows: int, columns: int) -> Floats:
    moved = np.abs(vectors["motion_x"].astype(np.float32)) * np.float32(layout.x.zoom)
    moved += np.abs(vectors["motion_y"].astype(np.float32)) * np.float32(layout.y.zoom)
    moved /= vectors["motion_scale"]

    # Blocks in the coded margin beyond the picture fall into a spare last row and column.
    left, right = _cells_beside(vectors["dst_x"], vectors["w"], columns)
    top, bottom = _cells_beside(vectors["dst_y"], vectors["h"], rows)
    flat = np.full((rows + 1) * (columns + 1), -1, np.float32)
    for row in (top * (columns + 1), bottom * (columns + 1)):
        for column in (left, right):
            # A block predicted from both sides appears twice, and an unused side has a zero vector.
            np.maximum.at(flat, row + column, moved)

    cells = flat.reshape(rows + 1, columns + 1)[:rows, :columns]
    # A block with no vector was intra-coded because nothing matched it: it changed most, by a pixel or more.
    cells[cells < 0] = max(cells.max(), layout.x.zoom, layout.y.zoom)
    return cells


def _cells_beside(centres: Array, sides: Array, spare: int) -> tuple[Array, Array]:
    """The first and last cell that each block covers along one axis."""
    centres = centres.astype(np.intp)
    first = (centres - 1) // _CELL
    return np.clip(first, 0, spare), np.clip(first + (sides > _CELL), 0, spare)


@lru_cache(maxsize=32)
def _patch_shares(layout: Layout, grid: int) -> tuple[Floats, Floats]:
    return (
        layout.y.patch_shares(layout.size, grid, _CELL, -(-layout.shape.height // _CELL)),
        layout.x.patch_shares(layout.size, grid, _CELL, -(-layout.shape.width // _CELL)),
    )
