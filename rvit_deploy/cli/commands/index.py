"""rvit-deploy index"""

import sys
from pathlib import Path
from typing import Any

import click

from rvit_deploy.cli._filters import tag_flag
from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.cli._progress import follow
from rvit_deploy.errors import OptionError
from rvit_deploy.library import IndexRun
from rvit_deploy.options import RunOptions
from rvit_deploy.utils import logger


@click.command("index")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1)
@click.option("-o", "--output", type=PATH, required=True, help="The library's folder.")
@tag_flag("A tag for each of these videos. May be repeated.")
@click.option("--prune", is_flag=True, help="Delete the features of the videos that are surely gone.")
@click.option("--overwrite", is_flag=True, help="Also encode the videos that the library has.")
@option_flags(RunOptions)
def command(
    videos: tuple[str, ...], output: Path, tags: dict[str, str], prune: bool, overwrite: bool, **flags: Any
) -> None:
    """Add videos or feature files to a library, which `search` and `serve --library` read.

    A video is known by its content: one that has been moved, renamed or copied is not encoded again.
    """
    if not videos and not output.is_dir():
        raise OptionError(f"There is nothing to index, and {output} is no library. Name videos or folders.")
    run = IndexRun(videos, output, flags, overwrite, prune, tags)
    code = follow(run, sys.stdout, names_outputs=False)
    for error in run.errors:
        logger.error("%s", error)
    sys.exit(code)
