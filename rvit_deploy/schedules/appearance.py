"""Describes a frame by its pixels: an appearance that tells cuts, and a sketch that follows features.

Features ignore exposure and small shifts, and plain pixel differences do not. So a frame is described by
where it has texture, how much it has, and which colours. On the tuning clips of docs/measurements.md, the
appearance's constants were fitted to dinov2-small, and the sketch's to SigLIP 2.
"""

from typing import NamedTuple, Self, TypeAlias

import numpy as np

from rvit_deploy.utils import Array, Floats, Pixels

Box: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # its first row and the one after; so its columns

_SIDE = 56  # of the thumbnail
_COARSE, _FINE = 7, 14  # cells a side
NOISE_VARIANCE = 9
_DARK = 16  # added to a frame's brightness before anything is divided by it
_TEXTURE_MAP, _TEXTURE_LEVELS, _COLOUR_LEVELS = 0.07, 0.45, 3.2  # their weights
_BRIGHTNESS_BINS = (0.25, 0.5, 0.75, 1, 1.3, 1.8)
_COLOUR_BINS = (-0.3, -0.12, -0.04, 0.04, 0.12, 0.3)
_GRID = 14
CELLS = _GRID**2  # of a sketch
_COLOUR_WEIGHT = 5
# A cell that is further than this from another shows something else. Noise and flicker stay under it.
NEW_CONTENT = 0.6


class Appearance(NamedTuple):
    """Of several frames, along the first axis: many at once hold Python's lock for far less time."""

    grey: Floats
    summary: Floats
    layout: Array  # coarse brightness, with the exposure taken out
    palette: Floats  # the square root of a colour histogram
    colourfulness: Array  # the spread of the colours, as a share of the brightness

    @classmethod
    def of(cls, thumbnails: Floats) -> Self:
        red, green, blue = thumbnails.swapaxes(0, 1)
        grey = thumbnails.mean(1)
        brightness = grey.mean((1, 2), keepdims=True) + _DARK
        colours = [(red - green) / brightness, (blue - green) / brightness]
        coarse, fine = _cells(grey, _COARSE), _cells(grey, _FINE)
        texture = np.sort(_texture(fine))
        parts = (
            (_TEXTURE_MAP, _standardised(_texture(coarse), 0.1)),
            (_TEXTURE_LEVELS, texture - texture.mean(1, keepdims=True)),
            (_COLOUR_LEVELS, np.hstack([np.sort(_cells(each, _FINE).mean(2)) for each in colours])),
        )
        bins = np.searchsorted(_BRIGHTNESS_BINS, grey / brightness)
        for each in colours:
            bins = bins * 7 + np.searchsorted(_COLOUR_BINS, each)
        bins += 7**3 * np.arange(len(bins))[:, None, None]
        counts = np.bincount(bins.ravel(), minlength=7**3 * len(bins)).reshape(len(bins), -1)
        return cls(
            grey,
            np.hstack([part * (weight / part.shape[1]) ** 0.5 for weight, part in parts]),
            _standardised(coarse.mean(2), 4) / _COARSE,
            np.sqrt(counts / _SIDE**2, dtype=np.float32),
            np.sqrt(sum(each.var((1, 2)) for each in colours)),
        )


def thumbnails_of(pictures: Pixels) -> Floats:
    return block_means(pictures, _SIDE)


def stretched(thumbnails: Floats, box: Box) -> Floats:
    """A part of each thumbnail, stretched to fill it."""
    down, across = (first + np.arange(_SIDE) * (after - first) // _SIDE for first, after in box)
    return thumbnails.take(down, 2).take(across, 3)


def details_of(thumbnails: Floats) -> Floats:
    """`[N, cells, pixels]`: the brightness, less each cell's mean."""
    cells = _cells(thumbnails.mean(1), _FINE)
    details: Floats = cells - cells.mean(2, keepdims=True)
    return details


def block_means(pictures: Array, side: int) -> Floats:
    """Shrink `[N, S, S, channels]` pixels to `[N, channels, side, side]`."""
    edges = np.arange(side + 1) * pictures.shape[1] // side
    counts = np.maximum(np.diff(edges), 1)
    columns = _sum_rows(pictures, edges[:-1], counts).swapaxes(1, 2)
    sums = _sum_rows(np.ascontiguousarray(columns), edges[:-1], counts).transpose(0, 3, 2, 1)
    means: Floats = (sums / np.outer(counts, counts)).astype(np.float32, order="C")
    return means


def _sum_rows(pictures: Array, starts: Array, counts: Array) -> Array:
    """As `np.add.reduceat`, which takes several times as long."""
    sums = pictures.take(starts, 1).astype(np.int32)
    for offset in range(1, counts.max()):
        longer = slice(None) if offset < counts.min() else counts > offset
        sums[:, longer] += pictures.take(starts[longer] + offset, 1)
    return sums


def _cells(planes: Array, grid: int) -> Floats:
    side = _SIDE // grid
    return planes.reshape(-1, grid, side, grid, side).swapaxes(2, 3).reshape(-1, grid**2, side**2)


def _texture(cells: Floats) -> Array:
    contrast: Array = np.log(cells.var(2) + NOISE_VARIANCE) / 2
    return contrast


def _standardised(rows: Array, least_spread: float) -> Array:
    spread = np.sqrt(rows.var(1, keepdims=True) + least_spread**2)
    scaled: Array = (rows - rows.mean(1, keepdims=True)) / spread
    return scaled


def sketches_of(pictures: Pixels, thumbnails: Floats) -> Floats:
    """`[N, 4, cells]`, with the exposure taken out."""
    block = _SIDE // _GRID
    rows = thumbnails.reshape(-1, 3, _GRID, block, _SIDE).sum(3)
    red, green, blue = np.einsum("ncyxb->cnyx", rows.reshape(-1, 3, _GRID, _GRID, block))
    grey = (red + green + blue) / 3
    brightness = grey.mean((1, 2), keepdims=True) + _DARK * block**2
    planes = pictures[..., 1:2].astype(np.int16)
    edges = abs(planes[:, 1:, 1:] - planes[:, :-1, 1:]) + abs(planes[:, 1:, 1:] - planes[:, 1:, :-1])
    sharpness = np.log1p(block_means(edges, _GRID)[:, 0])
    colours = [_COLOUR_WEIGHT * (each - green) / brightness for each in (red, blue)]
    return np.stack([grey / brightness, *colours, sharpness], 1).reshape(len(pictures), 4, -1)


def distances(sketches: Floats) -> Array:
    """`[n, n]`: each pair's root mean square distance between cells."""
    rows = sketches.reshape(len(sketches), -1).astype(np.float64)
    rows -= rows[0]  # so that equal rows give exactly 0
    # A matrix product this large wakes BLAS's threads, which then spin on the model's cores.
    products = np.vecdot(rows[:, None], rows)
    norms = products.diagonal()
    apart: Array = np.sqrt(np.maximum(norms[:, None] + norms - 2 * products, 0) / _GRID**2)
    return apart


def cell_distances(sketches: Floats, others: Floats) -> Array:
    """`[..., cells]`, squared."""
    differences = sketches - others
    apart: Array = np.einsum("...kc,...kc->...c", differences, differences)
    return apart


def differing_cells(sketch: Floats, other: Floats) -> Array:
    """Where one sketch shows something else than the other does."""
    return cell_distances(sketch, other) > NEW_CONTENT**2
