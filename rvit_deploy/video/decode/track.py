"""`Track`: demuxes and decodes one video stream into frames with repaired timestamps."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, dropwhile, takewhile
from typing import TypeAlias, cast

from av import FFmpegError

from rvit_deploy.errors import VideoError
from rvit_deploy.video.decode import bare, runs
from rvit_deploy.video.decode.decoding import Decoded, Decoder
from rvit_deploy.video.decode.mvextractor import MvExtractor
from rvit_deploy.video.decode.sampling import MOTION_REACH, Prepared, Sampler
from rvit_deploy.video.decode.sparse import SparseDecoder, open_videos, per_video
from rvit_deploy.video.decode.timeline import Shown, Stamped, Timeline
from rvit_deploy.video.options import MAX_GAP_SECONDS, check_picture_size
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.packets import PacketReader, VideoPacket
from rvit_deploy.video.source.streams import VideoInput

Frame: TypeAlias = Decoded | Prepared

# In these a frame has the same time after a seek. The others are decoded from their beginning.
_SEEKING_FORMATS = {
    *("mov", "matroska", "mpegts", "mpeg", "flv", "avi", "asf"),
    *("mxf", "nut", "ogg", "dv", "ivf", "yuv4mpegpipe"),
}
# Frames that others refer to are marked as such for certain in these. HEVC has layers.
_HURRIED_CODECS = {"h264", *runs.MPEG_CODECS}
# With intra refresh, or a key frame that is none, the first picture comes some time after a seek.
_SECONDS_BACK = (0, 1, 20, math.inf)
# Just after a seek, a decoder logs errors about the pictures that it was never given.
_SETTLING_SECONDS = 0.9
# Sound often outlasts the picture by a little, which means nothing.
_LEAST_HOLD_SECONDS = 1.0
_ONLY_A_STILL = "The video stream that was read holds only one picture. Choose another with video_stream."


class Track:
    """`cleanup` closes `source`, and everything that this opens. Show its frames to `sampler`."""

    offset_seconds = 0.0  # when a player shows the first frame
    hurries = False  # set it if no frame before the options' start is of any use, nor a count of damage

    def __init__(
        self, source: VideoInput, cleanup: ExitStack, size: int, motion_grid: int | None, threads: int
    ) -> None:
        container, stream = cleanup.enter_context(source.container), source.stream
        open_videos.add(self)
        cleanup.callback(open_videos.discard, self)
        self.source, options = source, source.options
        self._threads = 1 if options.decoder == "nvdec" else threads
        self.has_motion = motion_grid is not None and source.exports_motion
        self.sampler = Sampler(options, size, motion_grid if self.has_motion else None, source.tick_seconds)
        # While the file opens, the decoders of all its streams try some packets. Ours will see them again.
        errors = ffmpeg_log.count_errors(source.opening_lines, {container.format.name})
        self.damage = Damage(logged_errors=errors)
        self.timeline = Timeline(source.frame_seconds, self.damage, source.slideshow_end)
        self.timeline.catches_up = source.format != "mpeg"  # where most timestamps are FFmpeg's guesses

        self.extractor = None
        if self.has_motion and options.motion_reader == "mvextractor":
            self.extractor = cleanup.enter_context(closing(MvExtractor(source)))
        self._packets = PacketReader(source, self.damage)
        vectors = self.has_motion and self.extractor is None
        self._decoder = Decoder(
            stream, self.damage, threads=per_video(self._threads), vectors=vectors, stand_in=source.stand_in
        )
        self._decoded: Iterator[Stamped[Decoded]] = iter(())
        self._log_names = {container.format.name, *self._decoder.log_names}
        self._sparse_decoders = cleanup.enter_context(ExitStack())
        # Skipping reads a few seconds ahead, which a pipe or a live URL may not have yet.
        is_whole = not source.is_pipe and (not source.is_remote or bool(container.size))
        is_timed = bool(source.tick_seconds) and source.slideshow_end is None
        is_exempt = options.strict or self.extractor is not None
        self._may_skip = stream.codec_context.name in runs.CODECS and is_whole and is_timed and not is_exempt

    def frames(self) -> Iterator[Shown[Frame]]:
        """The frames from a little before the options' start to the end."""
        source = self.source
        lead = 0 if self.hurries else max(1.0, (MOTION_REACH + 1) * source.frame_seconds)
        target = source.options.start - lead
        seeks = target > 0 and source.can_seek and not self.extractor
        seeks &= source.format in _SEEKING_FORMATS or source.format in bare.FORMATS
        frames: Iterator[Stamped[Frame]] = self._decode_all(self._packets) if seeks else self._decode()
        first = self._first_of(frames)
        if seeks and first.stamp_seconds is not None and source.format in _SEEKING_FORMATS:
            self.timeline.origin_seconds = first.stamp_seconds
            frames = self._frames_from(first.stamp_seconds, target, slack=lead / 2)
        elif seeks and first.stamp_seconds is None and bare.can_skip(source, cast(Decoded, first.frame)):
            frames = self._bare_frames_from(target)
        else:
            frames = chain([first], frames)
        if self.extractor is not None:
            frames = self.extractor.add_vectors(cast("Iterator[Stamped[Decoded]]", frames))

        end, count = 0.0, 0
        for shown in self.timeline.place(frames):
            end, count = shown.end_seconds, count + 1
            yield shown
        if count == 1 < len(source.videos) and not source.can_seek and source.options.video_stream is None:
            self.damage.doubts += (_ONLY_A_STILL,)
        origin = self.timeline.origin_seconds or 0
        self._packets.check_length(end + origin)
        # A player holds the last picture while the sound goes on. In a damaged file, pictures are missing.
        held = self._packets.sound_end - origin - end
        is_damaged = self.damage.describe() or self.damage.doubts
        if _LEAST_HOLD_SECONDS < held <= MAX_GAP_SECONDS and not is_damaged:
            yield Shown(shown.frame, end, end + held)

    def stop(self) -> None:
        """Call on leaving `frames` early, so that the count of lost frames is complete."""
        self._packets.stopping = True
        deque(self._decoded, maxlen=0)

    def _decode(self, heed_log_from: float | None = None) -> Iterator[Stamped[Frame]]:
        """From the container's position. `heed_log_from` is given after a seek."""
        reader, origin = self._packets, self.timeline.origin_seconds
        packets, last = iter(reader), None
        if self.hurries and origin is not None and self.source.codec in _HURRIED_CODECS:
            packets = self._hurried(packets, origin + self.source.options.start)
        if self._may_skip:
            self._decoded = iter(())
            sparse = SparseDecoder(self.source, self._decoder, self.sampler, self._threads, origin)
            self._sparse_decoders.callback(sparse.close)
            batches = sparse.decode(packets)
            while True:
                with ffmpeg_log.listening() as lines:
                    batch = next(batches, None)
                self.damage.logged_errors += ffmpeg_log.count_errors(lines, self._log_names)
                if batch is None:
                    break
                yield from batch
                last = batch[-1].stamp_seconds
            sparse.close()
            if sparse.is_complete:
                return
            self._decoder.rewind()
            self._decoder.worker_log.take()
            packets = chain(takewhile(lambda _: not reader.stopping, sparse.planner.held_packets()), packets)
        frames = self._decode_all(packets, heed_log_from, after_seek=last is not None)
        if last is not None:  # it begins again at a key frame
            frames = dropwhile(
                lambda each: each.stamp_seconds is not None and each.stamp_seconds <= last, frames
            )
        yield from frames

    def _decode_all(
        self, packets: Iterable[VideoPacket], heed_log_from: float | None = None, *, after_seek: bool = False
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
            check_picture_size(*ffmpeg_log.refused_size(self.source.opening_lines))
            if self.source.format == "mov" and not self.source.can_seek:
                raise VideoError(
                    "No picture could be decoded. An MP4 or MOV file with its index at the end needs a "
                    "source that can seek: save it to a file first."
                )
            cause = self.damage.first_error or "its video stream holds no whole frame"
            raise VideoError(f"No picture could be decoded ({cause}).")
        self.sampler.first_shape, began = first.frame.shape, self.source.container.start_time
        if first.stamp_seconds is not None and began is not None:
            # The container's start is rounded to a microsecond.
            self.offset_seconds = max(0.0, round(first.stamp_seconds - began / 1e6, 5))
        return first

    def _bare_frames_from(self, target: float) -> Iterator[Stamped[Frame]]:
        self.source.container.seek(0, unsupported_byte_offset=True)
        self._decoder.rewind()
        with ffmpeg_log.listening():
            seconds, packets = bare.skip_to(self.source, iter(self._packets), target, self.timeline.lasting)
        self.timeline.origin_seconds = 0.0
        for number, frame in enumerate(self._decode_all(packets, after_seek=True)):
            frame.stamp_seconds = None if number else seconds
            yield frame

    def _hurried(self, packets: Iterator[VideoPacket], until: float) -> Iterator[VideoPacket]:
        """Has the decoder skip the frames that are gone by `until`, and that no others refer to."""
        context, latest = self.source.stream.codec_context, -math.inf
        for packet in packets:
            shown = math.inf if packet.pts is None else packet.pts * self.source.tick_seconds
            context.skip_frame = "NONREF" if shown < latest <= until else "DEFAULT"
            latest = max(latest, shown)
            yield packet

    def _frames_from(self, origin: float, target: float, slack: float) -> Iterator[Stamped[Frame]]:
        """Seek to `target`, or further back if the first frame then comes over `slack` after it."""
        before = replace(self.damage)
        for seconds in dict.fromkeys(max(target - back, 0) for back in _SECONDS_BACK):
            try:
                self._packets.seek(origin + seconds)
            except (FFmpegError, OverflowError):
                continue
            frames = self._decode(heed_log_from=origin + target + _SETTLING_SECONDS)
            first = next(frames, None)
            stamp = first.stamp_seconds if first else None
            if first and stamp is not None and stamp <= origin + target + slack + 1e-6:
                return chain([first], frames)
            self._sparse_decoders.close()
            self._decoder.rewind()
            vars(self.damage).update(vars(before))
        raise VideoError("Its index is damaged, so start cannot be found. Read it from the beginning.")
