"""One connection to a live source. Its own thread receives the packets, so slow decoding cannot stall it."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from av.error import ExitError, FFmpegError

from rvit_deploy.errors import VideoError
from rvit_deploy.live.feed import JOIN_SECONDS
from rvit_deploy.utils import POLL_SECONDS, ClosableQueue
from rvit_deploy.video import VideoInput, VideoPacket, as_sentence, cause_of, demux
from rvit_deploy.video.source import ffmpeg_log

# Only a source that is much faster than real time fills this before its packets are too old.
_MAX_QUEUED_BYTES = 128 << 20


class Received(NamedTuple):
    packet: VideoPacket
    arrived: float  # on time.monotonic
    skips: int = 0  # how many times packets were skipped before it


class Connection:
    """A queue of packets that begins at a key frame, and skips to a later one after `max_wait_seconds`."""

    source: VideoInput  # set before the first packet

    def __init__(
        self, connect: Callable[[], VideoInput], *, timeout_seconds: float, max_wait_seconds: float
    ) -> None:
        self._connect, self._timeout, self._max_wait = connect, timeout_seconds, max_wait_seconds
        self.is_recording = False  # it has an end, and is played at its own speed
        self.error: Exception | None = None
        self._queue = ClosableQueue[Received]()
        self._bytes, self._last_arrived = 0, 0.0
        self._skips, self._wants_key = 0, True
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rvit-receive", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(JOIN_SECONDS if self._queue.is_closed else 2 * POLL_SECONDS)

    @property
    def ended(self) -> bool:
        return self._queue.is_closed and not self._queue.items

    def skipped_since(self, last: Received) -> float:
        """The seconds of video after that packet, if they were skipped and no key frame has followed."""
        return self._last_arrived - last.arrived if self._skips > last.skips else 0.0

    def next_packet(self, wait_seconds: float) -> Received | None:
        with self._queue.changed:
            taken = self._take(1, wait_seconds)
            return taken[0]._replace(skips=self._skips) if taken else None

    def _take(self, most: int | None, wait_seconds: float = 0) -> list[Received]:
        taken = self._queue.take(most, wait_seconds)
        self._bytes -= sum(each.packet.size for each in taken)
        return taken

    def _run(self) -> None:
        source = None
        # FFmpeg's log of a connection can hold its URL, so it is captured here and discarded.
        with ffmpeg_log.listening() as self._log:
            try:
                self.source = source = self._connect()
                self._receive(source)
                source.raise_read_error()
            except (ExitError, TimeoutError):
                self.error = VideoError(f"The server sent no video within {self._timeout:g} s.")
            except (FFmpegError, OSError, VideoError) as error:
                self.error = VideoError(as_sentence(cause_of(error)))
            except Exception as error:
                self.error = error
            self._queue.close()
            if source is not None:
                self._closed.wait()  # the decoder uses the stream until then
                source.container.close()

    def _receive(self, source: VideoInput) -> None:
        has_duration = (source.container.duration or 0) > 0
        self.is_recording = source.path is not None or (source.is_remote and has_duration)
        index, tick, heard = source.stream.index, source.tick_seconds, time.monotonic()
        due: float | None = None
        previous: int | None = None
        for packet in demux(source):
            arrived = time.monotonic()
            self._log.clear()
            if self._closed.is_set():
                return
            if packet.stream_index != index or not packet.size:
                if source.is_remote and arrived - heard > self._timeout:  # only its sound goes on
                    raise TimeoutError
                continue
            if self.is_recording:
                step = 0.0 if packet.dts is None or previous is None else (packet.dts - previous) * tick
                step = step if 0 < step < self._timeout else source.frame_seconds
                due, previous = arrived if due is None else due + step, packet.dts
                if self._closed.wait(due - arrived):
                    return
                arrived = due
            heard = time.monotonic()
            self._put(Received(packet, arrived))

    def _put(self, received: Received) -> None:
        with self._queue.changed:
            queue, self._last_arrived = self._queue.items, received.arrived
            waited = received.arrived - queue[0].arrived if queue else 0
            if waited > self._max_wait or self._bytes > _MAX_QUEUED_BYTES:
                keys = [at for at, each in enumerate(queue) if at and each.packet.is_keyframe]
                self._take(keys[-1] if keys else None)
                self._skips += 1
                self._wants_key = not queue
            if received.packet.is_keyframe or not self._wants_key:
                self._wants_key = False
                self._queue.put(received)
                self._bytes += received.packet.size
