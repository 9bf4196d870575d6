"""Scales decoded frames into samples, for files and cameras alike. The caller chooses the times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Array, Floats, Pixels
from rvit_deploy.video.decode.decoding import FRAMES_AT_ONCE, Decoded
from rvit_deploy.video.decode.sampling import MotionWindow
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.picture.geometry import Layout, Shape, plan_layout
from rvit_deploy.video.picture.motion import patch_motion, patch_motions
from rvit_deploy.video.picture.scaling import Scaler, colour_warning
from rvit_deploy.video.picture.stills import Still, StillMaker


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
