"""Interleaved timing: contenders take turns, so that changes in machine load affect them equally."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import numpy as np

Name = TypeVar("Name", bound=Hashable)

# One round's calls. Each returns once its result is on the host.
Calls: TypeAlias = Sequence[Callable[[], object]]


@dataclass
class Timing:
    rounds: list[list[float]] = field(default_factory=list)  # the seconds of each call

    @property
    def round_seconds(self) -> float:
        """The median over rounds."""
        return float(np.median(np.sum(self.rounds, axis=1)))

    def call_seconds(self, percentile: float) -> float:
        return float(np.percentile(self.rounds, percentile))

    def speed_up_over(self, other: "Timing") -> float:
        """The median over rounds of the ratio of `other`'s time to this one's."""
        return float(np.median(np.sum(other.rounds, axis=1) / np.sum(self.rounds, axis=1)))


def time_in_turns(
    contenders: Mapping[Name, Calls], *, rounds: int, warm_up: int = 1, on_turn: Callable[[], object] = bool
) -> dict[Name, Timing]:
    timings = {name: Timing() for name in contenders}
    order = list(contenders)
    for number in range(-warm_up, rounds):
        for name in order:
            seconds = [_time(call) for call in contenders[name]]
            if number >= 0:
                timings[name].rounds.append(seconds)
            on_turn()
        order.reverse()  # so that none always follows the same rival
    return timings


def _time(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
