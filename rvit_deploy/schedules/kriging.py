"""Ordinary kriging: predicts a frame's feature as a weighted mean of anchors' features, and its error.

The expected 1 - cosine of two frames of one shot is taken to be a scale times the distance of their sketches.
The weights do not depend on that scale. Errors are given for a scale of 1, and the anchors then measure it.
"""

from collections.abc import Sequence

import numpy as np

from rvit_deploy.utils import Array

# Any constant far above the distances does. It makes a shot's weights sum to 1, and keeps shots apart.
_SILL = 1000.0
# Like frames still differ a little, the more so the further apart they are. It keeps the system solvable.
_DRIFT = 0.001
UNKNOWN = _SILL / 4  # a frame with a larger error than this has no anchor in its shot


class Kriging:
    """Over a few frames, given their sketches' distances, their places in the video and their shots."""

    def __init__(self, distances: Array, indices: Array, shots: Array) -> None:
        apart = distances + _DRIFT * np.sqrt(abs(indices[:, None] - indices))
        self._covariance = (_SILL - apart) * (shots[:, None] == shots)
        self.clear()

    def clear(self) -> None:
        self._left = self._covariance  # what the anchors do not explain
        self.anchors: list[int] = []

    def add(self, anchor: int) -> None:
        """It changes no array or list in place, so `copy.copy` gives an independent Kriging."""
        column = self._left[anchor]
        self._left = self._left - np.outer(column, column / column[anchor])
        self.anchors = [*self.anchors, anchor]

    @property
    def errors(self) -> Array:
        """Each frame's expected 1 - cosine."""
        errors: Array = self._left.diagonal().clip(0) / 2
        return errors

    def best_anchor(self, scales: Array, candidates: Array) -> int:
        """The one of `candidates`, a mask, whose feature would most lower the sum of `scales * errors`."""
        gains = np.einsum("i,ij,ij->j", scales, self._left, self._left) / self._left.diagonal().clip(1e-9)
        gains[~candidates] = gains[self.anchors] = -1
        return int(gains.argmax())

    def predict(self, frames: Sequence[int], features: Array) -> Array:
        """Unit rows for `frames`, given the anchors' features."""
        known = self._covariance[self.anchors]
        weights = np.linalg.solve(known[:, self.anchors], known[:, frames])
        rows = np.einsum("af,ad->fd", weights.astype(features.dtype), features)
        unit: Array = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return unit

    def cross_validate(self, features: Array) -> tuple[Array, Array]:
        """Predict each anchor from the others. Returns the errors found, and those expected.

        Both are 0 for an anchor that is alone in its shot.
        """
        inverse = np.linalg.inv(self._covariance[np.ix_(self.anchors, self.anchors)])
        expected = 1 / inverse.diagonal() / 2
        residuals = inverse * 2 * expected[:, None]  # as weights of the anchors
        products = np.vecdot(features[:, None], features, dtype=np.float64)
        found = np.einsum("ij,ij->i", residuals @ products, residuals) / 2
        return found * (expected < UNKNOWN), expected * (expected < UNKNOWN)
