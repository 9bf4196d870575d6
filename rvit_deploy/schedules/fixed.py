"""The paper's schedule."""

from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.schedules.protocol import Passes, Row, Setup
from rvit_deploy.utils import Floats, Pixels


class FixedSchedule:
    """An I-frame, then `interleave` P-frames, and so on. A cut may start a new group."""

    def __init__(self, setup: Setup, passes: Passes) -> None:
        self._passes, self._planner = passes, setup.planner()
        self._interleave, self._index = setup.options["interleave"] or 0, -1
        self._cuts = CutFinder(setup.options["fps"]) if setup.restart_at_cuts else None

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[Row]:
        self._index = 0 if self._cuts and self._cuts.follows_cut(pixels) else self._index + 1
        frame = self._planner.plan_in_group(self._index, self._interleave, pixels, motion)
        return [Row(frame.kind, self._passes.put(frame))]

    def finish(self) -> list[Row]:
        return []


make = FixedSchedule
