"""A frame as a small grid of brightness, colour and sharpness, whose distances follow those of features.

The weights were fitted to SigLIP 2 on the tuning clips of docs/measurements.md.
"""

import numpy as np

from rvit_deploy.schedules.appearance import Appearance, block_means
from rvit_deploy.utils import Array, Floats, Pixels

_GRID = 14
_DARK = 16  # added to a frame's brightness before anything is divided by it
_COLOUR_WEIGHT = 5
# A cell that is further than this from another shows something else. Noise and flicker stay under it.
_NEW_CONTENT = 0.6


def sketch_of(pixels: Pixels, appearance: Appearance) -> Floats:
    """`[4, cells]`, with the exposure taken out."""
    block = appearance.thumbnail.shape[1] // _GRID
    rows = appearance.thumbnail.reshape(3, _GRID, block, -1).sum(2)
    red, green, blue = np.einsum("cyxb->cyx", rows.reshape(3, _GRID, _GRID, block))
    grey = (red + green + blue) / 3
    brightness = grey.mean() + _DARK * block**2
    plane = pixels[:, :, 1].astype(np.int16)
    edges = abs(plane[1:, 1:] - plane[:-1, 1:]) + abs(plane[1:, 1:] - plane[1:, :-1])
    sharpness = np.log1p(block_means(edges[:, :, None], _GRID)[0])
    colours = [_COLOUR_WEIGHT * (each - green) / brightness for each in (red, blue)]
    return np.stack([grey / brightness, *colours, sharpness]).reshape(4, -1)


def distances(sketches: Floats) -> Array:
    """`[n, n]`: each pair's root mean square distance between cells."""
    rows = sketches.reshape(len(sketches), -1).astype(np.float64)
    rows -= rows[0]  # so that equal rows give exactly 0
    # A matrix product this large wakes BLAS's threads, which then spin on the model's cores.
    products = np.vecdot(rows[:, None], rows)
    norms = products.diagonal()
    apart: Array = np.sqrt(np.maximum(norms[:, None] + norms - 2 * products, 0) / _GRID**2)
    return apart


def differing_cells(sketches: Floats, other: Floats, least: float = _NEW_CONTENT) -> Array:
    """`[n, cells]`: where each of the sketches shows something else than `other` does."""
    differences = sketches - other
    differs: Array = np.einsum("...kc,...kc->...c", differences, differences) > least**2
    return differs
