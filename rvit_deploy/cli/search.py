"""rvit-deploy search"""

import json
import logging
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from rvit_deploy.cli._options import (
    PATH,
    encoder_flags,
    json_flag,
    open_encoder,
    source_flags,
    source_options,
)
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.folders import FEATURES_SUFFIX, STANDARD_INPUT, VIDEO_SUFFIXES, Found, find_files
from rvit_deploy.grounding.moments import Answer, answer_queries
from rvit_deploy.grounding.presets import PRESETS
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.settings import SourceOptions

logger = logging.getLogger(__name__)


@click.command("search")
@click.argument("sources", metavar="VIDEO_FEATURES_OR_FOLDER...", nargs=-1, required=True)
@click.option("--query", "texts", multiple=True, help="A sentence, or a classifier's label. May be repeated.")
@click.option("--image", "images", type=PATH, multiple=True, help="A picture to look for. May be repeated.")
@click.option("--top", type=click.IntRange(1), default=5, help="Moments for each query.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="[default: by the longest video]")
@click.option("--plot", type=PATH, help="Draw similarity over time to this file.")
@json_flag
@encoder_flags
@source_flags
def command(
    sources: tuple[str, ...],
    texts: tuple[str, ...],
    images: tuple[Path, ...],
    top: int,
    preset: str | None,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the moments that match a query, in videos or in their feature files."""
    if not texts and not images:
        raise OptionError("There is nothing to look for. Give --query TEXT or --image FILE.")
    if plot:
        check_plot_path(plot)
    found = _without_twins(find_files(sources, VIDEO_SUFFIXES | {FEATURES_SUFFIX}))
    options, failed = source_options(flags), list[Found]()
    with open_encoder(flags) as encoder:
        if preset:
            options.setdefault("fps", PRESETS[preset].fps)
            if encoder.p_encoder == "residual":
                options.setdefault("keep", PRESETS[preset].keep)
        queries = encoder.encode_text(texts) + encoder.encode_image(images, fit=options.get("fit", "crop"))
        answers = answer_queries(_read(found, encoder, options, failed), queries, preset=preset, top=top)
    if len(failed) < len(found):
        click.echo(_as_json(answers) if as_json else describe(answers))
        if plot:
            from rvit_deploy.plots.moments import plot_moments

            plot_moments(answers, plot)
    sys.exit(int(bool(failed)))


def describe(answers: list[Answer]) -> str:
    lines = []
    for answer in answers:
        lines.append(answer.query.text)
        for m in answer.moments:
            lines.append(
                f"  {m.start_seconds:8.2f} to {m.end_seconds:8.2f} s   score {m.score:6.3f}   {m.video}"
            )
    return "\n".join(lines)


def _as_json(answers: list[Answer]) -> str:
    rows = [{"query": answer.query.text} | asdict(moment) for answer in answers for moment in answer.moments]
    return json.dumps(sorted(rows, key=lambda row: -row["score"]), indent=2)


def _without_twins(found: list[Found]) -> list[Found]:
    """Each file once, and no video whose feature file lies beside it and is searched too."""
    by_source = {each.source: each for each in found}
    return [each for source, each in by_source.items() if source + FEATURES_SUFFIX not in by_source]


def _read(
    found: list[Found], encoder: Encoder, options: SourceOptions, failed: list[Found]
) -> Iterator[Features]:
    """The features of each source in turn. One that cannot be read is reported, and added to `failed`."""
    unused = sorted(name for name, value in options.items() if value and name in ("start", "end", "region"))
    for each in found:
        try:
            if each.name.suffix.lower() == FEATURES_SUFFIX:
                if unused:
                    raise OptionError(f"--{unused[0]} is for videos, and {each.source} is already encoded.")
                features = Features.load(each.source)
            else:
                with video_progress(each.name.name) as progress:
                    video = sys.stdin.buffer if each.source == STANDARD_INPUT else each.source
                    features = encoder.encode(video, progress=progress, **options)
        except (FeaturesError, VideoError) as error:
            logger.error("%s", error)
            failed.append(each)
        else:
            yield features
