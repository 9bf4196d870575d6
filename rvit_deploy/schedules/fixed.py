"""The paper's schedule."""

from rvit_deploy.schedules.appearance import Appearance
from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.schedules.planner import Planner
from rvit_deploy.schedules.protocol import Passes, Row, Schedule, Setup
from rvit_deploy.utils import Floats, Pixels


def make(setup: Setup, passes: Passes) -> Schedule:
    cuts = CutFinder(setup.options["fps"]) if setup.restart_at_cuts else None
    return FixedSchedule(passes, setup.planner(), setup.options["interleave"] or 0, cuts)


class FixedSchedule:
    """An I-frame, then `interleave` P-frames, and so on. With `cuts`, a cut starts a new group."""

    def __init__(
        self, passes: Passes, planner: Planner, interleave: int, cuts: CutFinder | None = None
    ) -> None:
        self._passes, self._planner, self._interleave, self._cuts = passes, planner, interleave, cuts
        self._index = -1

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[Row]:
        self._index = 0 if self._cuts and self._cuts.follows_cut(Appearance.of(pixels)) else self._index + 1
        frame = self._planner.plan_in_group(self._index, self._interleave, pixels, motion)
        return [Row(frame.kind, self._passes.put(frame))]

    def finish(self) -> list[Row]:
        return []
