"""A video's similarity to queries over time: a few numbers for each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rvit_deploy.errors import FeaturesError, OptionError
from rvit_deploy.features import GAP_STEPS, Calibration, Features, Query
from rvit_deploy.utils import Array, Floats, Indices

Scores: TypeAlias = NDArray[np.float64]
_STRETCH_ROWS = 1 << 16  # at a time, since each takes 64 bytes


class OtherModelError(FeaturesError):
    """Features from another model than the query's. Unlike a damaged file, they end a search."""


@dataclass(frozen=True, kw_only=True)
class Similarity:
    """One video against one query: all that a search keeps of its features.

    Attributes:
        matches: The calibrated cosines, or None if the query has no calibration.
        subject_matches: The same for the word that a sentence is about, if it has one.
        steps: Each row's 1 - cosine to the row before it.
    """

    video: str
    times_seconds: Array
    cosines: Floats
    matches: Floats | None
    subject_matches: Floats | None
    steps: Floats
    calibration: Calibration | None
    fps: float
    end_seconds: float
    metadata: dict[str, Any]

    @property
    def breaks(self) -> Indices:
        """The rows that follow a gap."""
        return np.flatnonzero(np.diff(self.times_seconds) > GAP_STEPS / self.fps) + 1

    @property
    def offset_seconds(self) -> float:
        """What a player shows at the first decoded frame."""
        return float((self.metadata.get("video") or {}).get("offset_seconds", 0))


def compare(features: Features, query: Query) -> Similarity:
    return compare_pieces([features], [query])[0]


def compare_pieces(pieces: Iterable[Features], queries: Sequence[Query]) -> list[Similarity]:
    """One video's similarity to each query. The video comes in consecutive pieces, which may be lazy."""
    banks = {query.calibration.bank for query in queries if query.calibration}
    times, steps = bytearray(), bytearray()
    columns = [(bytearray(), bytearray(), bytearray()) for _ in queries]
    for piece in pieces:
        rows = checked(piece).features
        if not times:
            vectors = [_unit_vector(query, piece) for query in queries]
            last_row, end = rows[0], piece.end_seconds
        if "duration_seconds" not in piece.metadata:  # a duration counts from the first row
            end = piece.end_seconds
        times += piece.times_seconds.tobytes()
        steps += (1 - np.append(np.vecdot(rows[0], last_row), np.vecdot(rows[1:], rows[:-1]))).tobytes()
        last_row = rows[-1].copy()
        measured = {bank: bank.measure(rows) if bank else None for bank in banks}
        for query, vector, (cosines, matches, subject_matches) in zip(queries, vectors, columns, strict=True):
            # Not `@`, whose BLAS threads would spin between the pieces.
            cosines += np.vecdot(rows, vector).tobytes()
            if calibration := query.calibration:
                matches += calibration.matches(rows, measured.get(calibration.bank)).tobytes()
                if subject := calibration.subject:
                    subject_matches += subject.matches(rows, measured.get(subject.bank)).tobytes()
    return [
        Similarity(
            video=piece.source,
            times_seconds=np.frombuffer(times),
            cosines=np.frombuffer(cosines, np.float32),
            matches=np.frombuffer(matches, np.float32) if matches else None,
            subject_matches=np.frombuffer(subject_matches, np.float32) if subject_matches else None,
            steps=np.frombuffer(steps, np.float32),
            calibration=query.calibration,
            fps=piece.fps,
            end_seconds=end,
            metadata=piece.metadata,
        )
        for query, (cosines, matches, subject_matches) in zip(queries, columns, strict=True)
    ]


def checked(features: Features) -> Features:
    if not isinstance(features, Features):
        raise OptionError(f"Grounding takes Features, not {type(features).__name__}. Use Features.load.")
    return features


def _unit_vector(query: Query, features: Features) -> Floats:
    if features.fingerprint != query.fingerprint:
        raise OtherModelError(
            f"The features of {features.source or 'this video'} come from another model "
            f"({features.metadata.get('model', 'unnamed')}, {features.fingerprint}) than the query "
            f"({query.fingerprint}). Use the bundle that made them, or encode the video again."
        )
    vector, size = np.asarray(query), features.features.shape[1]
    if vector.shape != (size,) or vector.dtype.kind not in "fiu" or not 0 < np.linalg.norm(vector) < np.inf:
        raise OptionError(
            f"The query must be one finite, non-zero vector of {size} numbers, such as "
            f"encoder.encode_text([...])[0], and not {vector.dtype} of shape {vector.shape}."
        )
    unit: Floats = (vector / np.linalg.norm(vector)).astype(np.float32)
    return unit


def moving_average(scores: Array, reach: int, breaks: Indices, penalty: float = 0) -> Scores:
    """The mean of each row and `reach` on either side, less `penalty` over the root of their number.

    The window shrinks at the ends, and at each row in `breaks`.
    """
    edges, averages = np.concatenate([[0], breaks, [len(scores)]]), np.empty(len(scores))
    for start in range(0, len(scores), _STRETCH_ROWS):
        rows = np.arange(start, min(start + _STRETCH_ROWS, len(scores)))
        part = np.searchsorted(breaks, rows, side="right")
        first, after = np.maximum(rows - reach, edges[part]), np.minimum(rows + reach + 1, edges[part + 1])
        sums = np.concatenate([[0], np.cumsum(scores[first[0] : after[-1]], dtype=np.float64)])
        counts = after - first
        totals = sums[after - first[0]] - sums[first - first[0]]
        averages[rows] = totals / counts - penalty / np.sqrt(counts)
    return averages
