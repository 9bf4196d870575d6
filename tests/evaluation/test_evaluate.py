import json
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Encoder, Features, ground
from rvit_deploy.features import write_features
from rvit_deploy.grounding import recall, temporal_iou

TENTHS = st.tuples(st.integers(0, 30), st.integers(1, 20)).map(lambda pair: (pair[0], sum(pair)))


@given(
    st.lists(
        st.tuples(st.lists(TENTHS, max_size=7), st.lists(TENTHS, min_size=1, max_size=3)),
        min_size=1,
        max_size=3,
    )
)
def test_recall_equals_exact_counting_of_tenths_of_a_second(cases):
    def best(found, true):
        pairs = [(set(range(*a)), set(range(*b))) for a in found for b in true]
        return max((Fraction(len(a & b), len(a | b)) for a, b in pairs), default=0)

    ranked, truths = (
        [[(a / 10, b / 10) for a, b in spans] for spans in side] for side in zip(*cases, strict=True)
    )
    scores = recall(ranked, truths)
    for rank in (1, 5):
        for level in ("0.1", "0.3", "0.5", "0.7"):
            hits = [best(found[:rank], true) >= Fraction(level) for found, true in cases]
            assert scores.at[rank][float(level)] == pytest.approx(100 * np.mean(hits))
    assert scores.mean_iou == pytest.approx(100 * np.mean([float(best(a[:1], b)) for a, b in cases]))


def test_an_iou_on_the_threshold_is_a_hit_and_a_reversed_window_is_none():
    assert temporal_iou((0.1, 0.3), (0.1, 0.5)) < 0.5
    assert recall([[(0.1, 0.3)], [(1, 9)]], [[(0.1, 0.5)], [(9, 1)]]).at[1][0.5] == 50


def test_predictions_are_scored(cli, write):
    truths = [[[0, 10], [20, 30]], [[0, 10]], [[0, 10]], [[0, 10]]]
    found = [[[20, 26, 0.9]], [[50, 60, 0.9], [0, 10, 0.2]], []]
    rows = [{"qid": n, "vid": f"v{n}", "query": "x", "relevant_windows": w} for n, w in enumerate(truths)]
    annotations = write("\n".join(map(json.dumps, rows)))
    predictions = write(
        json.dumps([{"qid": n, "pred_relevant_windows": w} for n, w in enumerate(found)]), "p"
    )
    result = cli("evaluate", "--annotations", annotations, "--predictions", predictions, "--json")
    assert result.code == 0
    assert "1 of the 4 queries, which count as misses. Their videos: v3." in result.err
    assert json.loads(result.out) == {
        "R@1": {"0.1": 25, "0.3": 25, "0.5": 25, "0.7": 0},
        "R@5": {"0.1": 50, "0.3": 50, "0.5": 50, "0.7": 25},
        "mIoU": 15,
        "format": "QVHighlights",
        "preset": None,
        "queries": 4,
        "videos": 4,
        "missing_queries": 1,
        "missing_videos": ["v3"],
    }
    table = cli("evaluate", "--annotations", annotations, "--predictions", predictions).out
    assert table.splitlines()[3].split() == ["R@5", "50.00", "50.00", "50.00", "25.00"]


@pytest.mark.parametrize(
    "flags", [(), ("--predictions", "p", "--features", "f"), ("--predictions", "p", "--preset", "mad")]
)
def test_a_wrong_call_exits_with_2(cli, flags):
    assert cli("evaluate", "--annotations", "a", *flags).code == 2


@pytest.fixture
def scenes(residual_bundle, tmp_path):
    """Made-up features at 3 a second: 20 s of "a cat", then 20 s of "a dog", then 20 s of "rain"."""
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        queries = encoder.encode_text(["a cat", "a dog", "rain"])
    # Each scene is at right angles to the other two sentences.
    rows = np.linalg.pinv(np.stack([query.vector for query in queries])).T
    features = Features(
        features=np.repeat(rows / np.linalg.norm(rows, axis=1, keepdims=True), 60, axis=0),
        times_seconds=np.arange(180) / 3,
        kinds=["I"] * 180,
        metadata={"fingerprint": queries[0].fingerprint, "settings": {"fps": 3}},
    )
    (tmp_path / "features/test").mkdir(parents=True)
    features.save(tmp_path / "features/test/AB1.mp4.npz")
    return features, queries


@pytest.fixture
def evaluate(cli, write, residual_bundle, tmp_path):
    def call(text, *flags, bundle=residual_bundle):
        files = ("--annotations", write(text), "--features", tmp_path / "features", "--bundle", bundle)
        return cli("evaluate", *files, "--backend", "cpu", "--threads", 1, "--json", *flags)

    return call


def test_features_are_grounded_and_a_missing_video_is_a_miss(scenes, evaluate):
    result = evaluate("AB1 0 20##a cat\nGONE 0 20##a cat\nAB1 20 40##a dog\nAB1 0 20##rain\n")
    scores = json.loads(result.out)
    assert (result.code, scores["R@1"]["0.7"], scores["missing_videos"]) == (0, 50, ["GONE"])
    assert "GONE" in result.err
    assert "mix" not in result.err


