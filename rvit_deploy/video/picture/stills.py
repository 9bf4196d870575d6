"""Sampled frames that are kept for people to look at, such as an event's snapshot."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from rvit_deploy.video.picture.geometry import Shape
from rvit_deploy.video.picture.scaling import colour_warning
from rvit_deploy.video.picture.tone_mapping import HDR_TRANSFERS, USUAL_PEAK, tone_map

if TYPE_CHECKING:
    from av import VideoFrame

_LONGEST_SIDE = 1280
STILL_BYTES = 2 * _LONGEST_SIDE**2  # about the most that one holds
_JPEG_QUALITY = 85
_BT601 = 5


@dataclass(frozen=True)
class Still:
    """A whole frame with square pixels. It stays in YUV, since few stills are ever written."""

    frame: VideoFrame
    shape: Shape
    shown: tuple[slice, slice]  # the rows and columns inside the container's crop

    def write_jpeg(self, file: BinaryIO) -> None:
        from PIL import Image

        frame, is_hdr = self.frame, self.frame.color_trc in HDR_TRANSFERS
        matrix = _BT601 if colour_warning(frame) else None  # in place of one that swscale refuses
        converted = frame.reformat(format="gbrp16le" if is_hdr else "rgb24", src_colorspace=matrix, threads=1)
        rgb = converted.to_ndarray()[self.shown]
        if is_hdr:
            peak = self.shape.peak or USUAL_PEAK
            rgb = tone_map(rgb, transfer=frame.color_trc, primaries=frame.color_primaries, peak=peak)
        upright = self.shape.orientation.apply(rgb)
        Image.fromarray(upright).save(file, "JPEG", quality=_JPEG_QUALITY)


class StillMaker:
    """Shrinks large frames, which bounds the memory of the stills that wait for the model. For one thread."""

    def __init__(self) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()

    def make(self, frame: VideoFrame, shape: Shape) -> Still:
        sides = frame.width * shape.pixel_aspect, frame.height
        zoom = min(1, _LONGEST_SIDE / max(sides))
        width, height = (max(1, round(side * zoom)) for side in sides)
        (left, top), across, down = shape.corner, width / frame.width, height / frame.height
        rows = slice(int(top * down), math.ceil((top + shape.height) * down))
        columns = slice(int(left * across), math.ceil((left + shape.width) * across))
        return Still(self._reformatter.reformat(frame, width, height, threads=1), shape, (rows, columns))
