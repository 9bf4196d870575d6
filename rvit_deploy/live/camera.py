"""`CameraFeed`: decodes a live source, drops frames when behind, and reconnects when it is lost."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, groupby
from typing import Any

from rvit_deploy.errors import OptionError, VideoError, mention
from rvit_deploy.live.connection import Connection, Received
from rvit_deploy.live.feed import Arrival, Feed
from rvit_deploy.live.sampler import LiveClock, LiveSampler
from rvit_deploy.options import LiveOptions
from rvit_deploy.runtime import Pipeline, Settings, log_warnings, why_no_motion
from rvit_deploy.utils import POLL_SECONDS, logger
from rvit_deploy.video import Damage, Decoder, Sample, Sampler, Source, VideoInput, is_url, naming_errors

# How long packets and samples may stay queued before they are dropped.
MAX_WAIT_SECONDS = 3.0
FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 10.0
# Video can flow for a whole group of pictures before a key frame comes.
_TIMEOUTS_FOR_A_PICTURE = 6
_MAX_QUEUED_SAMPLES = 512
# Each frame thread delays every picture by a frame, so only larger pictures get them.
_ONE_THREAD_PIXELS, _MAX_THREADS = 1920 * 1088, 4
_REPEAT_WARNING_SECONDS = 60
_JPEG_FORMATS = ("mpjpeg", "jpeg_pipe")
# Any camera's timestamps may have been rounded to milliseconds.
_TICK_SECONDS = 0.001

_WARNINGS = {
    "dropped_frames": "Frames were dropped, because encoding or its caller fell behind.",
    "reconnections": "The connection was lost, which left a gap.",
    "bad_packets": "The video is damaged.",
    "corrupt_frames": "The video is damaged.",
}


def retry_delays() -> Iterator[float]:
    """Exponential backoff with jitter, so that a restarted server's cameras do not all retry at once."""
    seconds = FIRST_RETRY_SECONDS
    while True:
        yield seconds * random.uniform(0.8, 1)
        seconds = min(2 * seconds, LAST_RETRY_SECONDS)