def test_parquet_is_read_and_unlike_settings_are_reported(scenes, evaluate, tmp_path):
    scenes[0].metadata.update(format_version=1, settings={"fps": 3.0, "interleave": 0})
    write_features(scenes[0], tmp_path / "features/CD2.mp4.parquet")
    scenes[0].metadata["settings"] = {"fps": 3, "interleave": 2, "end": 60}
    scenes[0].save(tmp_path / "features/test/AB1.mp4.npz")
    result = evaluate("CD2 20 40##a dog\nAB1 0 20##a cat\n")
    assert (result.code, json.loads(result.out)["R@1"]["0.7"]) == (0, 100)
    assert result.err.count("mix settings") == result.err.count("mix settings: interleave is 2 in") == 1
    assert "AB1.mp4.npz is only part of its video" in result.err


@pytest.mark.parametrize(("flags", "preset"), [((), "activitynet"), (("--preset", "mad"), "mad")])
def test_the_preset_follows_the_format_unless_named(scenes, evaluate, flags, preset):
    features, queries = scenes
    moment = ground(features, queries[1], preset=preset)[0]
    windows = [[moment.start_seconds, moment.end_seconds]] * 2
    result = evaluate(json.dumps({"v_AB1": {"sentences": ["a dog"] * 2, "timestamps": windows}}), *flags)
    assert json.loads(result.out)["mIoU"] == 100
    assert result.err.count(f"The {preset} preset is for") == 1


def test_the_default_rule_across_videos_and_absence(scenes, evaluate, tmp_path):
    features, queries = scenes
    # The default rule reads each query's calibrated direction, and not its vector.
    directions = np.stack([query.calibration.direction for query in queries])
    rows = (2 * np.eye(3) - 1) @ np.linalg.pinv(directions).T  # for its own query, and against the others
    features = replace(
        features, features=np.repeat(rows / np.linalg.norm(rows, axis=1, keepdims=True), 60, 0)
    )
    features.save(tmp_path / "features/test/AB1.mp4.npz")
    dog = replace(features, features=np.tile(features.features[60], (180, 1)))
    dog.save(tmp_path / "features/AA0.mp4.npz")
    # The dog of AB1 loses to the equal one of AA0, which comes first, and rain is not where it is said to be.
    text = "AB1 0 20##a cat\nAB1 20 40##a dog\nAA0 0 60##a dog\nAA0 0 60##rain\n"
    alone = json.loads(evaluate(text, "--preset", "default").out)
    assert (alone["R@1"]["0.7"], alone["preset"]) == (100, "default")
    level = min(ground(features, query)[0].confidence for query in queries) * 0.999
    scores = json.loads(
        evaluate(text, "--preset", "default", "--across-videos", "--min-confidence", level).out
    )
    assert (scores["R@1"]["0.7"], scores["R@5"]["0.7"], scores["middle_in_window"]) == (50, 100, 50)
    (row,) = (row for row in scores["confidence"] if row["min_confidence"] == level)
    assert row == {
        "min_confidence": level,
        "found_in_own_video": 75,
        "found_in_other_video": 75,
        "false_hits_an_hour": 45,
        "top_hit_right": 50,
    }


def test_an_unreadable_feature_file_is_a_miss_and_a_failure(scenes, evaluate, tmp_path):
    (tmp_path / "features/CD2.mp4.npz").write_bytes(b"cut short")
    result = evaluate("CD2 0 20##a cat\nAB1 0 20##a cat\n")
    assert (result.code, json.loads(result.out)["R@1"]["0.5"]) == (1, 50)
    assert "CD2.mp4.npz" in result.err
    assert evaluate("GONE 0 20##a cat\n").code == 1


def test_another_models_features_are_refused(scenes, evaluate, tmp_path):
    scenes[0].metadata["fingerprint"] = "other"
    scenes[0].save(tmp_path / "features/test/AB1.mp4.npz")
    result = evaluate("AB1 0 20##a cat\n")
    assert (result.code, result.out) == (1, "")
    assert "another model" in result.err


def test_a_bundle_must_know_the_words(scenes, evaluate, cached_bundle, colour_bundle):
    text = "AB1 0 20##red\nAB1 0 20##a cat\n"
    assert "cannot read words" in evaluate(text, bundle=cached_bundle).err
    assert "line 2: 'a cat' is not one of" in evaluate(text, bundle=colour_bundle).err


def test_a_folder_without_features_says_how_to_make_them(evaluate, tmp_path):
    assert "is not a folder" in evaluate("AB1 0 20##a cat\n").err
    (tmp_path / "features").mkdir()
    assert "holds no .npz or .parquet feature file. Make it with" in evaluate("AB1 0 20##a cat\n").err
