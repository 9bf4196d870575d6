"""From a stream's rows to the start and the end of each occurrence of a query, in bounded memory.

An occurrence opens when a second of rows gives enough evidence, and ends when no row has reached a lower
level for a while. Its rows stay out of the background. docs/cameras.md has the rule for users.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from statistics import median
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rvit_deploy.features import GAP_STEPS, Calibration, Features, Query
from rvit_deploy.grounding.similarity import compare_pieces
from rvit_deploy.utils import Floats

Reason: TypeAlias = Literal["gone", "outage", "max_seconds", "stopped"]
Frame = TypeVar("Frame")  # whatever the caller keeps of a row, such as its picture

MIN_SECONDS, MAX_SECONDS = 1.0, 600.0
_WINDOW_SECONDS = 1.0
_OPENING_SECONDS, _BACKGROUND_SECONDS = 3.0, 60.0
_HOLD_SECONDS = 3.0  # a shorter break is part of the occurrence
_OUTAGE_SECONDS = 10.0  # a shorter gap in the rows, as from dropped frames, ends nothing
_HYSTERESIS = 1.5  # in log odds
_ROUNDING = 1e-6
# Evidence is in log odds, and is the lesser of two. First: how far the match is over a line. A sentence that
# shares a word with something small in the usual scene is the commonest false alarm. So it needs more than a
# word does, unless its subject is in view. When the whole picture changes, its line falls again.
_MATCH_SLOPE = 2
_WORD_LINE, _SUBJECT_LINE, _SENTENCE_LINE = 0.2, 0.4, 1.25
_NEW_PICTURE, _NEW_PICTURE_LINE = (0.5, 0.75), -1.3  # in shares of the distance between unrelated pictures
# Second: the match's rise over the background's, so that the empty scene never fires however well it matches.
_RISE_SLOPE, _EVEN_RISE = 10, 0.4
# A picture's rise is this many times the share of the way to a perfect match.
_PICTURE_RISE, _LEAST_HEADROOM = 4 / 3, 0.25
# What is in view from the start never rises. So at first a match fires by itself, if an empty scene seldom
# gives as much. A sentence may name the place, and needs more than a word. A word that moves needs least.
_OPENING_SLOPE, _OPENING_WORD, _OPENING_SENTENCE, _OPENING_MOVING_WORD = 4, 1, 2.25, 0.2
_MOVING = 0.03  # of the distance between unrelated pictures


class _Row(NamedTuple, Generic[Frame]):
    seconds: float
    match: float
    subject: float  # its match, or 0 if the query has none
    distance: float  # from the background
    frame: Frame | None


def _count_rows(seconds: float, fps: float) -> int:
    return max(1, math.ceil(seconds * fps - _ROUNDING))


class Background:
    """The median match and the mean feature of the latest rows that it was given."""

    def __init__(self, fps: float) -> None:
        self._matches: deque[float] = deque(maxlen=_count_rows(_BACKGROUND_SECONDS, fps))
        self._feature: Floats = np.zeros(1, np.float32)
        self._opening_rows = _count_rows(_OPENING_SECONDS, fps)
        self.level: float | None = None

    def add(self, match: float, feature: Floats) -> None:
        self._matches.append(match)
        self._feature = self._feature + (feature - self._feature) / len(self._matches)  # older rows fade
        self.level = median(self._matches)

    def is_opening(self) -> bool:
        return len(self._matches) < self._opening_rows

    def distance(self, feature: Floats) -> float:
        if self.level is None:
            return 0
        return 1 - float(feature @ self._feature) / max(math.sqrt(self._feature @ self._feature), 1e-6)


def _evidence(rows: Sequence[_Row[Frame]], background: Background, query: Calibration, best: float) -> float:
    """The log odds that the rows show the query. `best` is the match of the query's own vector."""
    match, evidence = sum(row.match for row in rows) / len(rows), -math.inf
    change = min(sum(row.distance for row in rows) / len(rows) / query.unrelated_distance, 1)
    if background.is_opening() and query.bank:
        word = _OPENING_MOVING_WORD if change > _MOVING else _OPENING_WORD
        evidence = _OPENING_SLOPE * (match - word - query.wordiness * (_OPENING_SENTENCE - word))
    if background.level is None:
        return evidence
    rise = match - background.level
    if not query.bank:
        # One from the same camera matches the empty scene almost perfectly, which leaves little to gain.
        rise *= _PICTURE_RISE / max(best - background.level, _LEAST_HEADROOM)
    sentence_line = _SUBJECT_LINE if sum(row.subject for row in rows) > 0 else _SENTENCE_LINE
    line = _WORD_LINE + query.wordiness**0.5 * (sentence_line - _WORD_LINE)
    strength = match - float(np.interp(change, _NEW_PICTURE, (line, _NEW_PICTURE_LINE * query.wordiness)))
    return max(evidence, min(_MATCH_SLOPE * strength, _RISE_SLOPE * (rise - _EVEN_RISE)))


class Rule(NamedTuple):
    min_confidence: float
    min_seconds: float
    max_seconds: float


@dataclass(frozen=True)
class Occurrence(Generic[Frame]):
    """`query` is an index, and `frame` that of the best row so far. At its start it has no end or reason."""

    query: int
    start_seconds: float
    end_seconds: float | None
    confidence: float
    frame: Frame | None
    reason: Reason | None


