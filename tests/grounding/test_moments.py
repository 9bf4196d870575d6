from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Features, FeaturesError, OptionError, Query, ground, search
from rvit_deploy.grounding import temporal_iou

QUERY = Query(vector=np.array([1, 0], np.float32), fingerprint="one")


def video(cosines, *, fps=3, name="video", times=None, fingerprint="one", **metadata):
    """Features whose cosines to QUERY are these."""
    cosines = np.asarray(cosines, np.float64)
    return Features(
        features=np.stack([cosines, np.sqrt(1 - cosines**2)], 1),
        times_seconds=np.arange(len(cosines)) / fps if times is None else times,
        kinds=["I"] * len(cosines),
        metadata={"fingerprint": fingerprint, "source": name, "settings": {"fps": fps}} | metadata,
    )


def by_the_paper(scores, fps, window, threshold):
    if len(scores) > window:
        scores = [np.mean(scores[max(0, i - window // 2) : i + window // 2 + 1]) for i in range(len(scores))]
    level = threshold(scores)
    runs = [list(run) for above, run in groupby(range(len(scores)), lambda i: scores[i] >= level) if above]
    return sorted(
        ((r[0] / fps, (r[-1] + 1) / fps, max(scores[i] for i in r)) for r in runs), key=lambda m: -m[2]
    )


@pytest.mark.parametrize(
    ("preset", "fps", "window", "threshold"),
    [
        ("charades", 3, 15, np.mean),
        ("activitynet", 1, 15, lambda scores: 0.95 * np.mean(scores)),
        ("mad", 5, 7, lambda scores: min(scores) + 0.7 * (max(scores) - min(scores))),
    ],
)
@given(length=st.integers(1, 120), seed=st.integers(0, 999))
def test_presets_match_a_plain_reference(preset, fps, window, threshold, length, seed):
    scores = np.random.default_rng(seed).uniform(0.1, 0.4, length)
    found = ground(video(scores, fps=fps), QUERY, preset=preset)
    rows = [(moment.start_seconds, moment.end_seconds, moment.score) for moment in found]
    np.testing.assert_allclose(rows, by_the_paper(scores, fps, window, threshold), atol=1e-6)


@pytest.mark.parametrize("preset", ["charades", "activitynet", "mad", None])
@pytest.mark.parametrize("level", [-0.3, 0, 0.1, 0.7])
def test_an_unchanging_video_is_one_moment(preset, level):
    (moment,) = ground(video([level] * 60), QUERY, preset=preset)
    assert (moment.start_seconds, moment.end_seconds, moment.score) == pytest.approx((0, 20, level))


def test_a_moment_is_cut_at_the_end_of_the_video():
    assert ground(video([0, 0, 0.5], duration_seconds=0.7), QUERY)[0].end_seconds == pytest.approx(0.7)


def test_neither_a_moment_nor_smoothing_spans_a_gap():
    times = np.r_[0:20, 100:120, 200:220] / 3
    found = ground(video([0.8] * 20 + [0.6] * 20 + [0] * 20, times=times), QUERY, preset="charades")
    rows = [(moment.start_seconds, moment.end_seconds, moment.score) for moment in found]
    np.testing.assert_allclose(rows, [(0, 20 / 3, 0.8), (100 / 3, 40, 0.6)], atol=1e-6)


def test_search_ranks_across_videos():
    videos = (video([peak] * 3, name=str(peak)) for peak in (0.3, 0.9, 0.6))
    assert [moment.video for moment in search(videos, QUERY, top=2)] == ["0.9", "0.6"]
    assert search([], QUERY) == search([], [1, 0]) == []


def test_a_videos_moments_do_not_depend_on_the_other_videos():
    short = video(np.random.default_rng(0).uniform(0.2, 0.4, 90), name="short")
    together = [m for m in search([short, video([0] * 3000)], QUERY) if m.video == "short"]
    assert together == ground(short, QUERY) == ground(short, QUERY, preset="default")


def test_moments_are_in_a_players_time_and_a_cameras_in_utc():
    cosines = [0] * 9 + [0.9] * 6 + [0] * 9
    late = ground(video(cosines, video={"offset_seconds": 1.5}), QUERY)[0]
    assert (late.start_seconds, late.end_seconds, late.start_utc) == (4.5, 6.5, None)
    seen = ground(video(cosines, start_utc="2026-03-01T23:59:56.000000+00:00"), QUERY)[0]
    assert (seen.start_utc, seen.end_utc) == (
        "2026-03-01T23:59:59.000000+00:00",
        "2026-03-02T00:00:01.000000+00:00",
    )


def test_a_preset_at_another_frame_rate_warns(caplog):
    ground(video([0.1, 0.2]), QUERY, preset="mad")
    assert "5 frames a second, not 3" in caplog.text


def test_a_bare_vector_of_any_length_is_a_query():
    assert ground(video([0, 0.5, 0]), [7, 0]) == ground(video([0, 0.5, 0]), QUERY)


@pytest.mark.parametrize("query", [QUERY, [1, 0]])
def test_features_of_another_model_are_refused(query):
    with pytest.raises(FeaturesError, match=r"other\.mp4 come from another model"):
        search([video([0.5]), video([0.5], name="other.mp4", fingerprint="two")], query)


@pytest.mark.parametrize("query", ["a cat", [0, 0], [np.nan, 1], [1, 0, 0], [QUERY], None])
def test_bad_queries(query):
    with pytest.raises(OptionError, match="one finite, non-zero vector of 2"):
        ground(video([0.5]), query)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ground(video([0.5]), QUERY, top=0), "top"),
        (lambda: ground(video([0.5]), QUERY, preset="tacos"), "charades, activitynet, mad"),
        (lambda: ground("talk.npz", QUERY), "Features.load"),
        (lambda: search(video([0.5]), QUERY), "use ground"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(OptionError, match=message):
        call()


def test_temporal_iou():
    assert temporal_iou((0, 4), (2, 8)) == 0.25
    assert temporal_iou((0, 1), (1, 2)) == temporal_iou((1, 1), (1, 1)) == 0
