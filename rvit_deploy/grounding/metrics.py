"""Measures of how well a moment was found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

Span: TypeAlias = tuple[float, float]

RANKS = (1, 5)
THRESHOLDS = (0.1, 0.3, 0.5, 0.7)
# An IoU that equals a threshold is a hit, though subtracting decimal times may leave it just below.
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Recall:
    """In percent."""

    at: dict[int, dict[float, float]]  # by rank, then by IoU threshold
    mean_iou: float  # of the first window


def temporal_iou(a: Span, b: Span) -> float:
    """Intersection over union of two (start, end) spans."""
    overlap = max(0.0, min(a[1], b[1]) - max(a[0], b[0]))
    return overlap / (a[1] - a[0] + b[1] - b[0] - overlap) if overlap else 0.0


def recall(ranked: Sequence[Sequence[Span] | None], truths: Sequence[Sequence[Span]]) -> Recall:
    """A query is a hit if one of its best windows overlaps a true one enough. With no windows it misses."""
    ious = [
        [max(temporal_iou(found, true) for true in truth) for found in (windows or ())[: max(RANKS)]]
        for windows, truth in zip(ranked, truths, strict=True)
    ]
    best = {rank: [max(each[:rank], default=0) for each in ious] for rank in RANKS}
    at = {
        rank: {level: 100 * sum(iou >= level - _ROUNDING for iou in row) / len(row) for level in THRESHOLDS}
        for rank, row in best.items()
    }
    return Recall(at=at, mean_iou=100 * sum(best[1]) / len(truths))
