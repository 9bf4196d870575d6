"""What the vector index holds: one vector for each span of near-identical rows.

A row's match to a text divides a product by the root of the row's spread (see `Calibration`), which no dot
product gives. But near the level of a good hit, that is like taking away a multiple of the spread. So a
span's vector is its mean row with that multiple as one more dimension, and a query's is its direction and -1.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rvit_deploy.features import USUAL_DISTANCE, Bank, Features, Query, unrelated_distance
from rvit_deploy.utils import Array, Floats, Indices

# A span ends where a row is this far from its first, as a share of the distance between unrelated pictures.
_DRIFT = 0.3
_LONGEST_SECONDS = 6
_LEVEL = 3
# Grounding trusts a brief look less: by about this much, over the root of its seconds.
_DOUBT, _DOUBTED_SECONDS = 0.4, 3
# Makes the added dimension vary about as much as the others, so that it adds little to quantisation's error.
_SCALE = 4
_ALIGNMENT = 8  # RaBitQ packs a vector's bits into bytes


@dataclass(frozen=True)
class Spans:
    first: Indices
    after: Indices
    vectors: Array


def summarise(pieces: Iterable[Features], bank: Bank | None) -> Spans:
    """The spans of a video that comes in consecutive pieces."""
    least_cosine = 1 - _DRIFT * (unrelated_distance(bank.pictures) if bank else USUAL_DISTANCE)
    edges, vectors = [0], []
    for piece in pieces:
        rows, longest, firsts = piece.features, int(_LONGEST_SECONDS * piece.fps) + 1, [0]
        while (first := firsts[-1]) < len(rows):
            far = np.vecdot(rows[first + 1 : first + longest], rows[first]) < least_cosine
            firsts.append(first + 1 + int(far.argmax() if far.any() else len(far)))
        counts = np.diff(firsts)
        means = np.stack([rows[first : first + count].mean(0) for first, count in zip(firsts, counts)])  # noqa: B905
        extended = _extended(means)
        if bank:
            levels = _LEVEL + _DOUBT / np.sqrt(np.minimum(counts / piece.fps, _DOUBTED_SECONDS))
            extended[:, -1] = _SCALE * levels * bank.measure(means)[0]
        vectors.append(extended.astype(np.float16))
        edges += (edges[-1] + np.cumsum(counts)).tolist()
    return Spans(np.array(edges[:-1]), np.array(edges[1:]), np.concatenate(vectors))


class Probe:
    """A query as the index sees it. With `by_score`, the cosine ranks and not the confidence."""

    def __init__(self, query: Query, *, by_score: bool) -> None:
        calibration = query.calibration
        # A picture's calibration is the same for every row, so it changes no order.
        self._calibration = calibration if calibration and calibration.bank and not by_score else None
        direction = self._calibration.direction if self._calibration else query.vector
        self.vector = _extended(direction[None] / np.linalg.norm(direction).clip(1e-6))[0]
        if self._calibration:
            self.vector[-1] = -1 / _SCALE

    def order(self, vectors: Array) -> Indices:
        """Of spans' vectors, the most promising first."""
        vectors = vectors.astype(np.float32)
        merits = np.vecdot(vectors, self.vector)
        if self._calibration and (bank := self._calibration.bank):
            rows = vectors[:, : len(self._calibration.direction)]
            measured = bank.measure(rows)
            merits = self._calibration.matches(rows, measured) - vectors[:, -1] / _SCALE / measured[0]
        return np.argsort(-merits, kind="stable")


def _extended(rows: Floats) -> Floats:
    return np.pad(rows.astype(np.float32), ((0, 0), (0, _ALIGNMENT - rows.shape[1] % _ALIGNMENT)))
