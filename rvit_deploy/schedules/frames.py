"""Describes a video's frames for the quality schedule, and decodes deferred ones where pictures call for it.

On large video the reader decodes key frames first, and defers the rows between two of them. Those rows are
taken to lie on a rough path from the one picture to the other, until the schedule asks for them.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import cast

import numpy as np

from rvit_deploy.schedules.appearance import CELLS, differing_cells, distances, sketches_of, thumbnails_of
from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.schedules.kriging import Kriging
from rvit_deploy.utils import Array, Floats, Pixels, result_of

# While fewer cells than this share are changing, the camera is still, and one cell is an event. It must
# change clearly, and must not have changed in this share of a longer run of steps, as leaves in wind do.
STILL_SHARE, CLEAR_CHANGE, _RESTLESS_SHARE = 0.05, 1.0, 0.2
_RECENT_STEPS, _RESTLESS_STEPS = 8, 32
# An event follows a pause. A short one's rows are all decoded, since it may show clearly in one alone.
# Its seconds run from the key frame before it to the one after, where less than this share of the changed
# cells is left. So it may leave something behind.
_PAUSE_SECONDS, _EVENT_SECONDS, _LEFT_SHARE = 0.6, 3.2, 0.6


@dataclass(eq=False)
class Frame:
    """A row, or a key frame that lies between two rows. A deferred row has `decode`, and no pixels yet."""

    index: float  # in rows
    pixels: Pixels | None
    decode: Callable[[], Future[Pixels]] | None = None
    is_row: bool = True
    shot: int = 0
    activity: float = 0  # the share of the cells that changed in a recent step before this frame
    calm: Array = field(init=False)  # for each cell, whether it has seldom changed
    sketch: Floats = field(init=False)
    between: tuple["Frame", "Frame"] | None = None  # the pictures around a deferred row

    def path(self) -> list[tuple["Frame", float]]:
        """The pictures that this frame is expected to be a mix of, with their weights."""
        if self.between is None:
            return [(self, 1)]
        before, after = self.between
        share = (self.index - before.index) / (after.index - before.index)
        return [(before, 1 - share), (after, share)]


class Frames:
    """Describes one video's frames, in order."""

    def __init__(self, fps: float) -> None:
        self._cuts, self._steps, self._shot = CutFinder(fps), 0, -1
        self._before: Frame | None = None
        self._activity, self._cell_activity = 0.0, np.zeros(CELLS)
        # In rows: when a calm cell last changed, and when the latest short event is over.
        self._fps, self._last_change, self._event_end = fps, -np.inf, -np.inf

    def describe(self, frames: Sequence[Frame], *, is_last: bool = True) -> int:
        """Deferred rows are decoded where they hold a cut or a short event, or have no picture on one side.

        It returns how many it took. Unless they are the last, it leaves an event that is not over yet.
        """
        places = [-1, *(at for at, each in enumerate(frames) if each.pixels is not None)]
        pictures = [frames[at] for at in places[1:]]
        steps = self._cuts.steps_to(look_at(pictures)) if pictures else []
        for number, (before, at) in enumerate(pairwise(places)):
            if steps[number].looks_like_cut:
                _start_decoding(frames[before + 1 : at])
        for number, (before, at) in enumerate(pairwise(places)):
            frame, deferred, cuts = frames[at], frames[before + 1 : at], copy(self._cuts)
            is_cut = cuts.is_cut(steps[number], len(deferred) + frame.is_row or 1)
            if deferred and not is_cut and frame.index > self._event_end:
                if (end := self._end_of_event(pictures[number:])) == np.inf and not is_last:
                    return before + 1
                self._event_end = min(end, frames[-1].index)
                _start_decoding(each for each in frames[at:] if each.index <= self._event_end)
            if deferred and (is_cut or frame.index <= self._event_end):
                self._decode([*deferred, frame])
            else:
                for each in deferred:
                    each.between = cast(Frame, self._before), frame
                    self._place(each)
                self._cuts = cuts
                self._follow(frame, is_cut)
        if last := frames[places[-1] + 1 :]:
            self._decode(last)
        return len(frames)

    def _decode(self, frames: Sequence[Frame]) -> None:
        for frame, step in zip(frames, self._cuts.steps_to(look_at(frames)), strict=True):
            self._follow(frame, self._cuts.is_cut(step))

    def _end_of_event(self, ahead: list[Frame]) -> float:
        """The row by which something has come and gone before a still camera, or infinity if it may yet go.

        It is minus infinity if nothing comes, or if it stays for so long that key frames show it well.
        """
        before = cast(Frame, self._before)
        if self._activity >= STILL_SHARE or before.index - self._last_change < _PAUSE_SECONDS * self._fps:
            return -np.inf
        calm, end, count = self._cell_activity < _RESTLESS_SHARE, -np.inf, 0
        for frame in ahead:
            if frame.index - before.index > _EVENT_SECONDS * self._fps:
                return end
            earlier, count = count, int((differing_cells(frame.sketch, before.sketch) & calm).sum())
            if count < _LEFT_SHARE * earlier:
                end = frame.index
            if not count:
                return end
        return np.inf

    def _place(self, frame: Frame) -> None:
        frame.shot, frame.activity = self._shot, self._activity
        frame.calm = self._cell_activity < _RESTLESS_SHARE

    def _follow(self, frame: Frame, is_cut: bool) -> None:
        self._shot += is_cut
        self._place(frame)
        if self._before is not None:
            changed = differing_cells(frame.sketch, self._before.sketch)
            if (changed & frame.calm).any():
                self._last_change = frame.index
            self._steps += 1
            share = np.count_nonzero(changed) / CELLS
            self._activity += (share - self._activity) / min(self._steps, _RECENT_STEPS)
            self._cell_activity = self._cell_activity + (changed - self._cell_activity) / _RESTLESS_STEPS
        self._before = frame


