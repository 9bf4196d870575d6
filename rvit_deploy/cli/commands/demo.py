"""rvit-deploy demo"""

import sys
from pathlib import Path

import click

from rvit_deploy.backends import uses_gpu
from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.encoder import Encoder
from rvit_deploy.export.workflow import export_bundle
from rvit_deploy.grounding import WEAK, answer, compare_pieces, temporal_iou
from rvit_deploy.options import EncoderOptions
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES, logger, require_export

BACKBONE = "google/siglip2-base-patch16-224"
ABSENT = "a giraffe on a beach"
_FOUND_IOU = 0.5


@click.command("demo")
@click.option(
    "-o", "--output", type=PATH, default="demo", help="The folder for the bundle, features and plot."
)
@option_flags(EncoderOptions, "backend", "threads", backend="cpu")
def command(output: Path, backend: str, threads: int | None) -> None:
    """Export a model, encode the embedded clip, and find each of its scenes."""
    require_export()
    bundle, plot = output / "bundle", output / "moments.png"
    check_plot_path(plot)
    logger.info("Fetching %s (1.5 GB, once).", BACKBONE)
    precision = None if uses_gpu(backend) else "fp32,int8"
    export_bundle(BACKBONE, bundle, precision=precision, build=False, threads=threads, report=click.echo)

    with (
        Encoder(bundle, backend=backend, threads=threads) as encoder,
        video_progress(SAMPLE_VIDEO.name) as progress,
    ):
        features = encoder.encode(SAMPLE_VIDEO, progress=progress)
        queries = encoder.encode_text([*(scene.sentence for scene in SCENES), ABSENT])
    features.save(output / f"{SAMPLE_VIDEO.name}.npz")
    answers = answer([compare_pieces([features], queries)], queries, top=1, curves=True)

    click.echo(f"\n{'query':38}{'found':>17}{'truth':>17}{'IoU':>6}{'confidence':>12}")
    overlaps = []
    for scene, each in zip(SCENES, answers, strict=False):
        best = each.moments[0]
        found, truth = (best.start_seconds, best.end_seconds), (scene.start_seconds, scene.end_seconds)
        overlaps.append(temporal_iou(found, truth))
        spans = "".join(f"{start:7.1f} to {end:4.1f} s" for start, end in (found, truth))
        click.echo(f"{scene.sentence:38}{spans}{overlaps[-1]:6.2f}{best.confidence:12.2f}")
    absent = answers[-1].moments[0].confidence or 0
    click.echo(f"{ABSENT:38}{'nothing' if absent < WEAK else 'a false hit':>17}{'nothing':>17}{absent:18.2f}")

    from rvit_deploy.plots.moments import plot_moments

    plot_moments(answers, plot)
    click.echo(f"\nThe plot is {plot}. To search a video of your own:")
    click.echo(
        f'  {sys.argv[0]} search VIDEO --bundle {bundle} --backend {backend} --query "{queries[0].text}"'
    )
    if min(overlaps) < _FOUND_IOU:
        raise click.ClickException(f"A scene was found at an IoU of {min(overlaps):.2f}, under {_FOUND_IOU}.")
