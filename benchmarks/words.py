"""How often one word finds a clip that plainly shows it, and how often it finds one that does not.

python benchmarks/words.py FEATURES --bundle BUNDLE

FEATURES is the folder that `encode` wrote for the reels of docs/measurements.md. words.tsv has each
clip's words. They are model-labelled, from the pictures and before any score was seen.
"""

import csv
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from rvit_deploy import Encoder, Features, ground
from rvit_deploy.cli import run

ROUNDING_SECONDS = 0.01


@click.command(help=__doc__)
@click.argument("folder", metavar="FEATURES", type=Path)
@click.option("--bundle")
def main(folder: Path, bundle: str | None) -> None:
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as file:
        clips = list(csv.DictReader(file, delimiter="\t"))
    words = sorted({word for clip in clips for word in f"{clip['shown']},{clip['absent']}".split(",")})
    with Encoder(bundle) as encoder:
        queries = dict(zip(words, encoder.encode_text(words), strict=True))
    videos, results = sorted({clip["video"] for clip in clips}), []
    for clip in clips:
        video = Features.load(folder / f"{clip['video']}.npz")
        span = np.array([clip["start_seconds"], clip["end_seconds"]], float) - ROUNDING_SECONDS
        rows = slice(*np.searchsorted(video.times_seconds, span))
        part = replace(
            video,
            features=video.features[rows],
            times_seconds=video.times_seconds[rows],
            kinds=video.kinds[rows],
        )
        results += [
            (
                videos.index(clip["video"]) % 2,
                kind == "shown",
                bool(ground(part, queries[word], min_confidence=0.5)),
            )
            for kind in ("shown", "absent")
            for word in clip[kind].split(",")
        ]
    half, shown, found = np.array(results, bool).T
    print("| At a confidence of 0.5 | Pairs | Tuning half | Other half | All |\n|---|---|---|---|---|")
    for name, pairs in (("Shown, and found", shown), ("Absent, and found", ~shown)):
        shares = (f"{found[pairs & part].mean():.1%}" for part in (~half, half, True))
        print(f"| {name} | {pairs.sum()} | {' | '.join(shares)} |")


if __name__ == "__main__":
    run(main)
