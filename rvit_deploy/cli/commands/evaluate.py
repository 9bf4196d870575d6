"""rvit-deploy evaluate"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.cli._options import PATH, json_flag, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.evaluation import (
    Retrieved,
    find_features,
    has_text_tower,
    read_annotations,
    read_predictions,
    retrieve,
    retrieve_across,
)
from rvit_deploy.grounding import RULES, THRESHOLDS, Recall, recall
from rvit_deploy.options import EncoderOptions
from rvit_deploy.utils import logger


@click.command("evaluate")
@click.option(
    "--annotations", type=PATH, required=True, help="Charades-STA, ActivityNet-Captions, MAD or QVHighlights."
)
@click.option("--predictions", type=PATH, help="Score these windows: JSON lines, as Moment-DETR writes them.")
@click.option("--features", type=PATH, help="Ground each query in this folder of feature files.")
@click.option(
    "--preset", type=click.Choice(RULES), help="`default` is search's rule.  [default: by the format]"
)
@click.option(
    "--across-videos", is_flag=True, help="Search all the videos for each query, and score absence."
)
@click.option(
    "--min-confidence", type=float, help="With --across-videos: one more level to score absence at."
)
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
    """Measure recall and mean IoU on a temporal grounding data set."""
    if (predictions is None) == (features is None):
        raise OptionError("Give either --predictions FILE or --features FOLDER.")
    if predictions and (preset or across_videos):
        flag = "--preset" if preset else "--across-videos"
        raise OptionError(f"{flag} is for --features. Predictions are scored as they are.")
    if min_confidence is not None and not across_videos:
        raise OptionError("--min-confidence scores absence, which needs other videos. Add --across-videos.")
    data = read_annotations(annotations)
    queries, across = data.queries, None
    if features:
        preset = preset or data.preset
        files = find_features(features, queries)
        has_text_tower(flags["bundle"])  # refuses a bundle that cannot read words
        total, unit = (len(files), "video") if across_videos else (len(queries), "query")
        with Encoder(**flags) as encoder, tqdm(total=total, unit=unit, leave=False, disable=None) as bar:
            if across_videos:
                result, across = retrieve_across(
                    queries, files, encoder, preset=preset, min_confidence=min_confidence, progress=bar.update
                )
            else:
                result = retrieve(queries, files, encoder, preset=preset, progress=bar.update)
    else:
        assert predictions
        result = Retrieved(ranked=read_predictions(predictions, queries))
    missing = [query for query, windows in zip(queries, result.ranked, strict=True) if windows is None]
    missing_videos = list(dict.fromkeys(query.video for query in missing))
    if missing:
        logger.warning(
            "%s for %d of the %d queries, which count as misses. Their videos: %s%s.",
            "Features are missing" if features else "A prediction is missing",
            len(missing),
            len(queries),
            ", ".join(missing_videos[:5]),
            f" and {len(missing_videos) - 5} more (--json lists all)" if missing_videos[5:] else "",
        )
    scores = recall(result.ranked, [query.windows for query in queries])
    facts = {
        "format": data.format,
        "preset": preset,
        "queries": len(queries),
        "videos": len({query.video for query in queries}),
        "missing_queries": len(missing),
        "missing_videos": missing_videos,
    } | (asdict(across) if across else {})
    click.echo(_as_json(scores, facts) if as_json else _describe(scores, facts))
    sys.exit(int(bool(result.unreadable) or len(missing) == len(queries)))


def _as_json(scores: Recall, facts: dict[str, Any]) -> str:
    recalls = {
        f"R@{rank}": {str(level): round(share, 2) for level, share in row.items()}
        for rank, row in scores.at.items()
    }
    return json.dumps(recalls | {"mIoU": round(scores.mean_iou, 2)} | facts, indent=2)


def _describe(scores: Recall, facts: dict[str, Any]) -> str:
    title = "{format}: {queries} queries, {videos} videos, {missing_queries} queries missing".format(**facts)
    lines = [
        title + (f", preset {facts['preset']}" if facts["preset"] else ""),
        "IoU " + "".join(f"{level:8}" for level in THRESHOLDS),
        *(
            f"R@{rank} " + "".join(f"{share:8.2f}" for share in row.values())
            for rank, row in scores.at.items()
        ),
        f"Mean IoU {scores.mean_iou:.2f}",
    ]
    if "middle_in_window" in facts:
        lines.append(
            f"Across all videos, the top moment's middle is right for {facts['middle_in_window']:.2f}%"
        )
    if facts.get("confidence"):
        lines.append("  ".join(name.replace("_", " ") for name in facts["confidence"][0]))
        for level in facts["confidence"]:
            lines.append(
                "  ".join(f"{'-' if value is None else value:>{len(name)}}" for name, value in level.items())
            )
    return "\n".join(lines)
