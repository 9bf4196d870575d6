"""rvit-deploy encode"""

import logging
import sys
import time
from pathlib import Path
from typing import Any

import click

from rvit_deploy.cli._options import PATH, encoder_flags, open_encoder, source_flags, source_options
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.errors import VideoError
from rvit_deploy.folders import STANDARD_INPUT, find_files, output_paths
from rvit_deploy.output import check_writable

logger = logging.getLogger(__name__)


@click.command("encode")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The folder for the feature files.")
@encoder_flags
@source_flags
def command(videos: tuple[str, ...], output: Path, **flags: Any) -> None:
    """Write each video's features to FOLDER/<file name>.npz.

    A video is a path, a URL, or - for standard input.
    """
    sources = output_paths(find_files(videos), output)
    frames, video_seconds, failed = 0, 0.0, False
    with open_encoder(flags) as encoder:
        check_writable(output)
        began = time.perf_counter()
        for path, source in sources.items():
            try:
                with video_progress(path.stem) as progress:
                    video = sys.stdin.buffer if source == STANDARD_INPUT else source
                    features = encoder.encode(video, progress=progress, **source_options(flags))
            except VideoError as error:
                logger.error("%s", error)
                failed = True
                continue
            features.save(path)
            click.echo(click.format_filename(path))
            frames += len(features)
            video_seconds += features.metadata["duration_seconds"]
    if frames:
        seconds = time.perf_counter() - began
        click.echo(
            f"{frames} frames from {video_seconds:.1f} s of video in {seconds:.1f} s: "
            f"{video_seconds / seconds:.1f}x real time"
        )
    sys.exit(int(failed))
