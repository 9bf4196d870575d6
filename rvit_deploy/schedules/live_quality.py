"""The quality schedule for live sources: each frame is decided at once, from earlier frames alone."""

from concurrent.futures import Future

from rvit_deploy.schedules.anchors import PRICE_FRAMES, WINDOW_FRAMES, Anchors, Budget, Frame, Frames
from rvit_deploy.schedules.kriging import UNKNOWN, Kriging
from rvit_deploy.schedules.planner import PlannedFrame, Planner
from rvit_deploy.schedules.protocol import Passes, Row
from rvit_deploy.utils import Floats, Pixels

# A frame may spend this share of the error that earlier ones were allowed, and did not have.
_SPENT_SHARE = 0.25
# One P pass puts the next full one off, if its patches cover this much of the change. It leaves this share
# of the error. A second P pass, or one that covers less, loses to full passes at equal time.
_P_COVERAGE, _P_LEAVES = 0.85, 0.6


class LiveQualitySchedule:
    """Fills a row from earlier anchors while the expected error allows, and else runs a pass.

    Without a `planner` it runs no P passes.
    """

    def __init__(
        self,
        passes: Passes,
        planner: Planner | None,
        *,
        fps: float,
        allowed_error: float,
        scale: float,
        budget: float | None = None,
    ) -> None:
        self._passes, self._planner, self._allowed = passes, planner, allowed_error
        self._frames, self._anchors = Frames(fps), Anchors(scale)
        self._savings = self._since_anchor = 0.0  # sums of errors
        self._budget, self._may_run_p = Budget(budget, fps), False
        self._running: tuple[Frame, Kriging, Future[Floats]] | None = None

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[Row]:
        frame, anchors = self._frames.describe(pixels), self._anchors
        self._take_anchor()
        frames, kriging = anchors.begin([frame])
        error = float((anchors.scales(frames, kriging) * kriging.errors)[-1])
        limit, price = self._allowed + _SPENT_SHARE * self._savings, PRICE_FRAMES * self._allowed
        self._savings = min(self._savings + self._allowed, price)
        self._since_anchor += error
        self._budget.earn(1)
        if kriging.errors[-1] < UNKNOWN and frame.index - anchors.frames[-1].index < WINDOW_FRAMES:
            is_good = error <= limit and self._since_anchor <= price and not anchors.short_events([frame])
            if is_good or self._budget.passes < 1:
                self._savings -= min(error, limit)
                return [Row.known("S", kriging.predict([len(frames) - 1], anchors.features)[0])]
            if self._planner and self._may_run_p and self._planner.coverage(frame.pixels) > _P_COVERAGE:
                self._savings -= _P_LEAVES * error
                self._budget.passes -= self._planner.p_cost
                self._may_run_p = False
                return [Row("P", self._passes.put(self._planner.plan("P", pixels, motion)))]
        full = (
            self._planner.plan("I", pixels) if self._planner else PlannedFrame("I", {"pixels": frame.pixels})
        )
        row = self._passes.put(full)
        self._budget.passes -= 1
        self._running, self._since_anchor, self._may_run_p = (frame, kriging, row), 0.0, True
        return [Row("I", row)]

    def finish(self) -> list[Row]:
        return []

    def _take_anchor(self) -> None:
        """Wait for the previous frame's full pass, if it had one."""
        if self._running:
            (frame, kriging, row), self._running = self._running, None
            if not row.done():
                self._passes.flush()
            kriging.add(len(self._anchors.frames))
            self._anchors.add(frame, row.result())
            self._anchors.forget(kriging)
