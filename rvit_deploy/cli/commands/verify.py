"""rvit-deploy verify"""

import sys
from typing import Any

import click

from rvit_deploy.checks.verification.workflow import verify
from rvit_deploy.cli._options import (
    PATH,
    encoder_flags,
    json_flag,
    source_flags,
)
from rvit_deploy.cli._progress import video_progress


@click.command("verify")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("--query", multiple=True, help="Compare the top moments for it. May be repeated.")
@click.option("--image", type=PATH, multiple=True, help="The same for a picture. May be repeated.")
@click.option("--min-cosine", type=float, help="Exit 1 if the mean cosine of any one video is below this.")
@click.option("--plot", type=PATH, help="Draw each frame's cosine over time to this file.")
@json_flag
@encoder_flags
@source_flags
def command(videos: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Measure what the chosen settings lose against the full ViT, and what they save.

    The same figures are given for encoding fewer frames and interpolating, at equal cost.
    """
    report = verify(videos, progress=video_progress, **flags)
    click.echo(report.as_json() if as_json else report.as_text())
    sys.exit(int(not report.passed))