class Detector(Generic[Frame]):
    """One source against several queries, each of which must have a calibration."""

    def __init__(self, queries: Sequence[Query], rule: Rule) -> None:
        self._queries, self._rule = queries, rule
        self._triggers: list[_Trigger[Frame]] = []
        self._last_seconds = self._end_seconds = -math.inf

    def add(self, part: Features, frames: Sequence[Frame] | None = None) -> list[Occurrence[Frame]]:
        """The starts and ends that the next rows decide. They do not depend on how the rows are divided."""
        compared, absent = compare_pieces([part], self._queries), np.zeros(len(part))
        matches = [np.asarray(each.matches) for each in compared]
        subjects = [absent if each.subject_matches is None else each.subject_matches for each in compared]
        self._triggers = self._triggers or [
            _Trigger(index, query, self._rule, part.fps) for index, query in enumerate(self._queries)
        ]
        found: list[Occurrence[Frame]] = []
        self._end_seconds = part.end_seconds
        for row, seconds in enumerate(part.times_seconds.tolist()):
            if seconds - self._last_seconds > max(_OUTAGE_SECONDS, GAP_STEPS / part.fps):
                found += self.end_all("outage")
            self._last_seconds, frame = seconds, frames[row] if frames else None
            for trigger, match, subject in zip(self._triggers, matches, subjects, strict=True):
                found += trigger.add(seconds, match.item(row), subject.item(row), part.features[row], frame)
        return found

    def end_all(self, reason: Reason) -> list[Occurrence[Frame]]:
        """End what is open. More rows may follow, and are judged against the same background."""
        return [each for trigger in self._triggers for each in trigger.end(reason, self._end_seconds)]


@dataclass
class _Open(Generic[Frame]):
    start_seconds: float
    best: _Row[Frame]
    peak: float  # of the window's evidence
    shown: Background  # the next background, if this never ends
    last_seconds: float = 0.0  # of the latest row that matched
    matched: int = 0
    missed: int = 0  # since the latest row that matched
    announced: bool = False


class _Trigger(Generic[Frame]):
    """One query on one source."""

    def __init__(self, index: int, query: Query, rule: Rule, fps: float) -> None:
        assert query.calibration
        self._index, self._calibration, self._fps, self._step = index, query.calibration, fps, 1 / fps
        self._perfect = float(query.calibration.matches(query.vector[None] / np.linalg.norm(query.vector))[0])
        confidence = min(max(rule.min_confidence, _ROUNDING), 1 - _ROUNDING)
        self._high, self._max_seconds = math.log(confidence / (1 - confidence)), rule.max_seconds
        self._least_rows = _count_rows(rule.min_seconds, fps)
        self._hold_rows = _count_rows(_HOLD_SECONDS, fps)
        self._background = Background(fps)
        self._window = deque[_Row[Frame]](maxlen=min(_count_rows(_WINDOW_SECONDS, fps), self._least_rows))
        self._open: _Open[Frame] | None = None

    def add(
        self, seconds: float, match: float, subject: float, feature: Floats, frame: Frame | None
    ) -> Iterator[Occurrence[Frame]]:
        row, window = _Row(seconds, match, subject, self._background.distance(feature), frame), self._window
        window.append(row)
        if len(window) != window.maxlen:
            return
        evidence, rows = _evidence(window, self._background, self._calibration, self._perfect), [row]
        if self._open is None:
            if evidence < self._high or not self._matches(row):
                self._background.add(match, feature)
                return
            rows = list(dropwhile(lambda each: not self._matches(each), window))
            self._open = _Open(rows[0].seconds, row, evidence, Background(self._fps))
        current = self._open
        current.peak = max(current.peak, evidence)
        current.shown.add(match, feature)
        for each in rows:
            current.missed += 1
            if self._matches(each):
                current.last_seconds, current.matched, current.missed = each.seconds, current.matched + 1, 0
                current.best = max(current.best, each, key=lambda kept: kept.match)
        if not current.announced and current.matched >= self._least_rows:
            current.announced = True
            yield self._occurrence(current, None, None)
        # Flashes that lie further apart than the least duration do not add up to it.
        if current.missed >= min(self._hold_rows, math.inf if current.announced else self._least_rows):
            yield from self.end("gone")
        elif current.last_seconds + self._step - current.start_seconds >= self._max_seconds - _ROUNDING:
            self._background = current.shown
            yield from self.end("max_seconds")

    def end(self, reason: Reason, latest_seconds: float = math.inf) -> Iterator[Occurrence[Frame]]:
        if reason != "gone":  # the rows so far must not open the next occurrence
            self._window.clear()
        ended, self._open = self._open, None
        if ended and ended.announced:
            yield self._occurrence(ended, min(ended.last_seconds + self._step, latest_seconds), reason)

    def _occurrence(self, of: _Open[Frame], end: float | None, reason: Reason | None) -> Occurrence[Frame]:
        confidence = (1 + math.tanh(of.peak / 2)) / 2
        return Occurrence(self._index, of.start_seconds, end, confidence, of.best.frame, reason)

    def _matches(self, row: _Row[Frame]) -> bool:
        evidence = _evidence([row], self._background, self._calibration, self._perfect)
        return evidence >= self._high - _HYSTERESIS
