"""rvit-deploy bench"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.checks.streams import measure_streams
from rvit_deploy.cli._options import PATH, WholeNumbers, json_flag, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.options import EncoderOptions
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.utils import MAX_BATCH_SIZE, SAMPLE_VIDEO, check_count, require_extra


@click.command("bench")
@click.argument("video", required=False)
@click.option(
    "--batch-size",
    "batch_sizes",
    type=WholeNumbers(),
    help="Output frames in a batch; one size or several.  [default: 1,3,12, and up to 192 on a GPU]",
)
@click.option(
    "--interleave",
    type=click.IntRange(0),
    help="P-frames after each I-frame.  [default: 2; with --streams, the bundle's schedule]",
)
@click.option("--rounds", type=click.IntRange(1), help="Turns for each contender.  [default: 5; 30 on a GPU]")
@click.option("--streams", type=click.IntRange(1), help="Instead, play the video as this many live cameras.")
@click.option("--seconds", type=float, default=20, help="How long the cameras play.")
@click.option("--plot", type=PATH, help="Draw latency and throughput to this file.")
@json_flag
@option_flags(EncoderOptions, without=["batch_size"])
def command(
    video: str | None,
    batch_sizes: tuple[int, ...] | None,
    interleave: int | None,
    rounds: int | None,
    streams: int | None,
    seconds: float,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Time the full ViT and ResidualViT, in eager PyTorch and on our backend.

    The frames come from VIDEO, or else from the embedded clip. Decoding is timed only with --streams.
    """
    source = video or SAMPLE_VIDEO
    sizes = sorted({check_count("batch_size", size) for size in batch_sizes or ()})
    if max(sizes, default=0) > MAX_BATCH_SIZE:
        raise OptionError(f"--batch-size cannot be {sizes[-1]}.", f"Give {MAX_BATCH_SIZE} at most.")
    if streams is not None:
        if plot or rounds or len(sizes) > 1:
            raise OptionError("--streams takes no --plot, no --rounds, and at most one --batch-size.")
        with Encoder(**flags, batch_size=max(sizes, default=None)) as encoder:
            played = measure_streams(encoder, source, streams=streams, seconds=seconds, interleave=interleave)
        click.echo(json.dumps(asdict(played), indent=2) if as_json else played.describe())
        return

    require_extra("export", "torch")
    from rvit_deploy.checks.model_speed import measure_model, plot_speed

    if plot:
        check_plot_path(plot)
    interleave = 2 if interleave is None else interleave
    with tqdm(desc="Timing", unit="turn", leave=False, disable=None) as bar:
        timed = measure_model(source, sizes, interleave, rounds, bar.update, **flags)
    click.echo(json.dumps(asdict(timed), indent=2) if as_json else timed.describe())
    if plot:
        plot_speed(timed, plot)
