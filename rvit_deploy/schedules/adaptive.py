"""The adaptive schedule: a full pass, a P pass or none for each frame, within a budget."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from rvit_deploy.schedules.allocation import Window, allocate
from rvit_deploy.schedules.appearance import Appearance, coverages, distances
from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.schedules.planner import Kind, PlannedFrame, Planner
from rvit_deploy.utils.arrays import Floats, Pixels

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
        self._cuts, self._index = CutFinder(fps), -1
        self._i_frame: _Frame | None = None
        self._latest_pass: _Frame | None = None

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[PlannedFrame]:
        self._index += 1
        appearance = Appearance.of(pixels)
        frame = _Frame(self._index, pixels, motion, appearance, self._cuts.follows_cut(appearance))
        if self._i_frame is None:
            return [self._give(frame, "I", 0)]
        self._held.append(frame)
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
            blend, from_i_frame = 0.0, kind == "S" and self._is_nearer_the_i_frame(frames[at])
            if kind == "P":
                blend = float(window.blend(i_frame, at, next_i) * (1 - window.p_gain(i_frame, at)))
            elif kind == "S":
                blend = float(window.blend(i_frame if from_i_frame else latest_pass, at, next_i))
            i_frame = at if kind == "I" else i_frame
            latest_pass = latest_pass if kind == "S" else at
            planned.append(replace(self._give(frames[at], kind, blend), from_i_frame=from_i_frame))
        self._savings = min(self._savings, self._most_savings)
        return planned

    def _is_nearer_the_i_frame(self, frame: _Frame) -> bool:
        """If so, whatever the latest P pass saw has gone again, and its row must not linger."""
        assert self._i_frame
        assert self._latest_pass
        if self._latest_pass is self._i_frame:
            return False
        apart = distances([each.appearance for each in (frame, self._i_frame, self._latest_pass)])[0]
        return bool(apart[1] < apart[2])

    def _give(self, frame: _Frame, kind: Kind, blend: float) -> PlannedFrame:
        if kind == "I":
            self._i_frame = frame
        if kind != "S":
            self._latest_pass = frame
        self._savings += self._budget - self._planner.cost(kind)
        return replace(self._planner.plan(kind, frame.pixels, frame.motion), blend=blend)
