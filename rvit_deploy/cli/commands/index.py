"""rvit-deploy index"""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.batch.tally import Tally
from rvit_deploy.cli._options import PATH, encoder_flags, source_flags
from rvit_deploy.cli._progress import RunProgress
from rvit_deploy.errors import OptionError
from rvit_deploy.library.indexing import IndexRun

logger = logging.getLogger(__name__)


@click.command("index")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1)
@click.option("-o", "--output", type=PATH, required=True, help="The library's folder.")
@click.option("--prune", is_flag=True, help="Delete the features of the videos that are gone.")
@click.option("--overwrite", is_flag=True, help="Also encode the videos that the library has.")
@encoder_flags
@source_flags
def command(videos: tuple[str, ...], output: Path, prune: bool, overwrite: bool, **flags: Any) -> None:
    """Add videos or feature files to a library, which `search` and `serve --library` read.

    A video is known by its content: one that has been moved, renamed or copied is not encoded again.
    """
    if not videos and not output.is_dir():
        raise OptionError(f"There is nothing to index, and {output} is no library. Name videos or folders.")
    run = IndexRun(videos, output, flags)
    tally = Tally(len(run.files))
    with tqdm(total=len(run.files), unit="file", leave=False, disable=None, miniters=0) as bar:
        progress = RunProgress(bar)
        try:
            with closing(run.outcomes(overwrite=overwrite, prune=prune, on_seconds=progress.advance)) as all_:
                for outcome in all_:
                    tally.add(outcome)
                    progress.advance(files=1)
        finally:  # a summary, however the run ends
            bar.close()
            if lines := (tally.finish() if tally.states else []) + run.summary():
                click.echo("\n".join(lines))
    for error in run.errors:
        logger.error("%s", error)
    sys.exit(int(bool(tally.states["failed"] or run.errors)))
