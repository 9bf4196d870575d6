"""Turns decoded frames into samples, for files and cameras alike: their times, pixels and motion."""

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from av.video.reformatter import VideoReformatter

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Floats, Pixels
from rvit_deploy.video.decode.decoding import Decoded
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.picture.geometry import Layout, Shape, plan_layout
from rvit_deploy.video.picture.motion import patch_motions
from rvit_deploy.video.picture.scaling import Scaler, Still, colour_warning

# Source frames on each side of a sample that count toward its motion.
MOTION_REACH = 5


@dataclass(frozen=True)
class Sample:
    """`pixels` is [size, size, 3] RGB and `motion` is [grid, grid]. A held picture's samples share both.

    Attributes:
        decode: Only if the frame is deferred. It starts the decoding. `pixels` are an earlier frame's.
        key_frames: Beside deferred frames, the time and pixels of those since the last sample.
    """

    time_seconds: float
    pixels: Pixels
    motion: Floats | None
    still: Still | None = None
    decode: Callable[[], Future[Pixels]] | None = None
    key_frames: Sequence[tuple[float, Pixels]] = ()


class SampleTimes:
    """Generates the sample times start + k / fps that come before the end, each once."""

    def __init__(self, options: VideoOptions, *, tick_seconds: float = 0.0) -> None:
        self._fps, self._start, self._end = options.fps, options.start, options.end or math.inf
        # Matroska rounds to milliseconds, which would put a frame due at 2/3 s just after that time.
        self._rounding = tick_seconds / 2 if tick_seconds <= 1e-3 else 0.0
        self.rows = 0

    @property
    def is_finished(self) -> bool:
        return self._end < math.inf and self.rows >= self.count_before(math.inf)

    def is_past_end(self, seconds: float) -> bool:
        return seconds - self._rounding >= self._end

    def count_before(self, seconds: float) -> int:
        seconds = min(seconds - self._rounding, self._end)
        if seconds <= self._start + 1e-9:
            return 0
        # The margin keeps rounding from putting a time that equals `seconds` before it.
        return math.ceil((seconds - self._start) * self._fps - 1e-7) or 1

    def skip_to(self, seconds: float) -> int:
        """Pass over the times before `seconds`, and return how many there were."""
        skipped = max(0, self.count_before(seconds) - self.rows)
        self.rows += skipped
        return skipped

    def take_before(self, seconds: float) -> list[float]:
        first = self.rows
        return [self._start + k / self._fps for k in range(first, first + self.skip_to(seconds))]


@dataclass(slots=True)
class Prepared:
    """What rows need of a frame, made by the thread that decoded it."""

    shape: Shape | None = None
    motion: Floats | None = None
    pixels: Pixels | None = None
    still: Still | None = None
    warnings: Sequence[str] = ()
    decode: Callable[[], Future[Pixels]] | None = None  # in place of the pixels of a deferred frame


SKIPPED = Prepared()


