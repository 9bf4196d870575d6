"""Feeds frames to a backend in batches, through the batcher that encoding uses."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from rvit_deploy.backends import Backend
from rvit_deploy.bundle import PEncoder, VisionConfig
from rvit_deploy.checks.bench.timing import Calls
from rvit_deploy.runtime import Batcher, Lane
from rvit_deploy.schedules import PlannedFrame, Planner
from rvit_deploy.utils import Floats, Pixels


def frames_per_round(batch_size: int, interleave: int) -> int:
    """The fewest frames that fill whole batches and whole groups, so the share of I-frames is exact."""
    return math.lcm(batch_size, interleave + 1)


def plan_frames(
    pictures: Sequence[Pixels], count: int, vision: VisionConfig, *, kept: int, interleave: int
) -> list[PlannedFrame]:
    """Plan frames ahead of the timing: in `encode`, planning runs concurrently in the decoder's thread."""
    p_encoder: PEncoder = "residual" if vision.residual_widths else "cached"
    planner = Planner(grid=vision.grid, kept=kept, p_encoder=p_encoder, keep="change")
    return [planner.plan_in_group(at, interleave, pictures[at % len(pictures)]) for at in range(count)]


@contextmanager
def batch_calls(
    backend: Backend, frames: Sequence[PlannedFrame], batch_size: int, *, in_order: bool
) -> Iterator[Calls]:
    """One call for each `batch_size` output frames. Leaving the block closes the backend."""
    with closing(Batcher(backend, in_order=in_order)) as batcher, batcher.lane() as lane:
        yield split_into_calls(batcher, lane, frames, batch_size)


def split_into_calls(batcher: Batcher, lane: Lane, frames: Sequence[PlannedFrame], batch_size: int) -> Calls:
    """As `batch_calls`, but on an open batcher, so that several contenders can share a backend."""
    starts = range(0, len(frames), batch_size)
    return [partial(_run, batcher, lane, frames[start : start + batch_size]) for start in starts]


def _run(batcher: Batcher, lane: Lane, frames: Sequence[PlannedFrame]) -> list[Floats]:
    results = [lane.put(frame) for frame in frames]
    batcher.flush()
    return [result.result() for result in results]
