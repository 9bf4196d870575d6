"""Opens a video for NVIDIA's hardware decoder, and never falls back to software."""

from rvit_deploy.errors import VideoError
from rvit_deploy.video.options import Source
from rvit_deploy.video.sources import Input, cause_of

REMEDY = "Use decoder 'software'."


def open_with_nvdec(source: Source) -> Input:
    from av import Codec, FFmpegError
    from av.codec.hwaccel import HWAccel, hwdevices_available

    if "cuda" not in hwdevices_available():
        raise VideoError(f"This build of PyAV has no NVDEC. {REMEDY}")
    hardware = HWAccel("cuda", allow_software_fallback=False)
    try:
        # Tried apart from the file, so that a missing GPU is not reported as a bad video.
        hardware.create(Codec("h264", "r"))
    except (FFmpegError, NotImplementedError) as error:
        raise VideoError(
            f"NVDEC needs an NVIDIA GPU and driver, and none could be opened ({cause_of(error)}). {REMEDY}"
        ) from None
    try:
        return Input(source, hardware)
    except RuntimeError:
        raise VideoError(f"NVDEC can decode none of its streams. {REMEDY}") from None
