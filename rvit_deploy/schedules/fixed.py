"""The Schedule protocol, and the paper's fixed schedule."""

from typing import Protocol, get_args

from rvit_deploy.bundle.architecture import ScheduleName
from rvit_deploy.schedules.appearance import Appearance
from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.schedules.planner import PlannedFrame, Planner
from rvit_deploy.utils.arrays import Floats, Pixels

SCHEDULES: tuple[ScheduleName, ...] = get_args(ScheduleName)


class Schedule(Protocol):
    """Takes one video's frames, and gives them out planned, in order, perhaps later.

    A frame that blends is given out together with the I-frame that it blends toward.
    """

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[PlannedFrame]: ...

    def decide(self, *, everything: bool = False) -> list[PlannedFrame]:
        """Give out the oldest frame that is held, at least."""


class FixedSchedule:
    """An I-frame, then `interleave` P-frames, and so on. It holds nothing back.

    With `cuts`, the frame after a cut starts a new group.
    """

    def __init__(self, planner: Planner, interleave: int, cuts: CutFinder | None = None) -> None:
        self._planner, self._interleave, self._cuts = planner, interleave, cuts
        self._index = -1

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[PlannedFrame]:
        self._index = 0 if self._cuts and self._cuts.follows_cut(Appearance.of(pixels)) else self._index + 1
        if self._interleave == 0:
            return [PlannedFrame("I", {"pixels": pixels})]
        return [self._planner.plan("P" if self._index % (self._interleave + 1) else "I", pixels, motion)]

    def decide(self, *, everything: bool = False) -> list[PlannedFrame]:
        return []
