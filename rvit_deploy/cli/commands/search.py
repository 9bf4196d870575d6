"""rvit-deploy search"""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.batch import STANDARD_INPUT, Found
from rvit_deploy.cli._options import (
    PATH,
    json_flag,
    option_flags,
    query_flags,
)
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.features import Features
from rvit_deploy.grounding import (
    RULES,
    Answer,
    Moment,
    PresetName,
    Ranked,
    find_preset,
    is_weak,
    merit,
    preset_options,
)
from rvit_deploy.library import Hit, LibraryReader
from rvit_deploy.options import EncoderOptions, RunOptions, SourceOptions, among, validated
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.searching import Files, as_csv, as_vtt, cut_clips, open_collection
from rvit_deploy.utils import check_writable, logger


@click.command("search")
@click.argument("sources", metavar="VIDEO_FEATURES_FOLDER_OR_LIBRARY...", nargs=-1, required=True)
@query_flags
@click.option("--top", type=click.IntRange(1), default=5, help="Moments for each query.")
@click.option("--preset", type=click.Choice(RULES), help="One of the paper's rules, and not the default one.")
@click.option("--min-confidence", type=float, help="Drop moments whose confidence, from 0 to 1, is lower.")
@click.option("--exact", is_flag=True, help="In a library, read every feature and do not use the index.")
@click.option("--plot", type=PATH, help="Draw similarity over time to this file.")
@click.option("--clips", type=PATH, help="Cut each moment to an MP4 file in this folder.")
@click.option("--format", "form", type=click.Choice(["text", "json", "csv", "vtt"]), help="[default: text]")
@json_flag
@option_flags(RunOptions)
def command(
    sources: tuple[str, ...],
    query: tuple[str, ...],
    image: tuple[Path, ...],
    top: int,
    preset: PresetName | None,
    min_confidence: float | None,
    exact: bool,
    plot: Path | None,
    clips: Path | None,
    form: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the moments that match a query, in videos, in their feature files or in a library."""
    if not query and not image:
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

    given, rule = validated(RunOptions, flags), Ranked(top=top, preset=preset, min_confidence=min_confidence)
    videos = open_collection(sources, given, exact=exact, on_error=report, plotted=bool(plot))
    with Encoder(**among(EncoderOptions, given)) as encoder:
        options = preset_options(preset, encoder.pipeline.manifest, among(SourceOptions, given))
        queries = encoder.encode_text(query) + encoder.encode_image(image, fit=options.get("fit"))
        if isinstance(videos, Files):
            videos.encode, videos.counting = partial(_encode, encoder, options), _with_bar
        answers = videos.answers(queries, rule)
    if errors and isinstance(videos, Files) and not videos.searched:
        sys.exit(1)
    for each in answers:
        if not each.moments:
            least = f" at a confidence of {min_confidence:g} or more" if min_confidence else ""
            logger.info("Nothing found for %r%s.", each.query.text, least)
    hits = [(each.query.text, moment) for each in answers for moment in each.moments]
    hits.sort(key=lambda hit: -merit(hit[1], find_preset(preset)))
    records = [{"query": text} | asdict(moment) for text, moment in hits]
    columns = [
        "query",
        *(field.name for field in fields(Hit if isinstance(videos, LibraryReader) else Moment)),
    ]
    if clips:
        paths = cut_clips(hits, videos.footage, clips, encoder.pipeline.threads, report)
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

        plot_moments(videos.with_curves(answers, rule), plot)
    sys.exit(int(bool(errors)))


def _encode(encoder: Encoder, options: SourceOptions, video: Found) -> Features:
    with video_progress(video.name.name) as progress:
        source = sys.stdin.buffer if video.source == STANDARD_INPUT else video.source
        return encoder.encode(source, progress=progress, **options)


def _with_bar(files: list[Found]) -> Iterable[Found]:
    return tqdm(files, unit="file", leave=False, disable=None if len(files) > 1 else True, delay=1)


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
