"""Reads the annotations of temporal grounding data sets, as they are published."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from rvit_deploy.evaluation.json_records import is_json, json_records
from rvit_deploy.evaluation.lines import Line, TextFileError, read_lines
from rvit_deploy.evaluation.records import SENTENCE, VIDEO, Record
from rvit_deploy.evaluation.tables import SEPARATORS, find_table, split_cells
from rvit_deploy.grounding import Span
from rvit_deploy.options import FilePath

logger = logging.getLogger(__name__)

_START, _END = ("start", "start_seconds", "start_time"), ("end", "end_seconds", "end_time")
_MARK = "##"
_DECIMAL_COMMA = re.compile(r"^(\d+),(?!\d{3}$)(\d+)$")  # before three digits, a comma may mark thousands


@dataclass(frozen=True, kw_only=True)
class Annotation:
    """A sentence, and the windows of a video that it describes. Finding any one of them is a hit."""

    video: str
    sentence: str
    windows: tuple[Span, ...]
    line: Line
    qid: str | None = None  # only MAD and QVHighlights give one


@dataclass(frozen=True, kw_only=True)
class Annotations:
    format: str
    preset: str  # the grounding preset that suits it
    queries: list[Annotation]


def read_annotations(path: FilePath) -> Annotations:
    """The format is found from the content. Windows stay as they are, even past the video's end."""
    first, lines = read_lines(path)
    if is_json(first):
        annotations = _from_json(json_records(first, lines))
    else:
        table, lines = find_table(lines, VIDEO, _START, _END, SENTENCE)
        marked = _MARK in first.text
        rows = table or (_charades_row(line, marked) for line in lines if line.text.strip())
        queries = [_plain(row, decimal_comma=bool(table)) for row in rows]
        annotations = Annotations(
            format="a table" if table else "Charades-STA", preset="charades", queries=queries
        )
    if not annotations.queries:
        raise TextFileError(f"{path} holds no queries.")
    _check(annotations.queries)
    return annotations


def _from_json(records: Iterator[Record]) -> Annotations:
    if (first := next(records, None)) is None:
        return Annotations(format="JSON", preset="charades", queries=[])
    records = chain([first], records)
    if first.key is None:
        # The paper has no preset for QVHighlights.
        return Annotations(
            format="QVHighlights", preset="charades", queries=list(map(_qvhighlights, records))
        )
    if first.find("movie", "ext_timestamps"):
        return Annotations(format="MAD", preset="mad", queries=list(map(_mad, records)))
    if first.find("sentences", "timestamps"):
        queries = [query for record in records for query in _activitynet(record)]
        return Annotations(format="ActivityNet-Captions", preset="activitynet", queries=queries)
    raise first.error(
        "This is neither ActivityNet-Captions (sentences, timestamps) "
        "nor MAD (movie, sentence, ext_timestamps)."
    )


def _charades_row(line: Line, marked: bool) -> Record:
    """Parse a Charades-STA line. If `marked`, one without `##` is an error even if it has four cells."""
    head, mark, sentence = line.text.partition(_MARK)
    if _MARK in sentence:
        raise line.error(f"It has {_MARK} twice. Give each query a line of its own.")
    if marked and not mark:
        raise line.error(f"{line.text.strip()!r:.60} is not VIDEO START END##SENTENCE, as the first line is.")
    if mark:
        head = head.strip()
        candidates = [[*head.split(separator), sentence] for separator in (*SEPARATORS, None)]
    else:
        # Quoted as CSV, or else with a sentence that runs to the end of the line.
        candidates = [split_cells(line.text, separator) for separator in SEPARATORS]
        candidates += [line.text.split(separator, 3) for separator in SEPARATORS]
    for cells in candidates:
        if len(cells) == 4:
            return Record(line, dict(zip(("video", "start", "end", "sentence"), cells, strict=True)))
    raise line.error(
        f"{line.text.strip()!r:.60} is not Charades-STA's VIDEO START END##SENTENCE, "
        "and the file is neither JSON nor a table with those four columns."
    )


def _plain(row: Record, *, decimal_comma: bool) -> Annotation:
    cells = row.value(*_START), row.value(*_END)
    start, end = (
        row.as_number(_DECIMAL_COMMA.sub(r"\1.\2", cell) if decimal_comma else cell) for cell in cells
    )
    return Annotation(
        video=row.name(*VIDEO), sentence=row.text(*SENTENCE), windows=((start, end),), line=row.line
    )


def _qvhighlights(record: Record) -> Annotation:
    if not record.find("relevant_windows") or not record.items("relevant_windows"):
        raise record.error(
            "It has no relevant_windows. Give QVHighlights' annotations of a split with answers."
        )
    return Annotation(
        qid=record.name("qid"),
        video=record.name(*VIDEO),
        sentence=record.text(*SENTENCE),
        windows=tuple(map(record.as_span, record.items("relevant_windows"))),
        line=record.line,
    )


def _mad(record: Record) -> Annotation:
    # MAD's own baselines score against ext_timestamps.
    return Annotation(
        qid=record.key,
        video=record.name("movie"),
        sentence=record.text("sentence"),
        windows=(record.as_span(record.value("ext_timestamps")),),
        line=record.line,
    )


def _activitynet(record: Record) -> Iterator[Annotation]:
    sentences, windows = record.items("sentences"), record.items("timestamps")
    if len(sentences) != len(windows):
        raise record.error(f"There are {len(sentences)} sentences, but {len(windows)} timestamps.")
    for sentence, window in zip(sentences, windows, strict=True):
        yield Annotation(
            video=record.as_text(record.key, "video's name"),
            sentence=record.as_text(sentence, "sentence"),
            windows=(record.as_span(window),),
            line=record.line,
        )


def _check(queries: list[Annotation]) -> None:
    by_id: dict[str, Annotation] = {}
    for query in queries:
        if query.qid is not None and (earlier := by_id.setdefault(query.qid, query)) is not query:
            raise query.line.error(f"qid {query.qid} is also on {earlier.line.where}. Remove one.")
    if empty := [query for query in queries if any(start >= end for start, end in query.windows)]:
        logger.warning(
            "%s: A window of %s does not end after its start, so nothing can hit it. Queries with one: %d.",
            empty[0].line.place,
            empty[0].video,
            len(empty),
        )