@dataclass
class Sampler:
    """For each frame, call `show`, `sample_until` its end, and then `take_ready`.

    With a `motion_grid`, a sample waits for the frames after it, and has the mean motion of those around it.
    `options.region` is in the pixels of `first_shape`, or of the first frame, and scales with a new size.
    """

    options: VideoOptions
    size: int
    motion_grid: int | None
    tick_seconds: float
    first_shape: Shape | None = None
    defers: bool = False  # whether the taker of the samples can do without some frames' pixels

    def __post_init__(self) -> None:
        self.times = SampleTimes(self.options, tick_seconds=self.tick_seconds)
        self.reach = MOTION_REACH if self.motion_grid else 0
        self.warnings: list[str] = []
        self._scaler, self._reformatter = Scaler(), VideoReformatter()
        self._layout: Layout | None = None
        self._shown: Decoded | Prepared = SKIPPED
        self._frames, self._since_seconds = 0, 0.0
        self._current: Decoded | Prepared = SKIPPED
        self._key_frames: list[tuple[float, Pixels]] = []
        # A Decoded frame's map is computed only if a sample needs it, and then takes the place of its call.
        self._maps = deque[Floats | Callable[[], list[Floats]] | None](maxlen=2 * self.reach + 1)
        self.waiting: deque[tuple[int, list[float], Sample]] = deque()

    def show(self, frame: Decoded | Prepared) -> None:
        """Make this the current frame. Call it for every frame, sampled or not."""
        self._frames, self._current = self._frames + 1, frame
        if isinstance(frame, Prepared):
            # An earlier frame stands in for one that is deferred, or that damage holds on screen.
            self._shown = self._shown if frame.pixels is None else frame
            self._maps.append(frame.motion)
            return
        self._shown, layout = frame, self._layout_of(frame.shape)
        if frame.vectors is None or self.motion_grid is None:
            self._maps.append(None)
        else:  # copied, or the vectors would keep their picture alive for as long as they wait
            vectors = frame.vectors.view(np.uint8).copy().view(frame.vectors.dtype)
            self._maps.append(partial(patch_motions, [vectors], layout, self.motion_grid))

    def sample_until(self, seconds: float) -> int:
        """Queue the current frame as the sample for each time before `seconds`, and return how many."""
        current = self._current if isinstance(self._current, Prepared) else SKIPPED
        if times := self.times.take_before(seconds):
            shown = self._shown if isinstance(self._shown, Prepared) else self._scaled(self._shown)
            if shown.pixels is None:
                raise VideoError(f"It is damaged, and has no picture at {times[0]:g} s. Give a later start.")
            for warning in shown.warnings:
                self._warn(warning)
            first = Sample(times[0], shown.pixels, None, shown.still, current.decode, self._key_frames)
            self.waiting.append((self._frames, times, first))
            self._key_frames = []
        elif current.pixels is not None:
            self._key_frames = [*self._key_frames[-1:], (self._since_seconds, current.pixels)]
        self._since_seconds = seconds
        return len(times)

    def take_ready(self, *, ended: bool = False) -> Iterator[Sample]:
        while self.waiting and (ended or self.waiting[0][0] + self.reach <= self._frames):
            frame, times, first = self.waiting.popleft()
            motion = self._mean_motion(self._frames - frame + self.reach + 1)
            yield replace(first, motion=motion)
            yield from (Sample(time, first.pixels, motion, first.still, first.decode) for time in times[1:])

    def forget_motion(self) -> None:
        self._maps.clear()

    def _mean_motion(self, latest_frames: int) -> Floats | None:
        if self.motion_grid is None:
            return None
        total, count = np.zeros((self.motion_grid, self.motion_grid), np.float32), 0
        for at in range(len(self._maps))[-latest_frames:]:
            if (motion := self._maps[at]) is not None:
                if callable(motion):
                    motion = self._maps[at] = motion()[0]
                total += motion
                count += 1
        return total / np.float32(count or 1)

    def prepare(self, frames: dict[int, Decoded], sampled: Container[int]) -> dict[int, Prepared]:
        """Do the work on frames of one shape now, for another Sampler to `show`. The keys are stamps."""
        prepared, vectors = {}, {}
        for stamp, decoded in frames.items():
            layout = self._layout_of(decoded.shape)
            prepared[stamp] = self._scaled(decoded) if stamp in sampled else Prepared(layout.shape)
            if decoded.vectors is not None:
                vectors[stamp] = decoded.vectors
        if vectors and self.motion_grid:
            maps = patch_motions(list(vectors.values()), layout, self.motion_grid)
            for stamp, motion in zip(vectors, maps, strict=True):
                prepared[stamp].motion = motion
        return prepared

    def _layout_of(self, shape: Shape) -> Layout:
        if self._layout is None or (self._layout.shape is not shape and self._layout.shape != shape):
            self.first_shape = self.first_shape or shape
            view = self.first_shape.view_of(self.options.region)
            self._layout = plan_layout(shape, size=self.size, fit=self.options.fit, view=view)
            if shape.orientation.skewed:
                self._warn("It is meant to be shown at a slant. The nearest quarter turn is used.")
        return self._layout

    def pixels_of(self, decoded: Decoded) -> Pixels:
        return self._scaler.scale(decoded.frame, self._layout_of(decoded.shape), self.options.resize)

    def _scaled(self, decoded: Decoded) -> Prepared:
        frame, layout = decoded.frame, self._layout_of(decoded.shape)
        if frame.sw_format:  # NVDEC's frames stay on the GPU until one is sampled
            frame = frame.reformat(format=frame.sw_format.name)
        self._warn(colour_warning(frame))
        pixels = self._scaler.scale(frame, layout, self.options.resize)
        still = Still.of(frame, decoded.shape, self._reformatter) if self.options.stills else None
        return Prepared(layout.shape, None, pixels, still, tuple(self.warnings))

    def _warn(self, warning: str | None) -> None:
        if warning and warning not in self.warnings:
            self.warnings.append(warning)
