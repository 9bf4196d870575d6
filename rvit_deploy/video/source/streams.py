"""Opens a source's video stream for a decoder, and reads what the header says of it."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from typing import TypeAlias

from av import Codec, FFmpegError, VideoStream
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from rvit_deploy.errors import VideoError
from rvit_deploy.video.options import MAX_GAP_SECONDS, Source, VideoOptions, check_picture_size
from rvit_deploy.video.picture.motion import MOTION_CODECS
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.sources import Input, cause_of

REMEDY = "Use decoder 'software'."
# Makes a backend's CUDA context current in the calling thread, for the length of a block.
UseGpu: TypeAlias = Callable[[], AbstractContextManager[object]]
# FFmpeg can draw text files as video.
_TEXT_CODECS = {"ansi", "bintext", "xbin", "idf"}
# The frame count of an AVI file that was written to a pipe.
_AVI_UNKNOWN_FRAMES = 1 << 30
# Streams may begin and end anywhere in these.
BROADCAST_FORMATS = {"mpegts", "mpeg"}
# What FFmpeg too assumes of a stream with neither timestamps nor a rate.
_DEFAULT_RATE = 25


def open_input(
    source: Source, options: VideoOptions, timeout_seconds: float | None = None, *, in_context: bool = False
) -> Input:
    """With `in_context`, NVDEC uses the thread's current CUDA context, and not one of its own."""
    if options.decoder == "nvdec":
        return _open_with_nvdec(source, timeout_seconds, in_context)
    return Input(source, timeout_seconds=timeout_seconds)


def choose_stream(opened: Input, options: VideoOptions) -> VideoStream:
    stills: set[int] = set()
    if options.video_stream is None and len(video_streams(opened.container)) > 1:
        with ffmpeg_log.listening(), opened.looking_ahead() as again:
            stills = counted_stills(again) if again else stills
    stream = pick_stream(opened.container, options.video_stream, stills)
    if options.decoder == "nvdec" and not stream.codec_context.is_hwaccel:
        raise VideoError(f"NVDEC cannot decode {stream.codec_context.codec.canonical_name} here. {REMEDY}")
    return stream


def exports_motion(stream: VideoStream, options: VideoOptions) -> bool:
    return options.decoder != "nvdec" and stream.codec_context.name in MOTION_CODECS


def _open_with_nvdec(source: Source, timeout_seconds: float | None, in_context: bool) -> Input:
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
    try:
        return Input(source, hardware, timeout_seconds=timeout_seconds)
    except RuntimeError:
        raise VideoError(f"NVDEC can decode none of its streams. {REMEDY}") from None


def video_streams(container: InputContainer) -> list[VideoStream]:
    """The container's video streams, without cover art and thumbnail tracks."""
    stills = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & stills]


def counted_stills(container: InputContainer) -> set[int]:
    """The indices of the streams with under two packets, for headers that do not say. It reads the container.

    Reading ends as soon as the first stream that may be a film proves to be one.
    """
    streams, packets = [each for each in video_streams(container) if not _is_still(each)], Counter[int]()
    if len(streams) < 2:
        return set()
    # PyAV raises IndexError at the end of a file in which a stream began late.
    with suppress(FFmpegError, IndexError):
        for packet in container.demux(streams):
            packets[packet.stream_index] += packet.size > 0
            if packets[streams[0].index] > 1:
                return set()
    return {each.index for each in streams if packets[each.index] < 2}


def pick_stream(container: InputContainer, number: int | None, stills: Collection[int] = ()) -> VideoStream:
    streams = video_streams(container)
    if not streams:
        kinds = {"cover art" if stream.type == "video" else stream.type for stream in container.streams}
        others = f", only {' and '.join(sorted(kinds))}" if kinds else ""
        raise VideoError(f"It has no video stream{others}.")
    if number is not None and number >= len(streams):
        raise VideoError(f"video_stream cannot be {number}. It has only {len(streams)}, counted from 0.")
    stream = _film_among(streams, stills) if number is None else streams[number]
    if stream.codec_context is None:
        raise VideoError("PyAV has no decoder for its video codec. Convert it to H.264.")
    if stream.codec_context.name in _TEXT_CODECS:
        raise VideoError("It is text, not video.")
    # FFmpeg gives each tile of a HEIC or AVIF grid as a stream, and one tile would pass for the picture.
    tiles = [each.index for each in streams if each.disposition & Disposition.dependent]
    if tiles and format_of(container) == "mov" and (stream.index in tiles or _is_still(stream)):
        raise VideoError("Its picture is stored as tiles, which are not supported. Convert it to JPEG.")
    check_picture_size(stream.codec_context.width, stream.codec_context.height)
    return stream


