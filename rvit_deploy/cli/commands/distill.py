"""rvit-deploy distill"""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.distillation.recipe import Recipe, make_recipe
from rvit_deploy.errors import OptionError
from rvit_deploy.evaluation import read_captions
from rvit_deploy.options import EncoderOptions, declared
from rvit_deploy.utils import require_export


@click.command("distill")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("--backbone", required=True, help="A hub id, a folder, B/32, B/16, L/14 or open_clip NAME:TAG.")
@click.option("-o", "--output", type=PATH, required=True, help="The file for export --checkpoint.")
@click.option("--captions", type=PATH, help="For --loss ce: CSV or JSON lines, with video and caption.")
@option_flags(Recipe)
@click.option("--work-folder", type=PATH, help="Keep frames and features here for later runs.")
@click.option("--restart", is_flag=True, help="Give up an unfinished run, and do not resume it.")
@click.option("--backend", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@option_flags(EncoderOptions, "device", "threads")
def command(videos: list[str], backbone: str, output: Path, captions: Path | None, **flags: Any) -> None:
    """Train a residual tokenizer on a frozen backbone. The same command resumes a run that was stopped."""
    recipe = make_recipe(**{name: flags.pop(name) for name in declared(Recipe)})
    if (recipe["loss"] == "ce") != (captions is not None):
        raise OptionError("--loss ce and --captions go together. Give both, or neither.")
    require_export()

    from rvit_deploy.distillation.run import distill

    texts = read_captions(captions) if captions else None
    report = distill(videos, backbone, output, recipe, captions=texts, **flags)
    export = shlex.join(["rvit-deploy", "export", "--backbone", backbone, "--checkpoint", str(output)])
    click.echo(click.format_filename(f"Wrote {output}. To use it, run: {export}"))
    click.echo(report.describe())
    sys.exit(1 if report.unreadable else 0)
