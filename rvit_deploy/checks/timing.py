"""Interleaved timing of backends: contenders take turns, so that the machine's load affects all alike."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from rvit_deploy.backends import Backend
from rvit_deploy.bundle import PEncoder, VisionConfig
from rvit_deploy.errors import BackendError
from rvit_deploy.runtime import Batcher
from rvit_deploy.schedules import PlannedFrame, Planner
from rvit_deploy.utils import Floats, Pixels, logger

Name = TypeVar("Name")

# One round's calls. Each returns once its result is on the host.
Calls: TypeAlias = Sequence[Callable[[], object]]
Frames: TypeAlias = Sequence[PlannedFrame]


@dataclass
class Timing:
    rounds: list[list[float]] = field(default_factory=list)  # the seconds of each call
    cpu_seconds: list[float] = field(default_factory=list)  # of each round, in all of the process's threads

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
            cpu_began = time.process_time()
            seconds = [_time(call) for call in contenders[name]]
            if number >= 0:
                timings[name].rounds.append(seconds)
                timings[name].cpu_seconds.append(time.process_time() - cpu_began)
            on_turn()
        order.reverse()  # so that none always follows the same rival
    return timings


def _time(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


@contextmanager
def each_message_once() -> Iterator[None]:
    """For a video that is read several times, or by several encoders: each would repeat the warnings."""
    counts = Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        counts[record.getMessage()] += 1
        return counts[record.getMessage()] == 1

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@contextmanager
def skipped_without_memory(batch_size: int, skipped: list[int]) -> Iterator[None]:
    """If a backend runs out of memory in the block, warn, and add the batch size to `skipped`."""
    try:
        yield
    except BackendError as error:
        if not isinstance(error.__cause__, MemoryError):
            raise
        logger.warning("Batch size %d does not fit in memory, and is left out.", batch_size)
        skipped.append(batch_size)


def frames_per_round(batch_size: int, interleave: int) -> int:
    """The fewest frames that fill whole batches and whole groups, so the share of I-frames is exact."""
    return math.lcm(batch_size, interleave + 1)


def plan_frames(
    pictures: Sequence[Pixels], count: int, vision: VisionConfig, *, kept: int, interleave: int
) -> Frames:
    """Plan frames ahead of the timing: in `encode`, planning runs concurrently in the decoder's thread."""
    p_encoder: PEncoder = "residual" if vision.residual_widths else "cached"
    planner = Planner(grid=vision.grid, kept=kept, p_encoder=p_encoder, keep="change")
    return [planner.plan_in_group(at, interleave, pictures[at % len(pictures)]) for at in range(count)]


@contextmanager
def batch_calls(backend: Backend, vision: VisionConfig) -> Iterator[Callable[[Frames, int], Calls]]:
    """Yields a function that splits frames into one call a batch. Leaving the block closes the backend."""
    with closing(Batcher(backend, in_order=not vision.residual_widths)) as batcher, batcher.lane() as lane:

        def run(frames: Frames) -> list[Floats]:
            results = [lane.put(frame) for frame in frames]
            batcher.flush()
            return [result.result() for result in results]

        def split(frames: Frames, size: int) -> Calls:
            return [partial(run, frames[first : first + size]) for first in range(0, len(frames), size)]

        yield split
