"""rvit-deploy watch"""

import sys
from typing import Any

import click

from rvit_deploy.cli._options import PATH, option_flags, query_flags
from rvit_deploy.grounding import MAX_SECONDS, MIN_SECONDS, WEAK
from rvit_deploy.options import LiveRunOptions
from rvit_deploy.utils import logger, stopping_on_signals
from rvit_deploy.watching.run import is_all_live
from rvit_deploy.watching.source import json_line
from rvit_deploy.watching.workflow import MAX_DELAY_SECONDS, SEGMENT_SECONDS, watch


@click.command("watch")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@query_flags
@click.option("--min-confidence", type=float, default=WEAK, help="What an event needs to start, from 0 to 1.")
@click.option("--min-seconds", type=float, default=MIN_SECONDS, help="How long a query must match first.")
@click.option(
    "--max-seconds",
    type=float,
    default=MAX_SECONDS,
    help="End an event after this long, and take what it shows as the background.",
)
@click.option("--webhook", metavar="URL", help="Post each event to this URL, as JSON.")
@click.option("--snapshots", type=PATH, metavar="FOLDER", help="Keep each event's best frame.")
@click.option("-o", "--output", type=PATH, metavar="FOLDER", help="Also write the features, in segments.")
@click.option("--segment-seconds", type=float, help=f"Their length.  [default: {SEGMENT_SECONDS:g}]")
@option_flags(LiveRunOptions, max_delay_seconds=MAX_DELAY_SECONDS)
def command(**flags: Any) -> None:
    """Watch cameras or files, and print a line of JSON when a query starts and when it ends.

    A source is a camera's URL, a video, a folder of videos, or - for standard input. NAME=URL names a camera.
    """
    with watch(**flags) as events, stopping_on_signals(events.stop) as signals:
        for event in events:
            click.echo(json_line(event))
        if signals.lost_output:
            logger.warning("Standard output was not being read, so the last events were not printed.")
    has_failed = bool(events.undelivered) or signals.lost_output
    sys.exit(128 + signals[0] if signals and not is_all_live(events) else int(has_failed))
