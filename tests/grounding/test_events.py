"""The event rule, on rows whose match to the query is set exactly."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Features, Query
from rvit_deploy.features import Bank, Calibration
from rvit_deploy.grounding import Detector, Rule

# Frames lie in a plane. A text's match is 10 times their first coordinate.
FIRST = np.float32([1, 0, 0, 0])
NONE = np.zeros((0, 4), np.float32)
BANK = Bank(
    texts=NONE, styles=NONE, word_styles=NONE, axes=NONE, variance=1, breadth=1, blanks=NONE, pictures=NONE
)
MATCH = Calibration(direction=2.5 * FIRST, offset=0, line=0, unrelated_distance=0.5, bank=BANK)
WORD = Query(vector=FIRST, fingerprint="one", calibration=MATCH)
SENTENCE = replace(WORD, calibration=replace(MATCH, wordiness=1))
PICTURE = replace(WORD, calibration=Calibration.for_picture(FIRST, 0.5))


def rows(cosines, times, fps):
    return Features(
        features=np.stack([cosines, np.sqrt(1 - cosines**2), 0 * cosines, 0 * cosines], 1),
        times_seconds=times,
        kinds=["I"] * len(times),
        metadata={"fingerprint": "one", "settings": {"fps": fps}},
    )


def detect(*spans, fps=3, noise=0, piece=1000, query=SENTENCE, **rule):
    """Each span is (seconds, match), or (seconds, None) for a gap. A picture's match is its cosine."""
    matches = np.concatenate([np.full(round(seconds * fps), match, float) for seconds, match in spans])
    matches += noise * np.random.default_rng(0).normal(size=len(matches))
    times = np.flatnonzero(~np.isnan(matches)) / fps
    matches = matches[~np.isnan(matches)]
    cosines = matches if query is PICTURE else matches / 10
    detector = Detector([query], Rule(**{"min_confidence": 0.5, "min_seconds": 1, "max_seconds": 600} | rule))
    found = []
    for at in range(0, len(times), piece):
        part = slice(at, at + piece)
        found += detector.add(rows(cosines[part], times[part], fps), times[part].tolist())
    return found + detector.end_all("stopped")


def spans(*arguments, **keywords):
    ends = detect(*arguments, **keywords)[1::2]
    return [(round(each.start_seconds, 2), round(each.end_seconds, 2), each.reason) for each in ends]


@pytest.mark.parametrize("fps", [1, 3, 10])
def test_each_occurrence_gives_one_event_at_any_rate(fps):
    found = spans((12, 0), (3, 4), (12, 0), (40, 4), (12, 0), fps=fps, noise=0.2)
    assert found == [(12, 15, "gone"), (27, 67, "gone")]


def test_a_wavering_match_and_a_short_break_stay_one_event():
    assert spans((12, 0), (2, 4), (60, 0.9), (2, 0), (2, 4), (9, 0), noise=0.1) == [(12, 78, "gone")]
    assert spans((12, 0), (60, 0.9)) == []


def test_a_flash_is_no_event_and_the_least_duration_can_be_set():
    assert spans((12, 0), (1 / 3, 9), (12, 0)) == []
    assert spans((12, 0), (1 / 3, 4), (12, 0), min_seconds=0) == [(12, 12.33, "gone")]
    assert spans((12, 0), (99, 4), (12, 0), (100, 4), (5, 0), min_seconds=100) == [(123, 223, "gone")]


def test_a_long_least_duration_survives_a_passer_by():
    assert spans((12, 0), (6, 4), (2, 0), (6, 4), (5, 0), min_seconds=10) == [(12, 26, "gone")]


@pytest.mark.parametrize("min_confidence", [0.2, 0.5])
def test_a_query_that_half_matches_the_empty_scene_fires_only_on_a_rise(min_confidence):
    found = spans((600, 1.7), (3, 4), (600, 1.7), noise=0.08, min_confidence=min_confidence)
    assert found == [(600, pytest.approx(603, abs=1), "gone")]


