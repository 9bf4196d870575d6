"""From file to features with the default settings, in turns with an earlier release. For Linux.

    rvit-deploy encode VIDEOS --bundle BUNDLE --precision fp32 --interleave 0 -o REFERENCE
    python benchmarks/against_release.py CHECKOUT BUNDLE VIDEO... [--reference REFERENCE]

Each side is a process of its own, whose model is loaded and warm. They take turns on each video.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from rvit_deploy import Features
from rvit_deploy.utils import SAMPLE_VIDEO, Array

ROOT = Path(__file__).parents[1]
SIDE = """
import json, resource, sys, time, rvit_deploy
encoder = rvit_deploy.Encoder(sys.argv[1], backend="cpu")
for video in sys.stdin:
    began = time.perf_counter()
    features = encoder.encode(video.strip())
    seconds = time.perf_counter() - began
    features.save(sys.argv[2])
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]), flush=True)
"""


class Side:
    def __init__(self, checkout: Path, bundle: Path, output: Path) -> None:
        self._output = output
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", SIDE, bundle, output],
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.encode(SAMPLE_VIDEO, None)

    def encode(self, video: Path, reference: Path | None) -> Array:
        """The rows, the seconds, the sum of the cosines to the reference, and the peak in megabytes."""
        assert self._process.stdout
        print(video, file=self._process.stdin, flush=True)
        seconds, peak = json.loads(self._process.stdout.readline())
        rows = Features.load(self._output).features
        truth = Features.load(reference / f"{video.name}.npz").features if reference else rows * np.nan
        return np.array([len(rows), seconds, np.vecdot(rows, truth).sum(), peak])


def describe(name: str, results: Array) -> str:
    """`results` is `[videos, 2, 4]`, with the release first."""
    (rows, theirs, their_cosines, _), (_, ours, our_cosines, _) = results.sum(0)
    speed = f"{rows / theirs:.1f} | {rows / ours:.1f} | {theirs / ours:.2f}x"
    cosines = f"{their_cosines / rows:.4f} | {our_cosines / rows:.4f}"
    return f"| {name} | {speed} | {cosines} | {results[:, 1, 3].max() / results[:, 0, 3].max():.2f} |"


@click.command(help=__doc__)
@click.argument("checkout", type=Path)
@click.argument("bundle", type=Path)
@click.argument("videos", nargs=-1, required=True, type=Path)
@click.option("--reference", type=Path)
@click.option("--release-bundle", type=Path, help="If the release cannot open BUNDLE.")
def main(
    checkout: Path, bundle: Path, videos: list[Path], reference: Path | None, release_bundle: Path | None
) -> None:
    print("| | The release's rows a second | Ours | Ratio | Its cosine | Ours | Ratio of peak memory |")
    print("|---" * 7 + "|")
    results = np.zeros((len(videos), 2, 4))
    with TemporaryDirectory() as folder:
        output = Path(folder, "features.npz")
        sides = [Side(checkout, release_bundle or bundle, output), Side(ROOT, bundle, output)]
        for number, video in enumerate(videos):
            for side in (0, 1)[:: (-1) ** number]:
                results[number, side] = sides[side].encode(video, reference)
            print(describe(video.name, results[number : number + 1]), flush=True)
    print(describe("All", results))


if __name__ == "__main__":
    main()
