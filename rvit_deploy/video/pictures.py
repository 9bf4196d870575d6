"""Single pictures, through the same geometry and scaler as video."""

import io
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial

import numpy as np

from rvit_deploy.bundle import ResizeFilter
from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.options import Fit, Region
from rvit_deploy.utils import DaemonPool, Pixels, in_background, result_of
from rvit_deploy.video.options import MAX_PIXELS, Source, VideoOptions
from rvit_deploy.video.picture.geometry import Shape, plan_layout
from rvit_deploy.video.picture.scaling import Scaler, rgb_frame
from rvit_deploy.video.reader import VideoReader
from rvit_deploy.video.source.sources import may_stall, naming_errors, read_whole
from rvit_deploy.video.source.urls import source_name

# One thread copies the pictures for all of these, and is the limit beyond them.
_MOST_RESIZERS = 8


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scaler = Scaler(photo=True)


_per_thread = _PerThread()


def fit_picture(
    rgb: Pixels,
    *,
    size: int,
    fit: Fit = "crop",
    resize: ResizeFilter = "bicubic",
    region: Region | None = None,
) -> Pixels:
    """A new [size, size, 3] array from an [H, W, 3] uint8 picture that the host decoded."""
    return _begin_fit(rgb, VideoOptions(fit=fit, resize=resize, region=region), size)()


def fit_pictures(
    pictures: Iterable[Pixels], options: VideoOptions, *, size: int, threads: int
) -> Generator[Pixels, None, None]:
    """`fit_picture` of each, in order. Each is copied before the next is taken, so one buffer will do."""
    fits = (_begin_fit(rgb, options, size) for rgb in pictures)
    if (threads := min(threads, _MOST_RESIZERS)) == 1:
        yield from (finish() for finish in fits)
        return
    running: deque[Future[Pixels]] = deque()
    with closing(DaemonPool(threads, "rvit-resize")) as pool:
        for finish in fits:
            running.append(pool.submit(finish))
            while running and (len(running) > 2 * threads or running[0].done()):
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _begin_fit(rgb: Pixels, options: VideoOptions, size: int) -> Callable[[], Pixels]:
    """Check and copy the picture. Any thread may call the result, which resizes it."""
    if not isinstance(rgb, np.ndarray):
        raise OptionError(f"The picture is a {type(rgb).__name__}. Give a uint8 NumPy array [H, W, 3].")
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not 0 < rgb.size <= 3 * MAX_PIXELS:
        raise OptionError(
            f"The picture is {rgb.dtype} {list(rgb.shape)}. Give uint8 RGB [H, W, 3], "
            f"of 1 to {MAX_PIXELS:,} pixels."
        )
    shape = Shape(rgb.shape[1], rgb.shape[0])
    layout = plan_layout(shape, size=size, fit=options.fit, view=shape.view_of(options.region))
    x, y = layout.x, layout.y
    if x.scaled == x.length and y.scaled == y.length:
        square = layout.place(rgb[y.start : y.start + y.length, x.start : x.start + x.length])
        return lambda: square
    name = f"a {shape.width}x{shape.height} picture"
    with naming_errors(name):
        frame = rgb_frame(rgb)

    def finish() -> Pixels:
        with naming_errors(name):
            return _per_thread.scaler.scale(frame, layout, options.resize)

    return finish


def read_picture(source: Source, *, size: int, fit: Fit = "crop", resize: ResizeFilter = "bicubic") -> Pixels:
    """An image file as a viewer shows it, upright and in sRGB, as [size, size, 3]. Damage is an error.

    A format that only FFmpeg knows, such as DPX or a video, gives its first frame.
    """
    from rvit_deploy.video.picture.pillow_frames import UnknownFormatError, pillow_frames

    with naming_errors(source_name(source)):
        read = partial(read_whole, source)
        data = result_of(in_background(read, "download")) if may_stall(source) else read()
        try:
            rgb, _ = next(pillow_frames(data))
        except UnknownFormatError:
            options = VideoOptions(fit=fit, resize=resize, end=1e-3, strict=True)
            with (
                suppress(VideoError),
                VideoReader(io.BytesIO(data), options, size=size, motion_grid=None, threads=1) as video,
            ):
                return next(iter(video)).pixels
            raise
    return fit_picture(rgb, size=size, fit=fit, resize=resize)
