"""Hits as text, a CSV table, WebVTT cues, a timeline, or a clip of each. Users' text stays text in all."""

import csv
import html
import io
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any

from rvit_deploy.errors import VideoError
from rvit_deploy.grounding import Answer, Moment, is_weak
from rvit_deploy.library import Footage, Hit
from rvit_deploy.searching.timecodes import Timebase
from rvit_deploy.utils import logger, require_extra, staged_file
from rvit_deploy.video import find_cuts, write_clip

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_NAME_PART_BYTES = 60
_UNKNOWN_TIMEBASE = Timebase(Fraction(30))


def as_text(answers: list[Answer]) -> str:
    lines = []
    for each in answers:
        lines += [each.query.text, *(map(_line, each.moments) if each.moments else ["  nothing found"])]
    return "\n".join(lines)


def _line(moment: Moment) -> str:
    columns = [f"  {moment.start_seconds:8.2f} to {moment.end_seconds:8.2f} s", f"score {moment.score:6.3f}"]
    if moment.confidence is not None:
        columns.append(f"confidence {moment.confidence:4.2f} {'weak' if is_weak(moment) else '':4}")
    gone = "(missing)" if isinstance(moment, Hit) and moment.missing else None
    film = (stream := getattr(moment, "video_stream", None)) and f"(video stream {stream})"
    return "   ".join([*columns, *filter(None, [moment.start_utc, moment.video, film, gone])])


def as_csv(records: Iterable[dict[str, Any]], columns: list[str]) -> str:
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    table.write(",".join(columns) + "\n")
    for record in records:
        writer.writerow(_defused(record.get(column)) for column in columns)
    return table.getvalue()


def _defused(cell: object) -> object:
    """A text that a spreadsheet would run as a formula gets a leading apostrophe. Tags are JSON."""
    cell = json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict) else cell
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def as_vtt(hits: Iterable[tuple[str, Moment]]) -> str:
    """A cue for each query and moment, in order of time. Its identifier is its rank."""
    cues = sorted(enumerate(hits, 1), key=lambda cue: cue[1][1].start_seconds)
    if several := len({moment.video for _, (_, moment) in cues}) > 1:
        logger.warning("WebVTT is for one video, and these moments are in several. Each cue names its own.")
    blocks = ["WEBVTT"]
    for rank, (query, moment) in cues:
        lines = [query, *[moment.video] * several, *["(missing)"] * getattr(moment, "missing", False)]
        text = "\n".join(html.escape(" ".join(line.split()), quote=False) or "&nbsp;" for line in lines)
        span = f"{_timestamp(moment.start_seconds)} --> {_timestamp(moment.end_seconds)}"
        blocks.append(f"{rank}\n{span}\n{text}")
    return "\n\n".join(blocks) + "\n"


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def place_in_source(moment: Moment, footage: Footage | None) -> tuple[Timebase, range] | None:
    """The frames of its file that a moment has, if that file is there."""
    if footage is None:
        return None
    try:
        base = _timebase(footage, footage.path.stat().st_ctime_ns)
    except (OSError, VideoError) as error:
        logger.warning("A hit gets no timecode. %s", error)
        return None
    return base, base.frames(
        *(each - footage.offset_seconds for each in (moment.start_seconds, moment.end_seconds))
    )


@lru_cache(maxsize=64)
def _timebase(footage: Footage, _changed: int) -> Timebase:
    return Timebase.of(footage.path, footage.video_stream)


def require_otio() -> None:
    require_extra("otio", "opentimelineio")


def as_otio(hits: Iterable[tuple[str, Moment, Footage | None]]) -> str:
    """A timeline with a clip for each query and moment, end to end. One whose file is gone is offline."""
    require_otio()
    import opentimelineio as otio

    def span(base: Timebase, frames: range) -> Any:
        times = (otio.opentime.RationalTime(each, float(base.rate)) for each in (frames.start, len(frames)))
        return otio.opentime.TimeRange(*times)

    track, offline = otio.schema.Track(name="Hits"), 0
    for query, moment, footage in hits:
        if footage and (place := place_in_source(moment, footage)):
            base, frames = place
            whole = range(base.first, max(base.first + base.length, frames.stop))
            media = otio.schema.ExternalReference(footage.path.absolute().as_uri(), span(base, whole))
        else:
            base, media, offline = _UNKNOWN_TIMEBASE, otio.schema.MissingReference(), offline + 1
            frames = base.frames(moment.start_seconds, moment.end_seconds)
        about = json.loads(_as_utf8(json.dumps({"query": query} | asdict(moment), ensure_ascii=False)))
        name = media.name = PurePath(about["video"]).name
        clip = otio.schema.Clip(name, media, span(base, frames), metadata={"rvit_deploy": about})
        clip.markers.append(otio.schema.Marker(about["query"], span(base, frames[:1])))
        track.append(clip)
    if offline:
        logger.warning(
            "%d hits have no file. Their clips are offline, and count 30 frames a second.", offline
        )
    timeline = otio.schema.Timeline(name="rvit-deploy search", tracks=[track])
    if len(track):  # which gives an editor the timeline's rate
        timeline.global_start_time = otio.opentime.RationalTime(0, track[0].source_range.duration.rate)
    return f"{timeline.to_json_string()}\n"


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def cut_clip(
    rank: int, query: str, moment: Moment, footage: Footage | None, folder: Path, threads: int
) -> Path:
    """Cut a query's moment to `RANK_QUERY_VIDEO_START-END.mp4`."""
    if footage is None:
        raise VideoError(f"{moment.video} is no local file, or has moved or changed, so it gets no clip.")
    span = f"{moment.start_seconds:.2f}-{moment.end_seconds:.2f}"
    path = folder / f"{rank:02}_{_slug(query)}_{_slug(footage.path.stem)}_{span}.mp4"
    start, end = span_at_cuts(footage, moment.start_seconds, moment.end_seconds, threads=threads)
    with staged_file(path) as file:
        write_clip(footage.path, start, end, file, video_stream=footage.video_stream, threads=threads)
    logger.info("Wrote %s.", path)
    return path


def span_at_cuts(footage: Footage, *span: float, threads: int = 1) -> tuple[float, float]:
    """A player's span on the features' clock. A shot that begins at a row began since the row before."""
    start, end = (max(0, each - footage.offset_seconds) for each in span)
    cuts = partial(find_cuts, footage.path, video_stream=footage.video_stream, threads=threads)
    step = 1 / footage.fps
    end = min(cuts(max(end - step, start), end), default=end)
    return max(cuts(max(start - step, 0), start), default=start), end


def _slug(text: str) -> str:
    """Letters and digits of any script, with their marks. They mean nothing to a shell or a file system."""
    kept = ""
    for each in unicodedata.normalize("NFC", text[: 100 * _NAME_PART_BYTES]):
        if each.isalnum() or (unicodedata.category(each)[0] == "M" and kept[-1:].strip()):
            kept += each
        elif each not in "\u200c\u200d":  # joiners lie within a word
            kept += " "
    words = "-".join(kept.split())
    return words.encode()[:_NAME_PART_BYTES].decode(errors="ignore").rstrip("-") or "x"
