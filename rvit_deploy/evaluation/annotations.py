"""Reads what data sets publish: annotations, captions, and predictions in Moment-DETR's layout."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter

from rvit_deploy.batch import plain_name
from rvit_deploy.evaluation import records
from rvit_deploy.evaluation.records import NAME, SEPARATORS, TEXT, VIDEO, Line, Record, Text, TextFileError
from rvit_deploy.grounding import Span
from rvit_deploy.options import FilePath

_SENTENCE = ("query", "sentence", "caption", "text", "description")
_START, _END = ("start", "start_seconds", "start_time"), ("end", "end_seconds", "end_time")
# WebVid calls its caption `name`. Beside a column of captions, `name` is the video's.
_CAPTIONED = (*VIDEO, "id", "name")
_CAPTION = ("caption", "captions", *_SENTENCE, "sentences", "name")
_DECIMAL_COMMA = re.compile(r"^(\d+),(?!\d{3}$)(\d+)$")  # before three digits, a comma may mark thousands

_Number = Annotated[FiniteFloat, BeforeValidator(lambda value: _DECIMAL_COMMA.sub(r"\1.\2", str(value)))]
_SECONDS = TypeAdapter[float](_Number)
_WINDOW = TypeAdapter[Span](tuple[_Number, _Number])
_WINDOWS = TypeAdapter[list[Span]](list[tuple[_Number, _Number]])
_SCORED = TypeAdapter[list[list[float]]](list[Annotated[list[_Number], Field(min_length=2, max_length=3)]])
_TEXTS = TypeAdapter[list[str]](list[Text])


@dataclass(frozen=True)
class Annotation:
    """A sentence, and the windows of a video that it describes. Finding any one of them is a hit."""

    video: str
    sentence: str
    windows: list[Span]
    line: Line
    qid: str | None = None  # only MAD and QVHighlights give one


@dataclass(frozen=True)
class Annotations:
    format: str
    preset: str  # the grounding preset that suits it
    queries: list[Annotation]


def read_annotations(path: FilePath) -> Annotations:
    """The format is found from the content. Windows stay as they are, even past the video's end."""
    lines = records.read_lines(path)
    table = records.read_records(lines, VIDEO, _START, _END, _SENTENCE)
    rows = list(table or _charades_rows(lines))
    if not rows or not records.is_json(lines[0]):
        data = Annotations("a table" if table else "Charades-STA", "charades", list(map(_from_row, rows)))
    elif rows[0].key is None:  # the paper has no preset for QVHighlights
        data = Annotations("QVHighlights", "charades", list(map(_qvhighlights, rows)))
    elif rows[0].find("movie", "ext_timestamps"):
        data = Annotations("MAD", "mad", list(map(_mad, rows)))
    elif rows[0].find("sentences", "timestamps"):
        data = Annotations("ActivityNet-Captions", "activitynet", list(_activitynet(rows)))
    else:
        raise rows[0].line.error("It has neither ActivityNet-Captions' timestamps nor MAD's ext_timestamps.")
    if not data.queries:
        raise TextFileError(f"{path} holds no queries.")
    by_id: dict[str, Annotation] = {}
    for query in data.queries:
        if query.qid is not None and (earlier := by_id.setdefault(query.qid, query)) is not query:
            raise query.line.error(f"qid {query.qid} is also on {earlier.line.where}. Remove one.")
    empty = [query.line for query in data.queries if any(start >= end for start, end in query.windows)]
    records.warn_of(empty, "A window does not end after its start, so nothing can hit it.")
    return data


def _charades_rows(lines: list[Line]) -> Iterator[Record]:
    """If the first line has no `##`, each has four cells: quoted as CSV, or with a sentence to its end."""
    for line in (line for line in lines if line.text.strip()):
        head, mark, sentence = line.text.partition("##")
        if mark or "##" in lines[0].text:
            splits = [[*head.strip().split(each), sentence] for each in (*SEPARATORS, None) if mark]
        else:
            splits = [records.split_cells(line, each) for each in SEPARATORS]
            splits += [line.text.split(each, 3) for each in SEPARATORS]
        if "##" in sentence or not (cells := next((each for each in splits if len(each) == 4), None)):
            raise line.error(
                f"{line.text.strip()!r:.60} is not one query of the form VIDEO START END##SENTENCE, "
                "and the file is neither JSON nor a table with those four columns."
            )
        yield Record(line, dict(zip(("video", "start", "end", "sentence"), cells, strict=True)))


def _from_row(row: Record) -> Annotation:
    window = row.take(_SECONDS, *_START), row.take(_SECONDS, *_END)
    return Annotation(row.take(NAME, *VIDEO), row.take(TEXT, *_SENTENCE), [window], row.line)


