"""Opens a source's video stream for a decoder, and reads what the header says of it."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

from av import Codec, CodecContext, FFmpegError, VideoCodecContext, VideoFrame, VideoStream
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition, Stream

from rvit_deploy.errors import VideoError
from rvit_deploy.video.options import MAX_GAP_SECONDS, Source, VideoOptions, check_picture_size
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.provenance import describe_source_file
from rvit_deploy.video.source.sources import Input, cause_of
from rvit_deploy.video.source.urls import is_url

REMEDY = "Use decoder 'software'."
# Makes a backend's CUDA context current in the calling thread, for the length of a block.
UseGpu: TypeAlias = Callable[[], AbstractContextManager[object]]
# FFmpeg's decoders that export motion vectors. The others give none, and no error.
MOTION_CODECS = frozenset(
    {"h264", "mpeg1video", "mpeg2video", "mpeg4", "h263", "flv", "msmpeg4v2", "msmpeg4", "wmv1", "wmv2"}
)
# FFmpeg can draw text files as video.
_TEXT_CODECS = {"ansi", "bintext", "xbin", "idf"}
# The frame count of an AVI file that was written to a pipe.
_AVI_UNKNOWN_FRAMES = 1 << 30
# Streams may begin and end anywhere in these.
BROADCAST_FORMATS = {"mpegts", "mpeg"}
# What FFmpeg too assumes of a stream with neither timestamps nor a rate.
_DEFAULT_RATE = 25


class StandIn(NamedTuple):
    """A decoder in place of a stream's own. `frame`, from that one, has what only the container says."""

    context: VideoCodecContext
    frame: VideoFrame


class VideoInput(Input):
    """An open container, its chosen video stream, and what the header says of them.

    With `use_gpu`, NVDEC decodes in that CUDA context, and not in one of its own.
    """

    def __init__(
        self, source: Source, options: VideoOptions, use_gpu: UseGpu | None = None, timeout: float = 0
    ) -> None:
        self.options = options
        with ffmpeg_log.listening() as self.opening_lines, (use_gpu or nullcontext)():
            hardware = _nvdec(in_context=use_gpu is not None) if options.decoder == "nvdec" else None
            self.stand_in = None
            try:
                super().__init__(source, hardware, timeout)
            except RuntimeError:
                if hardware is None:
                    raise
                self.stand_in = _av1_decoder(source, options, hardware, timeout)
                super().__init__(source, None, timeout)
        # The demuxer's short name: `mov` for the MP4 family, and `matroska` for WebM too.
        self.format = self.container.format.name.split(",")[0]
        covers = Disposition.attached_pic | Disposition.timed_thumbnails
        self.videos = [each for each in self.container.streams.video if not each.disposition & covers]
        try:
            self.raise_read_error()
            self.stream = stream = self._choose_stream(options.video_stream)
            self.codec: str = stream.codec_context.codec.canonical_name
            if hardware and not (self.stand_in or stream.codec_context.is_hwaccel):
                raise VideoError(f"NVDEC cannot decode {self.codec} here. {REMEDY}")
        except BaseException:
            self.container.close()
            raise
        self.stream_number = self.videos.index(stream)
        self.exports_motion = hardware is None and stream.codec_context.name in MOTION_CODECS
        self.tick_seconds, self.frame_seconds = float(stream.time_base or 0), _frame_seconds(stream)
        own_seconds = float((stream.duration or 0) * (stream.time_base or 0))
        self.stated_seconds = own_seconds if own_seconds > 0 else max(self.container.duration or 0, 0) / 1e6
        self.is_bare = Flags.no_timestamps in Flags(self.container.format.flags)
        # A WMV so slow that FFmpeg finds no rate. The format gives frames no duration.
        is_slideshow = self.format == "asf" and not stream.average_rate
        self.slideshow_end = self.stated_file_end() if is_slideshow else None

    def is_fragmented(self) -> bool:
        """Whether this is a fragmented MP4, whose duration covers only the fragments read on opening."""
        return self.format == "mov" and not self.stream.frames

    def has_unlisted_video(self) -> bool:
        """Whether a video stream has begun since the file was opened. PyAV neither lists nor delivers it."""
        listed = re.findall(r"(?m)^ +Stream #0:\d+\S*: Video:", ffmpeg_log.summary_of(self.container))
        return len(listed) > len(self.container.streams.video)

    def stated_stream_end(self) -> float | None:
        """Where the stream should end, on its own clock, in the formats that state it for each stream."""
        stream = self.stream
        if self.format == "mov" and stream.duration and stream.time_base:
            return stated_end(stream)
        # FFmpeg shrinks a cut AVI file's duration to match what is left, but not its frame count.
        if self.format == "avi" and 0 < stream.frames < _AVI_UNKNOWN_FRAMES and stream.time_base:
            return float(stream.frames * stream.time_base)
        return None

    def stated_file_end(self) -> float | None:
        """Where the longest stream should end, at the earliest."""
        # A bare stream's duration is a guess from its bit rate.
        if not self.container.duration or self.is_bare:
            return None
        # Some formats count their duration from zero, and some from their first timestamp.
        return (self.container.duration + min(self.container.start_time or 0, 0)) / 1e6

    def _choose_stream(self, number: int | None) -> VideoStream:
        if not self.videos:
            kinds = {"cover art" if each.type == "video" else each.type for each in self.container.streams}
            others = f", only {' and '.join(sorted(kinds))}" if kinds else ""
            raise VideoError(f"It has no video stream{others}.")
        if number is not None and number >= (count := len(self.videos)):
            raise VideoError(f"video_stream cannot be {number}. It has only {count}, counted from 0.")
        stream = self._first_film() if number is None else self.videos[number]
        if stream.codec_context is None:
            raise VideoError("PyAV has no decoder for its video codec. Convert it to H.264.")
        if stream.codec_context.name in _TEXT_CODECS:
            raise VideoError("It is text, not video.")
        # FFmpeg gives each tile of a HEIC or AVIF grid as a stream, and one tile would pass for the picture.
        tiles = [each for each in self.videos if each.disposition & Disposition.dependent]
        if tiles and self.format == "mov" and (stream in tiles or _is_still(stream)):
            raise VideoError("Its picture is stored as tiles, which are not supported. Convert it to JPEG.")
        check_picture_size(stream.codec_context.width, stream.codec_context.height)
        return stream

    def moving_streams(self) -> list[VideoStream]:
        """The video streams that the header does not show to be stills."""
        return [each for each in self.videos if not _is_still(each)]

    def _first_film(self) -> VideoStream:
        """The first that is no still. Among stills alone, as in a HEIC, the one that is marked as primary."""
        if len(films := self.moving_streams()) > 1:
            with ffmpeg_log.listening(), self.looking_ahead() as again:
                films = _with_several_packets(films, again) if again else films
        primary = [each for each in self.videos if each.disposition & Disposition.default]
        return (films or primary or self.videos)[0]


