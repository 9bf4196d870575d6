"""Checks each video's rows, features and pixels against the ffmpeg program's view of the same stream.

    python benchmarks/formats.py --bundle BUNDLE VIDEO...

A file passes if it has the rows that its true duration implies (within one), and its first and middle rows
match ffmpeg's pictures, tone-mapped if it is HDR. One in which ffprobe finds no video passes if it is
refused.
"""

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
from PIL import Image

from rvit_deploy import Encoder
from rvit_deploy.bundle import Bundle, ResizeFilter
from rvit_deploy.errors import VideoError
from rvit_deploy.utils import Floats, Pixels
from rvit_deploy.video import VideoOptions, VideoReader

FPS = 3
LEAST_COSINE = 0.98
MOST_PIXEL_ERROR = 5.0
TONE_MAP = "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,zscale=t=bt709"


@dataclass
class Truth:
    """What ffprobe finds by decoding every frame."""

    stream_index: int
    starts: Floats
    seconds: float
    is_hdr: bool


def probe(path: Path, *arguments: str) -> Any:
    command = ["ffprobe", "-v", "quiet", "-of", "json", *arguments, str(path)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout.decode(errors="replace") or "{}")


def truth_of(path: Path) -> Truth | None:
    streams = probe(path, "-select_streams", "V", "-show_streams").get("streams")
    if not streams:
        return None
    stream = streams[0]
    entries = "frame=best_effort_timestamp_time,pkt_duration_time,duration_time"
    frames = probe(path, "-select_streams", str(stream["index"]), "-show_entries", entries)["frames"]
    starts: list[float] = []
    end = 0.0
    for frame in frames:
        starts.append(float(frame.get("best_effort_timestamp_time", end)))
        seconds = frame.get("duration_time") or frame.get("pkt_duration_time")
        end = starts[-1] + float(seconds or 1 / Fraction(stream["r_frame_rate"]))
    is_hdr = stream.get("color_transfer") in ("smpte2084", "arib-std-b67")
    return Truth(stream["index"], np.array(starts) - starts[0], end - starts[0], is_hdr) if starts else None


def ffmpeg_picture(path: Path, truth: Truth, seconds: float, size: int, resize: str) -> Pixels:
    """The picture on screen at `seconds`, upright and with square pixels, resized and cropped by Pillow."""
    number = np.searchsorted(truth.starts, seconds + 5e-4, "right") - 1
    command = ["ffmpeg", "-v", "quiet", "-nostdin", "-i", str(path), "-map", f"0:{truth.stream_index}"]
    # Each frame overwrites the last. The select filter would restart its count where the size changes.
    filters = f"{TONE_MAP},format=gbrp," * truth.is_hdr + "scale=iw*sar:ih"
    command += ["-vf", filters, "-fps_mode", "passthrough", "-frames:v", str(number + 1)]
    with TemporaryDirectory() as folder:
        picture = Path(folder) / "picture.ppm"
        subprocess.run([*command, "-pix_fmt", "rgb24", "-update", "1", str(picture)], check=True)
        image = Image.open(picture).convert("RGB")
    width, height = (size * side // min(image.size) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling[resize.upper()])
    return np.asarray(resized.crop((left, top, left + size, top + size)))


def check(encoder: Encoder, size: int, resize: ResizeFilter, path: Path) -> tuple[bool, str]:
    truth, options = truth_of(path), VideoOptions(fps=FPS, resize=resize)
    try:
        with VideoReader(path, options, size=size, motion_grid=None, threads=1) as video:
            samples = list(video)
    except VideoError as error:
        return truth is None, f"refused: {str(error).removeprefix(f'{path}: ')}"
    if truth is None:
        return False, "read, though ffprobe finds no video"

    features = encoder.encode(path, fps=FPS, fit="crop", interleave=0)
    rows, expected = len(features.features), max(1, math.ceil(truth.seconds * FPS - 1e-6))
    chosen = [0, rows // 2]
    pictures = [ffmpeg_picture(path, truth, row / FPS, size, resize) for row in chosen]
    theirs = np.stack([query.vector for query in encoder.encode_image(pictures)])
    cosine = (features.features[chosen] * theirs).sum(axis=1).min()
    pixel_error = np.abs(np.array([samples[row].pixels for row in chosen], float) - pictures).mean()
    good = abs(rows - expected) <= 1 and cosine >= LEAST_COSINE and pixel_error <= MOST_PIXEL_ERROR
    figures = f"rows {rows:3} of {expected:3}  cosine {cosine:.4f}  pixel error {pixel_error:4.2f}"
    return bool(good), "  ".join([figures, *video.warnings])


@click.command(help=__doc__)
@click.argument(
    "videos", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--bundle", required=True, type=click.Path(exists=True), help="One with real weights.")
@click.option("--threads", type=click.IntRange(1))
def main(videos: tuple[Path, ...], bundle: str, threads: int | None) -> None:
    manifest = Bundle(bundle).manifest
    passed = 0
    with Encoder(bundle, backend="cpu", threads=threads) as encoder:
        for path in videos:
            good, report = check(encoder, manifest.vision.image_size, manifest.preprocessing.resize, path)
            passed += good
            click.echo(f"{'ok  ' if good else 'FAIL'}  {path.name:28}{report}")
    click.echo(f"{passed} of {len(videos)} passed.")
    sys.exit(passed < len(videos))


if __name__ == "__main__":
    main()
