"""Per-run counts of encoded, skipped and failed files, with repeated warnings collapsed."""

import logging
import re
import time
from collections import Counter

from rvit_deploy.batch.worker import Outcome

logger = logging.getLogger(__name__)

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