def _qvhighlights(row: Record) -> Annotation:
    if not (windows := row.find("relevant_windows") and row.take(_WINDOWS, "relevant_windows")):
        raise row.line.error("It has no relevant_windows. Give a split of QVHighlights that has answers.")
    qid = row.take(NAME, "qid")
    return Annotation(row.take(NAME, *VIDEO), row.take(TEXT, *_SENTENCE), windows, row.line, qid)


def _mad(row: Record) -> Annotation:
    window = row.take(_WINDOW, "ext_timestamps")  # MAD's own baselines score against these
    return Annotation(row.take(NAME, "movie"), row.take(TEXT, "sentence"), [window], row.line, row.key)


def _activitynet(rows: list[Record]) -> Iterator[Annotation]:
    for row in rows:
        sentences, windows = row.take(_TEXTS, "sentences"), row.take(_WINDOWS, "timestamps")
        if len(sentences) != len(windows):
            raise row.line.error(f"There are {len(sentences)} sentences, but {len(windows)} timestamps.")
        for sentence, window in zip(sentences, windows, strict=True):
            yield Annotation(records.tidy(row.key or ""), sentence, [window], row.line)


def read_predictions(path: FilePath, queries: Sequence[Annotation]) -> list[list[Span] | None]:
    """The windows of each query in turn, best first, or None where the file has no record of it."""
    index = _QueryIndex(queries)
    ranked: list[list[Span] | None] = [None] * len(queries)
    answered: dict[int, Line] = {}
    strays, unsorted = [], []
    for row in records.json_records(records.read_lines(path)):
        windows = row.take(_SCORED, "pred_relevant_windows")
        scores = [window[2] for window in windows if len(window) == 3]
        if scores != sorted(scores, reverse=True):
            unsorted.append(row.line)
        if not (places := index.find(row)):
            strays.append(row.line)
        elif free := [place for place in places if place not in answered]:
            answered[free[0]] = row.line
            ranked[free[0]] = [(window[0], window[1]) for window in windows]
        else:
            raise row.line.error(f"It answers the same query as {answered[places[0]].where}. Remove one.")
    records.warn_of(strays, "This prediction is for no query of the annotations, and is left out.")
    records.warn_of(unsorted, "The scores do not fall. The windows are ranked as listed, not by score.")
    return ranked


class _QueryIndex:
    def __init__(self, queries: Sequence[Annotation]) -> None:
        self._queries, self._has_ids = queries, queries[0].qid is not None
        self._by_id = {query.qid or str(place): place for place, query in enumerate(queries)}
        self._by_text: dict[tuple[str, str], list[int]] = defaultdict(list)
        for place, query in enumerate(queries):
            self._by_text[plain_name(query.video), query.sentence].append(place)

    def find(self, row: Record) -> list[int]:
        """The queries that a prediction may answer: by `qid`, else by video and sentence, or by position."""
        qid = row.take(NAME, "qid") if row.find("qid") else row.key
        video = row.take(NAME, *VIDEO) if row.find(*VIDEO) else None
        place = None if qid is None else self._by_id.get(qid)
        if video and row.find(*_SENTENCE) and (qid is None or not self._has_ids):
            # A video may have one sentence twice, with different windows.
            same = self._by_text[plain_name(video), row.take(TEXT, *_SENTENCE)]
            return sorted(same, key=lambda each: each != place)
        if qid is None:
            raise row.line.error("It does not say which query it answers. Give a qid, or a vid and a query.")
        if place is None:
            if self._has_ids:
                return []
            raise row.line.error(
                f"These annotations have no ids, so qid must be a position below {len(self._queries)}, "
                f"counted from 0, and not {qid}. Or give a vid and a query."
            )
        if video and plain_name(video) != plain_name(expected := self._queries[place].video):
            raise row.line.error(
                f"qid {qid} is about {video} here, but {expected} in the annotations. Are both of one split?"
            )
        return [place]


def read_captions(path: FilePath) -> dict[str, list[str]]:
    """Each video's captions, from a table or JSON. `batch.match_videos` maps the keys to files."""
    lines = records.read_lines(path)
    if not (rows := records.read_records(lines, _CAPTIONED, _CAPTION)):
        raise lines[0].error("This is not a header of captions. Begin the file with: video,caption")
    captions: dict[str, list[str]] = {}
    untitled = []
    for row in rows:
        field = row.find(*_CAPTION) or _CAPTION[0]
        names = [name for name in _CAPTIONED if name != field]
        video = row.key if row.key and not row.find(*names) else row.take(NAME, *names)
        value = row.fields.get(field)
        if field == "name" and value == "":  # scraped data sets have empty captions
            untitled.append(row.line)
        else:
            texts = row.take(_TEXTS, field) if isinstance(value, list) and value else [row.take(TEXT, field)]
            captions.setdefault(video, []).extend(texts)
    if not captions:
        raise TextFileError(f"{path} holds no captions.")
    records.warn_of(untitled, "The name is empty, so the row is left out.")
    return captions
