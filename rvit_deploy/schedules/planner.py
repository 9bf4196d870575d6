"""Turns frames into the graphs' inputs, once a schedule has decided on their passes."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from rvit_deploy.bundle.architecture import PEncoder
from rvit_deploy.schedules import keep as strategies
from rvit_deploy.schedules.keep import Keep
from rvit_deploy.utils.arrays import Array, Floats, Indices, Pixels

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
    blend: float = 0.0  # the next I-feature's share in this frame's row
    from_i_frame: bool = False  # with no pass, it starts from the I-frame's row and not the latest pass's
    row: Future[Floats] | None = None  # from a schedule that runs passes and fills rows itself

    @classmethod
    def known(cls, kind: Kind, row: Floats) -> "PlannedFrame":
        future = Future[Floats]()
        future.set_result(row)
        return cls(kind, {}, row=future)


class Planner:
    """Plans one video's frames, in order."""

    def __init__(self, *, grid: int, kept: int, p_encoder: PEncoder, keep: Keep) -> None:
        self._grid, self._kept, self._keep = grid, kept, keep
        self._remembers_p_frames = p_encoder == "cached"
        self._index = -1
        self._reference: Pixels = np.empty(0, np.uint8)  # the pixels that the slot's state stands for

    @property
    def kept_share(self) -> float:
        return self._kept / self._grid**2

    def cost(self, kind: Kind) -> float:
        return pass_cost(kind, kept=self._kept, patches=self._grid**2)

    def coverage(self, pixels: Pixels) -> float:
        """The share of the change, since the patches were last encoded, that a P pass could cover."""
        return strategies.coverage(strategies.to_patches(pixels, self._grid), self._reference, self._kept)

    def plan(self, kind: Kind, pixels: Pixels, motion: Floats | None = None) -> PlannedFrame:
        self._index += 1
        if kind == "S":
            return PlannedFrame("S", {})
        patches = strategies.to_patches(pixels, self._grid)
        if kind == "I":
            self._reference = patches
            return PlannedFrame("I", {"pixels": pixels}, starts_group=True)
        positions = self._choose(patches, motion)
        kept = patches[positions]
        if self._remembers_p_frames:
            self._reference[positions] = kept
        return PlannedFrame("P", {"patches": kept, "positions": positions})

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
