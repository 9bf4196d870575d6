"""The paper's schedule: an I-frame, then N P-frames, and so on."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rvit_deploy.architecture import PEncoder
from rvit_deploy.arrays import Array, Floats, Indices, Pixels
from rvit_deploy.planning import keep as strategies
from rvit_deploy.planning.keep import Keep


@dataclass(frozen=True)
class PlannedFrame:
    kind: Literal["I", "P"]
    inputs: dict[str, Array]  # one row of the graph's inputs
    starts_group: bool = False  # an I-frame that P-frames may follow


class Planner:
    """Plans one video's frames, in order."""

    def __init__(self, *, grid: int, kept: int, p_encoder: PEncoder, interleave: int, keep: Keep) -> None:
        self._grid, self._kept, self._interleave, self._keep = grid, kept, interleave, keep
        self._remembers_p_frames = p_encoder == "cached"
        self._index = -1
        self._reference: Pixels = np.empty(0, np.uint8)  # the pixels that the slot's state stands for

    def plan(self, pixels: Pixels, motion: Floats | None = None) -> PlannedFrame:
        self._index += 1
        if self._interleave == 0:
            return PlannedFrame("I", {"pixels": pixels})
        patches = strategies.to_patches(pixels, self._grid)
        if self._index % (self._interleave + 1) == 0:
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
