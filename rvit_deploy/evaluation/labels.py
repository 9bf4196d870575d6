"""Reads the classes to choose from, and the true class of each video."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rvit_deploy.batch import Found, full_path, match_videos
from rvit_deploy.evaluation import records
from rvit_deploy.evaluation.records import NAME, TEXT, VIDEO, Line, Record, TextFileError, field_key, tidy
from rvit_deploy.options import FilePath
from rvit_deploy.utils import VIDEO_SUFFIXES, logger

# The names of a column of classes, most likely first.
_LABEL = (
    *("label_name", "class_name", "class_label", "label", "labels", "class", "classes", "category"),
    *("action", "actions", "activity", "activities", "name", "display_name", "category_name", "action_name"),
)
# Both match a line without its spaces. "Action" may be a class, and "Action name" is a header.
_DOUBTFUL = "actions?|activity|activities|events?|tags?|types?|titles?|topics?|text|description|objects?"
_HEADER = re.compile(
    rf"({_DOUBTFUL}|my|our|all|the|list|of|display|class|label|category){{0,4}}"
    r"(labels?|class(es)?|categor(y|ies)|names?|id)(list)?"
    rf"|({_DOUBTFUL}|class|label)(types?|list|description)|listof({_DOUBTFUL})|.*:"
    r"|klassen?|kategorien?|classe|clases?|catégories?|categor[ií]as?|etiquetas?|类别|标签|ラベル|クラス"
)
_BULLET = re.compile(r"[-*•]\s+(?P<name>.+)")
_ID_FIRST = re.compile(
    r"(?P<id>(?P<prefix>[A-Za-z]{0,3})(?P<number>\d{1,9}))"
    r"((?P<separator>\s*[\t;|,:]|[.)]\s|\s+-\s)\s*|\s+)(?P<name>\S.*)"
)
_ID_LAST = re.compile(r"(?P<name>.*[^\s;|,:])[\s;|,:]+(?P<id>\d{1,9})")
_QUOTED = re.compile(r'"([^"]|"")*"' + r"|'[^']*'")
# A comma with a space after it parts the names of one class, as in ImageNet's "tabby, tabby cat".
# Spaces separate cells only beside a video's name, or in a header.
_KEY = "|".join((*VIDEO, "id", "index")).replace("_", "[ _-]?")
_TABLE_ROW = (
    rf"[\t;|]|,\S|\S({'|'.join(map(re.escape, VIDEO_SUFFIXES))})\b"
    rf"|^(({_KEY})\W+){{1,3}}(label|class)(\W+name)?$|^(label|class)(\W+({_KEY})){{1,3}}$"
)
_REFUSALS = {
    r'^"[^"]*$': "has a quote that does not close. Keep each label on one line.",
    r'^[\[{]("|$)': "begins JSON. Remove the lines above it.",
    _TABLE_ROW: "has several cells. Give one label on each line, or a table under the header: video,label",
}


@dataclass(frozen=True)
class Labelled:
    label: str
    line: Line
    video: str | None = None
    id: str = ""  # what the list has beside the name


def read_labels(path: FilePath) -> list[Labelled]:
    """Read labels from a plain list, a table or JSON. The last two may also name videos."""
    lines = records.read_lines(path)
    if not (rows := _json_names(lines)):
        table = records.read_records(lines, _LABEL)
        rows = list(map(_from_record, table)) if table else _read_list(lines)
    if not rows:
        raise TextFileError(f"{path} holds no labels.")
    for row in rows:
        if not any(map(str.isalnum, row.label)):
            raise row.line.error(f"{row.label!r} is not a label: it has no letter or digit.")
    if all(row.label.isdigit() for row in rows):
        raise rows[0].line.error(f"The labels are numbers, such as {rows[0].label}. Give the classes' names.")
    return rows


def _json_names(lines: list[Line]) -> list[Labelled]:
    """Those of a JSON list, or of Hugging Face's `id2label` or `label2id`. Empty for any other file."""
    with suppress(TextFileError):  # a fault is reported when the file is read as records
        names = records.parse_json(lines)
        if isinstance(names, dict) and all(map(str.isdigit, names)):
            names = list(names.values())
        elif isinstance(names, dict) and all(str(value).isdigit() for value in names.values()):
            names = list(names)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return [Labelled(tidy(name), lines[0]) for name in names]
    return []


