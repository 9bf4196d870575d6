"""A run over many videos, into a folder of feature files or into a library."""

import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing

from rvit_deploy.batch.worker import Outcome
from rvit_deploy.utils import logger


class Run(ABC):
    """It is validated when it is made, before any work.

    Attributes:
        total: How many files it has.
        errors: One for each subfolder that cannot be listed, and for each damaged file of a library.
    """

    total: int
    errors: list[Exception]

    @abstractmethod
    def outcomes(self, on_seconds: Callable[[float], object]) -> Generator[Outcome, None, None]:
        """Yield each file's outcome. Any thread may call `on_seconds`, with the seconds just encoded."""

    def summary(self) -> list[str]:
        return []

    def follow(
        self,
        on_outcome: Callable[[Outcome], object],
        on_summary: Callable[[str], object],
        on_seconds: Callable[[float], object] = float,
    ) -> None:
        """Do the work. Failures are logged, and there is a summary however the run ends."""
        tally = Tally(self.total)
        try:
            with closing(self.outcomes(on_seconds)) as outcomes:
                for outcome in outcomes:
                    tally.add(outcome)
                    on_outcome(outcome)
        finally:
            if lines := (tally.finish() if tally.states else []) + self.summary():
                on_summary("\n".join(lines))

    def complete(self) -> list[Outcome]:
        """Do the work for a Python caller, to whom `errors` are raised."""
        outcomes: list[Outcome] = []
        if not self.errors:
            self.follow(outcomes.append, logger.info)
        if self.errors:
            raise self.errors[0]
        return outcomes


_MOST_ALIKE = 5


class Tally:
    def __init__(self, total: int) -> None:
        self._total, self._began = total, time.perf_counter()
        self.states: Counter[str] = Counter()
        self._frames, self._video_seconds = 0, 0.0
        self._redone: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._held: list[str] = []

    def add(self, outcome: Outcome) -> None:
        self.states[outcome.state] += 1
        self._frames += outcome.frames
        self._video_seconds += outcome.video_seconds
        if outcome.state == "failed":
            self._report_failure(outcome)
            return
        for message in self._held:  # one file has worked, so these failures were not an option's fault
            logger.error("%s", message)
        self._held.clear()
        if outcome.reason:
            self._redone[outcome.reason] += 1
            if self._redone[outcome.reason] == 1:
                logger.warning("Replaced %s, because %s.", outcome.output, outcome.reason)

    def finish(self) -> list[str]:
        """Log the counts of the collapsed messages, and return the lines of the summary."""
        if self._held:
            logger.error("%d more files failed in the same way, and none worked.", len(self._held))
        for reason, count in self._redone.items():
            if count > 1:
                logger.warning("Replaced %d more outputs, each because %s.", count - 1, reason)
        counts = [f"{self.states[state]} {state}" for state in ("encoded", "skipped", "failed")]
        if self.states["imported"]:
            counts.insert(1, f"{self.states['imported']} imported")
        if left := self._total - self.states.total():
            counts.append(f"{left} left for a rerun")
        lines = [", ".join(counts)]
        if self._frames:
            seconds = time.perf_counter() - self._began
            lines.append(
                f"{self._frames} frames from {self._video_seconds:.1f} s of video in {seconds:.1f} s: "
                f"{self._video_seconds / seconds:.1f}x real time"
            )
        return lines

    def _report_failure(self, outcome: Outcome) -> None:
        alike = 0
        if self.states["failed"] == self.states.total():
            cause = re.sub(r"[\d.,]+", "", outcome.reason.rpartition(outcome.name)[2])
            self._causes[cause] += 1
            alike = self._causes[cause]
        if alike <= _MOST_ALIKE:
            logger.error("%s", outcome.reason)
            return
        if not self._held:
            logger.warning("No file has worked yet: check the options. Until one does, repeats are counted.")
        self._held.append(outcome.reason)
