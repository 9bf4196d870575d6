"""Turns frames into the graphs' inputs, once a schedule has decided on their passes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from rvit_deploy.bundle import PEncoder
from rvit_deploy.options import Keep
from rvit_deploy.schedules import keep as strategies
from rvit_deploy.utils import Array, Floats, Indices, Pixels

Kind: TypeAlias = Literal["I", "P", "S"]  # a full pass, a partial one, or none

# A P pass takes this much longer than its share of the tokens, since it reads every weight all the same.
_P_OVERHEAD = 1.4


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
        """The share of the change, since the patches were last encoded, that a P pass could cover."""
        return strategies.coverage(strategies.to_patches(pixels, self._grid), self._reference, self._kept)

    def plan(self, kind: Kind, pixels: Pixels, motion: Floats | None = None) -> PlannedFrame:
        self._index += 1
        patches = strategies.to_patches(pixels, self._grid)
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
                return strategies.keep_moving(motion, patches, self._reference, self._kept)
            case "change":
                return strategies.keep_changed(patches, self._reference, self._kept)
            case "center":
                return strategies.keep_center(self._grid, self._kept)
            case "uniform":
                return strategies.keep_uniform(self._grid, self._kept)
            case "random":
                return strategies.keep_random(self._grid, self._kept, self._index)
