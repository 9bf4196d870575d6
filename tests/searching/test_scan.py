import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Query, ground, search
from rvit_deploy.features import read_pieces, write_features
from rvit_deploy.grounding import answer as answer_all
from rvit_deploy.grounding import compare_pieces
from rvit_deploy.plots.moments import _best_videos
from tests.support import make_library, random_features, wait_for

pytestmark = pytest.mark.slow

QUERIES = [Query(vector=vector, fingerprint="v1:test") for vector in random_features(2, seed=99).features]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@given(
    lengths=st.lists(st.sampled_from([1, 10, 40, 200, 1900]), min_size=1, max_size=9),
    top=st.sampled_from([1, 3, 20, None]),
    preset=st.sampled_from([None, "charades", "mad"]),
)
def test_keeping_only_the_best_changes_neither_the_moments_nor_the_plot(lengths, top, preset):
    # Seeds repeat, so that scores tie.
    videos = [random_features(rows, seed=at % 4, source=f"video {at}") for at, rows in enumerate(lengths)]
    compared = (compare_pieces([video], QUERIES) for video in videos)
    answers = answer_all(compared, QUERIES, preset=preset, top=top, curves=True)
    best = {}
    for query, answer in zip(QUERIES, answers, strict=True):
        every = [moment for video in videos for moment in ground(video, query, preset=preset)]
        assert answer.moments == sorted(every, key=lambda moment: -moment.score)[:top]
        for moment in answer.moments:
            best[moment.video] = max(best.get(moment.video, -1), moment.score)
    plotted = [answers[0].videos[place].similarity.video for place in _best_videos(answers)]
    assert [best[video] for video in plotted] == sorted(best.values(), reverse=True)[:4]


def test_memory_does_not_grow_with_the_number_of_videos():
    def peak(count):
        videos = (random_features(600, seed=seed) for seed in range(count))
        return peak_bytes(lambda: search(videos, QUERIES[0], top=5))

    assert peak(200) < 1.5 * peak(10)


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
@pytest.mark.parametrize("metadata", [{}, {"duration_seconds": 19999.9}])
def test_a_long_file_is_never_held_whole(tmp_path, suffix, metadata):
    features, path, found = random_features(60_000, **metadata), tmp_path / f"long{suffix}", []
    write_features(features, path)
    assert (
        peak_bytes(lambda: found.extend(compare_pieces(read_pieces(path), QUERIES))) < path.stat().st_size / 3
    )
    for query, similarity in zip(QUERIES, found, strict=True):
        np.testing.assert_allclose(similarity.cosines, features.features @ query.vector, atol=1e-6)
        steps = 1 - (features.features[1:] * features.features[:-1]).sum(1)
        np.testing.assert_allclose(similarity.steps[1:], steps, atol=1e-6)
        np.testing.assert_array_equal(similarity.times_seconds, features.times_seconds)
        assert similarity.end_seconds == features.end_seconds


def test_a_video_in_two_formats_counts_once(cli, encode, residual_bundle, tmp_path):
    def found(*sources):
        flags = ("--bundle", residual_bundle, "--backend", "cpu", "--threads", 1, "--top", 99, "--json")
        rows = json.loads(cli("search", *sources, "--query", "a cat", *flags).out)
        return sorted((row["video"], row["start_seconds"], row["end_seconds"]) for row in rows)

    make_library(tmp_path / "videos", 3)
    for file_format in ("npz", "parquet", "npy"):
        encode("--bundle", residual_bundle, "--format", file_format, "-o", f"out/{file_format}")
    expected = found("out/npz")
    assert len({video for video, *_ in expected}) == 3
    assert found("out/parquet") == found("out", "out/../out/npz", "videos") == expected
    encode("--bundle", residual_bundle, "--format", "parquet", "-o", "out/later", "--start", 1)
    assert found("out") == sorted(expected + found("out/later"))


def test_a_plain_array_is_refused(cli, residual_bundle):
    result = cli("search", "talk.npy", "--query", "a", "--bundle", residual_bundle, "--backend", "cpu")
    assert result.code == 1
    assert "no times or fingerprint" in result.err


def test_the_benchmark_runs_and_leaves_nothing(residual_bundle, tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/search_scale.py"
    command = [sys.executable, script, "--bundle", residual_bundle, "--hours", "1", "--scratch", tmp_path]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert output.splitlines()[-1].startswith("| 1 | 2 | ")
    assert not list(tmp_path.iterdir())
    with subprocess.Popen([*command, "--hours", "1,200"], stdout=subprocess.DEVNULL) as run:
        wait_for(lambda: any(tmp_path.glob("*/*.npz")), run)
        run.terminate()
    assert not list(tmp_path.iterdir())
