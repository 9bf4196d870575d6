"""From file to features on a CPU, at 3 frames a second: each setting's time and error, beside the rivals'.

    rvit-deploy encode VIDEOS --bundle BUNDLE --precision fp32 --interleave 0 -o REFERENCE
    python benchmarks/file_speed.py BUNDLE REFERENCE VIDEO... [--held-out coffee,dog] [--plot FILE]

All contenders take a turn on one video before the next. `--no-rivals` leaves PyTorch out.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from openvino_rival import OpenVinoRival
from rival import Rival

from rvit_deploy import Encoder, Features
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.plain_loop import Rows, plain_loop
from rvit_deploy.checks.timing import time_in_turns
from rvit_deploy.cli import run
from rvit_deploy.utils import usable_cores

FPS = 3
PLAIN, DEFAULT = "PyTorch FP32", "`--quality 0.98`"
KEY_FRAMES = "PyTorch FP32 on key frames alone, interpolated"
OURS: dict[str, dict[str, Any]] = {
    **{f"`--quality {quality}`": {"quality": quality} for quality in (0.95, 0.98, 0.99)},
    "`--interleave 2`": {"interleave": 2},
}
# The rival that needs no schedule: fewer frames in the same precision, with the rest interpolated.
UNIFORM = {f"1 frame in {step}, interpolated": step for step in (12, 6, 3, 2)} | {"`--interleave 0`": 1}


class Result(NamedTuple):
    frames: float
    seconds: float
    error: float  # these two are sums over the frames
    cost: float


def compare(found: Features | Rows, truth: Features, plain: Rows | None, seconds: float) -> Result:
    """A PyTorch loop picks and resizes its own frames, so it is compared with `plain`, the FP32 one."""
    times, expected = (plain or truth).times_seconds, (plain or truth).features
    place = np.interp(times, found.times_seconds, np.arange(len(found.features)))
    before, after = (found.features[each(place).astype(int)] for each in (np.floor, np.ceil))
    rows = before + (place % 1)[:, None] * (after - before)
    error = float((1 - np.vecdot(rows, expected) / np.linalg.norm(rows, axis=1)).mean())
    passes = len(found.features) * (found.metadata["cost"] if isinstance(found, Features) else 1)
    return Result(len(truth), seconds, error * len(truth), passes)


def pooled(results: list[dict[str, Result]]) -> dict[str, Result]:
    return {name: Result(*np.sum([each[name] for each in results], axis=0)) for name in results[0]}


def uniform_error(results: dict[str, Result]) -> float:
    """The error of evenly spaced passes that take the default's time."""
    seconds, errors = np.array(sorted((results[name].seconds, results[name].error) for name in UNIFORM)).T
    return float(np.interp(results[DEFAULT].seconds, seconds, errors))


def report(title: str, results: list[dict[str, Result]]) -> None:
    total = pooled(results)
    baseline = total.get(PLAIN) or total["`--interleave 0`"]
    print(f"\n{title}\n\n| | Frames a second | Speed-up | Mean cosine | Cost |\n|---|---|---|---|---|")
    for name, (frames, seconds, error, cost) in total.items():
        speed = f"{frames / seconds:.1f} | {baseline.seconds / seconds:.1f}x"
        print(f"| {name} | {speed} | {1 - error / frames:.4f} | {cost / frames:.2f} |")
    if not total.keys() >= UNIFORM.keys():
        return
    ours = total[DEFAULT].error
    print(
        f"\nAt equal time, the default's error is {1 - ours / uniform_error(total):.0%} below that of even "
        f"spacing at one rate, and {1 - ours / sum(map(uniform_error, results)):.0%} with a rate a video."
    )


def draw(total: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    lines = {"The quality schedule": list(OURS)[:3], "Fewer frames, interpolated": list(UNIFORM)}
    lines |= {name.strip("`"): [name] for name in total if not any(name in each for each in lines.values())}
    for (label, names), marker in zip(lines.items(), "osD^vPX*", strict=False):
        points = [
            (1000 * total[n].seconds / total[n].frames, total[n].error / total[n].frames) for n in names
        ]
        axes.semilogx(*zip(*points, strict=True), marker=marker, label=label)
    ticks = (10, 20, 50, 100, 200, 500)
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(xlabel="Milliseconds a row, from file to features", ylabel="Mean 1 - cosine to the full model")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.argument("reference", type=Path)
@click.argument("videos", nargs=-1, required=True, type=Path)
@click.option("--held-out", default="", help="The stems of the videos that nothing was tuned on.")
@click.option("--rivals/--no-rivals", default=True)
@click.option("--rival-batch", default=4)
@click.option("--openvino", type=Path, help="Time OpenVINO too, and keep its INT8 model in this .xml file.")
@click.option("--without", multiple=True, help="Leave out the contenders whose names hold this.")
@click.option("--rounds", default=1)
@click.option("--plot", type=Path)
def main(
    bundle: Path,
    reference: Path,
    videos: tuple[Path, ...],
    held_out: str,
    rivals: bool,
    rival_batch: int,
    openvino: Path | None,
    without: tuple[str, ...],
    rounds: int,
    plot: Path | None,
) -> None:
    torch.set_num_threads(usable_cores())
    manifest, contenders = Bundle(bundle).manifest, dict[str, Callable[[Path], Features | Rows]]()
    for name, dtype in ((PLAIN, torch.float32), ("PyTorch BF16", torch.bfloat16)) if rivals else ():
        rival = Rival(manifest, dtype, pretrained=not manifest.random_weights)
        rival.encode(torch.zeros(rival_batch, 3, manifest.vision.image_size, manifest.vision.image_size))
        contenders[name] = partial(plain_loop, rival, rival_batch)
        if name == PLAIN:
            contenders[KEY_FRAMES] = partial(plain_loop, rival, rival_batch, key_frames=True)
    if openvino:
        contenders["OpenVINO INT8"] = OpenVinoRival(Bundle(bundle), openvino).encode
    groups, found = defaultdict(list), dict[str, Any]()

    def take_turn(name: str, video: Path) -> None:
        found[name] = contenders[name](video)

    with Encoder(bundle, backend="cpu") as encoder:
        for interleave in (0, 1):  # loads every graph
            encoder.encode(videos[0], end=1, interleave=interleave)
        for name, options in (
            {n: {"fps": FPS / step, "interleave": 0} for n, step in UNIFORM.items()} | OURS
        ).items():
            contenders[name] = partial(encoder.encode, **options)
        for name in [name for name in contenders if any(part in name for part in without)]:
            del contenders[name]
        for number, video in enumerate(videos):
            calls = {name: [partial(take_turn, name, video)] for name in list(contenders)[:: (-1) ** number]}
            timings = time_in_turns(calls, rounds=rounds, warm_up=0)
            truth = Features.load(reference / f"{video.name}.npz")
            results = {
                name: compare(
                    found[name],
                    truth,
                    found[PLAIN] if "PyTorch" in name else None,
                    timings[name].round_seconds,
                )
                for name in contenders
            }
            frames, seconds, error, cost = results[DEFAULT]
            print(
                f"{video.name}: {seconds:.2f} s, cosine {1 - error / frames:.4f}, cost {cost / frames:.2f}",
                flush=True,
            )
            groups["Held out" if video.stem in held_out.split(",") else "Tuning"].append(results)
    everything = [results for group in groups.values() for results in group]
    for title, group in ({"All": everything} | (groups if len(groups) > 1 else {})).items():
        report(title, group)
    if plot:
        draw(pooled(everything), plot)


if __name__ == "__main__":
    run(main)
