"""Reads predictions in Moment-DETR's layout, and pairs each with its query."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from rvit_deploy.batch import plain_name
from rvit_deploy.evaluation.annotations import Annotation
from rvit_deploy.evaluation.json_records import json_records
from rvit_deploy.evaluation.lines import Line, read_lines
from rvit_deploy.evaluation.records import SENTENCE, VIDEO, Record
from rvit_deploy.grounding import Span
from rvit_deploy.options import FilePath

logger = logging.getLogger(__name__)

_WINDOWS = "pred_relevant_windows"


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
