"""Reads the classes to choose from, and the true class of each video."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from rvit_deploy.batch import Found, full_path, match_videos
from rvit_deploy.evaluation.records import (
    SEPARATORS,
    TITLE_LINES,
    VIDEO,
    Line,
    Record,
    TextFileError,
    field_key,
    find_table,
    is_json,
    json_records,
    read_lines,
    tidy,
)
from rvit_deploy.options import FilePath
from rvit_deploy.utils import VIDEO_SUFFIXES, logger

# The names of a column of classes, most likely first.
LABEL = (
    *("label_name", "class_name", "class_label", "label", "labels", "class", "classes", "category"),
    *("action", "actions", "activity", "activities", "name", "display_name", "category_name", "action_name"),
)
# Both match a line without its spaces. "Action" may be a class, and "Action name" is a header.
_DOUBTFUL = "actions?|activity|activities|events?|tags?|types?|titles?|topics?|text|description|objects?"
_HEADER = re.compile(
    rf"({_DOUBTFUL}|my|our|all|the|list|of|display|class|label|category){{0,4}}"
    r"(labels?|class(es)?|categor(y|ies)|names?|id)(list)?"
    rf"|({_DOUBTFUL}|class|label)(types?|list|description)|listof({_DOUBTFUL})"
    r"|klassen?|kategorien?|classe|clases?|catégories?|categor[ií]as?|etiquetas?|类别|标签|ラベル|クラス"
)
# A comma with a space after it parts the names of one class, as in ImageNet's "tabby, tabby cat".
_SEVERAL_CELLS = re.compile(r"[\t;|]|,\S")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_BETWEEN_CELLS = re.compile(r"[\s,:]+")
_BULLET = re.compile(r"[-*•]\s+(?P<name>.+)")
_ID_FIRST = re.compile(
    r"(?P<id>(?P<prefix>[A-Za-z]{0,3})(?P<number>\d{1,9}))"
    r"((?P<separator>\s*[\t;|,:]|[.)]\s|\s+-\s)\s*|\s+)(?P<name>\S.*)"
)
_ID_LAST = re.compile(r"(?P<name>.*[^\s;|,:])[\s;|,:]+(?P<id>\d{1,9})")
_ID = re.compile(r"[A-Za-z]\d{3,}")


@dataclass(frozen=True)
class Labelled:
    label: str
    video: str | None
    line: Line
    id: str = ""  # what the list has beside the name


def read_list(lines: Iterable[Line]) -> list[Labelled]:
    trimmed = (Labelled(line.text.strip().rstrip(SEPARATORS + " "), None, line) for line in lines)
    rows = [row for row in trimmed if row.label and not row.label.startswith(("# ", "// ", "sep="))]
    if (unmarked := _without_marks(rows)) is not None:
        return _names(unmarked)
    if (unmarked := _without_marks(rows[1:])) is not None:
        level = logging.INFO if _is_header(rows[0].label) else logging.WARNING
        logger.log(level, "%s: %r is taken as a header, not as a label.", rows[0].line.place, rows[0].label)
        return _names(unmarked)
    rows = _without_header(_names(rows))
    with_ids = [(row, match) for row in rows if (match := _ID_FIRST.fullmatch(row.label))]
    if 2 * len(with_ids) > len(rows):
        logger.warning(
            "%s: %r is taken as part of the name. If it is an id, put a tab after each line's id.",
            *(with_ids[0][0].line.place, with_ids[0][1]["id"]),
        )
    return rows


def _without_marks(rows: list[Labelled]) -> list[Labelled] | None:
    """The rows without the id or bullet that every one has, or None if they have none."""
    for pattern, are_marks in ((_BULLET, bool), (_ID_FIRST, _are_ids), (_ID_LAST, _count_the_lines)):
        found = [match for row in rows if (match := pattern.fullmatch(row.label))]
        if len(found) == len(rows) > 1 and are_marks(found):
            logger.info("%s: The class is %r. The rest is left out.", rows[0].line.place, found[0]["name"])
            return [
                replace(row, label=match["name"], id=match.groupdict().get("id", ""))
                for row, match in zip(rows, found, strict=True)
            ]
    return None


def _are_ids(found: list[re.Match[str]]) -> bool:
    """True of UCF101's "1 Archery" and Charades' "c000 Holding some clothes", not of "100 m sprint"."""
    numbers = {int(match["number"]) for match in found}
    if len(numbers) < len(found) or len({match["prefix"] for match in found}) > 1:
        return False
    widths = {len(match["number"]) for match in found}
    are_padded = len(widths) == 1 and min(numbers) < 10 ** (min(widths) - 1) and widths != {1}
    count_with_few_gaps = min(numbers) <= 1 and max(numbers) < 1.5 * len(numbers)
    # In "F1 racing" and "F2 racing", the code is all that tells the classes apart.
    are_needed = found[0]["prefix"] and len({match["name"] for match in found}) < len(found)
    return (
        are_padded or (count_with_few_gaps and not are_needed) or all(match["separator"] for match in found)
    )


def _count_the_lines(found: list[re.Match[str]]) -> bool:
    """True of "archery 0" and "surfing 1", not of "Formula 1" and "Formula 2"."""
    offsets = {int(match["id"]) - at for at, match in enumerate(found)}
    return offsets in ({0}, {1}) and len({match["name"] for match in found}) == len(found)


def _names(rows: list[Labelled]) -> list[Labelled]:
    named = []
    for row in rows:
        if _QUOTED.fullmatch(text := row.label):
            text = text[1:-1].replace('""', '"')
        elif text[0] == text[-1] == "'" and text.count("'") == 2:
            text = text[1:-1]
        elif text.startswith('"') and text.count('"') % 2:
            raise row.line.error(f"The quote of {text!r:.60} does not close. Keep each label on one line.")
        elif text.startswith(('["', '{"')) or text in ("[", "{"):
            raise row.line.error("JSON begins here. Remove the lines above it.")
        elif _has_several_cells(text):
            raise row.line.error(
                f"{text!r:.60} has several cells. Give one label on each line, "
                "or a table with commas under a header such as: video,label"
            )
        if label := tidy(text):
            named.append(replace(row, label=label))
    return named


def _is_header(text: str) -> bool:
    return text.endswith(":") or bool(_HEADER.fullmatch(field_key(text)))


def _without_header(rows: list[Labelled]) -> list[Labelled]:
    if not rows:
        return rows
    first, *rest = rows
    for row in rest:
        if row.label.endswith(":"):
            raise row.line.error(f"{row.label!r:.60} could be a heading or a class. Remove it, or its colon.")
    is_declared = _is_header(first.label) and field_key(first.label) in map(field_key, LABEL)
    for row in rest[: TITLE_LINES - 1]:
        if _is_header(row.label) and not is_declared:
            raise row.line.error(
                f"{row.label!r} could be a header or a class. Remove the lines above it, "
                "or begin the file with the header: label"
            )
    if _is_header(first.label):
        logger.info("%s: %r is taken as a header, not as a label.", first.line.place, first.label)
        return rest
    # Any word can head a list, so the reading is always stated, and more loudly where a header is likely.
    is_doubtful = (
        re.fullmatch(_DOUBTFUL, field_key(first.label))
        or first.line.path.suffix.lower() in (".csv", ".tsv")
        or (not first.label.islower() and all(row.label.islower() for row in rest))
    )
    logger.log(
        logging.WARNING if is_doubtful else logging.INFO,
        "%s: %r is taken as a class. If it is a header, change it to: label",
        *(first.line.place, first.label),
    )
    return rows


def _has_several_cells(text: str) -> bool:
    """Whether a line is a table row. Spaces separate cells only beside a video's name or in a header."""
    words = _BETWEEN_CELLS.split(text.replace('"', ""))
    keys = set(map(field_key, words))
    is_header = bool(keys & {"label", "class"}) and keys <= set(
        map(field_key, (*VIDEO, *LABEL, "id", "index"))
    )
    names_video = any(PurePosixPath(word).suffix.lower() in VIDEO_SUFFIXES for word in words)
    return bool(_SEVERAL_CELLS.search(text)) or names_video or (is_header and not keys <= set(LABEL))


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
