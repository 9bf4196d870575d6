"""`VideoOptions`: the validated options for decoding and sampling."""

import os
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias, get_args

from rvit_deploy.bundle import ResizeFilter
from rvit_deploy.errors import OptionError
from rvit_deploy.options import DecoderKind, Fit, MotionReader, Region, SourceOptions, among

Source: TypeAlias = str | os.PathLike[str] | BinaryIO

FITS: tuple[Fit, ...] = get_args(Fit)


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
                f"end cannot be {self.end!r}.", f"Give a time after {self.start} s.", option="end"
            )
        if self.decoder == "nvdec" and self.motion_reader == "mvextractor":
            raise OptionError(
                "The decoder 'nvdec' reads no motion vectors.", "Leave out {option}.", option="motion_reader"
            )
