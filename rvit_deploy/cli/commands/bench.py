"""rvit-deploy bench"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.checks.streams import measure_streams
from rvit_deploy.checks.timing import each_message_once
from rvit_deploy.cli._options import PATH, WholeNumbers, json_flag, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.options import EncoderOptions
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.utils import MAX_BATCH_SIZE, SAMPLE_VIDEO, check_count, check_number, logger, require_extra
from rvit_deploy.video import describe_source_file, source_name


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
@click.option(
    "--rounds",
    type=click.IntRange(1),
    help="Turns for each contender.  [default: 5, or 30 on a GPU; 3 from file to features]",
)
@click.option("--streams", type=click.IntRange(1), help="Instead, play the video as this many live cameras.")
@click.option(
    "--seconds",
    type=float,
    help="How much of VIDEO is timed, or how long the cameras play.  [default: 60; 20 for cameras]",
)
@click.option("--plot", type=PATH, help="Draw latency and throughput to this file.")
@json_flag
@option_flags(EncoderOptions, without=["batch_size"])
def command(
    video: str | None,
    batch_sizes: tuple[int, ...] | None,
    interleave: int | None,
    rounds: int | None,
    streams: int | None,
    seconds: float | None,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Time the full ViT and ResidualViT, in eager PyTorch and on our backend.

    The frames come from VIDEO, or else from the embedded clip. If VIDEO is a file, it is also timed from file
    to features with the default settings, beside a plain loop of PyAV and PyTorch.
    """
    source = video or SAMPLE_VIDEO
    sizes = sorted({check_count("batch_size", size) for size in batch_sizes or ()})
    if max(sizes, default=0) > MAX_BATCH_SIZE:
        raise OptionError(f"--batch-size cannot be {sizes[-1]}.", f"Give {MAX_BATCH_SIZE} at most.")
    seconds = check_number("seconds", (20 if streams else 60) if seconds is None else seconds, least=0.1)
    if streams is not None:
        if plot or rounds or len(sizes) > 1:
            raise OptionError("--streams takes no --plot, no --rounds, and at most one --batch-size.")
        with Encoder(**flags, batch_size=max(sizes, default=None)) as encoder:
            played = measure_streams(encoder, source, streams=streams, seconds=seconds, interleave=interleave)
        click.echo(json.dumps(asdict(played), indent=2) if as_json else played.describe())
        return

    require_extra("export", "torch")
    from rvit_deploy.checks.file_speed import measure_file
    from rvit_deploy.checks.model_speed import measure_model, plot_speed

    if plot:
        check_plot_path(plot)
    interleave = 2 if interleave is None else interleave
    with each_message_once(), tqdm(desc="Timing", unit="turn", leave=False, disable=None) as bar:
        timed, whole = measure_model(source, sizes, interleave, rounds, bar.update, **flags), None
        if video and describe_source_file(video):
            whole = measure_file(video, seconds, rounds or 3, bar.update, **flags)
        elif video:
            logger.warning("%s is no file, so it is not timed from file to features.", source_name(video))
    if as_json:
        click.echo(json.dumps(asdict(timed) | {"file": whole and asdict(whole)}, indent=2))
    else:
        click.echo("\n\n".join(each.describe() for each in (timed, whole) if each))
    if plot:
        plot_speed(timed, plot)
