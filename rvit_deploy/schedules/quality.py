"""The quality schedule: the fewest passes that keep a mean cosine to the full model.

It works on one window of frames at a time. Pixels show which frames would explain the others best. Those get
a pass, their features show how large the remaining error is, and this repeats until it is small enough.
Rows that the reader has deferred are decoded only if passes on the pictures at hand cannot get there.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from copy import copy
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.schedules.anchors import Anchors, read_calibration
from rvit_deploy.schedules.frames import Frame, Frames, gaps_in, kriging_over, look_at
from rvit_deploy.schedules.kriging import UNKNOWN, Kriging
from rvit_deploy.schedules.planner import PlannedFrame, Planner
from rvit_deploy.schedules.protocol import Passes, Row, Schedule, Setup
from rvit_deploy.utils import Array, Floats, Pixels

# With this many frames, a pass has earned its time if it removes the error that each of them is allowed.
# It is then run although the mean is already good enough, which also tests a scale that may be too low.
_PRICE_FRAMES = 6
# Each this many frames get a pass at least. A file is planned as many at a time, or a few seconds more.
WINDOW_FRAMES = 32
# How much unspent budget is kept, so that a still night does not buy a day at full cost.
_SAVINGS_SECONDS = 60
# A round runs this share of the passes that seem needed, and then looks again.
_ROUND_SHARE = 0.6
# Decoding the rows between two key frames takes about as long as this many passes.
_PASSES_A_GAP = 5
# A frame may spend this share of the error that earlier ones were allowed, and did not have.
_SPENT_SHARE = 0.25
# One P pass puts the next full one off, if its patches cover this much of the change. It leaves this share
# of the error. A second P pass, or one that covers less, loses to full passes at equal time.
_P_COVERAGE, _P_LEAVES = 0.85, 0.6

_Rounds: TypeAlias = Iterator[list[Future[Floats]]]


def make(setup: Setup, passes: Passes) -> Schedule:
    options, known = setup.options, read_calibration(setup.bundle)
    quality, loss = options["quality"] or 1, known.precision_errors.get(setup.precision, 0.0)
    if quality > (most := round(1 - loss, 6)) and not options["budget"]:  # which comes before it
        raise OptionError(
            f"quality cannot be {quality:g} in {setup.precision}, which reaches {most:g} at most.",
            f"Ask for less, or use {mention('precision', 'fp32')}.",
        )
    target = Target(options["fps"], max(1 - quality - loss, 0.0), known.scale, options["budget"] or math.inf)
    if not setup.live:
        return QualitySchedule(passes, target)
    planner = setup.planner() if setup.bundle.manifest.p_encoder == "cached" else None
    return LiveQualitySchedule(passes, target, planner)


class Target(NamedTuple):
    fps: float
    allowed_error: float  # each frame's 1 - cosine
    scale: float  # the bundle's ratio of an error to the distance of two sketches
    budget: float = math.inf  # the most mean cost, as a share of a full pass


class _Base:
    def __init__(self, passes: Passes, target: Target) -> None:
        self._passes, self._target, self._allowed = passes, target, target.allowed_error
        self._frames, self._anchors = Frames(target.fps), Anchors(target.scale)
        self._price = _PRICE_FRAMES * self._allowed
        self._rows = 0
        self._savings = 0.0  # the error that earlier frames were allowed, and did not have
        self._credit = 0.0  # how many more full passes the budget allows. Forced passes may leave a debt.

    def _next_row(self, pixels: Pixels | None, decode: Callable[[], Future[Pixels]] | None = None) -> Frame:
        self._rows += 1
        return Frame(self._rows - 1, pixels, decode)

    def _earn_credit(self, frames: int) -> None:
        most_saved = max(1.0, self._target.budget * self._target.fps * _SAVINGS_SECONDS)
        self._credit = min(self._credit, most_saved) + self._target.budget * frames + 1e-9


class QualitySchedule(_Base):
    """Holds two windows at most: one whose passes run, and one that fills meanwhile.

    Each decision waits for the features that it needs, so the rows do not depend on timing.
    """

    def __init__(self, passes: Passes, target: Target) -> None:
        super().__init__(passes, target)
        self._filling: list[Frame] = []
        self._described = 0  # how many of those
        self._rounds: _Rounds = iter(())
        self._running: list[Future[Floats]] = []
        self._ready: list[Row] = []

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[Row]:
        return self._add(self._next_row(pixels))

    def add_key_frame(self, pixels: Pixels, rows_early: float) -> list[Row]:
        """A picture that no row shows, from this long before the next row."""
        return self._add(Frame(self._rows - rows_early, pixels, is_row=False))

    def add_deferred(self, decode: Callable[[], Future[Pixels]]) -> list[Row]:
        """A row that is not decoded yet."""
        return self._add(self._next_row(None, decode))

    def _add(self, frame: Frame) -> list[Row]:
        self._filling.append(frame)
        if not frame.decode and _fill_a_window(self._filling):
            self._start_window(is_last=False)
        return self._advance(wait=False)

    def finish(self) -> list[Row]:
        self._start_window(is_last=True)
        return self._advance(wait=True)

    def close(self) -> None:
        """Let go of the frames that are held, and of their decoder, without waiting for the collector."""
        self._rounds, self._filling, self._described = iter(()), [], 0

    def _start_window(self, *, is_last: bool) -> None:
        self._described += self._frames.describe(self._filling[self._described :], is_last=is_last)
        if (window := self._filling[: self._described]) and (is_last or _fill_a_window(window)):
            self._ready = self._advance(wait=True)
            self._rounds, self._filling, self._described = self._plan(window), self._filling[len(window) :], 0

    def _advance(self, *, wait: bool) -> list[Row]:
        while (wait or all(each.done() for each in self._running)) and (passes := next(self._rounds, None)):
            self._running = passes
        ready, self._ready = self._ready, []
        return ready

    def _plan(self, window: list[Frame]) -> _Rounds:
        """Yields each round's passes once they have started, and at last makes the window's rows ready."""
        anchors = self._anchors
        earlier, frames = len(anchors.frames), anchors.frames + window
        kriging, floors = kriging_over(frames, range(earlier))
        is_new = np.arange(len(frames)) >= earlier
        is_row = is_new & [frame.is_row for frame in frames]
        allowance = self._allowed * (rows := int(is_row.sum())) + self._savings
        self._earn_credit(rows)
        while True:
            scales, gaps = anchors.scales(frames, kriging) * is_row, gaps_in(frames)
            gains = [float(scales[gap] @ floors[gap]) for gap in gaps]  # of decoding each
            most = int(min(max(self._credit, 0), rows))
            chosen = _choose(
                copy(kriging),
                scales,
                is_new & [frame.between is None for frame in frames],
                allowance=allowance,
                prices=(max(gains, default=0) / _PASSES_A_GAP, self._price),
                counts=(len(kriging.anchors) == earlier, most),
            )
            if chosen := chosen or [earlier + at for at in anchors.short_events(window)[:most]]:
                yield from self._run(chosen, frames, kriging)
            elif most and (wanted := _gaps_to_decode(gaps, gains, scales @ kriging.errors - allowance)):
                look_at([frames[at] for at in wanted])
                kriging, floors = kriging_over(frames, kriging.anchors)
            else:
                break
        # Only a little is saved, so that a still night does not buy a poor morning.
        spent = float(scales @ kriging.errors)
        self._savings = min(allowance - spent, self._allowed * WINDOW_FRAMES / 2)

        places = np.flatnonzero(is_row).tolist()
        features = dict(zip(places, kriging.predict(places, anchors.features), strict=True))
        features |= zip(kriging.anchors, anchors.features, strict=True)
        passed = _rows_with_passes(frames, places, kriging.anchors[earlier:])
        anchors.forget(kriging)
        self._ready += [Row.known("I" if at in passed else "S", features[at]) for at in places]

    def _run(self, chosen: list[int], frames: list[Frame], kriging: Kriging) -> _Rounds:
        """Yields the passes once they have started, and then makes anchors of their frames."""
        self._credit -= len(chosen)
        pictures = [cast(Pixels, frames[at].pixels) for at in chosen]
        passes = [self._passes.put(PlannedFrame("I", {"pixels": pixels})) for pixels in pictures]
        self._passes.flush()
        yield passes
        for at, future in zip(chosen, passes, strict=True):
            kriging.add(at)
            self._anchors.add(frames[at], future.result())


def _fill_a_window(frames: list[Frame]) -> bool:
    return sum(each.is_row for each in frames) >= WINDOW_FRAMES


def _choose(
    kriging: Kriging,
    scales: Array,
    candidates: Array,
    *,
    allowance: float,
    prices: tuple[float, float],
    counts: tuple[int, int],
) -> list[int]:
    """The next round's anchors: the best of those that remove their price in error.

    The first price holds until the error is within the allowance, and the second from then on. `counts` are
    the fewest and the most to choose. Past the most, only a shot that has no anchor gets one.
    """
    chosen: list[int] = []
    least, most = counts
    for _ in range(candidates.sum() - candidates[kriging.anchors].sum()):
        before = scales @ kriging.errors
        if max(least, most) <= len(chosen) and kriging.errors[scales > 0].max() < UNKNOWN:
            break
        kriging.add(kriging.best_anchor(scales, candidates))
        if before - scales @ kriging.errors < prices[int(before <= allowance)] and least <= len(chosen):
            break
        chosen.append(kriging.anchors[-1])
    return chosen[: max(2, math.ceil(_ROUND_SHARE * len(chosen)))]


def _gaps_to_decode(gaps: list[list[int]], gains: list[float], excess: float) -> list[int]:
    """The places of the rows in the worst gaps, as many as could remove the excess error."""
    wanted: list[int] = []
    for gain, gap in sorted(zip(gains, gaps, strict=True), reverse=True):
        if excess > 0:
            wanted += gap
            excess -= gain
    return sorted(wanted)


def _rows_with_passes(frames: list[Frame], rows: list[int], anchors: list[int]) -> set[int]:
    """The pass of a key frame that is no row counts for the nearest row of its shot that has none."""
    without = [at for at in rows if at not in anchors]
    for key in (frames[at] for at in anchors if not frames[at].is_row):
        if without:
            away = {at: (frames[at].shot != key.shot, abs(frames[at].index - key.index)) for at in without}
            without.remove(min(away, key=away.__getitem__))
    return set(rows) - set(without)


class LiveQualitySchedule(_Base):
    """Fills a row from earlier anchors while the expected error allows, and else runs a pass.

    Without a `planner` it runs no P passes.
    """

    def __init__(self, passes: Passes, target: Target, planner: Planner | None) -> None:
        super().__init__(passes, target)
        self._planner, self._may_run_p = planner, False
        self._since_anchor = 0.0  # the sum of the errors
        self._running: tuple[Frame, Kriging, Future[Floats]] | None = None

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[Row]:
        frame, anchors = self._next_row(pixels), self._anchors
        self._frames.describe([frame])
        self._take_anchor()
        frames, kriging = anchors.begin([frame])
        error = float((anchors.scales(frames, kriging) * kriging.errors)[-1])
        limit, price = self._allowed + _SPENT_SHARE * self._savings, self._price
        self._savings = min(self._savings + self._allowed, price)
        self._since_anchor += error
        self._earn_credit(1)
        if kriging.errors[-1] < UNKNOWN and frame.index - anchors.frames[-1].index < WINDOW_FRAMES:
            is_good = error <= limit and self._since_anchor <= price and not anchors.short_events([frame])
            if is_good or self._credit < 1:
                self._savings -= min(error, limit)
                return [Row.known("S", kriging.predict([len(frames) - 1], anchors.features)[0])]
            if self._planner and self._may_run_p and self._planner.coverage(pixels) > _P_COVERAGE:
                self._savings -= _P_LEAVES * error
                self._credit -= self._planner.p_cost
                self._may_run_p = False
                return [Row("P", self._passes.put(self._planner.plan("P", pixels, motion)))]
        full = self._planner.plan("I", pixels) if self._planner else PlannedFrame("I", {"pixels": pixels})
        row = self._passes.put(full)
        self._credit -= 1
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
