"""Decodes packets into frames, each with its timestamp, display shape and motion vectors."""

import math
import re
import struct
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, cast

import numpy as np
from av import FFmpegError, VideoFrame, VideoStream
from av.bitstream import BitStreamFilterContext
from av.container import InputContainer
from av.sidedata.motionvectors import MotionVectors
from av.video.frame import PictureType

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Array
from rvit_deploy.video.decode.timeline import Stamped
from rvit_deploy.video.options import MAX_PIXELS, check_picture_size
from rvit_deploy.video.picture.geometry import Orientation, Shape
from rvit_deploy.video.picture.scaling import rgb_frame
from rvit_deploy.video.picture.tone_mapping import HDR_TRANSFERS, stated_peak
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.sources import cause_of
from rvit_deploy.video.source.streams import MOTION_CODECS, StandIn

_FRAMES_AT_ONCE = 8
# FFmpeg advises against more.
_MAX_THREADS = 16
# These decoders also flag a frame whose errors they concealed. The others must be told to fail instead.
_MARKS_ERRORS = MOTION_CODECS
# FFmpeg has no decoder for animated WebP, and garbles a TIFF with JPEG compression.
_PILLOW_CODECS = ("webp", "tiff")
# These give one frame for each packet, unless interlaced. In other codecs a valid packet may give none.
_ONE_FRAME_A_PACKET = {
    "h264",
    "hevc",
    "mpeg1video",
    "mpeg2video",
    "mjpeg",
    "prores",
    "vp9",
    "libdav1d",
    "av1",
}
# These can be told, packet by packet, to skip a frame if no other refers to it.
_SKIPS_FRAMES = {"h264", "hevc", "mpeg1video", "mpeg2video"}


class IrregularStreamError(Exception):
    """The frames are not what the packets foretold, so none may be skipped."""


@dataclass(slots=True)
class Decoded:
    frame: VideoFrame
    shape: Shape
    vectors: Array | None


