"""One connection to a live source. Its own thread receives the packets, so slow decoding cannot stall it."""

from __future__ import annotations

import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

from av import Packet, VideoStream
from av.format import Flags

from rvit_deploy.live.feed import JOIN_SECONDS, POLL_SECONDS
from rvit_deploy.utils import ClosableQueue
from rvit_deploy.video import Input, Source, VideoOptions, ends_the_file
from rvit_deploy.video.source import ffmpeg_log, streams
from rvit_deploy.video.source import streams as opening

# Only a source that is much faster than real time fills this before its packets are too old.
_MAX_QUEUED_BYTES = 128 << 20


@dataclass(frozen=True)
class Received:
    packet: Packet[VideoStream]
    arrived: float  # on time.monotonic


class Connection:
    """A queue of packets that begins at a key frame, and skips to a later one after `patience_seconds`.

    The attributes that describe the stream are set before the first packet.
    """

    stream: VideoStream
    format: str
    frame_seconds: float
    has_timestamps: bool

    def __init__(
        self,
        source: Source,
        options: VideoOptions,
        *,
        timeout_seconds: float,
        patience_seconds: float,
        use_gpu: opening.UseGpu | None = None,
    ) -> None:
        self._use_gpu = use_gpu
        self._source, self._options = source, options
        self._timeout, self._patience = timeout_seconds, patience_seconds
        self.is_recording = False  # it has an end, and is played at its own speed
        self.error: Exception | None = None
        self._queue = ClosableQueue[Received]()
        self._bytes, self._last_arrived = 0, 0.0
        self._wants_key = True
        self._skipped = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rvit-receive", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(JOIN_SECONDS if self._queue.is_closed else 3 * POLL_SECONDS)

    @property
    def ended(self) -> bool:
        return self._queue.is_closed and not self._queue.items

    def skipped_since(self, arrived: float) -> float:
        """The seconds of video after that time, if they were skipped and no key frame has followed."""
        return self._last_arrived - arrived if self._skipped else 0.0

    def next_packet(self, wait_seconds: float) -> tuple[Received | None, bool]:
        """A packet if one comes in time, and whether packets before it were skipped."""
        with self._queue.changed:
            for received in self._take(1, wait_seconds):
                skipped, self._skipped = self._skipped, False
                return received, skipped
        return None, False

    def _take(self, most: int | None, wait_seconds: float = 0) -> list[Received]:
        taken = self._queue.take(most, wait_seconds)
        self._bytes -= sum(each.packet.size for each in taken)
        return taken

    def _run(self) -> None:
        source = None
        # FFmpeg's log of a connection can hold its URL, so it is captured here and discarded.
        with ffmpeg_log.listening() as self._log:
            try:
                with (self._use_gpu or nullcontext)():
                    shares = self._use_gpu is not None
                    source = opening.open_input(self._source, self._options, self._timeout, in_context=shares)
                self._describe(source)
                self._receive(source)
                source.raise_read_error()
            except Exception as error:
                self.error = error
            self._queue.close()
            if source is not None:
                self._closed.wait()  # the decoder uses the stream until then
                source.container.close()

    def _describe(self, source: Input) -> None:
        container = source.container
        self.stream = opening.choose_stream(source, self._options)
        self.format, self.frame_seconds = streams.format_of(container), streams.frame_seconds(self.stream)
        self.is_recording = source.path is not None or (source.is_remote and (container.duration or 0) > 0)
        # For these, FFmpeg makes up times at 25 frames a second, whatever the camera's rate.
        made_up = self.format in ("mpjpeg", "jpeg_pipe") or Flags.no_timestamps in Flags(
            container.format.flags
        )
        self.has_timestamps = self.is_recording or not made_up

    def _receive(self, source: Input) -> None:
        index, tick = self.stream.index, float(self.stream.time_base or 0)
        heard = time.monotonic()
        due: float | None = None
        previous: int | None = None
        for packet in source.container.demux():
            arrived = time.monotonic()
            self._log.clear()
            if self._closed.is_set() or ends_the_file(packet):
                return
            if packet.stream_index != index or not packet.size:
                if source.is_remote and arrived - heard > self._timeout:  # only its sound goes on
                    raise TimeoutError
                continue
            if self.is_recording:
                step = 0.0 if packet.dts is None or previous is None else (packet.dts - previous) * tick
                step = step if 0 < step < self._timeout else self.frame_seconds
                due, previous = arrived if due is None else due + step, packet.dts
                if self._closed.wait(due - arrived):
                    return
                arrived = due
            heard = time.monotonic()
            self._put(Received(cast("Packet[VideoStream]", packet), arrived))

    def _put(self, received: Received) -> None:
        with self._queue.changed:
            queue, self._last_arrived = self._queue.items, received.arrived
            if queue and (
                received.arrived - queue[0].arrived > self._patience or self._bytes > _MAX_QUEUED_BYTES
            ):
                keys = [at for at, each in enumerate(queue) if at and each.packet.is_keyframe]
                self._take(keys[-1] if keys else None)
                self._skipped, self._wants_key = True, not queue
            if received.packet.is_keyframe or not self._wants_key:
                self._wants_key = False
                self._queue.put(received)
                self._bytes += received.packet.size
