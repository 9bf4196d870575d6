"""What a row costs the host, from file to features, with a device that takes no time. For Linux.

    python benchmarks/host.py [--release CHECKOUT] [--minutes 10] VIDEO...

It prints the CPU time for each row against rivals, the time for which Python's lock is held (this needs
`cc`, and a Python with a shared library), and the rate on one core and on all. The long file is the first
video, over and over.
"""

import json
import math
import os
import resource
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import av
import click
from null_device import BARE, BATCHES, FPS, MODES, SIZE

from rvit_deploy.utils import usable_cores

ROOT = Path(__file__).parents[1]


def encode(
    mode: str,
    videos: Sequence[Path],
    *,
    cores: int = 1,
    repeats: int = 1,
    checkout: Path = ROOT,
    preload: Path | str = "",
) -> dict[str, float]:
    command = [sys.executable, ROOT / "benchmarks/null_device.py", mode, cores, repeats, *videos]
    environment = os.environ | {"PYTHONPATH": str(checkout), "LD_PRELOAD": str(preload)}
    run = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    for line in run.stdout.splitlines():
        if line.startswith("{"):
            return dict(json.loads(line))
    raise click.ClickException(run.stderr)


def ffmpeg(*arguments: object) -> float:
    """Returns the program's CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = ["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def ffmpeg_samples(path: Path) -> float:
    scale = f"scale={SIZE}:{SIZE}:force_original_aspect_ratio=increase:flags=bicubic"
    filters = ["-vf", f"fps={FPS},{scale},format=rgb24,crop={SIZE}:{SIZE}", "-filter_threads", 1]
    return ffmpeg("-threads", 1, "-i", path, "-map", "0:V:0", *filters, "-f", "rawvideo", "-")


def lock_time_a_row(mode: str, videos: Sequence[Path], folder: Path) -> str:
    """All the CPU time but that with the lock released. On one core, FFmpeg has no threads of its own."""
    library = folder / "lock_time.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-o", library, ROOT / "benchmarks/lock_time.c"], check=True
    )
    run = encode(mode, videos, preload=library)
    held = run["cpu_seconds"] - run["released_seconds"]
    whole, planning = (
        f"{1000 * seconds / run['rows']:.2f} ms" for seconds in (held, run["planning_seconds"])
    )
    return f"{whole} ({planning})" if run["released_seconds"] else "not measured"


def cost_table(
    videos: Sequence[Path], modes: Sequence[str], release: Path | None, rounds: int, folder: Path
) -> None:
    cpu: dict[object, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for mode in modes:
            ours = encode(mode, videos)
            cpu[mode].append(ours["cpu_seconds"])
            if release:
                cpu[mode, "release"].append(encode(mode, videos, checkout=release)["cpu_seconds"])
        cpu[BARE].append(encode(BARE, videos)["cpu_seconds"])
        cpu["ffmpeg"].append(sum(map(ffmpeg_samples, videos)))

    def a_row(name: str) -> str:
        return f"{1000 * median(cpu[name]) / ours['rows']:.1f} ms"

    def ratio(mode: str, rival: object) -> str:
        ratios = [mine / theirs for mine, theirs in zip(cpu[mode], cpu[rival], strict=False)]
        return f"{median(ratios):.2f}" if ratios else "not run"

    click.echo(f"One core, {rounds} rounds. For each row, ffmpeg takes {a_row('ffmpeg')}", nl=False)
    click.echo(f" and a bare decode {a_row(BARE)}.\n")
    click.echo(
        "| Mode | CPU for a row | Of the release's | Of ffmpeg's | Of a bare decode's | Lock (planning) |"
    )
    click.echo("|---" * 6 + "|")
    for mode in modes:
        ratios = " | ".join(ratio(mode, rival) for rival in ((mode, "release"), "ffmpeg", BARE))
        click.echo(f"| {mode} | {a_row(mode)} | {ratios} | {lock_time_a_row(mode, videos, folder)} |")


def scaling_table(videos: Sequence[Path], minutes: float, cores: int, folder: Path) -> None:
    with av.open(str(videos[0])) as container:
        loops = math.ceil(60e6 * minutes / (container.duration or math.inf)) - 1
    long = folder / f"long{videos[0].suffix}"
    ffmpeg("-stream_loop", loops, "-i", videos[0], "-map", "0:V:0", "-c", "copy", long)
    click.echo(
        f"\n| Input | Mode | Rows a second, one core | {cores} cores | Ratio | Share of the cores used |"
    )
    click.echo("|---" * 6 + "|")
    repeats = 2 * cores
    inputs = {f"{repeats * len(videos)} files": (videos, repeats), f"One of {minutes:g} minutes": ([long], 1)}
    for name, (files, times) in inputs.items():
        for mode in ("default", "motion"):
            one, many = (encode(mode, files, cores=count, repeats=times) for count in (1, cores))
            slow, fast = (run["rows"] / run["seconds"] for run in (one, many))
            used = many["cpu_seconds"] / many["seconds"] / cores
            click.echo(f"| {name} | {mode} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} | {used:.0%} |")


@click.command(help=__doc__)
@click.argument("videos", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--release", type=Path, help="A checkout of an earlier release, to compare.")
@click.option("--rounds", default=3, show_default=True, help="For the first table; 0 leaves it out.")
@click.option("--minutes", default=2.0, show_default=True, help="The long file's; 0 leaves out its table.")
@click.option("--batches/--no-batches", default=True, help="Measure the batches that a GPU would get.")
@click.option("--mode", "modes", type=click.Choice(list(MODES)), multiple=True, default=list(MODES))
def main(
    videos: Sequence[Path],
    release: Path | None,
    rounds: int,
    minutes: float,
    batches: bool,
    modes: Sequence[str],
) -> None:
    with TemporaryDirectory() as folder:
        if rounds:
            cost_table(videos, modes, release, rounds, Path(folder))
        if batches:
            sixteen = list(islice(cycle(videos), 16))
            size = encode(BATCHES, sixteen, cores=usable_cores())["mean_batch"]
            click.echo(f"\nWith 16 videos open, the mean batch is {size:.1f}.")
        if minutes:
            scaling_table(videos, minutes, usable_cores(), Path(folder))


if __name__ == "__main__":
    main()
