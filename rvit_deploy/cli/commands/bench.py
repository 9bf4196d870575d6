"""rvit-deploy bench"""

import json
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from tqdm import tqdm

from rvit_deploy.backends import open_backend, uses_gpu
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.streams import measure_streams
from rvit_deploy.cli._options import PATH, WholeNumbers, json_flag, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import BackendError, OptionError
from rvit_deploy.options import BackendOptions, EncoderOptions, validated
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.utils import MAX_BATCH_SIZE, SAMPLE_VIDEO, check_count, check_threads, logger, require_extra
from rvit_deploy.video import VideoOptions, open_video

_CPU_BATCH_SIZES = (1, 3, 12)
_GPU_BATCH_SIZES = (1, 3, 6, 12, 24, 48, 96, 192)
_PICTURES = 48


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
    default=2,
    help="P-frames after each I-frame. --streams uses the bundle's schedule unless this is given.",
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
    interleave: int,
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
    if streams is not None:
        if plot or rounds or len(batch_sizes or ()) > 1:
            raise OptionError("--streams takes no --plot, no --rounds, and at most one --batch-size.")
        named = click.get_current_context().get_parameter_source("interleave") is not ParameterSource.DEFAULT
        with Encoder(**flags, batch_size=batch_sizes[0] if batch_sizes else None) as encoder:
            result = measure_streams(
                encoder,
                video or SAMPLE_VIDEO,
                streams=streams,
                seconds=seconds,
                interleave=interleave if named else None,
            )
        click.echo(json.dumps(asdict(result), indent=2) if as_json else result.describe())
        return

    require_extra("export", "torch")
    if plot:
        check_plot_path(plot)
    sizes = sorted({check_count("batch_size", size) for size in batch_sizes or ()})
    if max(sizes, default=0) > MAX_BATCH_SIZE:
        raise OptionError(f"--batch-size cannot be {sizes[-1]}.", f"Give {MAX_BATCH_SIZE} at most.")
    bundle = Bundle(flags.pop("bundle"))
    for warning in bundle.warnings:
        logger.warning(warning)
    threads = flags["threads"] = check_threads(flags["threads"])
    manifest = bundle.manifest
    with open_video(
        video or SAMPLE_VIDEO,
        VideoOptions(),
        size=manifest.vision.image_size,
        motion_grid=None,
        threads=threads,
    ) as reader:
        pictures = [sample.pixels for sample in islice(reader, _PICTURES)]

    import torch

    from rvit_deploy.checks.model_speed import measure_model

    torch.set_num_threads(threads)
    backend = open_backend(
        bundle, **validated(BackendOptions, flags | {"batch_size": max(sizes or _GPU_BATCH_SIZES)})
    )
    on_cpu = not uses_gpu(backend.name)
    if not on_cpu and not torch.cuda.is_available():
        backend.close()
        raise BackendError(
            "This build of torch cannot use the GPU, so there is no rival to time. Install one with CUDA."
        )
    sizes = sizes or list(_CPU_BATCH_SIZES if on_cpu else _GPU_BATCH_SIZES)
    rounds = rounds or (5 if on_cpu else 30)
    with tqdm(desc="Timing", unit="turn", leave=False, disable=None) as bar:
        speeds = measure_model(
            bundle,
            backend,
            pictures,
            batch_sizes=sizes,
            interleave=interleave,
            rounds=rounds,
            device=flags["device"] or 0,
            on_turn=bar.update,
        )

    title = f"{manifest.source}; {manifest.p_encoder}, N={interleave}, {threads} threads"
    if as_json:
        setup = {"model": manifest.source, "p_encoder": manifest.p_encoder, "interleave": interleave}
        results = {"threads": threads, "rounds": rounds, "results": [asdict(speed) for speed in speeds]}
        click.echo(json.dumps(setup | results, indent=2))
    else:
        click.echo(
            f"{title}\nbatch  model        backend            frames/s     p50 ms     p99 ms  speed-up"
        )
        for s in speeds:
            click.echo(
                f"{s.batch_size:5}  {s.model:13}{s.backend + ' ' + s.precision:18}{s.frames_per_second:9.1f}"
                f"{s.p50_ms:11.1f}{s.p99_ms:11.1f}{s.speed_up:9.2f}x"
            )
    if plot:
        from rvit_deploy.checks.model_speed import plot_speed

        plot_speed(speeds, title, plot)
