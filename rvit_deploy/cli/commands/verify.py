"""rvit-deploy verify"""

import sys
from typing import Any

import click

from rvit_deploy.checks.verify import verify
from rvit_deploy.cli._options import PATH, json_flag, option_flags, query_flags
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.options import RunOptions


@click.command("verify")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@query_flags
@click.option("--min-cosine", type=float, help="Exit 1 if the mean cosine of any one video is below this.")
@click.option("--plot", type=PATH, help="Draw each frame's cosine over time to this file.")
@json_flag
@option_flags(RunOptions)
def command(videos: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Measure what the chosen settings lose against the full ViT, and what they save.

    The same figures are given for encoding fewer frames and interpolating, at equal cost.
    """
    report = verify(videos, progress=video_progress, **flags)
    click.echo(report.as_json() if as_json else report.as_text())
    sys.exit(int(not report.passed))
