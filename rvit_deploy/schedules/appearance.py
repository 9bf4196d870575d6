"""Describes a frame by its pixels: an appearance that tells cuts, and a sketch that follows features.

Features ignore exposure and small shifts, and plain pixel differences do not. So a frame is described by
where it has texture, how much it has, and which colours. On the tuning clips of docs/measurements.md, the
appearance's constants were fitted to dinov2-small, and the sketch's to SigLIP 2.
"""

from dataclasses import dataclass

import numpy as np

from rvit_deploy.utils import Array, Floats, Pixels

_SIDE = 56  # of the thumbnail
_COARSE, _FINE = 7, 14  # cells a side
NOISE_VARIANCE = 9
_DARK = 16  # added to a frame's brightness before anything is divided by it
_TEXTURE_MAP, _TEXTURE_LEVELS, _COLOUR_LEVELS = 0.07, 0.45, 3.2  # their weights
_BRIGHTNESS_BINS = (0.25, 0.5, 0.75, 1, 1.3, 1.8)
_COLOUR_BINS = (-0.3, -0.12, -0.04, 0.04, 0.12, 0.3)
_GRID = 14
_COLOUR_WEIGHT = 5
# A cell that is further than this from another shows something else. Noise and flicker stay under it.
_NEW_CONTENT = 0.6


@dataclass(frozen=True)
class Appearance:
    thumbnail: Floats
    summary: Floats
    layout: Array  # coarse brightness, with the exposure taken out
    palette: Floats  # the square root of a colour histogram
    colourfulness: float  # the spread of the colours, as a share of the brightness
    detail: Floats  # [cells, pixels], less each cell's mean

    @classmethod
    def of(cls, pixels: Pixels) -> "Appearance":
        return cls._of_thumbnail(block_means(pixels, _SIDE))

    def within(self, rows: slice, columns: slice) -> "Appearance":
        """That of a part of the thumbnail, stretched to fill it."""
        part = self.thumbnail[:, rows, columns]
        down, across = (np.arange(_SIDE) * size // _SIDE for size in part.shape[1:])
        return self._of_thumbnail(part[:, down[:, None], across])

    @classmethod
    def _of_thumbnail(cls, thumbnail: Floats) -> "Appearance":
        red, green, blue = thumbnail
        grey = thumbnail.mean(0)
        brightness = grey.mean() + _DARK
        colours = [(red - green) / brightness, (blue - green) / brightness]
        coarse, fine = _cells(grey, _COARSE), _cells(grey, _FINE)
        texture = np.sort(_texture(fine))
        parts = (
            (_TEXTURE_MAP, _standardised(_texture(coarse), 0.1)),
            (_TEXTURE_LEVELS, texture - texture.mean()),
            (_COLOUR_LEVELS, np.concatenate([np.sort(_cells(each, _FINE).mean(1)) for each in colours])),
        )
        bins = np.searchsorted(_BRIGHTNESS_BINS, grey / brightness)
        for each in colours:
            bins = bins * 7 + np.searchsorted(_COLOUR_BINS, each)
        return cls(
            thumbnail=thumbnail,
            colourfulness=float(sum(each.var() for each in colours)) ** 0.5,
            summary=np.concatenate([part * (weight / len(part)) ** 0.5 for weight, part in parts]),
            layout=_standardised(coarse.mean(1), 4) / _COARSE,
            palette=np.sqrt(np.bincount(bins.ravel(), minlength=7**3) / bins.size, dtype=np.float32),
            detail=fine - fine.mean(1, keepdims=True),
        )


def block_means(pixels: Pixels, side: int) -> Floats:
    """Shrink `[S, S, channels]` pixels to `[channels, side, side]`."""
    edges = np.arange(side + 1) * len(pixels) // side
    counts = np.maximum(np.diff(edges), 1)
    columns = _sum_rows(pixels, edges[:-1], counts).swapaxes(0, 1)
    sums = _sum_rows(np.ascontiguousarray(columns), edges[:-1], counts)
    means: Floats = (sums.T / np.outer(counts, counts)).astype(np.float32, order="C")
    return means


def _sum_rows(rows: Array, starts: Array, counts: Array) -> Array:
    """As `np.add.reduceat`, which takes several times as long."""
    sums = rows[starts].astype(np.int32)
    for offset in range(1, counts.max()):
        longer = slice(None) if offset < counts.min() else counts > offset
        sums[longer] += rows[starts[longer] + offset]
    return sums


def _cells(plane: Array, grid: int) -> Floats:
    return plane.reshape(grid, _SIDE // grid, grid, -1).swapaxes(1, 2).reshape(grid * grid, -1)


def _texture(cells: Floats) -> Array:
    contrast: Array = np.log(cells.var(1) + NOISE_VARIANCE) / 2
    return contrast


def _standardised(values: Array, least_spread: float) -> Array:
    scaled: Array = (values - values.mean()) / np.sqrt(values.var() + least_spread**2)
    return scaled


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
