"""The default rule and confidence, on made-up features with the geometry of real ones."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Encoder, Features, OptionError, Query, ground, search
from rvit_deploy.features import Bank, Calibration
from rvit_deploy.grounding import similarity as smoothing
from tests.tiny import changing_frames

SIZE = 256


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


GENERATOR = np.random.default_rng(0)
ALL_TEXTS, ALL_PICTURES, SUBJECT, PLACE, BLANK = AXES = np.linalg.qr(GENERATOR.normal(size=(SIZE, 5)))[0].T


def unrelated(*shape, generator=GENERATOR):
    rows = generator.normal(size=(*shape, SIZE))
    return unit(rows - rows @ AXES.T @ AXES)


BANK = Bank.of(
    {
        "texts": unit(ALL_TEXTS + unrelated(200)),
        "pictures": unit(ALL_PICTURES + unrelated(4)),
        "blanks": unit(ALL_TEXTS + BLANK)[None],
    }
)


def query_for(topic, words=3):
    vector = unit(ALL_TEXTS + topic)
    return Query(vector=vector, fingerprint="one", calibration=Calibration.for_text(vector, BANK, words))


QUERY = query_for(SUBJECT)


def film(*shots, fps=3, name="film", seed=0, pull=0, noise=0.15, cuts=True):
    """Each shot is (seconds, how much it shows the subject). `pull` is added to every frame."""
    generator, rows = np.random.default_rng(seed), []
    for seconds, shown in shots:
        if cuts or not rows:
            scene = unrelated(generator=generator)
        count = round(seconds * fps)
        grain = noise * unit(generator.normal(size=(count, SIZE)))
        rows += [ALL_PICTURES + scene + np.resize(shown, count)[:, None] * SUBJECT + pull + grain]
    rows = unit(np.concatenate(rows))
    return Features(
        features=rows,
        times_seconds=np.arange(len(rows)) / fps,
        kinds=["I"] * len(rows),
        metadata={"fingerprint": "one", "source": name, "settings": {"fps": fps}},
    )


def span(moment):
    return pytest.approx((moment.start_seconds, moment.end_seconds))


@pytest.mark.parametrize("fps", [1, 3, 10])
def test_a_two_second_shot_in_ten_minutes_comes_first_with_its_own_edges(fps):
    best, second = ground(film(*[(10, 0)] * 30, (2, 0.4), *[(10, 0)] * 30, fps=fps), QUERY, top=2)
    assert span(best) == (300, 302)
    assert best.confidence > 0.5 > second.confidence


def test_neighbouring_shots_that_both_match_are_joined():
    best = ground(film((20, 0), (4, 0.4), (3, 0.37), (20, 0), (5, 0.3), (10, 0)), QUERY, top=2)
    assert [span(moment) for moment in best] == [(20, 27), (47, 52)]


def test_a_moment_is_found_within_a_long_shot():
    shown = np.interp(np.arange(360) / 3, [39, 41, 51, 53], [0, 0.4, 0.4, 0])
    best = ground(film((120, shown)), QUERY)[0]
    assert (best.start_seconds, best.end_seconds) == pytest.approx((40, 52), abs=1)


def test_an_absent_query_is_weak_and_min_confidence_drops_it():
    video = film(*[(5, 0)] * 20)
    assert ground(video, QUERY)[0].confidence < 0.1
    assert ground(video, QUERY, min_confidence=0.5) == search([video], QUERY, min_confidence=0.5) == []


def test_frames_that_match_everything_rank_below_a_true_hit_with_a_lower_score():
    videos = [film((8, 0), pull=0.5 * ALL_TEXTS, name="hub"), film((8, 0.35), name="true")]
    true, hub = search(videos, QUERY)
    assert (true.video, hub.video) == ("true", "hub")
    assert true.score < hub.score
    assert search(videos, QUERY, preset="charades")[0].video == "hub"


def test_a_neighbouring_scene_that_matches_less_is_left_out_however_low_the_mean_is():
    assert span(ground(film((3, 0.1), (3, 0.4), (30, -0.3)), QUERY)[0]) == (3, 6)


@pytest.mark.parametrize("seconds", [30, 300])
def test_a_long_activity_that_matches_throughout_stays_whole(seconds):
    assert span(ground(film((200, 0), (seconds, 0.4), (200, 0)), QUERY)[0]) == (200, 200 + seconds)


@pytest.mark.parametrize("fps", [1, 3, 30])
def test_small_events_on_a_still_camera_are_moments_of_their_own(fps):
    video = film((6, 0), (2, 0.3), (10, 0), (1, 0.15), (5, 0), fps=fps, noise=0.01, cuts=False)
    found = ground(video, query_for(SUBJECT, words=1), top=2)
    assert [span(moment) for moment in found] == [(6, 8), (18, 19)]


def test_naming_the_place_is_not_enough_where_nothing_moves():
    sentence, subject = query_for(unit(SUBJECT + 2 * PLACE)), query_for(SUBJECT, words=1).calibration
    video = film((20, 0), (2, 0.3), (20, 0), pull=0.4 * PLACE, noise=0.01, cuts=False)
    assert ground(film((20, 0), pull=0.4 * PLACE, noise=0.01), sentence)[0].confidence > 0.5
    sentence = replace(sentence, calibration=replace(sentence.calibration, subject=subject))
    assert [span(moment) for moment in ground(video, sentence, min_confidence=0.5)] == [(20, 22)]
    assert ground(film((20, 0), pull=0.4 * PLACE, noise=0.01), sentence)[0].confidence < 0.5


def test_a_blank_frame_matches_only_a_query_for_one():
    blank = film((5, 0.35), pull=0.5 * BLANK)
    assert ground(film((5, 0.35)), QUERY)[0].confidence > 0.5 > ground(blank, QUERY)[0].confidence
    assert ground(blank, query_for(BLANK))[0].confidence > 0.5


@given(seed=st.integers(0, 1000))
def test_the_rule_has_no_preference_for_the_start_or_the_end(seed):
    shown = np.convolve(np.random.default_rng(seed).normal(size=104), np.ones(15) / 40, "valid")
    video = film((30, shown), seed=seed)
    best, backward = (
        ground(each, query_for(SUBJECT, words=1))[0]
        for each in (video, replace(video, features=video.features[::-1]))
    )
    assert span(best) == (30 - backward.end_seconds, 30 - backward.start_seconds)


SHOTS = st.lists(st.tuples(st.integers(1, 30), st.sampled_from([0, 0, 0.1, 0.4])), min_size=1, max_size=12)


@given(shots=SHOTS, gap=st.integers(1, 80), calibrated=st.booleans(), least=st.sampled_from([0.05, 0.5]))
def test_moments_are_ranked_and_cross_neither_each_other_nor_a_gap(shots, gap, calibrated, least):
    video, query = film(*shots), QUERY if calibrated else replace(QUERY, calibration=None)
    video = replace(video, times_seconds=video.times_seconds + 100 * (np.arange(len(video)) >= gap))
    found = ground(video, query)
    merits = [moment.confidence if calibrated else moment.score for moment in found]
    assert merits == sorted(merits, reverse=True)
    assert all((moment.confidence is not None) == calibrated for moment in found)
    spans = sorted((moment.start_seconds, moment.end_seconds) for moment in found)
    assert all(earlier[1] <= later[0] + 1e-9 for earlier, later in pairwise(spans))
    assert not any(start < gap / 3 + 50 < end for start, end in spans)
    assert ground(video, query, top=2) == found[:2]
    for preset in [None, "charades"] * calibrated:
        every = ground(video, query, preset=preset)
        expected = [moment for moment in every if moment.confidence >= least]
        assert ground(video, query, preset=preset, min_confidence=least, top=3) == expected[:3]


@given(rows=st.integers(1, 150), breaks=st.sets(st.integers(1, 149)), reach=st.sampled_from([0, 3, 40]))
def test_smoothing_in_stretches_equals_a_plain_loop(rows, breaks, reach):
    scores, breaks = np.random.default_rng(rows).random(rows), sorted(at for at in breaks if at < rows)
    expected = [
        part[max(0, at - reach) : at + reach + 1].mean()
        for part in np.split(scores, breaks)
        for at in range(len(part))
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(smoothing, "_STRETCH_ROWS", 32)
        np.testing.assert_allclose(smoothing.moving_average(scores, reach, np.array(breaks, int)), expected)


@pytest.mark.parametrize("value", [-0.1, 50, "0.5", True, np.nan])
def test_a_bad_min_confidence(value):
    with pytest.raises(OptionError, match="confidence cannot be"):
        ground(film((2, 0)), QUERY, min_confidence=value)


@pytest.mark.parametrize("query", [QUERY.vector, replace(QUERY, calibration=None)])
def test_min_confidence_needs_a_calibration(query):
    with pytest.raises(OptionError, match="has no confidence"):
        ground(film((2, 0)), query, min_confidence=0)


def test_a_bundle_calibrates_both_kinds_of_query(siglip_bundle):
    frames = [frame for seed in range(3) for frame in changing_frames(1, seed) * 9]
    with Encoder(siglip_bundle, backend="cpu", precision="fp32", threads=1) as encoder:
        video = encoder.encode_frames(frames, interleave=0)
        assert ground(video, encoder.encode_image([frames[10]])[0])[0].confidence > 0.9
        assert 0 < ground(video, encoder.encode_text("a cat")[0])[0].confidence < 1
