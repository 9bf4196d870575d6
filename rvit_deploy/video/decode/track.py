"""`Track`: demuxes and decodes one video stream into frames with repaired timestamps."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, dropwhile, islice
from typing import TypeAlias, TypeVar, cast

from av import FFmpegError, Packet, VideoStream

from rvit_deploy.errors import VideoError
from rvit_deploy.video.decode import runs as key_frames
from rvit_deploy.video.decode.decoding import Decoded, Decoder
from rvit_deploy.video.decode.mvextractor import MvExtractor
from rvit_deploy.video.decode.runs import RunPlanner
from rvit_deploy.video.decode.sampling import MOTION_REACH, Prepared, Sampler
from rvit_deploy.video.decode.sparse import Share, SparseDecoder
from rvit_deploy.video.decode.timeline import Shown, Stamped, Timeline
from rvit_deploy.video.options import MAX_GAP_SECONDS, Source, VideoOptions, check_picture_size
from rvit_deploy.video.picture.geometry import Shape
from rvit_deploy.video.picture.scaling import STILL_BYTES
from rvit_deploy.video.source import ffmpeg_log, streams
from rvit_deploy.video.source import streams as opening
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.packets import PacketReader
from rvit_deploy.video.source.sources import Input

Frame: TypeAlias = Decoded | Prepared
T = TypeVar("T")

# Formats whose index finds a time exactly. The others are decoded from their beginning.
_INDEXED_FORMATS = {"mov", "matroska"}
# Just after a seek, a decoder logs errors about the pictures that it was never given.
_SETTLING_SECONDS = 0.9
# Sound often outlasts the picture by a little, which means nothing.
_LEAST_HOLD_SECONDS = 1.0
_ONLY_A_STILL = "The video stream that was read holds only one picture. Choose another with video_stream."


class Track:
    """Opens `source`. Everything that it opens is registered with `cleanup`, which closes it."""

    first_shape: Shape
    offset_seconds = 0.0  # when a player shows the first frame

    def __init__(
        self,
        source: Source,
        options: VideoOptions,
        cleanup: ExitStack,
        *,
        size: int,
        motion_grid: int | None,
        threads: int,
        in_context: bool,
    ) -> None:
        self._options, self._size = options, size
        row_bytes = 3 * size * size + STILL_BYTES * options.stills
        self._share = Share(1 if options.decoder == "nvdec" else threads, row_bytes=row_bytes)
        cleanup.callback(self._share.close)
        with ffmpeg_log.listening() as opening_lines:
            self._input = opening.open_input(source, options, in_context=in_context)
        container = cleanup.enter_context(self._input.container)
        self._input.raise_read_error()
        self._stream = stream = opening.choose_stream(self._input, options)
        context = stream.codec_context
        self.codec: str = context.codec.canonical_name

        self.format = streams.format_of(container)
        self.stream_index = stream.index
        numbered = [each.index for each in streams.video_streams(container)]
        self.stream_number, self.stream_count = numbered.index(stream.index), len(numbered)
        self.stated_seconds = streams.stated_seconds(container, stream)
        self.frame_seconds = streams.frame_seconds(stream)
        self.tick_seconds = float(stream.time_base or 0)
        self.has_motion = motion_grid is not None and opening.exports_motion(stream, options)
        self._grid = motion_grid if self.has_motion else None
        self._began_seconds = None if container.start_time is None else container.start_time / 1e6
        self._refused_size = ffmpeg_log.refused_size(opening_lines)
        # While the file opens, the decoders of all its streams try some packets. Ours will see them again.
        self.damage = Damage(logged_errors=ffmpeg_log.count_errors(opening_lines, {container.format.name}))
        self._decoded: Iterator[Stamped[Decoded]] = iter(())
        self.timeline = Timeline(self.frame_seconds, self.damage, streams.slideshow_end(container, stream))

        self._extractor = None
        if self.has_motion and options.motion_reader == "mvextractor":
            self._extractor = MvExtractor(self._input.path, self.codec, self.stream_count)
            cleanup.callback(self._extractor.close)
        self._packets = PacketReader(self._input, stream, self.damage, opening_lines)
        self._vectors = self.has_motion and self._extractor is None
        self._decoder = Decoder(stream, self.damage, threads=self._share.cores, vectors=self._vectors)
        self._log_names = {container.format.name, *self._decoder.log_names}
        self._unread: deque[Packet[VideoStream]] = deque()
        self._sparse_decoders = cleanup.enter_context(ExitStack())
        # Skipping reads a few seconds ahead, which a pipe or a live URL may not have yet.
        is_whole = not self._input.is_pipe and (not self._input.is_remote or bool(container.size))
        is_timed = bool(self.tick_seconds) and streams.slideshow_end(container, stream) is None
        is_exempt = options.strict or self._extractor is not None
        self._may_skip = context.name in key_frames.CODECS and is_whole and is_timed and not is_exempt

    def new_sampler(self) -> Sampler:
        """Once the first frame has been read."""
        return Sampler(self._options, size=self._size, motion_grid=self._grid, first_shape=self.first_shape)

    def frames(self) -> Iterator[Shown[Frame]]:
        """The frames from a little before the options' start to the end."""
        target = self._options.start - max(1.0, (MOTION_REACH + 1) * self.frame_seconds)
        seeks = target > 0 and self._can_seek()
        frames: Iterator[Stamped[Frame]] = self._decode_all(self._packets) if seeks else self._decode()
        first = self._first_of(frames)
        if seeks and first.stamp_seconds is not None:
            self.timeline.origin_seconds = first.stamp_seconds
            frames = self._frames_from(first.stamp_seconds, target)
        else:
            frames = chain([first], frames)
        if self._extractor is not None:
            frames = self._extractor.add_vectors(cast("Iterator[Stamped[Decoded]]", frames))

        end, count = 0.0, 0
        for shown in self.timeline.place(frames):
            end, count = shown.end_seconds, count + 1
            yield shown
        could_not_look = self._input.is_pipe or self._input.is_remote
        if count == 1 < self.stream_count and could_not_look and self._options.video_stream is None:
            self.damage.doubts += (_ONLY_A_STILL,)
        origin = self.timeline.origin_seconds or 0
        self._packets.check_length(end + origin)
        # A player holds the last picture while the sound goes on. In a damaged file, pictures are missing.
        held = self._packets.sound_end - origin - end
        if _LEAST_HOLD_SECONDS < held <= MAX_GAP_SECONDS and not (
            self.damage.describe() or self.damage.doubts
        ):
            yield Shown(shown.frame, end, end + held)

    def stop(self) -> None:
        """Call on leaving `frames` early, so that the count of lost frames is complete."""
        self._packets.stop()
        self._unread.clear()
        for _ in self._decoded:
            pass

    def lasts_beyond(self, seconds: float) -> bool:
        """Whether the video is longer than `seconds`, by its header and by a second, demux-only pass."""
        if self._input.path is None or (self.stated_seconds or 0) <= seconds:
            return False
        again = Input(self._input.path)
        with again.container as container:
            packets = PacketReader(again, cast("VideoStream", container.streams[self.stream_index]), Damage())
            stamps = (packet.dts * self.tick_seconds for packet in packets if packet.dts is not None)
            first = next(stamps, 0.0)
            return any(stamp - first > seconds for stamp in stamps)

    @property
    def warnings(self) -> list[str]:
        return list(self._extractor.warnings) if self._extractor else []

    def _decode(self, heed_log_from: float | None = None) -> Iterator[Stamped[Frame]]:
        """From the container's position. `heed_log_from` is given after a seek."""
        packets, last = iter(self._packets), None
        if self._may_skip:
            self._decoded = iter(())
            last, is_complete = yield from self._decode_needed(packets, after_seek=heed_log_from is not None)
            if is_complete:
                return
            self._decoder.rewind()
            self._decoder.worker_log.take()
        rest = chain(_draining(self._unread), packets)
        frames = self._decode_all(rest, heed_log_from, after_seek=last is not None)
        if last is not None:  # it begins again at a key frame
            frames = dropwhile(
                lambda each: each.stamp_seconds is not None and each.stamp_seconds <= last, frames
            )
        yield from frames

    def _decode_needed(
        self, packets: Iterator[Packet[VideoStream]], *, after_seek: bool
    ) -> Generator[Stamped[Prepared], None, tuple[float | None, bool]]:
        """Returns the last frame's stamp, and whether that was the end. If not, `_unread` is to follow."""
        options, stream = self._options, self._stream
        origin, shape = (self.timeline.origin_seconds, self.first_shape) if after_seek else (None, None)
        planner = RunPlanner(stream, options, reach=MOTION_REACH * self.has_motion, origin_seconds=origin)
        new_sampler = partial(Sampler, options, size=self._size, motion_grid=self._grid, first_shape=shape)
        another = (
            partial(_open_decoder, self._input, stream.index, self._vectors) if self._input.path else None
        )
        sparse = SparseDecoder(planner, self._decoder, new_sampler, another, self._share)
        self._sparse_decoders.callback(sparse.close)
        seconds = min(self.stated_seconds or 0, options.end or math.inf) - options.start
        batches = sparse.decode(packets, stream, seconds / self.frame_seconds, shape)
        while True:
            with ffmpeg_log.listening() as lines:
                batch = next(batches, None)
            self.damage.logged_errors += ffmpeg_log.count_errors(lines, self._log_names)
            if batch is None:
                break
            yield from batch
        sparse.close()
        if not sparse.is_complete:
            self._unread = planner.unread
        return sparse.last_seconds, sparse.is_complete

    def _decode_all(
        self,
        packets: Iterable[Packet[VideoStream]],
        heed_log_from: float | None = None,
        *,
        after_seek: bool = False,
    ) -> Iterator[Stamped[Decoded]]:
        self._decoded = self._decoder.decode(packets, after_seek=after_seek or heed_log_from is not None)
        while True:
            with ffmpeg_log.listening() as lines:
                frame = next(self._decoded, None)
            # With frame threads, H.264 may return a frame before another thread has marked it as corrupt.
            lines += self._decoder.worker_log.take()
            stamp = frame.stamp_seconds if frame else None
            if heed_log_from is None or stamp is None or stamp >= heed_log_from:
                self.damage.logged_errors += ffmpeg_log.count_errors(lines, self._log_names)
            if frame is None:
                return
            yield frame

    def _first_of(self, frames: Iterator[Stamped[Frame]]) -> Stamped[Frame]:
        first = next(frames, None)
        if first is None:
            check_picture_size(*self._refused_size or (0, 0))
            raise VideoError(self._why_no_picture())
        assert first.frame.shape
        self.first_shape = first.frame.shape
        if first.stamp_seconds is not None and self._began_seconds is not None:
            # The container's start is rounded to a microsecond.
            self.offset_seconds = max(0.0, round(first.stamp_seconds - self._began_seconds, 5))
        return first

    def _can_seek(self) -> bool:
        # A server may not serve ranges, and by the time a seek fails the beginning is gone.
        local = not (self._input.is_pipe or self._input.is_remote)
        return local and self.format in _INDEXED_FORMATS and self._extractor is None

    def _frames_from(self, origin: float, target: float) -> Iterator[Stamped[Frame]]:
        """Seek to `target`, or to the beginning if the index leads past it."""
        before = replace(self.damage)
        for seconds in (target, 0.0):
            try:
                self._input.container.seek(round((origin + seconds) / self.tick_seconds), stream=self._stream)
            except (FFmpegError, OverflowError):
                continue
            frames = self._decode(heed_log_from=origin + target + _SETTLING_SECONDS)
            first = next(frames, None)
            stamp = first.stamp_seconds if first else None
            if first and stamp is not None and stamp <= origin + target + 0.5:
                return chain([first], frames)
            self._sparse_decoders.close()
            self._decoder.rewind()
            vars(self.damage).update(vars(before))
        raise VideoError("Its index is damaged, so start cannot be found. Read it from the beginning.")

    def _why_no_picture(self) -> str:
        if self.format == "mov" and (self._input.is_pipe or self._input.is_remote):
            return (
                "No picture could be decoded. An MP4 or MOV file with its index at the end needs a source "
                "that can seek: save it to a file first."
            )
        cause = self.damage.first_error or "its video stream holds no whole frame"
        return f"No picture could be decoded ({cause})."


def _open_decoder(source: Input, index: int, vectors: bool, cleanup: ExitStack, threads: int) -> Decoder:
    """Another decoder for a local file. It has seen the first frame, which may say how to read the rest."""
    with ffmpeg_log.listening():
        container = source.again()
        assert container
        stream = cast("VideoStream", cleanup.enter_context(container).streams[index])
        decoder = Decoder(stream, Damage(), threads=threads, vectors=vectors)
        deque(decoder.decode(islice(container.demux(stream), 1)), maxlen=0)
    return decoder


def _draining(queue: deque[T]) -> Iterator[T]:
    while queue:
        yield queue.popleft()
