"""Reads a plain list of classes, and tells its header, ids and bullets from the names."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from rvit_deploy.evaluation.lines import Line, tidy
from rvit_deploy.evaluation.records import VIDEO, field_key
from rvit_deploy.evaluation.tables import SEPARATORS, TITLE_LINES
from rvit_deploy.utils import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)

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
