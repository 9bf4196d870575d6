import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Features, FeaturesError, OptionError
from rvit_deploy.features import read_pieces, write_features
from tests.support import make_library, random_features


def test_every_format_holds_the_same_rows(encode, tmp_path):
    make_library(tmp_path / "videos", 1)
    for file_format in ("npz", "npy", "parquet"):
        assert encode("--format", file_format).code == 0
    with np.load("out/day0/000.mp4.npz") as file:
        expected = dict(file)
    np.save("plain.npy", expected["features"])
    assert Path("out/day0/000.npy").read_bytes() == Path("plain.npy").read_bytes()

    table, metadata = pq.read_table("out/day0/000.mp4.parquet"), json.loads(str(expected["metadata"]))
    assert table.schema.field("vector").type == pa.list_(pa.float32(), 24)
    assert table.to_pydict() == {
        "video": ["videos/day0/000.mp4"] * 6,
        "time_seconds": expected["times_seconds"].tolist(),
        "kind": list("IPPIPP"),
        "vector": expected["features"].tolist(),
    }
    assert table.schema.metadata[b"fingerprint"].decode() == metadata["fingerprint"]
    assert json.loads(table.schema.metadata[b"metadata"]) == metadata


def test_an_array_without_its_record_or_with_anothers_is_redone(encode, tmp_path):
    make_library(tmp_path / "videos", 3)
    encode("--format", "npy")
    Path("out/day0/.000.npy.json").unlink()
    Path("out/day1/001.npy").write_bytes(Path("out/day2/002.npy").read_bytes())
    assert "2 encoded, 1 skipped" in encode("--format", "npy").out


def test_two_videos_may_not_share_an_array(encode):
    result = encode("talk.mkv", "--format", "npy", source="talk.mp4")
    assert (result.code, Path("out").exists()) == (2, False)
    assert "would both be written to out/talk.npy" in result.err


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
@pytest.mark.parametrize(("count", "rows"), [(1, 4), (8, 4), (9, 4), (9000, 1024)])
def test_pieces_join_into_the_whole(tmp_path, suffix, count, rows):
    features, path = random_features(count), tmp_path / f"a{suffix}"
    write_features(features, path)
    pieces, whole = list(read_pieces(path, rows=rows)), Features.load(path)
    assert max(map(len, pieces)) <= rows
    assert whole.features.flags.writeable
    assert whole.metadata == pieces[-1].metadata == features.metadata
    for key in ("features", "times_seconds", "kinds"):
        np.testing.assert_array_equal(
            np.concatenate([getattr(p, key) for p in pieces]), getattr(features, key)
        )
        np.testing.assert_array_equal(getattr(whole, key), getattr(features, key))


@pytest.mark.parametrize("change", [np.asfortranarray, np.float64, lambda rows: rows.astype(">f4")])
def test_a_file_that_numpy_wrote_another_way_is_read_in_pieces(tmp_path, change):
    features = random_features(10)
    keys = vars(features) | {"features": change(features.features), "metadata": json.dumps(features.metadata)}
    np.savez_compressed(tmp_path / "a.npz", **keys)
    pieces = [piece.features for piece in read_pieces(tmp_path / "a.npz", rows=4)]
    np.testing.assert_array_equal(np.concatenate(pieces), features.features)


@pytest.mark.parametrize("times", [[0, 1, 2, 3, 3, 4, 5, 6], [0, 1, 2, 3], range(12)])
def test_faults_between_pieces_are_found(tmp_path, times):
    features = random_features(8)
    keys = vars(features) | {"times_seconds": times, "metadata": json.dumps(features.metadata)}
    np.savez(tmp_path / "a.npz", **keys)
    with pytest.raises(FeaturesError, match="Cannot read"):
        list(read_pieces(tmp_path / "a.npz", rows=4))


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_damage_is_refused_or_leaves_the_rows_right(tmp_path_factory, suffix, place, cut):
    features, path = random_features(40), tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    write_features(features, path)
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at] ^= 0x10
    path.write_bytes(content[:at] if cut else content)
    try:
        pieces = list(read_pieces(path, rows=16))
    except FeaturesError:
        return
    np.testing.assert_array_equal(np.concatenate([piece.features for piece in pieces]), features.features)


def test_a_parquet_file_of_something_else_is_refused(tmp_path):
    pq.write_table(pa.table({"price": [1]}), tmp_path / "a.parquet")
    with pytest.raises(FeaturesError, match="no feature file"):
        Features.load(tmp_path / "a.parquet")


@pytest.mark.parametrize("name", ["a.parquet", "a.PARQUET"])
def test_save_writes_parquet_under_its_suffix(tmp_path, name):
    features = random_features(5)
    features.save(tmp_path / name)
    assert pq.read_table(tmp_path / name)["vector"].to_pylist() == features.features.tolist()
    assert Features.load(tmp_path / name).metadata == features.metadata


@pytest.mark.parametrize(("name", "remedy"), [("a.npy", "np.save"), ("a.MP4", r"a\.MP4\.npz")])
def test_save_refuses_a_name_that_promises_something_else(tmp_path, name, remedy):
    (tmp_path / name).write_text("old")
    with pytest.raises(OptionError, match=remedy):
        random_features(5).save(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_load_says_what_a_plain_array_lacks(tmp_path):
    write_features(random_features(5), tmp_path / "a.npy")
    with pytest.raises(FeaturesError, match="no times or fingerprint"):
        Features.load(tmp_path / "a.npy")
