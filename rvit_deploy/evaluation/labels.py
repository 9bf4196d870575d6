"""Reads the classes to choose from, and the true class of each video."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rvit_deploy.evaluation.json_records import is_json, json_records
from rvit_deploy.evaluation.lines import FilePath, Line, TextFileError, read_lines, tidy
from rvit_deploy.evaluation.names import full_path, match_videos
from rvit_deploy.evaluation.records import VIDEO, Record, field_key
from rvit_deploy.evaluation.tables import SEPARATORS, TITLE_LINES, find_table, split_cells
from rvit_deploy.folders import Found

logger = logging.getLogger(__name__)

_HEADING = ("label_name", "class_name", "label", "labels", "class", "classes", "category", "name")
_LABEL = (*_HEADING[:-1], "action", "name")  # at the top of a plain list, "action" may well be a class
# A comma with a space after it parts the names of one class, as in ImageNet's "tabby, tabby cat".
_SEVERAL_CELLS = re.compile(r"[\t;|]|,\S")


@dataclass(frozen=True)
class Labelled:
    label: str
    video: str | None
    line: Line


def label_key(label: str) -> str:
    """A label meets its folder's name, whatever became of its spaces, brackets and capitals."""
    return re.sub(r"""[\s_()'"-]""", "", tidy(label)).casefold()


def read_labels(path: FilePath) -> list[Labelled]:
    """From a label on each line, a table or JSON. The last two may also name videos."""
    first, lines = read_lines(path)
    if is_json(first):
        rows = _from_json(first, list(lines))
    else:
        table, lines = find_table(lines, _LABEL)
        rows = list(map(_from_record, table)) if table else _from_list(lines)
    if not rows:
        raise TextFileError(f"{path} holds no labels.")
    for row in rows:
        if not any(map(str.isalnum, row.label)):
            raise row.line.error(f"{row.label!r} is not a label: it has no letter or digit.")
    if all(row.label.isdigit() for row in rows):
        raise rows[0].line.error(f"The labels are numbers, such as {rows[0].label}. Give the classes' names.")
    return rows


def classes_of(rows: Sequence[Labelled]) -> list[Labelled]:
    """Each class once, as it is first spelled."""
    classes: dict[str, Labelled] = {}
    for row in rows:
        earlier = classes.setdefault(label_key(row.label), row)
        if earlier is not row and row.video is None:
            logger.warning(
                "%s: %r repeats line %d, and counts once.", row.line.place, row.label, earlier.line.number
            )
    if len(classes) < 2:
        raise rows[0].line.error(
            f"{rows[0].label!r:.60} is the only label. Give two or more, one on each line."
        )
    return list(classes.values())


def truth_from_rows(rows: Sequence[Labelled], classes: list[str], videos: list[Found]) -> dict[Found, str]:
    by_key = {label_key(label): label for label in classes}
    files = match_videos({row.video for row in rows if row.video}, videos)
    truth: dict[Found, Labelled] = {}
    absent = []
    for row in rows:
        if row.video is None:
            raise row.line.error(f"{row.label!r:.60} names no video. Begin the file with: video,label")
        if label_key(row.label) not in by_key:
            raise row.line.error(f"{row.label!r} is not among the {len(classes)} labels. Add it to them.")
        if row.video not in files:
            absent.append(row)
        elif label_key((earlier := truth.setdefault(files[row.video], row)).label) != label_key(row.label):
            raise row.line.error(
                f"{row.video} is {row.label!r} here, but {earlier.label!r} on line {earlier.line.number}."
            )
    if absent:
        logger.warning(
            "%s: %s is not among the videos, so accuracy leaves it out. Rows like it: %d of %d.",
            *(absent[0].line.place, absent[0].video, len(absent), len(rows)),
        )
    return {video: by_key[label_key(row.label)] for video, row in truth.items()}


def truth_from_folders(classes: list[str], videos: list[Found]) -> dict[Found, str]:
    """For each video whose folder is named after a class."""
    by_key = {label_key(label): label for label in classes}
    folders = {video: label_key(full_path(video).parent.name) for video in videos}
    return {video: by_key[folder] for video, folder in folders.items() if folder in by_key}


def _from_record(record: Record) -> Labelled:
    video = record.name(*VIDEO) if record.find(*VIDEO) else None
    return Labelled(record.text(*_LABEL), video, record.line)


def _from_json(first: Line, lines: list[Line]) -> list[Labelled]:
    try:
        content = json.loads("".join(line.text for line in lines))
    except (ValueError, RecursionError):
        content = None  # JSON lines, or a fault that json_records will place
    if isinstance(content, list) and all(isinstance(item, str) for item in content):
        return [Labelled(tidy(label), None, first) for label in content]
    return list(map(_from_record, json_records(first, iter(lines))))


def _from_list(lines: Iterator[Line]) -> list[Labelled]:
    rows = []
    for line in lines:
        text = line.text.strip().rstrip(SEPARATORS + " ")
        if not (label := tidy(_unquoted(text))) or text.startswith(("# ", "sep=")):
            continue
        if not text.startswith('"') and _SEVERAL_CELLS.search(text):
            raise line.error(
                f"{text!r:.60} has several cells. Give one label on each line, "
                "or a header with a column named label."
            )
        rows.append(Labelled(label, None, line))
    for at, row in enumerate(rows[:TITLE_LINES]):
        if field_key(row.label) not in map(field_key, _HEADING):
            continue
        if at:
            raise row.line.error(
                f"{row.label!r} could be a header or a class. Remove the lines above it, "
                "or begin the file with the header: label"
            )
        logger.info("%s: %r is taken as a header, not as a label.", row.line.place, row.label)
        return rows[1:]
    return rows


def _unquoted(text: str) -> str:
    cells = split_cells(text, ",")
    return cells[0] if len(cells) == 1 and text.startswith('"') else text