def test_an_open_event_never_becomes_the_background_before_its_limit():
    assert spans((5, 1), (590, 4), (9, 1), (3, 4), (9, 1)) == [(5, 595, "gone"), (604, 607, "gone")]


def test_a_lasting_change_gives_one_event_and_the_query_can_fire_again_after_it():
    found = spans((12, 0), (2000, 5), (40, 0), (3, 5), (9, 0), noise=0.2)
    assert found == [(12, 612, "max_seconds"), (2052, 2055, "gone")]


def test_only_a_strong_sentence_fires_before_there_is_a_background():
    assert spans((20, 5), (9, 0)) == [(0, 20, "gone")]
    assert spans((20, 2), (9, 0)) == []
    assert spans((20, 0.95), (9, 0.5), query=PICTURE) == []


def test_a_word_needs_less_than_a_sentence_unless_the_sentences_subject_is_in_view():
    scene = (12, -1), (3, 0.9), (12, -1)
    with_subject = replace(SENTENCE, calibration=replace(SENTENCE.calibration, subject=MATCH))
    assert spans(*scene, query=WORD) == spans(*scene, query=with_subject) == [(12, 15, "gone")]
    assert spans(*scene) == []


def test_a_word_that_is_in_view_from_the_start_fires_if_something_moves():
    def ends(sway):
        angles = sway * np.cos(np.arange(60))
        moving = np.stack([np.full(60, 0.07), np.cos(angles), np.sin(angles), 0 * angles], 1)
        detector = Detector([WORD], Rule(0.5, 1, 600))
        part = replace(rows(np.zeros(60), np.arange(60) / 3, 3), features=moving)
        return (detector.add(part) + detector.end_all("stopped"))[1::2]

    assert [each.start_seconds < 2 and each.end_seconds > 19 for each in ends(0.5)] == [True]
    assert ends(0.01) == []


def test_a_picture_from_the_same_camera_is_judged_against_the_empty_scene():
    assert spans((30, 0.9), (3, 0.98), (30, 0.9), noise=0.004, query=PICTURE) == [(30, 33, "gone")]
    assert spans((60, 0.99), noise=0.002, query=PICTURE) == []


def test_a_long_gap_ends_an_event_and_a_short_one_does_not():
    assert spans((12, 0), (2, 4), (4, None), (2, 4), (5, 0)) == [(12, 20, "gone")]
    assert spans((12, 0), (2, 3), (30, None), (2, 3)) == [(12, 14, "outage"), (44, 46, "stopped")]


def test_the_best_frame_and_the_confidence_are_the_highest_so_far():
    start, end = detect((12, 0), (1, 3), (2, 3.5), (1 / 3, 6), (2, 3), (5, 0))
    assert (start.frame, end.frame) == (pytest.approx(12.33, abs=0.4), 15)
    assert 0.5 < start.confidence < end.confidence < 1
    assert spans((12, 0), (3, 3), (5, 0), min_confidence=0.99) == []


@given(
    scenes=st.lists(st.tuples(st.integers(1, 15), st.none() | st.floats(-3, 8)), max_size=12),
    piece=st.integers(1, 40),
    min_confidence=st.floats(0, 1),
    min_seconds=st.integers(0, 4),
    max_seconds=st.integers(4, 30),
)
def test_events_pair_up_keep_to_the_rule_and_ignore_how_rows_are_divided(scenes, piece, **rule):
    found = detect((1, 0), *scenes, noise=0.5, **rule)
    starts, ends = found[::2], found[1::2]
    for start, end in zip(starts, ends, strict=True):
        assert (start.end_seconds, start.reason, start.start_seconds) == (None, None, end.start_seconds)
        assert end.end_seconds - end.start_seconds >= max(rule["min_seconds"], 1 / 3) - 1e-6
        assert end.start_seconds <= end.frame < end.end_seconds
        assert end.confidence >= start.confidence >= rule["min_confidence"]
    assert all(one.end_seconds <= other.start_seconds + 1e-6 for one, other in pairwise(ends))
    assert spans((1, 0), *scenes, noise=0.5, piece=piece, **rule) == spans((1, 0), *scenes, noise=0.5, **rule)
