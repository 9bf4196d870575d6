"""Turns decoded frames into samples, for files and cameras alike: their times, pixels and motion."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Array, Floats, Pixels
from rvit_deploy.video.decode.decoding import FRAMES_AT_ONCE, Decoded
from rvit_deploy.video.options import VideoOptions, check_rows
from rvit_deploy.video.picture.geometry import Layout, Shape, plan_layout
from rvit_deploy.video.picture.motion import patch_motion, patch_motions
from rvit_deploy.video.picture.scaling import Scaler, Still, StillMaker, colour_warning

# Source frames on each side of a sample that count toward its motion.
MOTION_REACH = 5


@dataclass(frozen=True)
class Sample:
    """`pixels` is [size, size, 3] RGB and `motion` is [grid, grid]. A held picture's samples share both."""

    time_seconds: float
    pixels: Pixels
    motion: Floats | None
    still: Still | None = None


class SampleTimes:
    """Generates the sample times start + k / fps that come before the end, each once."""

    def __init__(self, options: VideoOptions, *, tick_seconds: float = 0.0) -> None:
        self._fps, self._start, self._end = options.fps, options.start, options.end or math.inf
        # Matroska rounds to milliseconds, which would put a frame due at 2/3 s just after that time.
        self._rounding = tick_seconds / 2 if tick_seconds <= 1e-3 else 0.0
        self.rows = 0

    def is_past_end(self, seconds: float) -> bool:
        return seconds - self._rounding >= self._end

    def count_before(self, seconds: float) -> int:
        seconds -= self._rounding
        if seconds > self._end:
            seconds = self._end
        if seconds <= self._start + 1e-9:
            return 0
        # The margin keeps rounding from putting a time that equals `seconds` before it.
        return math.ceil((seconds - self._start) * self._fps - 1e-7) or 1

    def take_before(self, seconds: float) -> list[float]:
        first, due = self.rows, self.count_before(seconds)
        if due <= first:
            return []
        check_rows(due)
        self.rows = due
        return [self._start + k / self._fps for k in range(first, due)]


class MotionWindow:
    """Delays each sample until the frames after it have arrived, and averages the motion around it.

    A frame's map is computed at most once, and only if a sample needs it. With no `grid`, samples have no
    motion and are not delayed.
    """

    def __init__(self, grid: int | None) -> None:
        self._grid, self._ahead = grid, 0 if grid is None else MOTION_REACH
        self._maps: dict[int, Floats | Callable[[], Floats]] = {}
        self._waiting: deque[tuple[int, Sequence[float], Pixels, Still | None]] = deque()
        self._frame = -1

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def add_frame(self, motion: Floats | Callable[[], Floats] | None) -> None:
        """Call for every source frame, with None if it has no vectors."""
        self._frame += 1
        if motion is not None:
            self._maps[self._frame] = motion
            oldest = self._waiting[0][0] if self._waiting else self._frame
            while (first := next(iter(self._maps))) < oldest - MOTION_REACH:
                del self._maps[first]

    def add_samples(self, times: Sequence[float], pixels: Pixels, still: Still | None = None) -> None:
        """Sample the frame added last."""
        self._waiting.append((self._frame, times, pixels, still))

    def take_ready(self, *, ended: bool = False) -> Iterator[Sample]:
        while self._waiting and (ended or self._waiting[0][0] + self._ahead <= self._frame):
            frame, times, pixels, still = self._waiting.popleft()
            motion = None if self._grid is None else self._mean_around(frame, self._grid)
            for time in times:
                yield Sample(time, pixels, motion, still)

    def _mean_around(self, frame: int, grid: int) -> Floats:
        total, count = np.zeros((grid, grid), np.float32), 0
        for near in range(frame - MOTION_REACH, frame + MOTION_REACH + 1):
            if (motion := self._maps.get(near)) is not None:
                if callable(motion):
                    motion = self._maps[near] = motion()
                total += motion
                count += 1
        return total / np.float32(count or 1)


@dataclass(slots=True)
class Prepared:
    """What rows need of a frame, made by the thread that decoded it."""

    shape: Shape | None = None
    motion: Floats | None = None
    pixels: Pixels | None = None
    still: Still | None = None
    warnings: Sequence[str] = ()


