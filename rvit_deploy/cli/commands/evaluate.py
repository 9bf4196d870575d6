"""rvit-deploy evaluate"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy import evaluation
from rvit_deploy.cli._options import PATH, json_flag, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.grounding import RANKS, RULES, THRESHOLDS, recall
from rvit_deploy.options import EncoderOptions
from rvit_deploy.utils import logger


@click.command("evaluate")
@click.option("--annotations", type=PATH, required=True, help="A data set's file, or a table of your own.")
@click.option("--predictions", type=PATH, help="Score these windows: JSON lines, as Moment-DETR writes them.")
@click.option("--features", type=PATH, help="Ground each query in this folder of feature files.")
@click.option("--preset", type=click.Choice(RULES), help="`default` is search's.  [default: by the format]")
@click.option("--across-videos", is_flag=True, help="Search every video for each query, and score absence.")
@click.option("--min-confidence", type=float, help="With --across-videos: one more level to score.")
@json_flag
@option_flags(EncoderOptions)
def command(
    annotations: Path,
    predictions: Path | None,
    features: Path | None,
    preset: str | None,
    across_videos: bool,
    min_confidence: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure recall and mean IoU on Charades-STA, ActivityNet-Captions, MAD or QVHighlights."""
    if (predictions is None) == (features is None):
        raise OptionError("Give either --predictions FILE or --features FOLDER.")
    if predictions and (preset or across_videos):
        flag = "--preset" if preset else "--across-videos"
        raise OptionError(f"{flag} is for --features. Predictions are scored as they are.")
    if min_confidence is not None and not across_videos:
        raise OptionError("--min-confidence scores absence, which needs other videos. Add --across-videos.")
    data = evaluation.read_annotations(annotations)
    queries = data.queries
    if predictions:
        result = evaluation.Retrieved(evaluation.read_predictions(predictions, queries))
    elif features:
        preset = preset or data.preset
        files = evaluation.find_features(features, queries)
        evaluation.has_text_tower(flags["bundle"])  # refuses a bundle that cannot read words
        with Encoder(**flags) as encoder, tqdm(files, unit="video", leave=False, disable=None) as bar:
            across = evaluation.AcrossVideos(queries, encoder, min_confidence) if across_videos else None
            result = evaluation.retrieve(
                queries, files, encoder, preset=preset, across=across, progress=bar.update
            )
    missing = [query.video for query, windows in zip(queries, result.ranked, strict=True) if windows is None]
    videos = list(dict.fromkeys(missing))
    if missing:
        more = f" and {len(videos) - 5} more (--json lists all)" if videos[5:] else ""
        logger.warning(
            f"{'Features are' if features else 'A prediction is'} missing for {len(missing)} of the "
            f"{len(queries)} queries, which count as misses. Their videos: {', '.join(videos[:5])}{more}."
        )
    scores = recall(result.ranked, [query.windows for query in queries])
    report = {
        **{f"R@{rank}": {iou: round(row[iou], 2) for iou in row} for rank, row in scores.at.items()},
        "mIoU": round(scores.mean_iou, 2),
        "format": data.format,
        "preset": preset,
        "queries": len(queries),
        "videos": len({query.video for query in queries}),
        "missing_queries": len(missing),
        "missing_videos": videos,
    } | result.figures
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_describe(report)))
    sys.exit(int(bool(result.unreadable) or len(missing) == len(queries)))


def _describe(report: dict[str, Any]) -> Iterator[str]:
    title = "{format}: {queries} queries, {videos} videos, {missing_queries} queries missing".format(**report)
    yield title + (f", preset {report['preset']}" if report["preset"] else "")
    yield "IoU " + "".join(f"{iou:8}" for iou in THRESHOLDS)
    for rank in RANKS:
        yield f"R@{rank} " + "".join(f"{share:8.2f}" for share in report[f"R@{rank}"].values())
    yield f"Mean IoU {report['mIoU']:.2f}"
    if "middle_in_window" in report:
        yield f"Across all videos, the top moment's middle is right for {report['middle_in_window']:.2f}%"
    if levels := report.get("confidence"):
        yield "  ".join(name.replace("_", " ") for name in levels[0])
        for row in levels:
            yield "  ".join(f"{'-' if value is None else value:>{len(name)}}" for name, value in row.items())
