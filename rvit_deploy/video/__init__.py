"""Decodes video into sampled pictures and motion maps. PyAV is imported on first use."""

from rvit_deploy.video.decode.sampling import Sample
from rvit_deploy.video.options import FITS, Source, VideoOptions
from rvit_deploy.video.pictures import fit_picture, read_picture
from rvit_deploy.video.reader import VideoReader, open_for, open_video

__all__ = [
    "FITS",
    "Sample",
    "Source",
    "VideoOptions",
    "VideoReader",
    "fit_picture",
    "open_for",
    "open_video",
    "read_picture",
]
