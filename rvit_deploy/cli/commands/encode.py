"""rvit-deploy encode"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import click

from rvit_deploy.batch import FolderRun, check_address
from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.cli._progress import follow
from rvit_deploy.features import FORMATS
from rvit_deploy.options import LiveRunOptions
from rvit_deploy.utils import logger

_NO_ADDRESS = "(none)"


@contextmanager
def _results_apart() -> Iterator[TextIO]:
    """Redirect standard output, where Ray prints even from C++, to standard error. Yields the original."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace") as results:
        os.dup2(2, 1)
        try:
            yield results
        finally:
            sys.stdout.flush()
            os.dup2(results.fileno(), 1)


def _ray_address(_: click.Context, __: click.Parameter, address: str | None) -> str | bool | None:
    """Validate --ray in a callback, before click reports as missing a video that --ray took for its value."""
    if address == _NO_ADDRESS:
        return True
    if address is not None:
        check_address(address)
    return address


@click.command("encode")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The folder for the feature files.")
@click.option("--format", type=click.Choice(FORMATS), default="npz")
@click.option("--overwrite", is_flag=True, help="Also encode the videos whose features are finished.")
@click.option(
    "--ray",
    is_flag=False,
    flag_value=_NO_ADDRESS,
    callback=_ray_address,
    metavar="[ADDRESS]",
    help="Run on the Ray cluster at HOST:PORT or `auto`. With no address, start a local Ray.",
)
@click.option(
    "--ray-workers", type=click.IntRange(1), help="[default: one for each GPU, or for every few cores]"
)
@option_flags(LiveRunOptions)
@click.option("--segment-seconds", type=float, help="Write a file for each span of this length, as it ends.")
def command(videos: tuple[str, ...], output: Path, segment_seconds: float | None, **flags: Any) -> None:
    """Write each video's features to FOLDER/<file name>.npz. A rerun skips those that are finished.

    A video is a path, a URL, or - for standard input. A live one needs --segment-seconds or --end.
    NAME=URL names a camera.
    """
    arguments = {name: flags.pop(name) for name in ("overwrite", "format", "ray", "ray_workers")}
    run = FolderRun(videos, output, flags, segment_seconds=segment_seconds, **arguments)
    for error in run.errors:
        logger.error("%s", error)
    if segment_seconds is not None:
        code = run.write_segments(segment_seconds, lambda path: click.echo(click.format_filename(path)))
        sys.exit(code or int(bool(run.errors)))

    with _results_apart() if run.ray else nullcontext(sys.stdout) as results:
        sys.exit(follow(run, results, names_outputs=True))
