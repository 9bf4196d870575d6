"""How close a model's features in true FP16 are to FP32's, on real frames and on black and white ones.

python benchmarks/fp16_fidelity.py --backbone facebook/dinov2-small VIDEO...
"""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import click
import numpy as np
import torch

from rvit_deploy.bundle import token_rows
from rvit_deploy.cli import run
from rvit_deploy.export.checks import TrueFp16
from rvit_deploy.model.load import load_backbone
from rvit_deploy.model.rebuild import to_precision
from rvit_deploy.model.towers import ViT
from rvit_deploy.options import Fit
from rvit_deploy.schedules import keep_changed, to_patches
from rvit_deploy.utils import Floats, Pixels
from rvit_deploy.video import VideoOptions, VideoReader

GROUP = 3  # an I-frame and two P-frames
DROP = 0.85


def groups_of(path: Path, size: int, fit: Fit, count: int) -> Iterator[list[Pixels]]:
    """Groups at 3 frames a second, spread evenly over the video."""
    with VideoReader(path, VideoOptions(fit=fit), size=size, motion_grid=None, threads=1) as video:
        frames = [sample.pixels for sample in video]
    available = len(frames) // GROUP
    for index in sorted({(2 * part + 1) * available // (2 * count) for part in range(count)}):
        yield frames[index * GROUP :][:GROUP]


def encode_group(vit: ViT, frames: list[Pixels], *, half: bool) -> Floats:
    """The state is this precision's own throughout, so errors add up as they would on a GPU."""
    config = vit.config
    encoded = to_patches(frames[0], config.grid).copy()  # the pixels that the state stands for
    with torch.inference_mode(), TrueFp16() if half else nullcontext():
        first, *cache = vit.i_cached(torch.tensor(frames[0])[None])
        features = [first]
        for patches in (to_patches(frame, config.grid) for frame in frames[1:]):
            kept = keep_changed(patches, encoded, config.kept_patches(DROP))
            inputs = torch.tensor(patches[kept])[None], torch.tensor(kept)[None]
            found, *rows = vit.p_cached(*inputs, *cache)
            features.append(found)
            encoded[kept] = patches[kept]
            for old, new in zip(cache, rows, strict=True):
                old[:, :, token_rows(kept[None], config.prefix_tokens)[0].tolist()] = new
    return torch.cat(features).numpy()


@click.command(help=__doc__)
@click.argument("videos", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--backbone", required=True)
@click.option("--groups", type=click.IntRange(1), default=3, help="How many to take from each video.")
def command(videos: tuple[Path, ...], backbone: str, groups: int) -> None:
    model = load_backbone(backbone, p_encoder="cached")
    full, fit = model.vision, model.blueprint.default_fit
    half, size = to_precision(full, "fp16"), full.config.image_size

    def cosines(frames: list[Pixels]) -> list[float]:
        a, b = (encode_group(vit, frames, half=vit is half).astype(np.float64) for vit in (full, half))
        return list((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))

    real = [cosines(frames) for video in videos for frames in groups_of(video, size, fit, groups)]
    black, white = (np.full((size, size, 3), level, np.uint8) for level in (0, 255))
    flat = [cosines(frames) for frames in ([black, black, white], [white, white, black])]
    results = {
        "I": [group[0] for group in real],
        "P": [cosine for group in real for cosine in group[1:]],
        "black and white": [cosine for group in flat for cosine in group],
    }
    click.echo(f"{backbone}, {len(videos)} videos: cosine of true FP16 to FP32")
    for name, values in results.items():
        if values:
            click.echo(
                f"{name:16}{len(values):5} frames  mean {np.mean(values):.6f}  lowest {np.min(values):.6f}"
            )


if __name__ == "__main__":
    run(command)
