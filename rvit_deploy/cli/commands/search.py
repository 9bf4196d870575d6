"""rvit-deploy search"""

import json
import sys
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.batch import STANDARD_INPUT, Found, other_films, reads_once
from rvit_deploy.cli._filters import folder_flag, tag_flag
from rvit_deploy.cli._options import PATH, json_flag, option_flags, query_flags
from rvit_deploy.cli._progress import video_progress
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.grounding import (
    RULES,
    Moment,
    PresetName,
    Ranked,
    find_preset,
    is_weak,
    merit,
    preset_options,
)
from rvit_deploy.library import Filter, Footage, Hit
from rvit_deploy.options import EncoderOptions, RunOptions, SourceOptions, among, validated
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.searching import (
    Files,
    as_csv,
    as_otio,
    as_text,
    as_vtt,
    cut_clip,
    open_collection,
    place_in_source,
    require_otio,
)
from rvit_deploy.utils import check_writable, logger


@click.command("search")
@click.argument("sources", metavar="VIDEO_FEATURES_FOLDER_OR_LIBRARY...", nargs=-1, required=True)
@query_flags
@click.option("--top", type=click.IntRange(1), default=5, help="Moments for each query.")
@click.option("--offset", type=click.IntRange(0), default=0, help="How many of the best to leave out.")
@tag_flag("Only the library's videos that have this tag. May be repeated.")
@folder_flag
@click.option("--after", metavar="TIME", help="Only those recorded at this ISO 8601 time or later.")
@click.option("--before", metavar="TIME", help="Only those recorded earlier. A time with no offset is UTC.")
@click.option("--preset", type=click.Choice(RULES), help="One of the paper's rules, and not the default one.")
@click.option("--min-confidence", type=float, help="Drop moments whose confidence, from 0 to 1, is lower.")
@click.option("--exact", is_flag=True, help="In a library, read every feature and do not use the index.")
@click.option("--plot", type=PATH, help="Draw similarity over time to this file.")
@click.option(
    "--clips",
    type=PATH,
    help="Cut each moment to an MP4 file in this folder. Weak ones need --min-confidence.",
)
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "csv", "vtt", "otio"]), help="[default: text]"
)
@json_flag
@option_flags(RunOptions)
def command(
    sources: tuple[str, ...],
    query: tuple[str, ...],
    image: tuple[Path, ...],
    top: int,
    offset: int,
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
    if form == "otio":
        require_otio()
    if plot:
        check_plot_path(plot)
    if clips:
        check_writable(clips)
    errors: list[Exception] = []

    def report(error: Exception) -> None:
        logger.error("%s", error)
        errors.append(error)

    def footage(moment: Moment) -> Footage | None:
        with suppress(VideoError):
            return videos.footage(moment)
        return None

    where = Filter.of(**{name: flags.pop(name) for name in ("tags", "folder", "after", "before")})
    given = validated(RunOptions, flags)
    rule = Ranked(top=offset + top, preset=preset, min_confidence=min_confidence)
    videos = open_collection(sources, given, exact, report, where)
    with Encoder(**among(EncoderOptions, given)) as encoder:
        options = preset_options(preset, encoder.pipeline.manifest, among(SourceOptions, given))
        queries = encoder.encode_text(query) + encoder.encode_image(image, fit=options.get("fit"))
        if isinstance(videos, Files):
            videos.encode, videos.plotted = partial(_encode, encoder, options), bool(plot)
            videos.found = tqdm(videos.found, unit="file", leave=False, disable=None, delay=1)
        answers = [replace(each, moments=each.moments[offset:]) for each in videos.answers(queries, rule)]
    if errors and isinstance(videos, Files) and not videos.searched:
        sys.exit(1)
    for each in answers:
        if not each.moments:
            least = f" at a confidence of {min_confidence:g} or more" if min_confidence else ""
            logger.info("Nothing found for %r%s.", each.query.text, least)
    hits = [(each.query.text, moment) for each in answers for moment in each.moments]
    hits.sort(key=lambda hit: -merit(hit[1], find_preset(preset)))
    records = [{"query": text} | asdict(moment) for text, moment in hits]
    if clips:
        wanted = [min_confidence is not None or not is_weak(moment) for _, moment in hits]
        for rank, (record, (text, moment)) in enumerate(zip(records, hits, strict=True), 1):
            record["clip"] = None
            try:
                if wanted[rank - 1]:
                    place, threads = videos.footage(moment), encoder.pipeline.threads
                    record["clip"] = str(cut_clip(rank, text, moment, place, clips, threads))
            except VideoError as error:
                report(error)
        if weak := wanted.count(False):
            logger.info("%d weak hits get no clip. To cut them too, give --min-confidence 0.", weak)
    if form in ("csv", "vtt", "otio"):  # which are UTF-8, whatever the terminal's encoding
        placed = [] if form == "vtt" else [(text, moment, footage(moment)) for text, moment in hits]
        if form == "csv":
            rows = [row | _timecodes(*hit[1:]) for row, hit in zip(records, placed, strict=True)]
            table = as_csv(rows, _columns(not isinstance(videos, Files), bool(clips)))
        else:
            table = as_vtt(hits) if form == "vtt" else as_otio(placed)
        click.echo(table.encode(errors="backslashreplace"), nl=False)
    else:
        click.echo(json.dumps(records, indent=2) if as_json or form == "json" else as_text(answers))
    if plot:
        from rvit_deploy.plots.moments import plot_moments

        plot_moments(answers if isinstance(videos, Files) else videos.with_curves(answers, rule), plot)
    sys.exit(int(bool(errors)))


def _columns(of_library: bool, with_clips: bool) -> list[str]:
    """Newer ones come last, for programs that count them."""
    first = ["query", *(field.name for field in fields(Moment))]
    first += ["video_id", "missing"] * of_library + ["clip"] * with_clips
    more = (
        [field.name for field in fields(Hit) if field.name not in first] if of_library else ["video_stream"]
    )
    return [*first, "start_timecode", "end_timecode", *more]


def _timecodes(moment: Moment, footage: Footage | None) -> dict[str, str]:
    """Of its first frame and of the one after its last, as in an edit list."""
    if not (place := place_in_source(moment, footage)):
        return {}
    base, frames = place
    return {"start_timecode": base.timecode(frames.start), "end_timecode": base.timecode(frames.stop)}


def _encode(encoder: Encoder, options: SourceOptions, video: Found) -> list[Features]:
    """Each of its films."""

    def encode(**more: Any) -> Features:
        with video_progress(video.name.name) as progress:
            source = sys.stdin.buffer if video.source == STANDARD_INPUT else video.source
            return encoder.encode(source, progress=progress, **options, **more)

    first = encode()
    others = [] if reads_once(video.source) else other_films(first.metadata, video.source)
    return [first, *(encode(video_stream=each) for each in others)]
