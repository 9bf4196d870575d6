"""Opens a file or a camera for the decoder that was asked for. NVDEC never falls back to software."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeAlias

from rvit_deploy.errors import VideoError
from rvit_deploy.video.options import Source, VideoOptions
from rvit_deploy.video.picture.motion import MOTION_CODECS
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.sources import Input, cause_of
from rvit_deploy.video.source.streams import counted_stills, pick_stream, video_streams

if TYPE_CHECKING:
    from av import VideoStream

REMEDY = "Use decoder 'software'."
# Makes a backend's CUDA context current in the calling thread, for the length of a block.
UseGpu: TypeAlias = Callable[[], AbstractContextManager[object]]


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
    from av import Codec, FFmpegError
    from av.codec.hwaccel import HWAccel, hwdevices_available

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
