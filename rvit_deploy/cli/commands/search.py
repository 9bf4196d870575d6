"""rvit-deploy search"""

import json
import logging
import sys
from dataclasses import asdict, fields
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.cli._options import (
    PATH,
    encoder_flags,
    json_flag,
    source_flags,
)
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.encoder import Encoder, pipeline_of
from rvit_deploy.errors import OptionError
from rvit_deploy.grounding.moments import Moment, is_weak, merit
from rvit_deploy.grounding.presets import RULES, find_preset, preset_options
from rvit_deploy.grounding.ranking import Answer, answer
from rvit_deploy.library.reader import Hit, only_library
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.runtime.settings import split_options
from rvit_deploy.searching.exports import FootageFinder, as_csv, as_vtt, cut_clips
from rvit_deploy.searching.workflow import compare_sources, find_sources, read_source
from rvit_deploy.utils.atomic_writes import check_writable

logger = logging.getLogger(__name__)


@click.command("search")
@click.argument("sources", metavar="VIDEO_FEATURES_FOLDER_OR_LIBRARY...", nargs=-1, required=True)
@click.option("--query", "texts", multiple=True, help="A sentence, or a classifier's label. May be repeated.")
@click.option("--image", "images", type=PATH, multiple=True, help="A picture to look for. May be repeated.")
@click.option("--top", type=click.IntRange(1), default=5, help="Moments for each query.")
@click.option("--preset", type=click.Choice(RULES), help="One of the paper's rules, and not the default one.")
@click.option("--min-confidence", type=float, help="Drop moments whose confidence, from 0 to 1, is lower.")
@click.option("--exact", is_flag=True, help="In a library, read every feature and do not use the index.")
@click.option("--plot", type=PATH, help="Draw similarity over time to this file.")
@click.option("--clips", type=PATH, help="Cut each moment to an MP4 file in this folder.")
@click.option("--format", "form", type=click.Choice(["text", "json", "csv", "vtt"]), help="[default: text]")
@json_flag
@encoder_flags
@source_flags
def command(
    sources: tuple[str, ...],
    texts: tuple[str, ...],
    images: tuple[Path, ...],
    top: int,
    preset: str | None,
    min_confidence: float | None,
    exact: bool,
    plot: Path | None,
    clips: Path | None,
    form: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the moments that match a query, in videos, in their feature files or in a library."""
    if not texts and not images:
        raise OptionError("There is nothing to look for. Give --query TEXT or --image FILE.")
    if as_json and form not in (None, "json"):
        raise OptionError(f"--json does not go with --format {form}. Leave one of them out.")
    if plot:
        check_plot_path(plot)
    if clips:
        check_writable(clips)
    errors: list[Exception] = []

    def report(error: Exception) -> None:
        logger.error("%s", error)
        errors.append(error)

    arguments, options = split_options(flags)
    library = only_library(sources, options)
    found = [] if library else find_sources(sources, report)
    most_errors = inf if library else len(errors) + len(found)
    with Encoder(**arguments) as encoder:
        options = preset_options(preset, pipeline_of(encoder).manifest, options)
        queries = encoder.encode_text(texts) + encoder.encode_image(images, fit=options.get("fit"))
        rule: dict[str, Any] = {"top": top, "preset": preset, "min_confidence": min_confidence}
        finder, threads = FootageFinder(), pipeline_of(encoder).threads
        if library:
            answers = library.answers(queries, exact=exact, unreadable=lambda _, error: report(error), **rule)
        else:
            read = partial(read_source, encoder=encoder, options=options, video_progress=video_progress)
            files = tqdm(found, unit="file", leave=False, disable=None if len(found) > 1 else True, delay=1)
            videos = compare_sources(files, queries, read, report)
            answers = answer(finder.noting(videos) if clips else videos, queries, curves=bool(plot), **rule)
    if len(errors) >= most_errors:
        sys.exit(1)
    for each in answers:
        if not each.moments:
            least = f" at a confidence of {min_confidence:g} or more" if min_confidence else ""
            logger.info("Nothing found for %r%s.", each.query.text, least)
    hits = [(each.query.text, moment) for each in answers for moment in each.moments]
    hits.sort(key=lambda hit: -merit(hit[1], find_preset(preset)))
    records = [{"query": text} | asdict(moment) for text, moment in hits]
    columns = ["query", *(field.name for field in fields(Hit if library else Moment))]
    if clips:
        paths = cut_clips(hits, library.footage if library else finder.find, clips, threads, report)
        for record, path in zip(records, paths, strict=True):
            record["clip"] = path and str(path)
        columns.append("clip")
    if form == "csv":
        _write_utf8(as_csv(records, columns))
    elif form == "vtt":
        _write_utf8(as_vtt(hits))
    else:
        click.echo(json.dumps(records, indent=2) if as_json or form == "json" else describe(answers))
    if plot:
        from rvit_deploy.plots.moments import plot_moments

        plot_moments(library.with_curves(answers, **rule) if library else answers, plot)
    sys.exit(int(bool(errors)))


def _write_utf8(text: str) -> None:
    """These formats are UTF-8, whatever the terminal's encoding."""
    click.echo(text.encode(errors="backslashreplace"), nl=False)


def describe(answers: list[Answer]) -> str:
    lines = []
    for each in answers:
        lines += [each.query.text, *(map(_line, each.moments) if each.moments else ["  nothing found"])]
    return "\n".join(lines)


def _line(moment: Moment) -> str:
    columns = [f"  {moment.start_seconds:8.2f} to {moment.end_seconds:8.2f} s", f"score {moment.score:6.3f}"]
    if moment.confidence is not None:
        columns.append(f"confidence {moment.confidence:4.2f} {'weak' if is_weak(moment) else '':4}")
    gone = "(missing)" if isinstance(moment, Hit) and moment.missing else None
    return "   ".join([*columns, *filter(None, [moment.start_utc, moment.video, gone])])
