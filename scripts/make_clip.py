"""Makes the embedded clip: a moving camera over four photographs that scikit-image ships.

cat        CC0, Stefan van der Walt
coffee     CC0, Rachel Michetti
camera     CC0, Lav Varshney
rocket     public domain, SpaceX
"""

import argparse
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import av
import numpy as np
from PIL import Image

from rvit_deploy.utils import SAMPLE_VIDEO, SCENES

WIDTH, HEIGHT, FPS = 384, 288, 24

# A photograph, and the view's first and last (x, y, zoom). x and y run from 0 to 1 over the room there is.
SHOTS = (
    ("chelsea.png", (0.2, 0.5, 1.05), (0.7, 0.4, 1.25)),
    ("coffee.png", (0.6, 0.2, 1.35), (0.3, 0.5, 1.05)),
    ("camera.png", (0.6, 0.3, 1.05), (0.5, 0.9, 1.15)),
    ("rocket.jpg", (0.4, 0.5, 1.05), (0.5, 0.8, 1.45)),
)


def pictures() -> Iterator[Image.Image]:
    for scene, (name, first, last) in zip(SCENES, SHOTS, strict=True):
        photo = Image.open(str(files("skimage.data") / name)).convert("RGB")
        for x, y, zoom in np.linspace(first, last, round((scene.end_seconds - scene.start_seconds) * FPS)):
            scale = min(photo.width / WIDTH, photo.height / HEIGHT) / zoom
            left, top = x * (photo.width - WIDTH * scale), y * (photo.height - HEIGHT * scale)
            box = (left, top, left + WIDTH * scale, top + HEIGHT * scale)
            yield photo.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC, box)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=SAMPLE_VIDEO)
    with av.open(parser.parse_args().output, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", FPS, {"crf": "24", "preset": "slow", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for picture in pictures():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        container.mux(stream.encode())


if __name__ == "__main__":
    main()
