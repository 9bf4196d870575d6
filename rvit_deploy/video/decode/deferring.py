"""Key frames first: which groups of pictures need not be decoded yet.

docs/measurements.md says what the constants were fitted on.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rvit_deploy.utils import Array
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.streams import VideoInput

# Up to 720p, a pass takes longer than decoding all that it could save.
_LEAST_PIXELS = 1_000_000
# No second goes unseen. With fewer rows to a group, its key frame costs about what they do.
_MOST_SECONDS, _LEAST_ROWS = 1.05, 1.4
_MOST_BYTES = 16 << 20  # some twenty groups wait for the schedule
# Sizes are summed over this many packets, which evens out the pattern of B-frames.
_SUMMED = 4
# Something happened if they jump this much against those of every group nearby. Rate control and noise give
# up to 1.5, and a new picture 1.8 or more. So it did if one packet is this many times the usual large one.
_JUMP, _SPIKE = 1.6, 2.5
# Or if one stands out from those around it by this much more than any does in a group nearby.
_PEAK = 1.35
_EARLIER_GROUPS = 3


class GroupJudge:
    """Tells from its packets that nothing sudden happens in a group. Give it each, in order."""

    def __init__(self, source: VideoInput) -> None:
        self._tick, self._least_seconds = source.tick_seconds, _LEAST_ROWS / source.options.fps
        self._earlier: deque[_Pattern] = deque(maxlen=_EARLIER_GROUPS)

    @classmethod
    def for_source(cls, source: VideoInput) -> Self | None:
        context = source.stream.codec_context
        is_large = context.width * context.height >= _LEAST_PIXELS
        needs_all = source.options.stills or source.options.decoder != "software"
        return cls(source) if is_large and source.can_seek and not needs_all else None

    def is_quiet(
        self, group: Sequence[VideoPacket], next_key: VideoPacket, following: Sequence[VideoPacket]
    ) -> bool:
        """`following` is the group that `next_key` begins, or empty if that is not known."""
        if len(group) <= 2 * _SUMMED + 1:
            return False
        seconds = ((next_key.pts or 0) - (group[0].pts or 0)) * self._tick
        own, inner = _Pattern.of(group), sorted(packet.size for packet in group[1:])
        others = [*self._earlier, *([_Pattern.of(following)] if len(following) > 2 * _SUMMED + 1 else [])]
        self._earlier.append(own)
        if not self._least_seconds <= seconds <= _MOST_SECONDS or group[0].size + sum(inner) > _MOST_BYTES:
            return False
        if group[0].is_discard or next_key.is_discard or inner[-1] > _SPIKE * inner[len(inner) * 5 // 6]:
            return False
        if not own.is_regular and any(other.is_regular for other in others):
            return False
        is_even = any(_largest_jump(own.profile, other.profile) < _JUMP for other in others)
        return is_even and own.peak < _PEAK * min(other.peak for other in others)


class _Pattern(NamedTuple):
    """Of a group's packets after its key frame."""

    profile: Array  # the running sums of their sizes
    # The largest ratio of a size to the largest around it, and at least 1. The first is often large anyway.
    peak: float
    # Whether its runs of B-frames are equally long. An encoder ends one early at a new picture, even where
    # noise and rate control leave no trace of that in the sizes.
    is_regular: bool

    @classmethod
    def of(cls, group: Sequence[VideoPacket]) -> Self:
        sizes = np.array([packet.size for packet in group[1:]], float)
        sizes += sizes.mean() / 10
        around = np.delete(sliding_window_view(np.pad(sizes, _SUMMED), 2 * _SUMMED + 1), _SUMMED, 1)
        stamps = np.array([packet.pts for packet in group])
        runs = np.diff(np.flatnonzero(stamps == np.maximum.accumulate(stamps))[1:])
        peak = max(1.0, (sizes / around.max(1))[1:].max())
        return cls(np.convolve(sizes, np.ones(_SUMMED), "valid"), peak, len(set(runs)) <= 1)


def _largest_jump(profile: Array, other: Array) -> float:
    """A shorter group is no measure for the end of this one."""
    if len(other) < len(profile) - _SUMMED:
        return np.inf
    ratios = np.log(profile[: len(other)] / other[: len(profile)])
    return float(np.exp(abs(ratios[_SUMMED:] - ratios[:-_SUMMED]).max()))
