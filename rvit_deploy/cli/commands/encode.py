"""rvit-deploy encode"""

import logging
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, TextIO

import click
from tqdm import tqdm

from rvit_deploy.batch.encoding import FolderRun
from rvit_deploy.batch.ray_session import LOCAL, check_address, results_apart
from rvit_deploy.batch.tally import Tally
from rvit_deploy.cli._options import (
    PATH,
    encoder_flags,
    source_flags,
)
from rvit_deploy.cli._progress import RunProgress
from rvit_deploy.features.writing import FORMATS
from rvit_deploy.live.stream import MAX_DELAY_SECONDS, TIMEOUT_SECONDS
from rvit_deploy.runtime.settings import check_seconds

logger = logging.getLogger(__name__)

_NO_ADDRESS = "(none)"


def _ray_address(context: click.Context, parameter: click.Parameter, address: str | None) -> str | None:
    """Validate --ray in a callback, before click reports as missing a video that --ray took for its value."""
    if address == _NO_ADDRESS:
        return LOCAL
    if address is not None:
        check_address(address)
    return address


@click.command("encode")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The folder for the feature files.")
@click.option("--format", "file_format", type=click.Choice(FORMATS), default="npz")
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
@encoder_flags
@source_flags
@click.option("--segment-seconds", type=float, help="Write a file for each span of this length, as it ends.")
@click.option(
    "--live/--no-live",
    default=None,
    help="Reconnect, and drop frames rather than fall behind.  [default: for RTSP and RTMP]",
)
@click.option(
    "--max-delay-seconds",
    type=float,
    default=MAX_DELAY_SECONDS,
    help="How long a streamed frame may wait for a batch, or for later motion vectors.",
)
@click.option(
    "--timeout-seconds", type=float, default=TIMEOUT_SECONDS, help="How long a live source may send nothing."
)
def command(
    videos: tuple[str, ...],
    output: Path,
    file_format: str,
    overwrite: bool,
    ray: str | None,
    ray_workers: int | None,
    segment_seconds: float | None,
    **flags: Any,
) -> None:
    """Write each video's features to FOLDER/<file name>.npz. A rerun skips those that are finished.

    A video is a path, a URL, or - for standard input. A live one needs --segment-seconds or --end.
    """
    check_seconds("--max-delay-seconds", flags["max_delay_seconds"])
    check_seconds("--timeout-seconds", flags["timeout_seconds"], least=0.1)
    run = FolderRun(
        videos,
        output,
        flags,
        file_format=file_format,
        ray=ray,
        ray_workers=ray_workers,
        segment_seconds=segment_seconds,
    )
    for error in run.unlisted:
        logger.error("%s", error)
    if segment_seconds is not None:
        code = run.write_segments(segment_seconds, lambda path: click.echo(click.format_filename(path)))
        sys.exit(code or int(bool(run.unlisted)))

    tally = Tally(len(run.jobs))
    with (
        results_apart() if ray else nullcontext(sys.stdout) as results,
        tqdm(total=len(run.jobs), unit="file", leave=False, disable=None, miniters=0) as bar,
    ):
        progress = RunProgress(bar)
        try:
            with closing(run.outcomes(overwrite, progress.advance)) as outcomes:
                for outcome in outcomes:
                    tally.add(outcome)
                    progress.advance(outcome.video_seconds if ray else 0, files=1)
                    if outcome.state == "encoded":
                        _say(click.format_filename(outcome.output), results)
        finally:  # a summary, however the run ends
            if tally.states:
                _say("\n".join(tally.finish()), results)
    sys.exit(int(bool(tally.states["failed"] or run.unlisted)))


def _say(text: str, results: TextIO) -> None:
    with tqdm.external_write_mode():
        click.echo(text, results)
