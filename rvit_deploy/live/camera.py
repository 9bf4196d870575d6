"""`CameraFeed`: decodes a live source, drops frames when behind, and reconnects when it is lost."""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import Any

from av import FFmpegError, Packet, VideoStream
from av.error import ExitError

from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.live.connection import Connection, Received
from rvit_deploy.live.feed import POLL_SECONDS, Arrival, Feed
from rvit_deploy.live.sampler import LiveClock, LiveSampler
from rvit_deploy.runtime import Pipeline, Settings, log_warnings, why_no_motion
from rvit_deploy.utils import logger
from rvit_deploy.video import (
    Damage,
    Decoder,
    Sample,
    Source,
    UseGpu,
    as_sentence,
    cause_of,
    exports_motion,
    is_url,
    naming_errors,
)

# How long packets and samples may stay queued before they are dropped.
PATIENCE_SECONDS = 3.0
FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 10.0
# Video can flow for a whole group of pictures before a key frame comes.
_TIMEOUTS_FOR_A_PICTURE = 6
_MAX_QUEUED_SAMPLES = 512
# Each frame thread delays every picture by a frame, so only larger pictures get them.
_ONE_THREAD_PIXELS, _MAX_THREADS = 1920 * 1088, 4
_REPEAT_WARNING_SECONDS = 60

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
    def __init__(
        self,
        pipeline: Pipeline,
        source: Source,
        settings: Settings,
        *,
        max_delay_seconds: float,
        timeout_seconds: float,
    ) -> None:
        super().__init__(pipeline, source, settings)
        if settings.video.motion_reader != "pyav":
            raise OptionError(f"motion_reader {settings.video.motion_reader!r} cannot read a live source.")
        self._max_delay, self._timeout = max_delay_seconds, timeout_seconds
        self._patience = max(PATIENCE_SECONDS, max_delay_seconds)
        self._use_gpu: UseGpu | None = None
        self._clock, self._damage = LiveClock(), Damage()
        self._dropped = self._reconnections = 0
        self._reported = dict.fromkeys(_WARNINGS, 0)
        self._logged: dict[str, float] = {}
        self._details: dict[str, Any] = {}
        self._codec_warnings: list[str] = []
        self._sampler: LiveSampler | None = None
        self._pictured = self._arrived = 0.0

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
        self._use_gpu = self._pipeline.gpu_for(self._settings, self.name)
        with (self._use_gpu or nullcontext)(), naming_errors(self.name):
            while not self._is_over():
                began = time.monotonic()
                cause = self._connect()
                if cause is None or self._is_over():
                    break
                if self._clock.start_utc is None:  # a wrong address or password would never come right
                    raise VideoError(cause)
                if self._pictured - began > LAST_RETRY_SECONDS:
                    delays = retry_delays()
                self._wait_to_retry(cause, next(delays))

    def _is_over(self) -> bool:
        end = self._settings.video.end
        out_of_time = self.interrupted and end is not None and self._clock.elapsed_seconds() >= end
        return self.stopping or out_of_time or bool(self._sampler and self._sampler.finished)

    def _wait_to_retry(self, cause: str, seconds: float) -> None:
        is_news = self._may_log("outage") or not self.interrupted
        level = logging.WARNING if is_news else logging.DEBUG
        logger.log(level, "%s: %s Connecting again in %.1f s.", self.name, cause, seconds)
        self._clock.disconnect()
        self.interrupted = True
        self.news.set()
        until = time.monotonic() + seconds
        while not self._is_over() and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))

    def _connect(self) -> str | None:
        """Decode for as long as one connection lasts. Returns why it was lost, or None at a proper end."""
        options = self._settings.video
        connection = Connection(
            self._source,
            options,
            timeout_seconds=self._timeout,
            patience_seconds=self._patience,
            use_gpu=self._use_gpu,
        )
        with closing(connection):
            self._pictured = began = time.monotonic()
            self._decode(connection)
            ended, error = connection.ended, connection.error
        pictured = self._pictured > began
        if self._is_over():
            return None
        if error is not None and not isinstance(error, FFmpegError | OSError | VideoError):
            raise error
        if isinstance(error, ExitError | TimeoutError):
            cause = f"The server sent no video within {self._timeout:g} s."
        elif error is not None:
            cause = as_sentence(cause_of(error))
        else:
            cause = "The stream ended." if ended and pictured else "No picture could be decoded."
        if is_url(self._source) and not connection.is_recording:
            return cause
        if error is not None or not pictured:
            raise VideoError(cause)
        return None

    def _decode(self, connection: Connection) -> None:
        first, _ = self._next_packet(connection)
        if first is None:
            return
        sampler, decoder = self._prepare(connection)
        following, after_skip = [first], False

        def until_a_skip() -> Iterator[Packet[VideoStream]]:
            received: Received | None = following.pop()
            while received:
                self._arrived = received.arrived
                yield received.packet
                received, skipped = self._next_packet(connection)
                if received and skipped:
                    following.append(received)
                    return

        frames = 0
        while following:
            for frame in decoder.decode(until_a_skip()):
                if self._settings.video.strict:
                    self._damage.refuse()
                stamp = frame.stamp_seconds if connection.has_timestamps else None
                # A bare file has no timestamps, and RTSP's, which count from 0, lack the first.
                is_counted = connection.is_recording or (connection.format == "rtsp" and not frames)
                if stamp is None and is_counted and not after_skip:
                    stamp = frames * connection.frame_seconds
                seconds = self._clock.place(stamp, self._arrived, after_skip=after_skip)
                if self.interrupted:
                    logger.info("%s: Resumed at %.1f s.", self.name, seconds)
                    sampler.leave_gap()
                    self._reconnections += 1
                    self.interrupted = False
                missed = sampler.add(frame.frame, seconds, self._arrived)
                self._dropped += missed * after_skip
                self._pictured, after_skip, frames = time.monotonic(), False, frames + 1
            sampler.interrupt(min(connection.frame_seconds, 1.0))
            connection.stream.codec_context.flush_buffers()
            # Frames that refer back across a skip are no damage.
            self._damage.lost_frames, after_skip = 0, True
        self._dropped += round(connection.skipped_since(self._arrived) * self._settings.video.fps)

    def _next_packet(self, connection: Connection) -> tuple[Received | None, bool]:
        """None at the end of the connection or the run, or once no picture has come for too long."""
        patience = _TIMEOUTS_FOR_A_PICTURE * self._timeout if is_url(self._source) else math.inf
        while not (self._is_over() or connection.ended or time.monotonic() - self._pictured > patience):
            deadline = self._sampler.deadline if self._sampler else math.inf
            received, skipped = connection.next_packet(min(POLL_SECONDS, deadline - time.monotonic()))
            if received:
                return received, skipped
            if self._sampler:
                self._sampler.release()
        return None, False

    def _prepare(self, connection: Connection) -> tuple[LiveSampler, Decoder]:
        settings, context = self._settings, connection.stream.codec_context
        codec, on_gpu = context.codec.canonical_name, settings.video.decoder == "nvdec"
        has_motion = settings.needs_motion and exports_motion(connection.stream, settings.video)
        without_motion = why_no_motion(has_motion, codec, settings)
        self._details = {"container": connection.format, "codec": codec}
        if self._sampler is None:
            vision = self._pipeline.manifest.vision
            self.without_motion = without_motion
            self._sampler = LiveSampler(
                settings.video,
                self._put,
                size=vision.image_size,
                motion_grid=vision.grid if has_motion else None,
                max_delay_seconds=self._max_delay,
            )
        elif self.without_motion is None:
            # It may be back with another codec. Under a map of zeros, `motion` keeps what `change` does.
            _, self._codec_warnings = self._pipeline.settle_keep(settings, without_motion)
        is_large = context.width * context.height > _ONE_THREAD_PIXELS and not on_gpu
        threads = min(self._pipeline.threads, _MAX_THREADS) if is_large else 1
        vectors = has_motion and self.without_motion is None
        return self._sampler, Decoder(connection.stream, self._damage, threads=threads, vectors=vectors)

    def _put(self, sample: Sample, arrived: float) -> None:
        now = time.monotonic()
        with self.queue.changed:
            queue = self.queue.items
            if queue and (now - queue[0].queued > self._patience or len(queue) >= _MAX_QUEUED_SAMPLES):
                # All at once: each gap costs an I-frame, so dropping one at a time would slow us further.
                self._dropped += len(queue)
                queue.clear()
            self.queue.put(Arrival(sample, arrived, now))
        self.news.set()
