"""rvit-deploy classify"""

import json
import sys
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.cli._options import PATH, json_flag, option_flags
from rvit_deploy.evaluation import Verdict, accuracy, classify, find_videos
from rvit_deploy.grounding import RANKS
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
    results = classify(videos, labels, truth=truth, frames=frames, **flags)
    for verdict in tqdm(results, total=len(videos), unit="video", leave=False, disable=None):
        verdicts.append(verdict)
        if verdict.scores and not as_json:
            with tqdm.external_write_mode():
                click.echo(_describe(verdict))
    judged = [verdict for verdict in verdicts if verdict.true_label]
    shares = {rank: accuracy(judged, rank) for rank in RANKS if judged}
    if as_json:
        totals = {f"top{rank}": round(share, 2) for rank, share in shares.items()}
        report = totals | {"labelled_videos": len(judged), "videos": list(map(_as_json, verdicts))}
        click.echo(json.dumps(report, indent=2))
    elif shares:
        figures = ", ".join(f"top-{rank} {share:.2f}%" for rank, share in shares.items())
        click.echo(f"Accuracy on {len(judged)} videos with a true label: {figures}")
    sys.exit(int(not all(verdict.scores for verdict in verdicts)))


def _describe(verdict: Verdict) -> str:
    title = verdict.video + (f"   (true label: {verdict.true_label})" if verdict.true_label else "")
    return "\n".join([title, *(f"  {score:6.3f}  {label}" for label, score in verdict.scores.items())])


def _as_json(verdict: Verdict) -> dict[str, Any]:
    labels = [{"label": label, "score": score} for label, score in verdict.scores.items()]
    return {"video": verdict.video, "true_label": verdict.true_label, "labels": labels}
