"""Reads the classes to choose from, and the true class of each video."""

import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from rvit_deploy.batch import Found, full_path, match_videos
from rvit_deploy.evaluation.json_records import is_json, json_records
from rvit_deploy.evaluation.label_lists import LABEL, Labelled, read_list
from rvit_deploy.evaluation.lines import Line, TextFileError, read_lines, tidy
from rvit_deploy.evaluation.records import VIDEO, Record
from rvit_deploy.evaluation.tables import find_table
from rvit_deploy.options import FilePath

logger = logging.getLogger(__name__)

_ID = re.compile(r"[A-Za-z]\d{3,}")


def label_key(label: str) -> str:
    """Normalise a label or a folder name for comparison: case, spaces, brackets and quotes are ignored."""
    return re.sub(r"""[\s_()'"-]""", "", unicodedata.normalize("NFKC", label)).casefold()


def read_labels(path: FilePath) -> list[Labelled]:
    """Read labels from a plain list, a table or JSON. The last two may also name videos."""
    first, lines = read_lines(path)
    if is_json(first):
        rows = _from_json(first, list(lines))
    else:
        table, lines = find_table(lines, LABEL)
        rows = list(map(_from_record, table)) if table else read_list(lines)
    if not rows:
        raise TextFileError(f"{path} holds no labels.")
    for row in rows:
        if not any(map(str.isalnum, row.label)):
            raise row.line.error(f"{row.label!r} is not a label: it has no letter or digit.")
    if all(row.label.isdigit() for row in rows):
        raise rows[0].line.error(f"The labels are numbers, such as {rows[0].label}. Give the classes' names.")
    return rows


def classes_of(rows: Sequence[Labelled]) -> list[Labelled]:
    """The distinct classes, each in its first spelling."""
    classes: dict[str, Labelled] = {}
    for row in rows:
        earlier = classes.setdefault(label_key(row.label), row)
        if earlier is not row and row.video is None:
            logger.warning(
                "%s: %r repeats line %d, and counts once.", row.line.place, row.label, earlier.line.number
            )
    if all(_ID.fullmatch(row.label) for row in rows):
        raise rows[0].line.error(
            f"The labels are ids, such as {rows[0].label}. Give the classes' names, in the column `label`."
        )
    if len(classes) < 2:
        raise rows[0].line.error(
            f"{rows[0].label!r:.60} is the only label. Give two or more, one on each line."
        )
    return list(classes.values())


def truth_from_rows(
    rows: Sequence[Labelled], classes: Sequence[Labelled], videos: list[Found]
) -> dict[Found, str]:
    by_key = _by_key(classes)
    files = match_videos({row.video for row in rows if row.video}, videos)
    truth: dict[Found, Labelled] = {}
    absent = []
    for row in rows:
        if row.video is None:
            raise row.line.error(f"{row.label!r:.60} names no video. Begin the file with: video,label")
        if (label := by_key.get(label_key(row.label))) is None:
            raise row.line.error(f"{row.label!r} is not among the {len(classes)} labels. Add it to them.")
        if row.video not in files:
            absent.append(row)
        elif by_key[label_key((earlier := truth.setdefault(files[row.video], row)).label)] != label:
            raise row.line.error(
                f"{row.video} is {row.label!r} here, but {earlier.label!r} on {earlier.line.where}."
            )
    if absent:
        logger.warning(
            "%s: %s is not among the videos, so accuracy leaves it out. Rows like it: %d of %d.",
            *(absent[0].line.place, absent[0].video, len(absent), len(rows)),
        )
    return {video: by_key[label_key(row.label)] for video, row in truth.items()}


def truth_from_folders(classes: Sequence[Labelled], videos: list[Found]) -> dict[Found, str]:
    """The true label of each video whose folder is named after a class."""
    by_key = _by_key(classes)
    folders = {video: label_key(full_path(video).parent.name) for video in videos}
    return {video: by_key[folder] for video, folder in folders.items() if folder in by_key}


def _by_key(classes: Sequence[Labelled]) -> dict[str, str]:
    """Each class's name, by that name, by its id, or by both. A bare number is too often something else."""
    keys = {label_key(each.id): each.label for each in classes if each.id and not each.id.isdigit()}
    keys |= {label_key(each.id + each.label): each.label for each in classes}
    keys |= {label_key(each.label + each.id): each.label for each in classes}
    return keys | {label_key(each.label): each.label for each in classes}


def _from_record(record: Record) -> Labelled:
    video = record.name(*VIDEO) if record.find(*VIDEO) else None
    return Labelled(record.text(record.find(*LABEL) or "label"), video, record.line)


def _from_json(first: Line, lines: list[Line]) -> list[Labelled]:
    try:
        content = json.loads("".join(line.text for line in lines))
    except (ValueError, RecursionError):
        content = None  # JSON lines, or a fault that json_records will place
    if isinstance(content, dict):
        content = _names_in_map(content)
    if isinstance(content, list) and all(isinstance(item, str) for item in content):
        return [Labelled(tidy(label), None, first) for label in content]
    return list(map(_from_record, json_records(first, iter(lines))))


def _names_in_map(content: dict[str, Any]) -> list[Any] | None:
    """Hugging Face's `id2label` or `label2id`."""
    if all(map(str.isdigit, content)):
        return list(content.values())
    return list(content) if all(str(value).isdigit() for value in content.values()) else None