def look_at(frames: Sequence[Frame]) -> Floats:
    """Decode those that are deferred, give each its sketch, and return their thumbnails."""
    for frame, pixels in _start_decoding(frames):
        frame.pixels, frame.decode, frame.between = result_of(pixels), None, None
    pictures = np.stack([frame.pixels for frame in frames if frame.pixels is not None])
    thumbnails = thumbnails_of(pictures)
    for frame, sketch in zip(frames, sketches_of(pictures, thumbnails), strict=True):
        frame.sketch = sketch
    return thumbnails


def _start_decoding(frames: Iterable[Frame]) -> list[tuple[Frame, Future[Pixels]]]:
    """Several gaps that are started together are decoded on as many cores."""
    return [(frame, frame.decode()) for frame in frames if frame.decode]


def gaps_in(frames: Sequence[Frame]) -> list[list[int]]:
    """The places of each run of deferred rows."""
    runs = groupby(range(len(frames)), lambda at: frames[at].between)
    return [list(places) for between, places in runs if between]


def kriging_over(frames: Sequence[Frame], anchors: Sequence[int]) -> tuple[Kriging, Array]:
    """Also each frame's error that no anchor can remove, which is 0 unless it is deferred."""
    paths = [frame.path() for frame in frames]
    places = {each: at for at, each in enumerate(dict.fromkeys(each for path in paths for each, _ in path))}
    apart, own = distances(np.array([each.sketch for each in places])), np.zeros(len(frames))
    if any(frame.between for frame in frames):
        weights = np.zeros((len(frames), len(places)))
        for at, path in enumerate(paths):
            for each, weight in path:
                weights[at, places[each]] = weight
            if frames[at].between:
                # The variance of a bridge whose distances grow as the root of the time.
                (before, back), (after, ahead) = path
                roughness = back * ahead**0.5 + ahead * back**0.5 - back * ahead
                own[at] = roughness * apart[places[before], places[after]]
        mixed = np.einsum("ik,jk->ij", np.einsum("ij,jk->ik", weights, apart), weights)
        excess = own - mixed.diagonal() / 2
        apart = mixed + excess[:, None] + excess
        np.fill_diagonal(apart, 0)
    indices, shots = np.array([(frame.index, frame.shot) for frame in frames]).T
    kriging = Kriging(apart, indices, shots)
    for at in anchors:
        kriging.add(at)
    return kriging, own
