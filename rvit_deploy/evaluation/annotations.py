"""Reads what data sets publish: annotations, captions, and predictions in Moment-DETR's layout."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from rvit_deploy.batch import plain_name
from rvit_deploy.evaluation.records import (
    SENTENCE,
    SEPARATORS,
    VIDEO,
    Line,
    Record,
    TextFileError,
    find_table,
    is_json,
    json_records,
    read_lines,
    split_cells,
)
from rvit_deploy.grounding import Span
from rvit_deploy.options import FilePath
from rvit_deploy.utils import logger

_START, _END = ("start", "start_seconds", "start_time"), ("end", "end_seconds", "end_time")
_MARK = "##"
_DECIMAL_COMMA = re.compile(r"^(\d+),(?!\d{3}$)(\d+)$")  # before three digits, a comma may mark thousands
_WINDOWS = "pred_relevant_windows"
# WebVid calls its caption `name`. Beside a column of captions, `name` is the video's.
_VIDEO = (*VIDEO, "id", "name")
_CAPTION = ("caption", "captions", *SENTENCE, "sentences", "name")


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


def read_predictions(path: FilePath, queries: Sequence[Annotation]) -> list[list[Span] | None]:
    """The windows of each query in turn, best first, or None where the file has no record of it."""
    pairing = _Pairing(queries)
    ranked: list[list[Span] | None] = [None] * len(queries)
    strays: list[Line] = []
    unsorted: list[Line] = []
    for record in json_records(*read_lines(path)):
        windows = record.items(_WINDOWS)
        spans = [record.as_span(window, lengths=(2, 3)) for window in windows]
        scores = [record.as_number(window[2]) for window in windows if len(window) == 3]
        if any(before < after for before, after in pairwise(scores)):
            unsorted.append(record.line)
        if (index := pairing.claim(record)) is None:
            strays.append(record.line)
        else:
            ranked[index] = spans
    for lines, cause in (
        (strays, "This prediction is for no query of the annotations, and is left out."),
        (unsorted, "The scores do not fall. The windows are ranked as listed, not by score."),
    ):
        if lines:
            logger.warning("%s: %s Lines like it: %d.", lines[0].place, cause, len(lines))
    return ranked


class _Pairing:
    """Matches predictions to queries: by `qid` if there is one, else by video and sentence, or position."""

    def __init__(self, queries: Sequence[Annotation]) -> None:
        self._queries = queries
        self._has_ids = queries[0].qid is not None
        self._by_id = {query.qid or str(index): index for index, query in enumerate(queries)}
        self._by_text: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            self._by_text[plain_name(query.video), query.sentence].append(index)
        self._claimed: dict[int, Line] = {}

    def claim(self, record: Record) -> int | None:
        if not (candidates := self._candidates(record)):
            return None
        for index in candidates:
            if index not in self._claimed:
                self._claimed[index] = record.line
                return index
        raise record.error(
            f"{self._claimed[candidates[0]].where.capitalize()} already answers this query. Remove one."
        )

    def _candidates(self, record: Record) -> list[int]:
        qid = record.name("qid") if record.find("qid") else record.key
        video = record.name(*VIDEO) if record.find(*VIDEO) else None
        index = None if qid is None else self._by_id.get(qid)
        if video and record.find(*SENTENCE) and (qid is None or not self._has_ids):
            # A video may have one sentence twice, with different windows.
            same = self._by_text.get((plain_name(video), record.text(*SENTENCE)), [])
            return sorted(same, key=lambda each: each != index)
        if qid is None:
            raise record.error("It does not say which query it answers. Give it a qid, or a vid and a query.")
        if index is None:
            if self._has_ids:
                return []
            raise record.error(
                f"These annotations have no ids, so qid must be a position below {len(self._queries)}, "
                f"counted from 0, and not {qid}. Or give a vid and a query."
            )
        if video and plain_name(video) != plain_name(expected := self._queries[index].video):
            raise record.error(
                f"qid {qid} is about {video} here, but {expected} in the annotations. Are both of one split?"
            )
        return [index]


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
