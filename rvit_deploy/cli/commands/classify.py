"""rvit-deploy classify"""

import json
import sys
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.cli._options import (
    PATH,
    json_flag,
    option_flags,
)
from rvit_deploy.evaluation import Verdict, accuracy, classify, find_videos
from rvit_deploy.options import RunOptions


@click.command("classify")
@click.argument("sources", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option("--labels", type=PATH, required=True, help="The classes: one on each line, or a table.")
@click.option("--truth", type=PATH, help="A table of video,label.  [default: --labels, else folder names]")
@click.option("--frames", type=click.IntRange(1), default=8, help="Evenly spread frames to average.")
@json_flag
@option_flags(RunOptions, without=["fps"])  # --frames sets each video's rate
def command(
    sources: tuple[str, ...], labels: Path, truth: Path | None, frames: int, as_json: bool, **flags: Any
) -> None:
    """Name the action in each video, zero-shot, and measure accuracy where true labels are given."""
    videos, verdicts = find_videos(sources), []
    with tqdm(total=len(videos), unit="video", leave=False, disable=None) as bar:
        for verdict in classify(videos, labels, truth=truth, frames=frames, **flags):
            verdicts.append(verdict)
            bar.update()
            if verdict.ranked and not as_json:
                with tqdm.external_write_mode():
                    click.echo(_describe(verdict))
    judged = sum(verdict.truth is not None for verdict in verdicts)
    shares = accuracy(verdicts)
    if as_json:
        click.echo(_as_json(verdicts, shares, judged))
    elif shares:
        figures = ", ".join(f"top-{rank} {share:.2f}%" for rank, share in shares.items())
        click.echo(f"Accuracy on {judged} videos with a true label: {figures}")
    sys.exit(int(not all(verdict.ranked for verdict in verdicts)))


def _describe(verdict: Verdict) -> str:
    title = verdict.video + (f"   (true label: {verdict.truth})" if verdict.truth else "")
    return "\n".join([title, *(f"  {score:6.3f}  {label}" for label, score in verdict.ranked)])


def _as_json(verdicts: list[Verdict], shares: dict[int, float], judged: int) -> str:
    videos = [
        {
            "video": verdict.video,
            "true_label": verdict.truth,
            "labels": [{"label": label, "score": score} for label, score in verdict.ranked],
        }
        for verdict in verdicts
    ]
    totals = {f"top{rank}": round(share, 2) for rank, share in shares.items()}
    return json.dumps(totals | {"labelled_videos": judged, "videos": videos}, indent=2)