def _from_record(row: Record) -> Labelled:
    video = row.take(NAME, *VIDEO) if row.find(*VIDEO) else None
    return Labelled(row.take(TEXT, row.find(*_LABEL) or "label"), row.line, video)


def _read_list(lines: list[Line]) -> list[Labelled]:
    trimmed = (Labelled(line.text.strip().rstrip(records.SEPARATORS + " "), line) for line in lines)
    rows = [row for row in trimmed if row.label and not row.label.startswith(("# ", "// ", "sep="))]
    if unmarked := _without_marks(rows):
        return _unquoted(unmarked)
    if unmarked := _without_marks(rows[1:]):
        _log_header(rows[0])
        return _unquoted(unmarked)
    rows = _unquoted(rows)
    numbered = [row.line for row in rows if _ID_FIRST.fullmatch(row.label)]
    if 2 * len(numbered) > len(rows):
        records.warn_of(numbered, "The number is taken as part of the name. Put a tab after each id.")
    return rows and _without_header(*rows)


def _without_marks(rows: list[Labelled]) -> list[Labelled]:
    """The rows without the id or bullet that every one has. Empty if they have none."""
    for pattern, are_marks in ((_BULLET, bool), (_ID_FIRST, _are_ids), (_ID_LAST, _count_the_lines)):
        found = [match for row in rows if (match := pattern.fullmatch(row.label))]
        if len(found) == len(rows) > 1 and are_marks(found):
            logger.info("%s: The class is %r. The rest is left out.", rows[0].line, found[0]["name"])
            return [
                Labelled(match["name"], row.line, id=match.groupdict().get("id", ""))
                for row, match in zip(rows, found, strict=True)
            ]
    return []


def _are_ids(found: list[re.Match[str]]) -> bool:
    """True of UCF101's "1 Archery" and Charades' "c000 Holding some clothes", not of "100 m sprint"."""
    numbers = {int(match["number"]) for match in found}
    if len(numbers) < len(found) or len({match["prefix"] for match in found}) > 1:
        return False
    digits = sorted(match["number"] for match in found)
    are_padded = len(set(map(len, digits))) == 1 and bool(re.match(r"0\d", digits[0]))
    # In "F1 racing" and "F2 racing", the code is all that tells the classes apart.
    are_needed = found[0]["prefix"] and len({match["name"] for match in found}) < len(found)
    are_counted = min(numbers) <= 1 and max(numbers) < 1.5 * len(numbers) and not are_needed
    return are_padded or are_counted or all(match["separator"] for match in found)


def _count_the_lines(found: list[re.Match[str]]) -> bool:
    """True of "archery 0" and "surfing 1", not of "Formula 1" and "Formula 2"."""
    offsets = {int(match["id"]) - at for at, match in enumerate(found)}
    return offsets in ({0}, {1}) and len({match["name"] for match in found}) == len(found)


def _unquoted(rows: list[Labelled]) -> list[Labelled]:
    """The rows without their quotes. One that has none must be a plain name."""
    named = []
    for row in rows:
        is_quoted = _QUOTED.fullmatch(row.label)
        for pattern, cause in _REFUSALS.items():
            if not is_quoted and re.search(pattern, row.label, re.IGNORECASE):
                raise row.line.error(f"{row.label!r:.60} {cause}")
        if label := tidy(row.label[1:-1].replace('""', '"') if is_quoted else row.label):
            named.append(replace(row, label=label))
    return named


