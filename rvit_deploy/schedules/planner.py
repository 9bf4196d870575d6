"""Turns frames into the graphs' inputs, once a schedule has decided on their passes."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from rvit_deploy.bundle import PEncoder
from rvit_deploy.options import Keep
from rvit_deploy.utils import Array, Floats, Indices, Pixels

Kind: TypeAlias = Literal["I", "P", "S"]  # a full pass, a partial one, or none

# A P pass takes this much longer than its share of the tokens, since it reads every weight all the same.
_P_OVERHEAD = 1.4
KEEP_STRATEGIES: tuple[Keep, ...] = get_args(Keep)


def pass_cost(kind: str, *, kept: float, patches: int) -> float:
    """As a share of a full pass."""
    return min(1.0, _P_OVERHEAD * (kept + 1) / (patches + 1)) if kind == "P" else float(kind == "I")


@dataclass(frozen=True)
class PlannedFrame:
    kind: Kind
    inputs: dict[str, Array]  # one row of the graph's inputs
    starts_group: bool = False  # an I-frame that P-frames may follow


class Planner:
    """Plans one video's frames, in order."""

    def __init__(self, *, grid: int, kept: int, p_encoder: PEncoder, keep: Keep) -> None:
        self._grid, self._kept, self._keep = grid, kept, keep
        self._remembers_p_frames = p_encoder == "cached"
        self.p_cost = pass_cost("P", kept=kept, patches=grid**2)
        self._index = -1
        self._reference: Pixels = np.empty(0, np.uint8)  # the pixels that the slot's state stands for

    def coverage(self, pixels: Pixels) -> float:
        """The share of the squared change, since the patches were last encoded, that a P pass could cover."""
        change = _difference(to_patches(pixels, self._grid), self._reference)
        energy = np.sort(change.astype(np.float64) ** 2)
        return float(energy[-self._kept :].sum() / (energy.sum() + 1))

    def plan(self, kind: Kind, pixels: Pixels, motion: Floats | None = None) -> PlannedFrame:
        self._index += 1
        patches = to_patches(pixels, self._grid)
        if kind == "I":
            self._reference = patches
            return PlannedFrame("I", {"pixels": pixels}, starts_group=True)
        positions = self._choose(patches, motion)
        kept = patches[positions]
        if self._remembers_p_frames:
            self._reference[positions] = kept
        return PlannedFrame("P", {"patches": kept, "positions": positions})

    def plan_in_group(
        self, index: int, interleave: int, pixels: Pixels, motion: Floats | None = None
    ) -> PlannedFrame:
        """Frame `index` of groups that each have an I-frame and `interleave` P-frames."""
        if interleave == 0:
            return PlannedFrame("I", {"pixels": pixels})
        return self.plan("P" if index % (interleave + 1) else "I", pixels, motion)

    def _choose(self, patches: Pixels, motion: Floats | None) -> Indices:
        match self._keep:
            case "motion":
                assert motion is not None
                # Pixels break ties, which are common: a still background has no motion at all.
                return _largest(self._kept, motion.ravel(), _difference(patches, self._reference))
            case "change":
                return keep_changed(patches, self._reference, self._kept)
            case "center":
                offsets = (2 * np.arange(self._grid) - (self._grid - 1)) ** 2
                return _largest(self._kept, -np.add.outer(offsets, offsets).ravel())
            case "uniform":
                return keep_uniform(self._grid, self._kept)
            case "random":
                return _largest(self._kept, np.random.default_rng(self._index).random(self._grid**2))


def to_patches(pixels: Pixels, grid: int) -> Pixels:
    """Copy `[S, S, 3]` pixels into `[grid * grid, p * p * 3]` patches."""
    patch = len(pixels) // grid
    seen = pixels[: grid * patch, : grid * patch]
    return seen.reshape(grid, patch, grid, patch * 3).swapaxes(1, 2).copy().reshape(grid * grid, -1)


def keep_changed(patches: Pixels, reference: Pixels, kept: int) -> Indices:
    return _largest(kept, _difference(patches, reference))


def keep_uniform(grid: int, kept: int) -> Indices:
    """Evenly spaced rows of evenly spaced patches. A stride over the flat index would form stripes."""
    rows = math.ceil(math.sqrt(kept))
    counts = np.diff(np.rint(np.linspace(0, kept, rows + 1)).astype(np.int64))
    return np.concatenate(
        [row * grid + _spread(count, grid) for row, count in zip(_spread(rows, grid), counts, strict=True)]
    )


def _spread(count: int, size: int) -> Indices:
    return (2 * np.arange(count, dtype=np.int64) + 1) * size // (2 * count)


def _difference(patches: Pixels, reference: Pixels) -> Indices:
    total: Indices = (np.maximum(patches, reference) - np.minimum(patches, reference)).sum(1, np.int32)
    return total


def _largest(kept: int, *scores: Array) -> Indices:
    """Later scores break the ties of earlier ones, and the lower position wins a full tie."""
    return np.sort(np.lexsort([-score for score in reversed(scores)])[:kept]).astype(np.int64)