class Decoder:
    def __init__(
        self,
        stream: VideoStream,
        damage: Damage,
        *,
        threads: int,
        vectors: bool = False,
        stand_in: StandIn | None = None,
    ) -> None:
        self._context = context = stand_in.context if stand_in else stream.codec_context
        self._damage, self.wants_vectors = damage, vectors
        self.worker_log = ffmpeg_log.WorkerLog(maxlen=1000)
        # Parsers and plain reads log under no name.
        self.log_names = {context.name, "NULL", ""}
        self._shape, self._shaped_for = Shape(0, 0), object()
        self._tick = float(stream.time_base or 0)
        self._is_mpeg4 = context.name == "mpeg4"
        self._orientation = Orientation()
        self._peak: float | None = None
        self._crop, self._coded_corner = _container_crop(stream), coded_corner(stream)
        self._vector_type: np.dtype[Any] | None = None
        self._unseen: list[VideoPacket] = []
        # An aspect that the container states overrides the codec's, which may change along the stream.
        self._aspect = stream.sample_aspect_ratio
        self._follows_codec_aspect = self._aspect == context.sample_aspect_ratio

        # With frame threads, the vectors of H.264's B-frames change from run to run. Slice threads seldom
        # find work, and turn off the pass that finds and conceals missing blocks.
        context.thread_count = 1 if vectors else min(threads, _MAX_THREADS)
        context.thread_type = "AUTO"
        # Unless frames may be unaligned, a crop at the left is rounded down to a multiple of 64 pixels.
        options = {"max_pixels": str(MAX_PIXELS), "flags": "+unaligned"}
        if vectors:
            options["flags2"] = "+export_mvs"
        if context.name not in _MARKS_ERRORS:
            options["err_detect"] = "explode"
        context.options = options
        if stand_in:
            self._describe(stand_in.frame)

    def twin(self, container: InputContainer, index: int, threads: int) -> "Decoder":
        """For the same stream in another container, which FFmpeg need not have probed.

        Before its first stretch it decodes the first frame, which may say how to read the rest.
        """
        stream = cast(VideoStream, container.streams[index])
        stream.codec_context.reorder_depth = self._context.reorder_depth
        twin = Decoder(stream, Damage(), threads=threads, vectors=self.wants_vectors)
        twin._aspect, twin._follows_codec_aspect = self._aspect, self._follows_codec_aspect
        twin._unseen = list(islice(container.demux(stream), 1))
        return twin

    def decode(
        self, packets: Iterable[VideoPacket], *, after_seek: bool = False
    ) -> Iterator[Stamped[Decoded]]:
        if self._context.name in _PILLOW_CODECS:
            yield from _with_pillow(packets)
            return
        self._open()
        counter = _LostFrameCounter(self._context.name in _ONE_FRAME_A_PACKET, after_seek)
        for packet in chain(packets, [None]):  # None flushes the decoder
            counter.add_packet(packet)
            for frame in self._frames(packet):
                counter.add_frame(frame)
                self._damage.corrupt_frames += frame.is_corrupt
                stamp = frame.best_effort_timestamp
                seconds = None if stamp is None or not self._tick else stamp * self._tick
                yield Stamped(self._describe(frame), seconds, (frame.duration or 0) * self._tick)
        self._damage.lost_frames += counter.lost

    def decode_only(
        self, stretches: Iterable[Iterable[VideoPacket]], stamps: Sequence[int], sampled: Container[int]
    ) -> Iterator[dict[int, Decoded]]:
        """The frames with these stamps, a few at a time. Of those not `sampled`, only vectors are read.

        Each stretch of packets begins at a key frame. It counts no damage, but raises IrregularStreamError or
        FFmpeg's error. Call `rewind` after that.
        """
        if self._unseen:
            with ffmpeg_log.listening():
                deque(self.decode([self._unseen.pop()]), maxlen=0)
        needed, due = set(stamps), iter(stamps)
        for packets in stretches:
            frames, is_described = self._decode_stretch(packets, needed), False
            # Decoding empties the CPU's caches, so Python's work costs less for several frames at a time.
            while several := list(islice(frames, _FRAMES_AT_ONCE if self.wants_vectors else 1)):
                batch = {}
                for stamp, frame in several:
                    if stamp in sampled or frame.key_frame or not is_described:
                        decoded, is_described = self._describe(frame), True
                    else:
                        decoded = Decoded(frame, self._shape, self._vectors_of(frame))
                    if stamp in needed:
                        if stamp != next(due) or stamp != frame.best_effort_timestamp:
                            raise IrregularStreamError
                        batch[stamp] = decoded
                yield batch
        if next(due, None) is not None:
            raise IrregularStreamError

    def _decode_stretch(
        self, packets: Iterable[VideoPacket], needed: Container[int | None]
    ) -> Iterator[tuple[int, VideoFrame]]:
        """The needed frames, and the key frames, which may state things about those that follow."""
        context, last = self._context, -math.inf
        skips, is_h264 = context.name in _SKIPS_FRAMES, context.name == "h264"
        self.rewind()
        for packet in chain(packets, [None]):
            if skips and packet is not None:
                context.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            for frame in context.decode(packet):
                stamp = frame.pts
                # An interlaced H.264 frame may come in two packets, and the second has another stamp.
                if stamp is None or stamp <= last or frame.is_corrupt or (is_h264 and frame.interlaced_frame):
                    raise IrregularStreamError
                last = stamp
                if stamp in needed or frame.key_frame:
                    yield stamp, frame

    def rewind(self) -> None:
        """Forget the frames so far, and skip no more."""
        self._open()
        self._context.flush_buffers()
        self._context.skip_frame = "DEFAULT"

    def _open(self) -> None:
        if self._context.is_open:
            return
        try:
            with self.worker_log.adopting_new_threads():
                self._context.open(strict=False)
        except FFmpegError as error:
            raise VideoError(f"Its video header is damaged or unsupported ({cause_of(error)}).") from None

    def _frames(self, packet: VideoPacket | None) -> list[VideoFrame]:
        try:
            try:
                frames = self._context.decode(packet)
            except BlockingIOError:
                # After two errors in a row a decoder may keep a packet, and would refuse every later one.
                self._context.flush_buffers()
                frames = self._context.decode(packet)
        except FFmpegError as error:
            self._damage.add_bad_packet(cause_of(error))
            return []
        if packet is not None and packet.is_corrupt:
            self._damage.add_bad_packet("a packet is incomplete")
        return frames

    def _describe(self, frame: VideoFrame) -> Decoded:
        # A matrix that the bitstream sends with one frame holds for those after it.
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            self._orientation = Orientation.from_matrix(struct.unpack_from("9i", bytes(matrix)))
        if frame.color_trc in HDR_TRANSFERS:
            self._peak = stated_peak(frame) or self._peak
        return Decoded(frame, self._shape_of(frame), self._vectors_of(frame))

    def _vectors_of(self, frame: VideoFrame) -> Array | None:
        # FFmpeg does not keep the vectors of MPEG-4 part 2's B-frames, and exports zeros for them.
        if not self.wants_vectors or (self._is_mpeg4 and frame.pict_type == PictureType.B):
            return None
        exported = cast("MotionVectors | None", frame.side_data.get("MOTION_VECTORS"))
        if not exported:
            return None
        if self._vector_type is None:
            self._vector_type = exported.to_ndarray().dtype
        return np.frombuffer(memoryview(exported), self._vector_type)

    def _shape_of(self, frame: VideoFrame) -> Shape:
        context, size = self._context, (frame.width, frame.height)
        # PyAV's frames have no aspect of their own, and the context runs a few frames ahead of them.
        if self._follows_codec_aspect and size == (context.width, context.height):
            self._aspect = context.sample_aspect_ratio
        if (stated := (size, self._aspect, self._orientation, self._peak)) != self._shaped_for:
            self._shape, self._shaped_for = self._new_shape(size), stated
        return self._shape

    def _new_shape(self, size: tuple[int, int]) -> Shape:
        check_picture_size(*size)
        left, right, top, bottom = self._crop
        if left + right >= size[0] or top + bottom >= size[1]:  # players ignore such a crop too
            left = right = top = bottom = 0
        return Shape(
            size[0] - left - right,
            size[1] - top - bottom,
            float(self._aspect or 1),
            self._orientation,
            (left, top),
            (self._coded_corner[0] + left, self._coded_corner[1] + top),
            self._peak,
        )


