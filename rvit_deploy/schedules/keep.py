"""The keep strategies. Each gives `kept` distinct patch positions, row by row from the top left, sorted."""

import math
from typing import get_args

import numpy as np

from rvit_deploy.options import Keep
from rvit_deploy.utils import Array, Floats, Indices, Pixels

KEEP_STRATEGIES: tuple[Keep, ...] = get_args(Keep)


def to_patches(pixels: Pixels, grid: int) -> Pixels:
    """Copy `[S, S, 3]` pixels into `[grid * grid, p * p * 3]` patches."""
    patch = len(pixels) // grid
    seen = pixels[: grid * patch, : grid * patch]
    return seen.reshape(grid, patch, grid, patch * 3).swapaxes(1, 2).copy().reshape(grid * grid, -1)


def keep_changed(patches: Pixels, reference: Pixels, kept: int) -> Indices:
    return _largest(kept, _difference(patches, reference))


def coverage(patches: Pixels, reference: Pixels, kept: int) -> float:
    """The share of the squared change that lies in the `kept` most changed patches."""
    energy = np.sort(_difference(patches, reference).astype(np.float64) ** 2)
    return float(energy[-kept:].sum() / (energy.sum() + 1))


def keep_moving(motion: Floats, patches: Pixels, reference: Pixels, kept: int) -> Indices:
    # Pixels break ties, which are common: a still background has no motion at all.
    return _largest(kept, motion.ravel(), _difference(patches, reference))


def keep_center(grid: int, kept: int) -> Indices:
    offsets = (2 * np.arange(grid) - (grid - 1)) ** 2
    return _largest(kept, -np.add.outer(offsets, offsets).ravel())


def keep_uniform(grid: int, kept: int) -> Indices:
    """Evenly spaced rows of evenly spaced patches. A stride over the flat index would form stripes."""
    rows = math.ceil(math.sqrt(kept))
    counts = np.diff(np.rint(np.linspace(0, kept, rows + 1)).astype(np.int64))
    return np.concatenate(
        [row * grid + _spread(count, grid) for row, count in zip(_spread(rows, grid), counts, strict=True)]
    )


def keep_random(grid: int, kept: int, frame_index: int) -> Indices:
    return _largest(kept, np.random.default_rng(frame_index).random(grid * grid))


def _spread(count: int, size: int) -> Indices:
    return (2 * np.arange(count, dtype=np.int64) + 1) * size // (2 * count)


def _difference(patches: Pixels, reference: Pixels) -> Indices:
    total: Indices = (np.maximum(patches, reference) - np.minimum(patches, reference)).sum(1, np.int32)
    return total


def _largest(kept: int, *scores: Array) -> Indices:
    """Later scores break the ties of earlier ones, and the lower position wins a full tie."""
    return np.sort(np.lexsort([-score for score in reversed(scores)])[:kept]).astype(np.int64)
