"""What the quality schedule remembers of a video: its latest anchors, and the scale of its errors."""

from collections.abc import Mapping
from copy import copy
from functools import lru_cache

import numpy as np

from rvit_deploy.bundle import REFERENCE, Bundle, QualityCalibration
from rvit_deploy.schedules.appearance import (
    CELLS,
    NEW_CONTENT,
    cell_distances,
    differing_cells,
    distances,
    sketches_of,
    thumbnails_of,
)
from rvit_deploy.schedules.frames import CLEAR_CHANGE, STILL_SHARE, Frame, kriging_over
from rvit_deploy.schedules.kriging import Kriging
from rvit_deploy.utils import Array, Floats, Pixels, load_arrays

# How many anchors of the current shot are kept for later frames.
_KEPT = 8
# The bundle's scale counts as much as anchors with this much expected error, about half an anchor's.
_PRIOR_WEIGHT = 0.1
# An anchor's weight in a frame's scale halves over this many frames.
_HALF_LIFE = 16
# Passes stop when the estimate happens to be low, so the real error is about this much larger.
_MARGIN = 1.2
# A frame with something new in this share of its cells gets a pass, whatever the mean error is. Where
# frames have lately been changing in more cells than that, it takes a part of their share.
_NEW_SHARE, _PART_OF_ACTIVITY = 0.05, 0.6
# Frames of one real shot differ this much in their features, for the same distance of their sketches, as a
# share of what the clip's scenes do. It is fitted on the tuning clips of docs/measurements.md.
_WITHIN_SHOTS = 0.6
_LEAST_SCALE = 1e-6


class Anchors:
    """Frames with known features, in the order in which a Kriging has them."""

    def __init__(self, scale: float) -> None:
        self._scale = scale
        self.frames: list[Frame] = []
        self._rows: list[Floats] = []

    @property
    def features(self) -> Floats:
        return np.array(self._rows)

    def begin(self, new: list[Frame]) -> tuple[list[Frame], Kriging]:
        """The anchors and then the new frames, and a Kriging over them that has those anchors."""
        frames = self.frames + new
        return frames, kriging_over(frames, range(len(self.frames)))[0]

    def add(self, frame: Frame, row: Floats) -> None:
        self.frames.append(frame)
        self._rows.append(row)

    def scales(self, frames: list[Frame], kriging: Kriging) -> Array:
        """For each frame, its real error over the one that `kriging` expects, judged by anchors near it."""
        if not self.frames:
            return np.full(len(frames), _MARGIN * self._scale)
        found, expected = kriging.cross_validate(self.features)
        indices = np.array([frame.index for frame in frames])
        weights = 0.5 ** (abs(indices[:, None] - indices[kriging.anchors]) / _HALF_LIFE)
        scales: Array = (weights @ found + _PRIOR_WEIGHT * self._scale) / (weights @ expected + _PRIOR_WEIGHT)
        return _MARGIN * scales

    def short_events(self, new: list[Frame]) -> list[int]:
        """Places in `new` of frames that need a pass however small the mean error is."""
        shots = {anchor.shot for anchor in self.frames}
        places = [at for at, frame in enumerate(new) if not frame.between and frame.shot in shots]
        if not (seen := [new[at] for at in places]):
            return []
        apart = _apart(seen, self.frames)
        return [places[at] for at in _large_events(seen, apart) or _small_events(seen, apart)]

    def forget(self, kriging: Kriging) -> None:
        """Keep a few anchors of the latest shot: its last, and those that explain the others best."""
        last = max(range(len(self.frames)), key=lambda at: self.frames[at].index)
        wanted = np.zeros(len(kriging.errors))
        wanted[kriging.anchors] = [frame.shot == self.frames[last].shot for frame in self.frames]
        few = copy(kriging)
        few.clear()
        few.add(kriging.anchors[last])
        while len(few.anchors) < min(_KEPT, wanted.sum()):
            few.add(few.best_anchor(wanted, wanted > 0))
        kept = sorted(map(kriging.anchors.index, few.anchors), key=lambda at: self.frames[at].index)
        self.frames, self._rows = [self.frames[at] for at in kept], [self._rows[at] for at in kept]


def _apart(frames: list[Frame], others: list[Frame]) -> Array:
    """`[frames, others, cells]`: squared distances, which are infinite between two shots."""
    ours, theirs = (np.array([frame.sketch for frame in each]) for each in (frames, others))
    apart = cell_distances(ours[:, None], theirs)
    apart[np.not_equal.outer([each.shot for each in frames], [each.shot for each in others])] = np.inf
    return apart


def _small_events(new: list[Frame], from_anchors: Array) -> list[int]:
    """Frames of a still camera that are nearly an anchor, but differ clearly from each somewhere."""
    calm = np.array([each.calm for each in new])
    is_new = np.array([each.activity < STILL_SHARE for each in new])
    is_local, found = np.zeros(len(new), bool), []

    def compare(apart: Array) -> None:
        is_local[:] |= ((apart > NEW_CONTENT**2).sum(2) < _NEW_SHARE * CELLS).any(1)
        is_new[:] &= ((apart > CLEAR_CHANGE**2) & calm[:, None]).any(2).all(1)

    if is_new.any():
        compare(from_anchors)
    for at in np.flatnonzero(is_new).tolist():
        if is_new[at] and is_local[at]:
            found.append(at)
            compare(_apart(new, [new[at]]))
    return found


def _large_events(new: list[Frame], from_anchors: Array) -> list[int]:
    """Frames that show what no anchor does, where the known frames around them agree.

    A frame is known if anchors show nearly all of it. Between two of those it gives one place at most,
    since that frame may explain the others.
    """
    unseen = from_anchors.min(1) > NEW_CONTENT**2
    shares = unseen.sum(1) / CELLS
    known = np.flatnonzero(shares < _NEW_SHARE / 4)
    least = np.maximum(_NEW_SHARE, [_PART_OF_ACTIVITY * frame.activity for frame in new])
    spans, found = np.searchsorted(known, np.arange(len(new))), []
    for span in sorted(set(spans[shares >= least].tolist())):
        if 0 < span < len(known) and (before := new[known[span - 1]]).shot == new[known[span]].shot:
            unseen[spans == span] &= ~differing_cells(before.sketch, new[known[span]].sketch)
        excess = np.where(spans == span, unseen.sum(1) / CELLS - least, -1)
        if excess.max() >= 0:
            found.append(int(excess.argmax()))
    return found


@lru_cache(maxsize=4)  # each video, and each span after a gap, asks for it
def read_calibration(bundle: Bundle) -> QualityCalibration:
    """A bundle of format 1 has none, but its reference has the same frames and their features."""
    if bundle.manifest.quality:
        return bundle.manifest.quality
    reference = load_arrays(bundle.verified(REFERENCE))
    return calibrate_quality(reference["pixels"], reference["i_features"], {})


def calibrate_quality(frames: Pixels, features: Floats, errors: Mapping[str, float]) -> QualityCalibration:
    """From frames of different scenes, their FP32 features, and each lower precision's 1 - cosine."""
    apart = distances(sketches_of(frames, thumbnails_of(frames)))
    scale = _WITHIN_SHOTS * float((1 - features.astype(np.float64) @ features.T).sum() / apart.sum())
    return QualityCalibration(
        scale=max(round(scale, 6), _LEAST_SCALE),
        precision_errors={precision: max(round(error, 6), 0.0) for precision, error in errors.items()},
    )
