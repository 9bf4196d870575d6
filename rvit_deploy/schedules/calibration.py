"""Measures what the quality schedule needs to know of a model, on the embedded clip."""

from collections.abc import Mapping

import numpy as np

from rvit_deploy.bundle import REFERENCE, Bundle, QualityCalibration
from rvit_deploy.schedules.appearance import Appearance
from rvit_deploy.schedules.sketch import distances, sketch_of
from rvit_deploy.utils import Floats, Pixels, load_arrays

# Frames of one real shot differ this much in their features, for the same distance of their sketches, as a
# share of what the clip's scenes do. It is fitted on the tuning clips of docs/measurements.md.
_WITHIN_SHOTS = 0.6
_LEAST_SCALE = 1e-6


def read_calibration(bundle: Bundle) -> QualityCalibration:
    """A bundle of format 1 has none, but its reference has the same frames and their features."""
    if bundle.manifest.quality:
        return bundle.manifest.quality
    reference = load_arrays(bundle.verified(REFERENCE))
    return calibrate_quality(reference["pixels"], reference["i_features"], {})


def calibrate_quality(frames: Pixels, features: Floats, errors: Mapping[str, float]) -> QualityCalibration:
    """From frames of different scenes, their FP32 features, and each lower precision's 1 - cosine."""
    apart = distances(np.stack([sketch_of(each, Appearance.of(each)) for each in frames]))
    scale = _WITHIN_SHOTS * float((1 - features.astype(np.float64) @ features.T).sum() / apart.sum())
    return QualityCalibration(
        scale=max(round(scale, 6), _LEAST_SCALE),
        precision_errors={precision: max(round(error, 6), 0.0) for precision, error in errors.items()},
    )
