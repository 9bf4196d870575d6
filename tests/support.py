"""A small library of videos, and ways to look at a folder of features."""

import time

import numpy as np

from rvit_deploy import Features
from tests.video import clips

MAX_WAIT_SECONDS = 240


def make_library(folder, count, *, bad=()):
    """Videos that all differ, in three subfolders. Those whose number is in `bad` are no videos."""
    paths = [folder / f"day{number % 3}" / f"{number:03}.mp4" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number in bad:
            path.write_bytes(b"no video" * (number % 2))
        else:
            picture = clips.texture(64, 48, seed=number)
            clips.write(path, [np.roll(picture, step, axis=1) for step in range(6 + number % 4)], rate=3)
    return paths


def stamps(folder, pattern="*"):
    """What tells each visible file from a rewritten one."""
    files = (path for path in folder.rglob(pattern) if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def assert_same_results(folder, expected):
    names = sorted(path.relative_to(expected) for path in expected.rglob("*"))
    assert sorted(path.relative_to(folder) for path in folder.rglob("*")) == names
    for name in stamps(expected):
        ours, theirs = Features.load(folder / name), Features.load(expected / name)
        np.testing.assert_allclose(ours.features, theirs.features, atol=1e-5)
        np.testing.assert_array_equal(ours.times_seconds, theirs.times_seconds)
        np.testing.assert_array_equal(ours.kinds, theirs.kinds)
        assert ours.metadata == theirs.metadata


def wait_for(condition, process):
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not (result := condition()):
        assert process.poll() is None, "the run ended first"
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def random_features(rows, *, seed=0, size=24, fps=3, **metadata):
    vectors = np.random.default_rng(seed).standard_normal((rows, size), np.float32)
    known = {"format_version": 1, "fingerprint": "v1:test", "source": f"{seed}.mp4", "settings": {"fps": fps}}
    return Features(
        features=vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
        times_seconds=np.arange(rows) / fps,
        kinds=np.resize(["I", "P", "P"], rows),
        metadata=known | metadata,
    )
