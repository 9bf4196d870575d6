"""The paper's Table 8 at a small scale: what each way of making a P-feature keeps of cosine and of recall.

python benchmarks/p_encoders.py --backbone B/32 --sentences REELS/sentences.txt --tokenizer FILE VIDEO...

The tokenizers are from `distill`, and must not have seen the videos. A line of the sentences is
`NAME START END##SENTENCE`. All rows are in FP32 at 3 frames a second, with an I-frame and two P-frames in
turn, but for the default.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from rvit_deploy import Encoder, Features, ground
from rvit_deploy.cli import run
from rvit_deploy.grounding import recall
from rvit_deploy.model.load import load_backbone
from rvit_deploy.model.towers import ViT
from rvit_deploy.schedules import Planner
from rvit_deploy.utils import Floats
from rvit_deploy.video import VideoOptions, VideoReader

GROUP = 3


def p_features(
    video: Path, full: Features, kept: int, towers: dict[str, ViT]
) -> Iterator[tuple[str, Floats]]:
    """Those of the kept patches alone, and with each tower's residual token. Motion chooses the patches."""
    first = next(iter(towers.values()))
    config, settings = first.config, full.metadata["settings"]
    planner = Planner(grid=config.grid, kept=kept, p_encoder="residual", keep="motion")
    options = VideoOptions(fit=settings["fit"])
    with VideoReader(video, options, size=config.image_size, motion_grid=config.grid, threads=1) as samples:
        planned = [
            planner.plan("P" if row % GROUP else "I", each.pixels, each.motion)
            for row, each in enumerate(samples)
        ]
    rows = np.flatnonzero(np.arange(len(planned)) % GROUP)
    patches, positions = (
        torch.from_numpy(np.stack([planned[row].inputs[name] for row in rows]))
        for name in ("patches", "positions")
    )
    i_features = torch.from_numpy(full.features[rows - rows % GROUP])
    with torch.inference_mode():
        yield "The kept patches alone", first.transform(first.embed_patches(patches, positions))[0].numpy()
        for name, tower in towers.items():
            yield f"`residual`, {name}", tower.p_residual(patches, positions, i_features).numpy()
    yield "The I-feature, repeated", i_features.numpy()


@click.command(help=__doc__)
@click.argument("videos", nargs=-1, required=True, type=Path)
@click.option("--backbone", required=True)
@click.option("--tokenizer", "tokenizers", required=True, multiple=True, type=Path)
@click.option("--sentences", required=True, type=Path)
@click.option("--bundle", help="A `cached` bundle of the same backbone.")
@click.option("--threads", default=1)
def main(
    videos: tuple[Path], backbone: str, tokenizers: tuple[Path], sentences: Path, bundle: str, threads: int
) -> None:
    torch.set_num_threads(threads)
    students = {path.stem: load_backbone(backbone, checkpoint=path) for path in tokenizers}
    towers, student = {name: each.vision for name, each in students.items()}, students[tokenizers[0].stem]
    kept = student.vision.config.kept_patches(student.distilled_drop or 0)
    found: dict[str, dict[str, Features]] = {}
    with (
        Encoder(bundle, precision="fp32", threads=threads) as exact,
        Encoder(bundle, threads=threads) as usual,
    ):
        for video in videos:
            full = exact.encode(video, interleave=0)
            ways = found[video.stem] = {"The full model": full}
            for name, rows in p_features(video, full, kept, towers):
                ways[name] = replace(full, features=full.features.copy())
                ways[name].features[np.arange(len(full)) % GROUP > 0] = rows
            ways["`cached`"] = exact.encode(video, interleave=GROUP - 1)
            ways["The default: `quality`, in INT8"] = usual.encode(video)
        lines = [line.split("##") for line in sentences.read_text(encoding="utf-8").splitlines()]
        asked = [(*span.split(), text) for span, text in lines if span.split()[0] in found]
        queries = exact.encode_text([text for *_, text in asked])

    print(
        "| Features | Cosine on the P rows | On all rows | `charades`: R@1 at 0.5, 0.7 | The default rule |"
    )
    print("|---|---|---|---|---|")
    for name in ways:
        cosines = [np.vecdot(each[name].features, each["The full model"].features) for each in found.values()]
        p_rows = [each[np.arange(len(each)) % GROUP > 0] for each in cosines]
        cells = [f"{np.concatenate(each).mean():.3f}" for each in (p_rows, cosines)]
        for preset in ("charades", None):
            best = [
                ground(found[video][name], query, preset=preset, top=1)[0]
                for (video, *_), query in zip(asked, queries, strict=True)
            ]
            truths = [[(float(start), float(end))] for _, start, end, _ in asked]
            at = recall([[(each.start_seconds, each.end_seconds)] for each in best], truths).at[1]
            cells.append(f"{at[0.5]:.1f}, {at[0.7]:.1f}")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    run(main)
