"""rvit-deploy search"""

import json
import sys
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.batch import STANDARD_INPUT, Found
from rvit_deploy.cli._options import PATH, json_flag, option_flags, query_flags
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.grounding import RULES, Moment, PresetName, Ranked, find_preset, merit, preset_options
from rvit_deploy.library import Hit
from rvit_deploy.options import EncoderOptions, RunOptions, SourceOptions, among, validated
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.searching import Files, as_csv, as_text, as_vtt, cut_clip, open_collection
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
    videos = open_collection(sources, given, exact, report)
    with Encoder(**among(EncoderOptions, given)) as encoder:
        options = preset_options(preset, encoder.pipeline.manifest, among(SourceOptions, given))
        queries = encoder.encode_text(query) + encoder.encode_image(image, fit=options.get("fit"))
        if isinstance(videos, Files):
            videos.encode, videos.plotted = partial(_encode, encoder, options), bool(plot)
            videos.found = tqdm(videos.found, unit="file", leave=False, disable=None, delay=1)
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
    columns = ["query", *(field.name for field in fields(Moment if isinstance(videos, Files) else Hit))]
    if clips:
        columns.append("clip")
        for rank, (record, (text, moment)) in enumerate(zip(records, hits, strict=True), 1):
            try:
                path = cut_clip(rank, text, moment, videos.footage(moment), clips, encoder.pipeline.threads)
                record["clip"] = str(path)
            except VideoError as error:
                record["clip"] = None
                report(error)
    if form in ("csv", "vtt"):  # which are UTF-8, whatever the terminal's encoding
        table = as_csv(records, columns) if form == "csv" else as_vtt(hits)
        click.echo(table.encode(errors="backslashreplace"), nl=False)
    else:
        click.echo(json.dumps(records, indent=2) if as_json or form == "json" else as_text(answers))
    if plot:
        from rvit_deploy.plots.moments import plot_moments

        plot_moments(answers if isinstance(videos, Files) else videos.with_curves(answers, rule), plot)
    sys.exit(int(bool(errors)))


def _encode(encoder: Encoder, options: SourceOptions, video: Found) -> Features:
    with video_progress(video.name.name) as progress:
        source = sys.stdin.buffer if video.source == STANDARD_INPUT else video.source
        return encoder.encode(source, progress=progress, **options)
