"""Reads the captions of training videos."""

import logging
from collections.abc import Iterator

from rvit_deploy.evaluation.json_records import is_json, json_records
from rvit_deploy.evaluation.lines import Line, TextFileError, read_lines
from rvit_deploy.evaluation.records import SENTENCE, VIDEO, Record
from rvit_deploy.evaluation.tables import find_table
from rvit_deploy.options import FilePath

logger = logging.getLogger(__name__)

# WebVid calls its caption `name`. Beside a column of captions, `name` is the video's.
_VIDEO = (*VIDEO, "id", "name")
_CAPTION = ("caption", "captions", *SENTENCE, "sentences", "name")


def read_captions(path: FilePath) -> dict[str, list[str]]:
    """Each video's captions, from CSV or JSON lines. `library.names.match_videos` maps keys to files."""
    captions: dict[str, list[str]] = {}
    untitled: list[Line] = []
    for record in _records(path):
        field = record.find(*_CAPTION) or _CAPTION[0]
        names = [name for name in _VIDEO if name != field]
        video = record.key if record.key and not record.find(*names) else record.name(*names)
        value = record.value(field)
        if field == "name" and value == "":  # scraped data sets have empty captions
            untitled.append(record.line)
            continue
        texts = value if isinstance(value, list) and value else [value]
        captions.setdefault(video, []).extend(record.as_text(text, "caption") for text in texts)
    if not captions:
        raise TextFileError(f"{path} holds no captions.")
    if untitled:
        logger.warning(
            "%s: The name is empty, so the row is left out. Rows like it: %d.",
            untitled[0].place,
            len(untitled),
        )
    return captions


def _records(path: FilePath) -> Iterator[Record]:
    first, lines = read_lines(path)
    records = json_records(first, lines) if is_json(first) else find_table(lines, _VIDEO, _CAPTION)[0]
    if records is None:
        raise first.error(
            f"{first.text.strip()!r:.60} is not a header of captions. Begin the file with: video,caption"
        )
    return records
