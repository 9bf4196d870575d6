import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Moment
from rvit_deploy.checks.report import agreement
from rvit_deploy.checks.trials import interpolate, passes_for


@given(st.integers(1, 60), st.floats(0.001, 1))
def test_it_is_linear_interpolation_with_no_fewer_passes_than_the_cost(frames, cost):
    full = np.random.default_rng(frames).normal(size=(frames, 16)).astype(np.float32)
    full /= np.linalg.norm(full, axis=1, keepdims=True)
    passes = passes_for(cost, frames)
    rows = interpolate(full, passes)
    known = np.flatnonzero(abs(rows - full).max(1) < 1e-6)
    assert cost * frames - 1e-6 <= len(known) == passes <= max(2, cost * frames + 1)
    assert (known[0], known[-1]) == (0, frames - 1)
    assert frames == 1 or np.ptp(np.diff(known)) <= 1
    lines = np.stack([np.interp(np.arange(frames), known, column) for column in full[known].T], 1)
    np.testing.assert_allclose(rows, lines / np.linalg.norm(lines, axis=1, keepdims=True), atol=1e-6)
    assert rows.dtype == np.float32


def test_one_pass_repeats_and_spare_passes_change_nothing():
    full = np.eye(3, dtype=np.float32)
    np.testing.assert_array_equal(interpolate(full, 1), full[[0, 0, 0]])
    np.testing.assert_array_equal(interpolate(full, passes_for(3, len(full))), full)


def test_moments_agree_only_within_one_video():
    expected = [Moment("a", 0, 4, 0.9), Moment("a", 10, 12, 0.8), Moment("b", 20, 24, 0.7)]
    found = [Moment("a", 1, 5, 0.9), Moment("b", 10, 12, 0.8), Moment("b", 20, 21, 0.7)]
    result = agreement("q", found, expected)
    assert (result.best_iou, result.top_found, result.top_total) == (0.6, 1, 3)


def test_a_long_video_is_copied_only_once():
    features = np.random.default_rng(0).standard_normal((20_001, 256), np.float32)
    tracemalloc.start()
    try:
        rows = interpolate(features, 10_001)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * features.nbytes
    sums = features[:-1:2] + features[2::2]
    np.testing.assert_allclose(rows[1::2], sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-6)
