"""rvit-deploy encode"""

import logging
import sys
import time
from pathlib import Path
from typing import Any

import click

from rvit_deploy.cli._options import PATH, encoder_flags, open_encoder, source_flags, source_options
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.cli._segments import write_segments
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.folders import STANDARD_INPUT, find_files, output_paths
from rvit_deploy.live.stream import MAX_DELAY_SECONDS, TIMEOUT_SECONDS, is_live
from rvit_deploy.output import check_writable
from rvit_deploy.settings import check_seconds
from rvit_deploy.video import Source
from rvit_deploy.video.sources import is_camera, source_name

logger = logging.getLogger(__name__)

_LONGEST_SEGMENT_SECONDS = 7 * 24 * 3600


@click.command("encode")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The folder for the feature files.")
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
def command(videos: tuple[str, ...], output: Path, segment_seconds: float | None, **flags: Any) -> None:
    """Write each video's features to FOLDER/<file name>.npz.

    A video is a path, a URL, or - for standard input. A live one needs --segment-seconds or --end.
    """
    streaming = {name: flags.pop(name) for name in ("live", "max_delay_seconds", "timeout_seconds")}
    check_seconds("--max-delay-seconds", streaming["max_delay_seconds"])
    check_seconds("--timeout-seconds", streaming["timeout_seconds"], least=0.1)
    options = source_options(flags)
    names = output_paths(find_files(videos), output)
    live = [path for path, name in names.items() if is_live(name, streaming["live"])]
    if segment_seconds is not None:
        check_seconds("--segment-seconds", segment_seconds, least=0.001, most=_LONGEST_SEGMENT_SECONDS)
    elif live and "end" not in options:
        raise OptionError(
            f"{source_name(names[live[0]])} is live, so it has no end. Give --segment-seconds or --end."
        )
    sources: dict[Path, Source] = {
        path: sys.stdin.buffer if name == STANDARD_INPUT else name for path, name in names.items()
    }
    with open_encoder(flags) as encoder:
        check_writable(output)
        if segment_seconds is None:
            sys.exit(_write_whole(encoder, sources, dict(options), streaming))
        streams = {path: encoder.stream(source, **options, **streaming) for path, source in sources.items()}
        sys.exit(write_segments(streams, live, segment_seconds))


def _write_whole(
    encoder: Encoder, sources: dict[Path, Source], options: dict[str, Any], streaming: dict[str, Any]
) -> int:
    frames, video_seconds, failed = 0, 0.0, False
    began = time.perf_counter()
    for path, source in sources.items():
        try:
            if streaming["live"] or is_camera(source):
                features = Features.concatenate(encoder.stream(source, **options, **streaming))
            else:
                with video_progress(path.stem) as progress:
                    features = encoder.encode(source, progress=progress, **options)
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
    return int(failed)
