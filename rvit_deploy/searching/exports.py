"""Hits for other tools: a CSV table, WebVTT cues, and a clip of each. Users' text stays text in all three."""

import csv
import html
import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rvit_deploy.errors import VideoError
from rvit_deploy.grounding import Moment
from rvit_deploy.library import Footage
from rvit_deploy.utils import logger, staged_file
from rvit_deploy.video import find_cuts, write_clip

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_NAME_PART_BYTES = 60


def as_csv(records: Iterable[dict[str, Any]], columns: list[str]) -> str:
    """A text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    table.write(",".join(columns) + "\n")
    for record in records:
        cells = (record[column] for column in columns)
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells
        )
    return table.getvalue()


def as_vtt(hits: Iterable[tuple[str, Moment]]) -> str:
    """A cue for each query and moment, in order of time. Its identifier is its rank."""
    cues = sorted(enumerate(hits, 1), key=lambda cue: cue[1][1].start_seconds)
    if several := len({moment.video for _, (_, moment) in cues}) > 1:
        logger.warning("WebVTT is for one video, and these moments are in several. Each cue names its own.")
    blocks = ["WEBVTT"]
    for rank, (query, moment) in cues:
        lines = [query, *[moment.video] * several, *["(missing)"] * getattr(moment, "missing", False)]
        text = "\n".join(html.escape(" ".join(line.split()), quote=False) or "&nbsp;" for line in lines)
        blocks.append(
            f"{rank}\n{_timestamp(moment.start_seconds)} --> {_timestamp(moment.end_seconds)}\n{text}"
        )
    return "\n\n".join(blocks) + "\n"


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def cut_clips(
    hits: Iterable[tuple[str, Moment]],
    find: Callable[[Moment], Footage | None],
    folder: Path,
    threads: int,
    on_error: Callable[[VideoError], object],
) -> Iterator[Path | None]:
    """Cut each query's moment to `RANK_QUERY_VIDEO_START-END.mp4`. Yields its path, or None if it failed."""
    for rank, (query, moment) in enumerate(hits, 1):
        try:
            path = _cut(find(moment), moment, query, rank, folder, threads)
        except VideoError as error:
            on_error(error)
            yield None
        else:
            logger.info("Wrote %s.", path)
            yield path


def _cut(footage: Footage | None, moment: Moment, query: str, rank: int, folder: Path, threads: int) -> Path:
    if footage is None:
        raise VideoError(f"{moment.video} is no local file, or has moved or changed, so it gets no clip.")
    span = f"{moment.start_seconds:.2f}-{moment.end_seconds:.2f}"
    path = folder / f"{rank:02}_{_slug(query)}_{_slug(footage.path.stem)}_{span}.mp4"
    start, end = (
        max(0, each - footage.offset_seconds) for each in (moment.start_seconds, moment.end_seconds)
    )
    # A shot that begins at a row began at some frame since the row before.
    cuts = partial(find_cuts, footage.path, video_stream=footage.video_stream, threads=threads)
    step = 1 / footage.fps
    start, end = (
        max(cuts(max(start - step, 0), start), default=start),
        min(cuts(max(end - step, start), end), default=end),
    )
    with staged_file(path) as file:
        write_clip(footage.path, start, end, file, video_stream=footage.video_stream, threads=threads)
    return path


def _slug(text: str) -> str:
    """Letters and digits of any script, which mean nothing to a shell or a file system."""
    words = "-".join(re.findall(r"[^\W_]+", text))
    return words.encode()[:_NAME_PART_BYTES].decode(errors="ignore").rstrip("-") or "x"
