import io
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Features, FeaturesError, OptionError, ground
from tests.support import random_features


def make(times=(0, 0.5, 1), *, settings=None, **metadata):
    rows = np.random.default_rng(len(times)).normal(size=(len(times), 6))
    return Features(
        features=rows / np.linalg.norm(rows, axis=1, keepdims=True),
        times_seconds=times,
        kinds=["I"] * len(times),
        metadata={"fingerprint": "a", "source": "v", "settings": {"fps": 2} | (settings or {})} | metadata,
    )


def assert_same(ours, theirs):
    for key in ("features", "times_seconds", "kinds"):
        np.testing.assert_array_equal(getattr(ours, key), getattr(theirs, key), strict=True)


def test_plain_numpy_opens_the_file_and_it_loads_as_it_was(tmp_path):
    features = make(note="naïve")
    features.save(tmp_path / "new" / "v")
    with np.load(tmp_path / "new" / "v", allow_pickle=False) as file:
        assert set(file) == {"features", "times_seconds", "kinds", "metadata"}
        assert (file["features"].dtype, file["times_seconds"].dtype) == (np.float32, np.float64)
        assert json.loads(str(file["metadata"]))["format_version"] == 1
    loaded = Features.load(tmp_path / "new" / "v")
    assert_same(loaded, features)
    assert loaded.metadata["note"] == "naïve"
    assert_same(pickle.loads(pickle.dumps(loaded)), features)


def test_a_cut_or_overwritten_file_is_refused_or_unharmed(tmp_path):
    path, features = tmp_path / "v.npz", make(np.arange(600) / 2)
    features.save(path)
    good, generator = path.read_bytes(), np.random.default_rng(0)
    headers = [at for at in range(len(good)) if good.startswith(b"\x93NUMPY", at)]
    damaged = [good[:length] for length in range(0, len(good), 701)]
    damaged.append(good.replace(b"(600, 6)", b"(600, 5)"))
    for at in [*generator.integers(0, len(good), 100), *(h + n for h in headers for n in range(0, 70, 2))]:
        damaged.append(good[:at] + generator.bytes(1) + good[at + 1 :])
    refused = 0
    for data in damaged:
        path.write_bytes(data)
        try:
            assert_same(Features.load(path), features)
        except FeaturesError as error:
            refused += str(error).startswith(f"Cannot read {path}")
    assert refused > 0.9 * len(damaged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": '{"format_version": 99}'}, "format version 99.*Upgrade"),
        ({"metadata": "[]"}, "no feature file"),
        ({"metadata": '{"format_version": 1}'}, "must hold a fingerprint"),
        ({"kinds": np.array([print] * 3, object)}, "no feature file"),
        ({"times_seconds": [0, 0, 1]}, "must rise"),
        ({"times_seconds": [0, 1]}, r"\[T, D\]"),
        ({"features": np.ones((3, 6))}, "unit length"),
        ({"features": np.full((3, 6), np.nan)}, "finite"),
    ],
)
def test_a_file_that_breaks_the_format_is_refused(tmp_path, change, message):
    make().save(tmp_path / "v.npz")
    with np.load(tmp_path / "v.npz") as file:
        arrays = dict(file)
    np.savez(tmp_path / "v.npz", **arrays | change)
    with pytest.raises(FeaturesError, match=message):
        Features.load(tmp_path / "v.npz")


def test_a_missing_file_and_metadata_that_is_not_json_are_named(tmp_path):
    with pytest.raises(FeaturesError, match=r"v\.npz: No such file"):
        Features.load(tmp_path / "v.npz")
    with pytest.raises(FeaturesError, match="not JSON"):
        make(note=print).save(tmp_path / "v.npz")
    assert list(tmp_path.iterdir()) == []


@given(rows=st.sets(st.integers(0, 60), min_size=1), cuts=st.sets(st.integers(1, 30)), order=st.randoms())
def test_parts_in_any_order_join_into_the_whole(rows, cuts, order):
    whole = make(np.array(sorted(rows)) / 2)
    pieces = np.split(np.arange(len(whole)), sorted(cut for cut in cuts if cut < len(whole)))
    parts = [
        Features(
            features=whole.features[piece],
            times_seconds=whole.times_seconds[piece],
            kinds=whole.kinds[piece],
            metadata=whole.metadata,
        )
        for piece in pieces
    ]
    order.shuffle(parts)
    joined = Features.concatenate(iter(parts))
    assert_same(joined, whole)
    assert ground(joined, whole.features[0]) == ground(whole, whole.features[0])
    assert "duration_seconds" not in whole.metadata


def test_joining_gathers_warnings_counts_and_spans():
    first = make([0], settings={"start": 0, "end": 5}, warnings=["a"], live={"dropped_frames": 2, "x": 0})
    second = make(
        [5],
        settings={"start": 5, "end": 9},
        warnings=["b", "a"],
        live={"dropped_frames": 3},
        duration_seconds=0.2,
    )
    metadata = Features.concatenate([first, second]).metadata
    assert metadata["warnings"] == ["a", "b"]
    assert metadata["live"] == {"dropped_frames": 5, "x": 0}
    assert metadata["settings"] == {"fps": 2, "start": 0, "end": 9}
    assert metadata["duration_seconds"] == pytest.approx(5.2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (make([5], fingerprint="b"), r"fingerprint differs \(a and b\)"),
        (make([5], settings={"fps": 3}), r"fps differs \(2 and 3\)"),
        (make([5], settings={"fit": "pad"}), "fit differs"),
        (make([5], source="w"), "source differs"),
        (make([5], start_utc="2026-01-01T00:00:00+00:00"), "start_utc differs"),
        (make([1, 1.5]), "overlap"),
        (make([0.25]), "overlap"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(other, message):
    with pytest.raises(FeaturesError, match=message):
        Features.concatenate([make(), other])


@pytest.mark.parametrize("parts", [[], make(), ["v.npz"], [make(), None]])
def test_concatenate_takes_only_several_features(parts):
    with pytest.raises(OptionError, match="one or more Features"):
        Features.concatenate(parts)


def test_features_take_a_name_and_pass_through_streams_that_cannot_seek():
    features = random_features(5, source_file={"path": "/srv/a.mp4"}, source="/srv/a.mp4").named("talk")
    features.save(SimpleNamespace(write=(sent := bytearray()).extend))
    assert np.load(io.BytesIO(sent))["features"].shape == (5, 24)
    loaded = Features.load(SimpleNamespace(read=lambda: bytes(sent)))
    np.testing.assert_array_equal(loaded.features, features.features)
    assert (loaded.source, "/srv" in str(loaded.metadata)) == ("talk", False)
    with pytest.raises(OptionError, match="binary"):
        features.save(io.StringIO())
    with pytest.raises(FeaturesError, match="the file object"):
        Features.load(io.BytesIO(sent[:-9]))