def _without_header(first: Labelled, *rest: Labelled) -> list[Labelled]:
    is_declared = _is_header(first) and field_key(first.label) in map(field_key, _LABEL)
    for at, row in enumerate(rest, 1):
        if row.label.endswith(":"):
            raise row.line.error(f"{row.label!r:.60} could be a heading or a class. Remove it, or its colon.")
        if at < records.TITLE_LINES and _is_header(row) and not is_declared:
            raise row.line.error(f"{row.label!r} could be a header or a class. Make the first line: label")
    if _is_header(first):
        _log_header(first)
        return list(rest)
    # Any word can head a list, so the reading is always stated, and more loudly where a header is likely.
    is_doubtful = (
        re.fullmatch(_DOUBTFUL, field_key(first.label))
        or str(first.line.path).lower().endswith((".csv", ".tsv"))
        or (not first.label.islower() and all(row.label.islower() for row in rest))
    )
    log = logger.warning if is_doubtful else logger.info
    log("%s: %r is taken as a class. If it is a header, change it to: label", first.line, first.label)
    return [first, *rest]


def _is_header(row: Labelled) -> bool:
    return bool(_HEADER.fullmatch(field_key(row.label)))


def _log_header(row: Labelled) -> None:
    log = logger.info if _is_header(row) else logger.warning
    log("%s: %r is taken as a header, not as a label.", row.line, row.label)


def classes_of(rows: Sequence[Labelled]) -> list[Labelled]:
    """The distinct classes, each in its first spelling."""
    classes: dict[str, Labelled] = {}
    for row in rows:
        earlier = classes.setdefault(_label_key(row.label), row)
        if earlier is not row and row.video is None:
            logger.warning("%s: %r repeats %s, and counts once.", row.line, row.label, earlier.line.where)
    first = rows[0]
    if all(re.fullmatch(r"[A-Za-z]\d{3,}", row.label) for row in rows):
        raise first.line.error(f"The labels are ids, such as {first.label}. Give names in a column `label`.")
    if len(classes) < 2:
        raise first.line.error(f"{first.label!r:.60} is the only label. Give two or more, one on each line.")
    return list(classes.values())


def truth_from_rows(rows: list[Labelled], classes: list[Labelled], videos: list[Found]) -> dict[Found, str]:
    """The true label of each video that a row names."""
    by_key, files = _by_key(classes), match_videos({row.video for row in rows if row.video}, videos)
    truth: dict[Found, Labelled] = {}
    for row in rows:
        if row.video is None:
            raise row.line.error(f"{row.label!r:.60} names no video. Begin the file with: video,label")
        if (label := by_key.get(_label_key(row.label))) is None:
            raise row.line.error(f"{row.label!r} is not among the {len(classes)} labels. Add it to them.")
        if row.video in files:
            had = truth.setdefault(files[row.video], replace(row, label=label))
            if had.label != label:
                raise row.line.error(f"{row.video} is {label!r} here, but {had.label!r} on {had.line.where}.")
    if absent := [row for row in rows if row.video not in files]:
        cause = f"{absent[0].video} is not among the videos, so accuracy leaves it out."
        records.warn_of([row.line for row in absent], cause)
    return {video: row.label for video, row in truth.items()}


def truth_from_folders(classes: list[Labelled], videos: list[Found]) -> dict[Found, str]:
    """The true label of each video whose folder is named after a class."""
    by_key = _by_key(classes)
    folders = {video: _label_key(full_path(video).parent.name) for video in videos}
    return {video: by_key[folder] for video, folder in folders.items() if folder in by_key}


def _by_key(classes: list[Labelled]) -> dict[str, str]:
    """Each class's name, by that name, by its id, or by both. A bare number is too often something else."""
    keys = {_label_key(each.id): each.label for each in classes if each.id and not each.id.isdigit()}
    keys |= {_label_key(each.id + each.label): each.label for each in classes}
    keys |= {_label_key(each.label + each.id): each.label for each in classes}
    return keys | {_label_key(each.label): each.label for each in classes}


def _label_key(label: str) -> str:
    """Normalise a label or a folder name for comparison: case, spaces, brackets and quotes are ignored."""
    return re.sub(r"""[\s_()'"-]""", "", unicodedata.normalize("NFKC", label)).casefold()
