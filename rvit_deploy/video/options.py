"""The options for decoding and sampling, and limits that keep a damaged header from costing hours."""

import os
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias, get_args

from rvit_deploy.bundle import ResizeFilter
from rvit_deploy.errors import OptionError, VideoError, mention
from rvit_deploy.options import DecoderKind, Fit, MotionReader, Region, SourceOptions, among

Source: TypeAlias = str | os.PathLike[str] | BinaryIO

FITS: tuple[Fit, ...] = get_args(Fit)
MAX_PIXELS = 100_000_000
MAX_PICTURE_BYTES = 1 << 29
MAX_ROWS = 5_000_000
MAX_GAP_SECONDS = 3600
LONG_GAP_SECONDS = 60
MAX_LONG_GAPS_SECONDS = 6 * 3600
MAX_READ_ERRORS_IN_A_ROW = 100
NETWORK_TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class VideoOptions:
    """`region` is X, Y, W, H in displayed pixels. `video_stream` counts video streams from 0."""

    fps: float = 3.0
    fit: Fit = "crop"
    resize: ResizeFilter = "bicubic"  # set by the model, not by the user
    region: Region | None = None
    start: float = 0.0
    end: float | None = None
    video_stream: int | None = None
    strict: bool = False
    motion_reader: MotionReader = "pyav"
    decoder: DecoderKind = "software"
    stills: bool = False  # set by `watch`, for its snapshots

    def __post_init__(self) -> None:
        for name, value in among(SourceOptions, vars(self)).items():
            object.__setattr__(self, name, value)
        if self.end is not None and self.end <= self.start:
            raise OptionError(
                f"{mention('end')} cannot be {self.end!r}.", f"Give a time after {self.start} s."
            )
        if self.decoder == "nvdec" and self.motion_reader == "mvextractor":
            raise OptionError(
                "The decoder 'nvdec' reads no motion vectors.", f"Leave out {mention('motion_reader')}."
            )


def check_rows(rows: float) -> None:
    if rows > MAX_ROWS:
        raise VideoError(f"It gives over {MAX_ROWS:,} rows, the limit. Lower fps, or use start and end.")


def check_picture_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise VideoError(f"Its {width}x{height} picture is over the limit of {MAX_PIXELS:,} pixels.")
