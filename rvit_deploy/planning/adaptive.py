"""The adaptive schedule: a full pass, a P pass or none for each frame, within a budget."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from rvit_deploy.arrays import Floats, Pixels
from rvit_deploy.planning.allocation import Window, allocate
from rvit_deploy.planning.appearance import Appearance, coverages, distances, is_cut
from rvit_deploy.planning.planner import Kind, PlannedFrame, Planner

# How many later frames a frame of a file waits for. It is more than the longest group.
LOOK_AHEAD_FRAMES = 64
_LONGEST_GROUP_SECONDS, _LONGEST_GROUP_FRAMES = 10, 60
# How much unspent budget is kept, so that a still night does not buy a day at full cost.
_SAVINGS_SECONDS = 60


@dataclass(frozen=True)
class _Frame:
    index: int
    pixels: Pixels
    motion: Floats | None
    appearance: Appearance
    follows_cut: bool


class AdaptiveSchedule:
    """Holds up to `look_ahead` frames back, to plan them together."""

    def __init__(self, planner: Planner, *, fps: float, budget: float, look_ahead: int) -> None:
        self._planner, self._budget, self._look_ahead = planner, budget, min(look_ahead, LOOK_AHEAD_FRAMES)
        self._longest_group = max(1, min(int(_LONGEST_GROUP_SECONDS * fps), _LONGEST_GROUP_FRAMES))
        self._most_savings = max(1.0, budget * fps * _SAVINGS_SECONDS)
        self._savings = 0.0  # in full passes; below 0 after forced I-frames
        self._held: list[_Frame] = []
        self._newest: _Frame | None = None
        self._i_frame: _Frame | None = None

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[PlannedFrame]:
        appearance, before = Appearance.of(pixels), self._newest
        if before is None:
            self._newest = _Frame(0, pixels, motion, appearance, follows_cut=True)
            return [self._give(self._newest, "I", 0)]
        self._newest = _Frame(
            before.index + 1, pixels, motion, appearance, is_cut(before.appearance, appearance)
        )
        self._held.append(self._newest)
        return self.decide() if len(self._held) > self._look_ahead else []

    def decide(self, *, everything: bool = False) -> list[PlannedFrame]:
        if not self._held:
            return []
        assert self._i_frame
        frames = [self._i_frame, *self._held]
        appearances = [frame.appearance for frame in frames]
        window = Window(
            indices=np.array([frame.index for frame in frames]),
            distances=distances(appearances),
            coverages=coverages(appearances, self._planner.kept_share),
            cuts=np.array([frame.follows_cut for frame in frames]),
            ends_video=everything,
        )
        allowance = self._savings + self._budget * len(self._held)
        kinds = allocate(
            window, allowance=allowance, p_cost=self._planner.cost("P"), longest_group=self._longest_group
        )
        # Whole groups from the first half. The second half is planned again once more is known.
        last = (
            len(self._held)
            if everything
            else max(kinds.rfind("I", 0, len(kinds) // 2 + 1), kinds.find("I", 1), 1)
        )
        del self._held[:last]

        planned, i_frame, latest_pass = [], 0, 0
        for at in range(1, last + 1):
            kind, next_i = cast(Kind, kinds[at]), (kinds + "I").find("I", at)
            blend = 0.0
            if kind == "P":
                blend = float(window.blend(i_frame, at, next_i) * (1 - window.p_gain(i_frame, at)))
            elif kind == "S":
                blend = float(window.blend(latest_pass, at, next_i))
            i_frame = at if kind == "I" else i_frame
            latest_pass = latest_pass if kind == "S" else at
            planned.append(self._give(frames[at], kind, blend))
        self._savings = min(self._savings, self._most_savings)
        return planned

    def _give(self, frame: _Frame, kind: Kind, blend: float) -> PlannedFrame:
        if kind == "I":
            self._i_frame = frame
        self._savings += self._budget - self._planner.cost(kind)
        return replace(self._planner.plan(kind, frame.pixels, frame.motion), blend=blend)