def _nvdec(in_context: bool) -> HWAccel:
    if "cuda" not in hwdevices_available():
        raise VideoError(f"This build of PyAV has no NVDEC. {REMEDY}")
    # Frames stay on the GPU. PyAV would then ask for the primary context, which FFmpeg refuses to share.
    context: dict[str, object] = {"primary_ctx": "0", "current_ctx": str(int(in_context))}
    hardware = HWAccel("cuda", allow_software_fallback=False, options=context, is_hw_owned=True)
    try:
        # Tried apart from the file, so that a missing GPU is not reported as a bad video.
        hardware.create(Codec("h264", "r"))
    except (FFmpegError, NotImplementedError) as error:
        raise VideoError(
            f"NVDEC needs an NVIDIA GPU and driver, and none could be opened ({cause_of(error)}). {REMEDY}"
        ) from None
    return hardware


def _av1_decoder(source: Source, options: VideoOptions, hardware: HWAccel, timeout: float) -> StandIn:
    """PyAV gives an AV1 stream to dav1d, which has no hardware path. The source is opened once more."""
    frame = None
    if is_url(source) or describe_source_file(source):
        video = VideoInput(source, replace(options, decoder="software"), timeout=timeout)
        with video.container, suppress(FFmpegError):
            own = video.stream.codec_context
            frame = next(video.container.decode(video.stream), None) if video.codec == "av1" else None
    if frame:
        with suppress(RuntimeError):
            context = cast(VideoCodecContext, CodecContext.create(Codec("av1", "r"), hwaccel=hardware))
            for name in ("extradata", "color_range", "colorspace", "color_primaries", "color_trc"):
                setattr(context, name, getattr(own, name))
            return StandIn(context, frame)
    raise VideoError(f"NVDEC can decode none of its streams. {REMEDY}") from None


def _with_several_packets(streams: list[VideoStream], again: InputContainer) -> list[VideoStream]:
    """For headers that do not say which are stills. It reads `again` until the first proves to be a film."""
    packets = Counter[int]()
    # PyAV raises IndexError at the end of a file in which a stream began late.
    with suppress(FFmpegError, IndexError):
        for packet in again.demux([again.streams[each.index] for each in streams]):
            packets[packet.stream_index] += packet.size > 0
            if packets[streams[0].index] > 1:
                break
    return [each for each in streams if packets[each.index] > 1]


def _is_still(stream: VideoStream) -> bool:
    # A fragmented MP4 counts only the frames of its first fragment, which may be one.
    if stream.disposition & Disposition.still_image or stream.frames == 1 >= len(stream.index_entries):
        return True
    tick = float(stream.time_base or 0)
    # Matroska has a tag for the time at which each track ends.
    if end := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
        seconds = 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) - (stream.start_time or 0) * tick
    else:
        seconds = (stream.duration or 0) * tick
    return 0 < seconds < 1.5 * _frame_seconds(stream)


def _frame_seconds(stream: VideoStream) -> float:
    for rate in (stream.average_rate, stream.guessed_rate):
        if rate and rate * MAX_GAP_SECONDS >= 1:
            return float(1 / rate)
    return 1 / _DEFAULT_RATE


def stated_end(stream: Stream) -> float:
    return float(((stream.start_time or 0) + (stream.duration or 0)) * (stream.time_base or 0))