def _with_pillow(packets: Iterable[VideoPacket]) -> Iterator[Stamped[Decoded]]:
    """Each packet is a whole file. The timeline places its pictures by their durations."""
    from rvit_deploy.video.picture.pillow_frames import pillow_frames

    for packet in packets:
        for rgb, seconds in pillow_frames(bytes(packet)):
            yield Stamped(Decoded(rgb_frame(rgb), Shape(rgb.shape[1], rgb.shape[0]), None), None, seconds)


class _LostFrameCounter:
    """Counts packets that gave no frame: PyAV hides a decoding error that follows a good frame."""

    # A stream may open on pictures that refer back to before its start. They are dropped, and are no damage.
    _OPENING_PACKETS = 64

    def __init__(self, one_frame_a_packet: bool, after_seek: bool) -> None:
        self._applies, self._after_seek = one_frame_a_packet, after_seek
        self._owed = 0
        self._opening: list[float | None] = []
        self._first_frame_pts: int | None = None

    def add_packet(self, packet: VideoPacket | None) -> None:
        if packet is not None and not packet.is_discard:
            self._owed += 1
            # With intra refresh, a decoder shows nothing after a seek until the whole picture is renewed.
            recovering = self._after_seek and self._first_frame_pts is None
            if recovering or len(self._opening) < self._OPENING_PACKETS:
                # Matroska gives no timestamps to pictures from before its time zero.
                unstamped = packet.pts is None and packet.dts is None
                self._opening.append(-math.inf if unstamped else packet.pts)

    def add_frame(self, frame: VideoFrame) -> None:
        self._owed -= 1
        self._applies &= not frame.interlaced_frame
        if self._first_frame_pts is None:
            self._first_frame_pts = frame.pts

    @property
    def lost(self) -> int:
        first = self._first_frame_pts
        opened_on_first = bool(self._opening) and first is not None and self._opening[0] == first
        leading = sum(pts < first for pts in self._opening if pts is not None and first is not None)
        return max(0, self._owed - leading * (opened_on_first or self._after_seek)) if self._applies else 0


def _container_crop(stream: VideoStream) -> tuple[int, int, int, int]:
    """The pixels that a player hides at the left, right, top and bottom of each decoded frame."""
    summary = ffmpeg_log.summary_of(cast("InputContainer", stream.container))
    for section in re.split(r"(?m)^ +Stream #0:", summary)[1:]:
        crop = re.search(r"(?m)^ +Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)$", section)
        if crop and re.match(rf"{stream.index}\b", section):
            left, right, top, bottom = map(int, crop.groups())
            return left, right, top, bottom
    return 0, 0, 0, 0


def coded_corner(stream: VideoStream) -> tuple[int, int]:
    """Where a decoded frame begins on the grid of its motion vectors, which ignore the codec's crop."""
    if stream.codec_context.name != "h264":
        return 0, 0
    with ffmpeg_log.hearing_everything() as lines, suppress(FFmpegError):  # decoding reports a bad header
        BitStreamFilterContext("trace_headers", stream)
    traced = re.findall(r"(\w+) +[01]+ = (\d+)", "".join(text for _, _, text in lines))
    fields = {name: int(value) for name, value in reversed(traced)}
    # The offsets count chroma samples, and the rows of one field (H.264, section 7.4.2.1.1).
    across, down = {1: (2, 2), 2: (2, 1)}.get(fields.get("chroma_format_idc", 1), (1, 1))
    down *= 2 - fields.get("frame_mbs_only_flag", 1)
    return across * fields.get("frame_crop_left_offset", 0), down * fields.get("frame_crop_top_offset", 0)