class CameraFeed(Feed):
    is_live = True

    def __init__(self, pipeline: Pipeline, source: Source, settings: Settings, options: LiveOptions) -> None:
        super().__init__(pipeline, source, settings, options)
        if (reader := settings.video.motion_reader) != "pyav":
            raise OptionError(f"{mention('motion_reader')} {reader!r} cannot read a live source.")
        self._timeout = options["timeout_seconds"]
        self._max_wait = max(MAX_WAIT_SECONDS, self.max_delay_seconds)
        self._clock, self._damage = LiveClock(), Damage()
        self._dropped = self._reconnections = 0
        self._reported = dict.fromkeys(_WARNINGS, 0)
        self._logged: dict[str, float] = {}
        self._details: dict[str, Any] = {}
        self._codec_warnings: list[str] = []
        self._sampler: LiveSampler | None = None
        self._pictured = 0.0

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        totals = {
            "dropped_frames": self._dropped,
            "reconnections": self._reconnections,
            "bad_packets": self._damage.bad_packets,
            "corrupt_frames": self._damage.corrupt_frames,
        }
        counts = {name: total - self._reported[name] for name, total in totals.items()}
        self._reported = totals
        lasting = list(self._sampler.pictures.warnings) if self._sampler else []
        passing = list(dict.fromkeys(_WARNINGS[name] for name, count in counts.items() if count))
        news = [each for each in lasting if self._may_log(each, again_in_seconds=math.inf)]
        news += [each for each in passing if each != _WARNINGS["reconnections"] and self._may_log(each)]
        log_warnings(self.name, news)
        metadata = {"start_utc": self._clock.start_utc, "live": counts, "video": self._details}
        return metadata, self._codec_warnings + lasting + passing

    def _may_log(self, topic: str, again_in_seconds: float = _REPEAT_WARNING_SECONDS) -> bool:
        if time.monotonic() < self._logged.get(topic, -math.inf):
            return False
        self._logged[topic] = time.monotonic() + again_in_seconds
        return True

    def _read(self) -> None:
        delays = retry_delays()
        use_gpu = self.pipeline.gpu_for(self.settings, self.name)
        connect = partial(VideoInput, self._source, self.settings.video, use_gpu, self._timeout)
        with (use_gpu or nullcontext)(), naming_errors(self.name):
            while not self._is_done():
                began = time.monotonic()
                cause = self._connect(connect)
                if cause is None or self._is_done():
                    break
                if self._clock.start_utc is None:  # a wrong address or password would never come right
                    raise VideoError(cause)
                if self._pictured - began > LAST_RETRY_SECONDS:
                    delays = retry_delays()
                self._wait_to_retry(cause, next(delays))

    def _is_done(self) -> bool:
        end = self.settings.video.end
        out_of_time = self.interrupted and end is not None and self._clock.elapsed_seconds() >= end
        is_finished = self._sampler is not None and self._sampler.pictures.times.is_finished
        return self.stopping or out_of_time or is_finished

    def _wait_to_retry(self, cause: str, seconds: float) -> None:
        is_news = self._may_log("outage") or not self.interrupted
        level = logging.WARNING if is_news else logging.DEBUG
        logger.log(level, "%s: %s Connecting again in %.1f s.", self.name, cause, seconds)
        self._clock.disconnect()
        self.interrupted = True
        self.news.set()
        until = time.monotonic() + seconds
        while not self._is_done() and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))

    def _connect(self, connect: Callable[[], VideoInput]) -> str | None:
        """Decode for as long as one connection lasts. Returns why it was lost, or None at a proper end."""
        connection = Connection(connect, timeout_seconds=self._timeout, max_wait_seconds=self._max_wait)
        with closing(connection):
            self._pictured = began = time.monotonic()
            self._decode(connection)
            ended, error = connection.ended, connection.error
        pictured = self._pictured > began
        if self._is_done():
            return None
        if error is not None and not isinstance(error, VideoError):
            raise error
        cause = str(error or ("The stream ended." if ended and pictured else "No picture could be decoded."))
        if is_url(self._source) and not connection.is_recording:
            return cause
        if error is not None or not pictured:
            raise VideoError(cause)
        return None

    def _decode(self, connection: Connection) -> None:
        packets = self._packets(connection)
        if (first := next(packets, None)) is None:
            return
        latest: Received = first
        source = connection.source
        sampler, decoder = self._prepare(source)
        # For these, FFmpeg makes up times at 25 frames a second, whatever the camera's rate.
        has_timestamps = connection.is_recording or not (source.is_bare or source.format in _JPEG_FORMATS)
        frames, after_skip = 0, False
        for _, unbroken in groupby(chain([first], packets), lambda each: each.skips):
            for frame in decoder.decode((latest := each).packet for each in unbroken):
                self._damage.refuse_if(self.settings.video.strict)
                stamp = frame.stamp_seconds if has_timestamps else None
                # A bare file has no timestamps, and RTSP's, which count from 0, lack the first.
                is_counted = connection.is_recording or (source.format == "rtsp" and not frames)
                if stamp is None and is_counted and not after_skip:
                    stamp = frames * source.frame_seconds
                seconds = self._clock.place(stamp, latest.arrived, after_skip=after_skip)
                if self.interrupted:
                    logger.info("%s: Resumed at %.1f s.", self.name, seconds)
                    sampler.leave_gap()
                    self._reconnections += 1
                    self.interrupted = False
                missed = sampler.add(frame.frame, seconds, latest.arrived)
                self._dropped += missed * after_skip
                self._pictured, after_skip, frames = time.monotonic(), False, frames + 1
            sampler.interrupt(min(source.frame_seconds, 1.0))
            decoder.rewind()
            # Frames that refer back across a skip are no damage.
            self._damage.lost_frames, after_skip = 0, True
        self._dropped += round(connection.skipped_since(latest) * self.settings.video.fps)

    def _packets(self, connection: Connection) -> Iterator[Received]:
        """Until the end of the connection or the run, or until no picture has come for too long."""
        limit = _TIMEOUTS_FOR_A_PICTURE * self._timeout if is_url(self._source) else math.inf
        while not (self._is_done() or connection.ended or time.monotonic() - self._pictured > limit):
            deadline = self._sampler.deadline if self._sampler else math.inf
            if received := connection.next_packet(min(POLL_SECONDS, deadline - time.monotonic())):
                yield received
            elif self._sampler:
                self._sampler.release()

    def _prepare(self, source: VideoInput) -> tuple[LiveSampler, Decoder]:
        settings, context, vision = self.settings, source.stream.codec_context, self.pipeline.manifest.vision
        has_motion = settings.needs_motion and source.exports_motion
        without_motion = why_no_motion(has_motion, source.codec, settings)
        self._details = {"container": source.format, "codec": source.codec}
        if self._sampler is None:
            self.without_motion = without_motion
            grid = vision.grid if has_motion else None
            pictures = Sampler(settings.video, vision.image_size, grid, _TICK_SECONDS)
            self._sampler = LiveSampler(pictures, self._put, self.max_delay_seconds)
        elif self.without_motion is None:
            # It may be back with another codec. Under a map of zeros, `motion` keeps what `change` does.
            _, self._codec_warnings = self.pipeline.settle_keep(settings, without_motion)
        is_large = context.width * context.height > _ONE_THREAD_PIXELS and settings.video.decoder != "nvdec"
        threads = min(self.pipeline.threads, _MAX_THREADS) if is_large else 1
        vectors = has_motion and self.without_motion is None
        return self._sampler, Decoder(
            source.stream, self._damage, threads=threads, vectors=vectors, stand_in=source.stand_in
        )

    def _put(self, sample: Sample, arrived: float) -> None:
        now = time.monotonic()
        with self.queue.changed:
            queue = self.queue.items
            if queue and (now - queue[0].queued > self._max_wait or len(queue) >= _MAX_QUEUED_SAMPLES):
                # All at once: each gap costs an I-frame, so dropping one at a time would slow us further.
                self._dropped += len(queue)
                queue.clear()
            self.queue.put(Arrival(sample, arrived, now))
        self.news.set()
