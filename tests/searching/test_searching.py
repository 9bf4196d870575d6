"""`search` on a library that has been lived in."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rvit_deploy import Features
from tests.support import make_library


@pytest.fixture
def flags(residual_bundle):
    return ["--bundle", str(residual_bundle), "--backend", "cpu", "--threads", "1"]


@pytest.fixture
def search(cli, flags):
    return lambda *sources: cli("search", *sources, "--query", "a cat", "--top", 99, "--json", *flags)


@pytest.fixture
def videos(encode, tmp_path):
    paths = make_library(tmp_path / "videos", 3)
    encode()
    return paths


def names(result):
    return {row["video"] for row in json.loads(result.out)}


def test_a_video_counts_once_through_links_copies_and_other_rates(search, encode, videos):
    expected = search("out").out
    Path("videos/latest").symlink_to("day2")
    encode()
    Path("out/link").symlink_to("day0")
    shutil.copytree("out/day1", "out/kept")
    encode("-o", "out/slow", "--fps", 1, source="videos/day0")
    result = search("out")
    assert (result.code, result.out) == (0, expected)
    assert "Passed over 4 files whose video had been searched, such as out/kept/001.mp4.npz" in result.err


def test_another_view_of_a_video_is_searched_too(search, encode, videos):
    encode("-o", "out/cropped", "--fit", "crop", "--format", "parquet")
    counts = [
        len(json.loads(search(*each).out)) for each in (["out/cropped"], Path("out").glob("day*"), ["out"])
    ]
    assert counts[0] + counts[1] == counts[2]


@pytest.mark.parametrize("source", ["<frames>", "<stdin>", ""])
def test_features_without_a_videos_name_go_by_their_file(search, videos, source):
    features = Features.load("out/day0/000.mp4.npz")
    for name in ("a", "b"):
        metadata = features.metadata | {"source": source, "source_file": None}
        replace(features, metadata=metadata).save(f"host/{name}.npz")
    Path("host/c.npz").symlink_to("a.npz")
    assert names(search("host")) == {"host/a.npz", "host/b.npz"}


def test_features_of_a_video_that_has_changed_are_warned_of(search, videos):
    videos[0].unlink()  # features are often searched far from their videos
    assert "changed" not in search("out").err
    shutil.copy(videos[2], videos[1])
    result = search("out")
    assert (result.code, len(names(result))) == (0, 3)
    assert "The videos of 1 feature files, such as out/day1/001.mp4.npz, have changed" in result.err


def test_features_that_stand_for_another_video_beside_them_are_warned_of(search, videos):
    os.renames("out/day0", "copy")
    shutil.copy(videos[0], "copy")
    assert "changed" not in search("copy").err
    shutil.copy(videos[1], "copy/000.mp4")
    assert "such as copy/000.mp4.npz, have changed" in search("copy").err


def test_the_file_of_another_model_is_named(search, videos):
    features = Features.load("out/day0/000.mp4.npz")
    replace(features, metadata=features.metadata | {"fingerprint": "v1:other"}).save("out/old/a.npz")
    result = search("out")
    assert (result.code, result.out) == (1, "")
    assert "Error: out/old/a.npz: " in result.err


@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "a.npy"])
def test_features_at_a_url_are_refused_without_its_secrets(search, name):
    result = search(f"http://me:hunter2@127.0.0.1:1/{name}?token=hunter2")
    assert result.code == 1
    assert "hunter2" not in result.err
    assert "Download" in result.err
