"""The pictures on which INT8 measures a model's activations."""

from itertools import islice
from pathlib import Path

import numpy as np

from rvit_deploy.arrays import Pixels
from rvit_deploy.clip import CLIP
from rvit_deploy.folders import VIDEO_SUFFIXES, find_files
from rvit_deploy.video import VideoOptions, open_video, read_picture

_PICTURE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_MOST_PICTURES, _FROM_THE_CLIP = 32, 8


def calibration_pictures(source: Path | None, size: int) -> Pixels:
    """`[N, size, size, 3]`, spread over a folder's videos and pictures, or else over the embedded clip.

    A dark and a black one come last, since any video may fade out.
    """
    pictures = _from_video(str(CLIP), size, _FROM_THE_CLIP) if source is None else _from_folder(source, size)
    return np.stack([*pictures, pictures[0] // 16, np.zeros_like(pictures[0])])


def _from_folder(source: Path, size: int) -> list[Pixels]:
    files = find_files([str(source)], VIDEO_SUFFIXES | _PICTURE_SUFFIXES)
    files = files[:: -(-len(files) // _MOST_PICTURES)]
    pictures = []
    for file in files:
        if file.name.suffix.lower() in _PICTURE_SUFFIXES:
            pictures.append(read_picture(file.source, size=size))
        else:
            pictures += _from_video(file.source, size, _MOST_PICTURES // len(files))
    return pictures


def _from_video(source: str, size: int, count: int) -> list[Pixels]:
    with open_video(source, VideoOptions(), size=size, motion_grid=None, threads=1) as video:
        step = max((video.expected_seconds or count) / count, 0.01)
    options = VideoOptions(start=step / 2 * (step > 1), fps=1 / step)  # a video often opens on black
    with open_video(source, options, size=size, motion_grid=None, threads=1) as video:
        return [sample.pixels for sample in islice(video, count)]
