"""A run over many videos, into a folder of feature files or into a library."""

import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rvit_deploy.batch.folders import Paths
from rvit_deploy.batch.worker import OnSeconds, Outcome
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OutputError, mention
from rvit_deploy.options import EncoderOptions, among
from rvit_deploy.utils import logger

_MOST_ALIKE = 5


@dataclass
class Run(ABC):
    """It is validated when it is made, before any work.

    Attributes:
        total: How many files it has.
        errors: One for each subfolder that cannot be listed, and for each damaged file of a library.
        notes: More lines for its summary.
    """

    videos: Paths
    output: Path
    options: Mapping[str, Any]
    overwrite: bool = False
    total: int = field(init=False)
    errors: list[Exception] = field(init=False, default_factory=list)
    notes: list[str] = field(init=False, default_factory=list)

    @abstractmethod
    def outcomes(self, on_seconds: OnSeconds) -> Generator[Outcome, None, None]:
        """Do the work, and yield each file's outcome."""

    def open_encoder(self) -> AbstractContextManager[Encoder]:
        return Encoder(**among(EncoderOptions, self.options))

    def follow(
        self,
        on_outcome: Callable[[Outcome], object],
        on_summary: Callable[[str], object],
        on_seconds: OnSeconds,
    ) -> list[Outcome]:
        """Do the work. Failures are logged, and there is a summary however the run ends."""
        done, log, began = list[Outcome](), _OutcomeLog(), time.perf_counter()
        try:
            with closing(self.outcomes(on_seconds)) as outcomes:
                for outcome in outcomes:
                    done.append(outcome)
                    log.add(outcome)
                    on_outcome(outcome)
        finally:
            log.finish()
            if lines := _summary(done, self.total, time.perf_counter() - began) + self.notes:
                on_summary("\n".join(lines))
        return done

    def complete(self) -> list[Outcome]:
        """Do the work for a Python caller, to whom `errors` are raised."""
        outcomes = [] if self.errors else self.follow(lambda _: None, logger.info, lambda _: None)
        if self.errors:
            raise self.errors[0]
        return outcomes


def _summary(done: list[Outcome], total: int, seconds: float) -> list[str]:
    states = Counter(outcome.state for outcome in done)
    counts = [f"{states[state]} {state}" for state in ("encoded", "skipped", "failed")]
    if states["imported"]:
        counts.insert(1, f"{states['imported']} imported")
    if left := total - len(done):
        counts.append(f"{left} left for a rerun")
    lines = [", ".join(counts)] if done else []
    if frames := sum(outcome.frames for outcome in done):
        length = sum(outcome.video_seconds for outcome in done)
        speed = f"{length / seconds:.1f}x real time"
        lines.append(f"{frames} frames from {length:.1f} s of video in {seconds:.1f} s: {speed}")
    return lines


class _OutcomeLog:
    """Logs failures and the outputs that were replaced or differ, and collapses the messages that repeat."""

    def __init__(self) -> None:
        self._replaced, self._causes = Counter[str](), Counter[str]()
        self._kept = Counter[str]()
        self._held: list[str] = []
        self._any_worked = False

    def add(self, outcome: Outcome) -> None:
        if outcome.state == "failed":
            self._add_failure(outcome)
            return
        self._any_worked = True
        while self._held:  # these failures were not an option's fault
            logger.error("%s", self._held.pop(0))
        if outcome.reason and outcome.state == "skipped":
            self._kept[outcome.reason] += 1
        elif outcome.reason:
            self._replaced[outcome.reason] += 1
            if self._replaced[outcome.reason] == 1:
                logger.warning("Replaced %s, because %s.", outcome.output, outcome.reason)

    def finish(self) -> None:
        if self._held:
            logger.error("%d more files failed in the same way, and none worked.", len(self._held))
        for reason, count in self._replaced.items():
            if count > 1:
                logger.warning("Replaced %d more outputs, each because %s.", count - 1, reason)
        for reason, count in self._kept.items():
            which = "one unchanged video" if count == 1 else f"{count} unchanged videos"
            cause = f"Kept the features of {which}, {reason.removeprefix('it was ')}."
            logger.warning("%s", OutputError(cause, f"{mention('overwrite')} replaces them."))

    def _add_failure(self, outcome: Outcome) -> None:
        cause = re.sub(r"[\d.,]+", "", outcome.reason.rpartition(outcome.name)[2])
        self._causes[cause] += 1
        if self._any_worked or self._causes[cause] <= _MOST_ALIKE:
            logger.error("%s", outcome.reason)
            return
        if not self._held:
            logger.warning("No file has worked yet: check the options. Until one does, repeats are counted.")
        self._held.append(outcome.reason)
