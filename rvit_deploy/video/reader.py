"""`VideoReader`: decodes a video in one pass, and yields its samples."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

from rvit_deploy.bundle import Manifest
from rvit_deploy.errors import VideoError
from rvit_deploy.utils import in_background, result_of
from rvit_deploy.video.decode.sampling import Sample
from rvit_deploy.video.decode.track import Track
from rvit_deploy.video.options import LONG_GAP_SECONDS, MAX_ROWS, Source, VideoOptions, check_rows
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.packets import PacketReader
from rvit_deploy.video.source.sources import may_stall, naming_errors
from rvit_deploy.video.source.streams import BROADCAST_FORMATS, UseGpu, VideoInput
from rvit_deploy.video.source.urls import source_name

T = TypeVar("T")

# Rises whenever a video that was read wrongly is read rightly. Release 0.1 and the first record none.
READER_VERSION = 2
# A longer gap in a broadcast format is a splice or an outage, not a variable frame rate.
_BROADCAST_GAP_SECONDS = 10
_COUNTERS = ("bad_packets", "corrupt_frames", "lost_frames", "bad_timestamps", "logged_errors")


class VideoReader(AbstractContextManager["VideoReader"]):
    """Iterate once for the samples. `end_seconds`, `warnings` and `details` are complete after that.

    `threads` is divided among the videos that are open at once. NVDEC decodes in `use_gpu`'s context.
    With `defers`, large video is decoded key frames first: see `Sample`.
    """

    def __init__(
        self,
        source: Source,
        options: VideoOptions,
        *,
        size: int,
        motion_grid: int | None,
        threads: int,
        use_gpu: UseGpu | None = None,
        defers: bool = False,
    ) -> None:
        self.name, self._options = source_name(source), options
        self._use_gpu, self._may_stall = use_gpu, may_stall(source)
        self._pending: Future[Any] | None = None
        self._cleanup = ExitStack()
        self._samples: Generator[Sample, None, None] | None = None

        def open_track() -> Track:
            with naming_errors(self.name):
                track = Track(VideoInput(source, options, use_gpu), self._cleanup, size, motion_grid, threads)
                track.sampler.defers = defers
                _check_length(track.source, options)
                return track

        try:
            track = self._step(open_track)
        except BaseException:
            self.close()
            raise
        # Only `_track` and `_samples` hold the decoder, so closing ends its threads and frees its frames.
        self._track: Track | None = track
        self.codec, self.has_motion = track.source.codec, track.has_motion
        stated = min(track.source.stated_seconds or math.inf, options.end or math.inf) - options.start
        self.expected_seconds = stated if 0 < stated < math.inf else None
        self.end_seconds, self.warnings = options.start, track.sampler.warnings
        self.details: dict[str, Any] = {
            "reader_version": READER_VERSION,
            "container": track.source.format,
            "codec": self.codec,
            "video_stream": track.source.stream_number,
            "video_streams": len(track.source.videos),
            "stream_index": track.source.stream.index,
        }

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Sample]:
        if self._track is None:
            raise VideoError(f"{self.name}: This reader is closed or already read. Open the video again.")
        self._samples, self._track = self._read(self._track), None
        if self._may_stall or self._use_gpu:
            return iter(partial(self._step, partial(next, self._samples, None)), None)
        return self._samples

    def close(self) -> None:
        pending, self._pending = self._pending, None
        if pending and not pending.done():  # Ctrl-C has left it waiting, and it still uses the container
            pending.add_done_callback(lambda _: self.close())
            return
        if self._samples is not None:
            self._samples.close()
        self._track = self._samples = None
        self._cleanup.close()

    def _step(self, call: Callable[[], T]) -> T:
        """FFmpeg's wait for a server or a pipe is deaf to Ctrl-C, so the main thread hands it over."""

        def on_gpu() -> T:
            with (self._use_gpu or nullcontext)():
                return call()

        if not (self._may_stall and threading.current_thread() is threading.main_thread()):
            return on_gpu()
        self._pending = in_background(on_gpu, "download")
        return result_of(cast(Future[T], self._pending))

    def _read(self, track: Track) -> Generator[Sample, None, None]:
        try:
            with _forgetting_locals(), naming_errors(self.name), self._cleanup:
                yield from self._sample(track)
                self._report(track)
        finally:
            del track

    def _sample(self, track: Track) -> Iterator[Sample]:
        options, sampler, length = self._options, track.sampler, 0.0
        for shown in track.frames():
            track.damage.refuse_if(options.strict)
            sampler.show(shown.frame)
            if sampler.sample_until(length := shown.end_seconds):
                check_rows(sampler.times.rows)
                self.details["offset_seconds"] = track.offset_seconds
            if sampler.waiting:
                yield from sampler.take_ready()
            if sampler.times.is_past_end(length) and not sampler.waiting:
                track.stop()
                break
        track.damage.refuse_if(options.strict)
        if not sampler.times.rows:
            raise VideoError(f"start cannot be {options.start:g} s. The video ends at {length:.3f} s.")
        yield from sampler.take_ready(ended=True)
        self.end_seconds = min(length, options.end or math.inf)

    def _report(self, track: Track) -> None:
        damage = track.damage
        missing = damage.missing_seconds(track.source.frame_seconds)
        if faults := damage.describe():
            about = f" About {missing:,.2f} s is missing." if missing else ""
            self.warnings.append(f"The video is damaged: {faults}.{about}")
        gap = track.timeline.longest_gap_seconds
        if gap > (_BROADCAST_GAP_SECONDS if track.source.format in BROADCAST_FORMATS else LONG_GAP_SECONDS):
            jump = f"Its timestamps jump by {gap:,.0f} s."
            self.warnings.append(f"{jump} The last picture is held through the gap.")
        self.warnings += [*damage.doubts, *(track.extractor.warnings if track.extractor else ())]
        assert track.sampler.first_shape
        width, height = track.sampler.first_shape.displayed
        self.details |= {"displayed_width": width, "displayed_height": height}
        self.details |= {name: getattr(damage, name) for name in _COUNTERS}
        self.details["missing_seconds"] = round(missing, 3)


def _check_length(source: VideoInput, options: VideoOptions) -> None:
    """Refuse at once a file that gives too many rows, by its header and by a second, demux-only pass."""
    seconds = options.start + MAX_ROWS / options.fps
    if source.path and min(source.stated_seconds, options.end or math.inf) > seconds:
        again = VideoInput(source.path, VideoOptions(video_stream=source.stream_number))
        with again.container:
            packets = PacketReader(again, Damage())
            stamps = (packet.dts * again.tick_seconds for packet in packets if packet.dts is not None)
            first = next(stamps, 0.0)
            if any(stamp - first > seconds for stamp in stamps):
                check_rows(math.inf)


@contextmanager
def _forgetting_locals() -> Iterator[None]:
    """Clear a VideoError's traceback locals, which would keep the decoder and its threads alive."""
    handling = sys.exception()  # the caller's own, which is left alone
    try:
        yield
    except VideoError as error:
        cause: BaseException | None = error
        while cause is not None and cause is not handling:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def open_for(manifest: Manifest, source: Source, **options: Any) -> VideoReader:
    """Open `source` for the pictures that this model sees by default. `options` are VideoOptions' fields."""
    usual = manifest.preprocessing
    settled = VideoOptions(fit=usual.fit, resize=usual.resize, **options)
    return VideoReader(source, settled, size=manifest.vision.image_size, motion_grid=None, threads=1)
