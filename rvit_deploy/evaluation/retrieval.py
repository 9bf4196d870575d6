"""Grounds every query of a data set in a folder of feature files: in its own video, or in all."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from rvit_deploy import grounding
from rvit_deploy.batch import Found, find_files, match_videos
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, VideoError
from rvit_deploy.evaluation.annotations import Annotation
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import RANKS, Moment, Preset, Ranking, Similarity, Span
from rvit_deploy.options import FrameOptions, declared
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES, logger

_COMPARED_SETTINGS = (*declared(FrameOptions), "precision")
LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
_ELSEWHERE: Span = (-2, -1)  # stands for a moment of another video, and overlaps nothing


@dataclass
class Retrieved:
    ranked: list[list[Span] | None]  # for each query, best first; None if its video has no features
    unreadable: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # of a search in all the videos


def find_features(folder: Path, queries: Sequence[Annotation]) -> dict[str, Found]:
    """The feature file of each video that has one, in the folder or below it."""
    remedy = f"Make it with: rvit-deploy encode VIDEOS -o {folder}"
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise FeaturesError(f"{folder} is not a folder of feature files. {remedy}")
    try:
        found = find_files([str(folder.absolute())], VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES)
    except VideoError as error:
        if error.__cause__:  # it could not be listed, as opposed to being empty
            raise
        found = []
    files = [each for each in found if each.name.suffix.lower() in SEARCHABLE_SUFFIXES]
    if not files:
        raise FeaturesError(f"{folder} holds no .npz or .parquet feature file. {remedy}")
    return match_videos({query.video for query in queries}, files)


class AcrossVideos:
    """Scores a search of every video for each query. `min_confidence` is one more level to report on."""

    def __init__(self, queries: Sequence[Annotation], encoder: Encoder, min_confidence: float | None) -> None:
        self._queries, self.vectors = queries, _encode_sentences(encoder, queries)
        self._levels = set(LEVELS if self.vectors[0].calibration else ())
        if min_confidence is not None:
            self._levels.add(grounding.check_min_confidence(min_confidence, self.vectors))
        # Pairs of a query and a video, by whether it is the query's own; and those with a hit, also by level.
        self._pairs, self._found = Counter[bool](), Counter[tuple[bool, float]]()
        self._false_hits, self._other_hours = Counter[float](), 0.0

    def add(self, similarity: Similarity, rule: Preset | None, *, own: bool) -> None:
        if not self._levels:
            return
        hits = Ranking(rule, None, min(self._levels))
        hits.add(similarity)
        reached = [level for hit in hits.best() for level in self._levels if (hit.confidence or 0) >= level]
        self._pairs[own] += 1
        self._found.update((own, level) for level in set(reached))
        if not own:
            self._false_hits.update(reached)
            self._other_hours += len(similarity.cosines) / similarity.fps / 3600

    def figures(self, best: dict[int, list[Moment]]) -> dict[str, Any]:
        """`best` is by query. Shares are in percent, and None where there is nothing to count."""
        tops = [(top.confidence or 0, _is_right(top, self._queries[at])) for at, (top, *_) in best.items()]
        middle = _ratio(100 * sum(right for _, right in tops), len(self._queries))
        rows = [self._at_level(level, tops) for level in sorted(self._levels)]
        return {"middle_in_window": middle, "confidence": rows}

    def _at_level(self, level: float, tops: list[tuple[float, bool]]) -> dict[str, float | None]:
        rights = [right for confidence, right in tops if confidence >= level]
        return {
            "min_confidence": level,
            "found_in_own_video": _ratio(100 * self._found[True, level], self._pairs[True]),
            "found_in_other_video": _ratio(100 * self._found[False, level], self._pairs[False]),
            "false_hits_an_hour": _ratio(self._false_hits[level], self._other_hours),
            "top_hit_right": _ratio(100 * sum(rights), len(rights)),
        }


def retrieve(
    queries: Sequence[Annotation],
    files: dict[str, Found],
    encoder: Encoder,
    *,
    preset: str,
    across: AcrossVideos | None = None,
    progress: Callable[[], object] = lambda: None,
) -> Retrieved:
    """Ground each query in its own video, or `across` all. An unreadable file stops nothing."""
    result, rule = Retrieved([None] * len(queries)), grounding.find_preset(preset)
    rankings = [Ranking(rule, max(RANKS)) for _ in queries]
    by_video: dict[str, list[int]] = defaultdict(list)
    for at, query in enumerate(queries):
        by_video[query.video].append(at)
    settings, rates, answered = {}, set[float](), list[int]()
    for video, file in sorted(files.items()):
        progress()
        try:
            features = Features.load(file.source)
        except FeaturesError as error:
            logger.error("%s", error)
            result.unreadable.append(file.source)
            continue
        features.metadata["source"] = video
        settings[file.source] = features.metadata["settings"]
        rates.add(features.fps)
        answered += by_video[video]
        places = range(len(queries)) if across else by_video[video]
        vectors = across.vectors if across else _encode_sentences(encoder, [queries[at] for at in places])
        for at, similarity in zip(places, grounding.compare_pieces([features], vectors), strict=True):
            rankings[at].add(similarity)
            if across:
                across.add(similarity, rule, own=queries[at].video == video)
    _warn_of_settings(settings)
    if rule:
        rule.warn_of_rates(rates)
    best = {at: rankings[at].best() for at in answered}
    for at, moments in best.items():
        result.ranked[at] = [_span(moment, queries[at].video) for moment in moments]
    result.figures = across.figures(best) if across else {}
    return result


def _warn_of_settings(settings: dict[str, dict[str, Any]]) -> None:
    """Warn if the files were encoded with mixed settings, or only in part, since both distort the recall."""
    for name in _COMPARED_SETTINGS:
        values = ((used.get(name), file) for file, used in settings.items())
        files = {value: file for value, file in values if isinstance(value, str | int | float)}
        if len(files) > 1:
            cases = " and ".join(f"{value} in {file}" for value, file in islice(files.items(), 2))
            logger.warning("The figures mix settings: %s is %s. Encode all alike.", name, cases)
    if cut := [file for file, used in settings.items() if used.get("start") or used.get("end") is not None]:
        logger.warning("%s is only part of its video, so windows miss. Files like it: %d.", cut[0], len(cut))


def _encode_sentences(encoder: Encoder, queries: Sequence[Annotation]) -> list[Query]:
    try:
        return encoder.encode_text([query.sentence for query in queries])
    except OptionError as error:
        if len(queries) == 1:
            raise queries[0].line.error(str(error)) from None
    return [vector for query in queries for vector in _encode_sentences(encoder, [query])]  # finds its line


def _is_right(moment: Moment, query: Annotation) -> bool:
    middle = (moment.start_seconds + moment.end_seconds) / 2
    return moment.video == query.video and any(start <= middle <= end for start, end in query.windows)


def _span(moment: Moment, video: str) -> Span:
    return (moment.start_seconds, moment.end_seconds) if moment.video == video else _ELSEWHERE


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 2) if whole else None