def _film_among(streams: list[VideoStream], stills: Collection[int]) -> VideoStream:
    """The first that is no still. Among stills alone, as in a HEIC, the one that is marked as primary."""
    films = [stream for stream in streams if not (_is_still(stream) or stream.index in stills)]
    return (films or [stream for stream in streams if stream.disposition & Disposition.default] or streams)[0]


def _is_still(stream: VideoStream) -> bool:
    # A fragmented MP4 counts only the frames of its first fragment, which may be one.
    if stream.disposition & Disposition.still_image or max(stream.frames, 0) == 1 >= len(
        stream.index_entries
    ):
        return True
    tick = float(stream.time_base or 0)
    # Matroska has a tag for the time at which each track ends.
    if end := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
        seconds = 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) - (stream.start_time or 0) * tick
    else:
        seconds = (stream.duration or 0) * tick
    return 0 < seconds < 1.5 * frame_seconds(stream)


def format_of(container: InputContainer) -> str:
    """The demuxer's short name: `mov` for the MP4 family, and `matroska` for WebM too."""
    return container.format.name.split(",")[0]


def is_fragmented(container: InputContainer, stream: VideoStream) -> bool:
    """Whether this is a fragmented MP4, whose duration covers only the fragments read on opening."""
    return format_of(container) == "mov" and not stream.frames


def has_unlisted_video(container: InputContainer) -> bool:
    """Whether a video stream has begun since the file was opened. PyAV neither lists nor delivers those."""
    listed = re.findall(r"(?m)^ +Stream #0:\d+\S*: Video:", ffmpeg_log.summary_of(container))
    return len(listed) > len(container.streams.video)


def frame_seconds(stream: VideoStream) -> float:
    for rate in (stream.average_rate, stream.guessed_rate):
        if rate and rate * MAX_GAP_SECONDS >= 1:
            return float(1 / rate)
    return 1 / _DEFAULT_RATE


def stated_seconds(container: InputContainer, stream: VideoStream) -> float | None:
    if stream.duration and stream.duration > 0 and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / 1e6 if container.duration and container.duration > 0 else None


def stated_stream_end(container: InputContainer, stream: VideoStream) -> float | None:
    """Where the stream should end, on its own clock, in the formats that state it for each stream."""
    if not stream.time_base:
        return None
    if format_of(container) == "mov" and stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    # FFmpeg shrinks a cut AVI file's duration to match what is left, but not its frame count.
    if format_of(container) == "avi" and 0 < stream.frames < _AVI_UNKNOWN_FRAMES:
        return float(stream.frames * stream.time_base)
    return None


def stated_sound_end(container: InputContainer) -> float:
    ends = (
        ((each.start_time or 0) + (each.duration or 0)) * (each.time_base or 0)
        for each in container.streams.audio
    )
    return float(max(ends, default=0))


def stated_file_end(container: InputContainer) -> float | None:
    """Where the longest stream should end, at the earliest."""
    # A bare stream's duration is a guess from its bit rate.
    if not container.duration or Flags.no_timestamps in Flags(container.format.flags):
        return None
    # Some formats count their duration from zero, and some from their first timestamp.
    return (container.duration + min(container.start_time or 0, 0)) / 1e6


def slideshow_end(container: InputContainer, stream: VideoStream) -> float | None:
    """The stated end of a WMV so slow that FFmpeg finds no rate. The format gives frames no duration."""
    return stated_file_end(container) if format_of(container) == "asf" and not stream.average_rate else None