SKIPPED = Prepared()


class Sampler:
    """Call `show` for each frame and `sample` for its times, and take the samples from `window`.

    `options.region` is in the pixels of `first_shape`, or of the first frame, and scales with a new size.
    """

    _shown: Decoded | Prepared = SKIPPED

    def __init__(
        self, options: VideoOptions, *, size: int, motion_grid: int | None, first_shape: Shape | None = None
    ) -> None:
        self._options, self._size, self._grid, self._first_shape = options, size, motion_grid, first_shape
        self._scaler = Scaler()
        self._stills = StillMaker() if options.stills else None
        self._layout: Layout | None = None
        self._unfinished: list[tuple[Prepared, Array]] = []
        self.warnings: list[str] = []
        self.forget_motion()

    def forget_motion(self) -> None:
        self.window = MotionWindow(self._grid)

    def show(self, frame: Decoded | Prepared) -> None:
        """Make this the current frame. Call it for every frame, sampled or not."""
        if isinstance(frame, Prepared):
            # A frame with no pixels is sampled only if damage holds it on screen. An earlier one stands in.
            self._shown = self._shown if frame.pixels is None else frame
            self.window.add_frame(frame.motion)
        else:
            self._shown, layout, grid, vectors = (
                frame,
                self._layout_of(frame.shape),
                self._grid,
                frame.vectors,
            )
            if vectors is None or grid is None:
                self.window.add_frame(None)
            else:  # copied, or the vectors would keep their picture alive for as long as they wait
                vectors = vectors.view(np.uint8).copy().view(vectors.dtype)
                self.window.add_frame(partial(patch_motion, vectors, layout, grid))

    def sample(self, times: Sequence[float]) -> None:
        """Queue the current frame as the sample for each of these times."""
        shown = self._shown if isinstance(self._shown, Prepared) else self._scaled(self._shown)
        if shown.pixels is None:
            raise VideoError(f"It is damaged, and has no picture at {times[0]:g} s. Give a later start.")
        for warning in shown.warnings:
            self._warn(warning)
        self.window.add_samples(times, shown.pixels, shown.still)

    def prepare(self, decoded: Decoded, *, pixels: bool) -> Prepared:
        """Do a frame's work now, for another Sampler to `show`. Its motion waits for `finish_motion`."""
        layout = self._layout_of(decoded.shape)
        prepared = self._scaled(decoded) if pixels else Prepared(layout.shape)
        if decoded.vectors is not None:
            self._unfinished.append((prepared, decoded.vectors))
            if len(self._unfinished) == FRAMES_AT_ONCE:
                self.finish_motion()
        return prepared

    def finish_motion(self) -> None:
        """The frames that were prepared since the last call must all have had one shape."""
        unfinished, self._unfinished = self._unfinished, []
        if unfinished and self._layout and self._grid:
            maps = patch_motions([vectors for _, vectors in unfinished], self._layout, self._grid)
            for (prepared, _), motion in zip(unfinished, maps, strict=True):
                prepared.motion = motion

    def _layout_of(self, shape: Shape) -> Layout:
        if self._layout is None or (self._layout.shape is not shape and self._layout.shape != shape):
            self._first_shape = self._first_shape or shape
            view = self._first_shape.view_of(self._options.region)
            self._layout = plan_layout(shape, size=self._size, fit=self._options.fit, view=view)
            if shape.orientation.skewed:
                self._warn("It is meant to be shown at a slant. The nearest quarter turn is used.")
        return self._layout

    def _scaled(self, decoded: Decoded) -> Prepared:
        frame, layout = decoded.frame, self._layout_of(decoded.shape)
        if frame.sw_format:  # NVDEC's frames stay on the GPU until one is sampled
            frame = frame.reformat(format=frame.sw_format.name)
        self._warn(colour_warning(frame))
        pixels = self._scaler.scale(frame, layout, self._options.resize)
        still = self._stills.make(frame, decoded.shape) if self._stills else None
        return Prepared(layout.shape, None, pixels, still, tuple(self.warnings))

    def _warn(self, warning: str | None) -> None:
        if warning and warning not in self.warnings:
            self.warnings.append(warning)
