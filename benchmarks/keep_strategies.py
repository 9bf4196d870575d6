"""How near P-features come to the full ViT's, beside repeating the I-feature, which is free.

python benchmarks/keep_strategies.py BUNDLE VIDEO...
"""

from pathlib import Path

import click
import numpy as np

from rvit_deploy import Encoder
from rvit_deploy.cli import run
from rvit_deploy.options import Keep
from rvit_deploy.schedules.planner import KEEP_STRATEGIES
from rvit_deploy.utils import Array


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("videos", nargs=-1, required=True, type=Path)
@click.option("--keep", "strategies", type=click.Choice(KEEP_STRATEGIES), multiple=True, default=["change"])
@click.option("--end", type=float, help="Use only this many seconds of each video.")
@click.option("--threads", type=int)
def main(
    bundle: str,
    videos: tuple[Path, ...],
    strategies: tuple[Keep, ...],
    end: float | None,
    threads: int | None,
) -> None:
    print(
        f"{'error (1 - cosine)':20}{'P-frames':>9}"
        + "".join(f"{name:>9}" for name in ("repeat", *strategies))
    )
    errors = []
    with Encoder(bundle, backend="cpu", threads=threads) as encoder:
        for video in videos:
            full = encoder.encode(video, interleave=0, end=end).features
            runs = [encoder.encode(video, keep=keep, end=end) for keep in strategies]
            is_p = runs[0].kinds == "P"
            repeated = full[np.maximum.accumulate(np.where(is_p, 0, np.arange(len(full))))]
            rivals = np.stack([repeated, *(each.features for each in runs)])
            errors.append(1 - (rivals * full).sum(2)[:, is_p])
            _print_row(video.name, errors[-1])
    pooled = np.concatenate(errors, axis=1)
    _print_row("pooled", pooled)
    print(
        f"{'less than repeating':29}" + "".join(f"{1 - row.mean() / pooled[0].mean():9.1%}" for row in pooled)
    )


def _print_row(name: str, errors: Array) -> None:
    print(f"{name:20.20}{errors.shape[1]:9}" + "".join(f"{row.mean():9.4f}" for row in errors), flush=True)


if __name__ == "__main__":
    run(main)
