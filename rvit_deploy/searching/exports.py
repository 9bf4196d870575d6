"""Hits as text, a CSV table, WebVTT cues, or a clip of each. Users' text stays text in all of them."""

import csv
import html
import io
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rvit_deploy.errors import VideoError
from rvit_deploy.grounding import Answer, Moment, is_weak
from rvit_deploy.library import Footage, Hit
from rvit_deploy.utils import logger, staged_file
from rvit_deploy.video import find_cuts, write_clip

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_NAME_PART_BYTES = 60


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
    return "   ".join([*columns, *filter(None, [moment.start_utc, moment.video, gone])])


def as_csv(records: Iterable[dict[str, Any]], columns: list[str]) -> str:
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    table.write(",".join(columns) + "\n")
    for record in records:
        writer.writerow(_defused(record[column]) for column in columns)
    return table.getvalue()


def _defused(cell: object) -> object:
    """A text that a spreadsheet would run as a formula gets a leading apostrophe."""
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


def cut_clip(
    rank: int, query: str, moment: Moment, footage: Footage | None, folder: Path, threads: int
) -> Path:
    """Cut a query's moment to `RANK_QUERY_VIDEO_START-END.mp4`."""
    if footage is None:
        raise VideoError(f"{moment.video} is no local file, or has moved or changed, so it gets no clip.")
    span = f"{moment.start_seconds:.2f}-{moment.end_seconds:.2f}"
    path = folder / f"{rank:02}_{_slug(query)}_{_slug(footage.path.stem)}_{span}.mp4"
    start = max(0, moment.start_seconds - footage.offset_seconds)
    end = max(0, moment.end_seconds - footage.offset_seconds)
    # A shot that begins at a row began at some frame since the row before.
    cuts = partial(find_cuts, footage.path, video_stream=footage.video_stream, threads=threads)
    step = 1 / footage.fps
    end = min(cuts(max(end - step, start), end), default=end)
    start = max(cuts(max(start - step, 0), start), default=start)
    with staged_file(path) as file:
        write_clip(footage.path, start, end, file, video_stream=footage.video_stream, threads=threads)
    logger.info("Wrote %s.", path)
    return path


def _slug(text: str) -> str:
    """Letters and digits of any script, which mean nothing to a shell or a file system."""
    words = "-".join(re.findall(r"[^\W_]+", text))
    return words.encode()[:_NAME_PART_BYTES].decode(errors="ignore").rstrip("-") or "x"
