import json
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from rvit_deploy import Encoder, FeaturesError, Library, OptionError, Query, search
from rvit_deploy.features import Bank, Calibration
from rvit_deploy.library import layout, vector_index
from tests import tiny
from tests.library.support import LIBRARY, indexed_keys
from tests.support import make_library, random_features, stamps


@pytest.fixture
def videos(tmp_path):
    return make_library(tmp_path / "videos", 4)


def places(query, library=LIBRARY):
    """Each video's id, with its path and whether it is missing, as the hits give them."""
    hits = Library(library).search(query, top=100)
    assert hits == Library(library).search(query, top=100, exact=True)
    return {hit.video_id: (Path(hit.video), hit.missing) for hit in hits}


def test_hits_are_those_of_a_search_of_the_videos(index, cli, flags, videos, query):
    assert index("videos").out.startswith("4 encoded, 0 skipped, 0 failed\n")
    expected = json.loads(cli("search", videos[0].parents[1], "--query", "a cat", "--json", *flags).out)
    for more in ([], ["--exact"]):
        found = json.loads(cli("search", LIBRARY, "--query", "a cat", "--format", "json", *flags, *more).out)
        assert [{key: hit[key] for key in expected[0]} for hit in found] == [
            pytest.approx(hit, abs=1e-4) for hit in expected
        ]
    assert [{"query": "a cat"} | asdict(hit) for hit in search(LIBRARY, query, top=5)] == found
    assert cli("search", LIBRARY, "--query", "a cat", "--plot", "a.png", *flags).code == 0
    assert Path("a.png").stat().st_size
    assert "alone" in cli("search", LIBRARY, "videos", "--query", "a cat", *flags).err


def test_moving_renaming_touching_and_copying_encode_nothing(index, videos, query, tmp_path):
    index("videos")
    before, features = places(query), stamps(LIBRARY / "features")
    os.utime(videos[0], (0, 0))
    assert places(query) == before
    Path("new").mkdir()
    names = ['it\'s "a" -- b.mp4', os.fsdecode(b"\xff.mp4"), "<b>.mkv", "003.mp4"]
    moved = {video: video.rename(tmp_path / "new" / name) for video, name in zip(videos, names, strict=True)}
    assert places(query) == {key: (path, True) for key, (path, _) in before.items()}
    shutil.copy("new/003.mp4", "new/copy.mp4")
    assert index("new").out == "0 encoded, 5 skipped, 0 failed\n"
    assert places(query) == {key: (moved[path], False) for key, (path, _) in before.items()}
    assert stamps(LIBRARY / "features") == features


def test_a_video_that_is_gone_or_replaced_is_marked_until_it_is_pruned(index, cli, flags, videos, query):
    index("videos")
    videos[0].unlink()
    shutil.copy(videos[3], videos[1])
    assert {path for path, missing in places(query).values() if missing} == set(videos[:2])
    assert f"{videos[0]}   (missing)" in cli("search", LIBRARY, "--query", "a", "--top", 99, *flags).out
    assert index("videos").out.endswith("2 gone, and kept until pruned\n")
    assert len(places(query)) == 4
    assert index("--prune").out == "2 pruned\n"
    assert sorted(places(query).values()) == [(path, False) for path in sorted(videos[2:])]
    assert len(stamps(LIBRARY / "features")) == len(indexed_keys()) == 2


def test_a_video_that_cannot_be_read_is_not_pruned(index, videos, monkeypatch):
    def refuse(path):
        raise PermissionError

    index(videos[0])
    monkeypatch.setattr("rvit_deploy.library.places.sample_of", refuse)
    assert (index("--prune").out[:14], len(stamps(LIBRARY / "features"))) == ("1 out of reach", 1)


def test_a_video_in_a_folder_that_cannot_be_entered_is_not_pruned(index, videos, monkeypatch):
    def refuse(path, *more, stat=os.stat, **options):
        if path in (videos[0], str(videos[0])):
            raise PermissionError
        return stat(path, *more, **options)

    index(videos[0])
    monkeypatch.setattr(os, "stat", refuse)
    monkeypatch.setattr(Path, "is_file", lambda path: os.path.isfile(path))  # noqa: PTH113 (as in Python 3.14)
    assert (index("--prune").out[:14], len(stamps(LIBRARY / "features"))) == ("1 out of reach", 1)


def test_nothing_is_pruned_while_a_named_place_cannot_be_read(index, videos, monkeypatch):
    index("videos")
    Path("videos").rename("moved")
    results, features = [index("mvoed", "--prune")], stamps(LIBRARY / "features")
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, _: Path(path).suffix != ".mp4")
        results.append(index("moved", "--prune"))
    assert len(features) == 4
    assert all(result.code and "nothing is pruned" in result.err for result in results)
    Path("moved/day0/000.mp4").unlink()
    Path("moved/link.mp4").symlink_to("day0/000.mp4")
    assert "1 out of reach" in index("moved", "--prune").out


def test_cues_tell_an_edited_videos_old_moments_from_its_new_ones(index, cli, flags, videos):
    index(videos[0])
    shutil.copy(videos[1], videos[0])
    search = ["search", LIBRARY, "--query", "a", "--top", 99, "--format", "vtt", *flags]
    assert cli(*search).out.endswith("\na\n(missing)\n")
    index(videos[0])
    cues = cli(*search).out.strip().split("\n\n")[1:]
    assert {cue.split("\n", 2)[2] for cue in cues} == {"a", "a\n(missing)"}


@pytest.mark.parametrize("damage", [b"", b"damaged", "half"])
def test_a_damaged_index_changes_no_hit_and_is_built_again(index, videos, query, damage):
    index(videos[0])
    library = Library(LIBRARY)
    before = library.search(query)
    for path in (LIBRARY / "index").iterdir():
        path.write_bytes(path.read_bytes()[:-40] if damage == "half" else damage)
    assert library.search(query) == before
    index("videos")
    assert len(indexed_keys()) == 4
    assert library.search(query, top=99) == library.search(query, top=99, exact=True)


def test_an_edit_that_keeps_the_size_and_time_is_encoded(index, videos):
    index("videos")
    status, content = videos[0].stat(), videos[0].read_bytes()
    videos[0].write_bytes(content.replace(b"VideoHandler", b"Other title!"))
    os.utime(videos[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert index("videos").out.startswith("1 encoded, 3 skipped")


def test_a_library_can_be_moved_with_its_videos_or_without(index, videos, query, tmp_path):
    index("videos")
    before = places(query)
    Path("a/b").mkdir(parents=True)
    assert places(query, LIBRARY.rename("a/b/library")) == before
    Path("a/b/library").rename(LIBRARY)
    for folder in (LIBRARY, Path("videos")):
        folder.rename("a" / folder)
    assert places(query, "a" / LIBRARY) == {
        key: (tmp_path / "a" / path.relative_to(tmp_path), False) for key, (path, _) in before.items()
    }


@pytest.mark.parametrize(
    "lost", [["index"], ["catalog.sqlite"], ["index", "catalog.sqlite", "rvit-library.json"]]
)
def test_all_else_is_built_again_from_the_features(index, videos, query, lost):
    index("videos")
    before = places(query)
    for name in lost:
        (shutil.rmtree if name == "index" else os.remove)(LIBRARY / name)
    if lost == ["index"]:
        assert places(query) == before
    assert (index().code, places(query)) == (0, before)
    assert len(indexed_keys()) == 4


def test_a_video_that_grows_while_it_is_encoded_is_not_kept(index, videos, monkeypatch):
    def growing(self, source, encode=Encoder.encode, **options):
        features = encode(self, source, **options)
        source.write_bytes(source.read_bytes() + bytes(8))
        return features

    monkeypatch.setattr(Encoder, "encode", growing)
    result = index(videos[0])
    assert (result.code, "changed while it was read" in result.err) == (1, True)
    assert not list(LIBRARY.rglob("*.npz"))


def test_the_outputs_of_encode_are_taken_over_with_their_videos(index, encode, videos, query):
    encode("--format", "parquet")
    assert index("out").out == "0 encoded, 4 imported, 0 skipped, 0 failed\n"
    assert sorted(places(query).values()) == [(path, False) for path in sorted(videos)]
    Path("videos").rename("moved")
    assert index("out", "moved").out == "0 encoded, 8 skipped, 0 failed\n"
    assert [video.playable for video in Library(LIBRARY).videos()] == [True] * 4


def test_a_cameras_segments_have_utc_times_and_last_as_long_as_their_files(index, query):
    for number in range(3):
        known = {
            "fingerprint": query.fingerprint,
            "source": "rtsp://door",
            "start_utc": "2030-01-02T03:00:00+00:00",
        }
        segment = random_features(30, seed=number, **known)
        if number == 2:
            segment.features[9:18] = query.calibration.direction
        replace(segment, times_seconds=segment.times_seconds + 60 * number).save(f"door/{number}.npz")
    assert "3 imported" in index("door").out
    (best,) = Library(LIBRARY).search(query, top=1)
    assert (best.video, best.missing, best.start_utc) == (
        "rtsp://door",
        False,
        "2030-01-02T03:02:03.000000+00:00",
    )
    assert [(video.playable, video.start_utc[11:19]) for video in Library(LIBRARY).videos()] == [
        (False, f"03:0{number}:00") for number in range(3)
    ]
    Path("door/0.npz").unlink()
    assert index("door", "--prune").out == "0 encoded, 2 skipped, 0 failed\n1 pruned\n"


def test_what_is_refused(index, cli, flags, videos, siglip_bundle, query):
    assert "holds day0" in index("videos", "-o", "videos").err
    assert "nothing to index" in index().err
    assert "is no file" in index("rtsp://door/1").err
    with pytest.raises(FeaturesError, match="no library"):
        Library("videos").search(query)
    Path("videos/bad.mp4").write_text("no video")
    random_features(3).save("videos/other.npz")
    random_features(3, fingerprint=query.fingerprint, start_utc="noon").save("videos/noon.npz")
    result = index("videos", "absent.mp4")
    assert (result.code, result.out.splitlines()[0]) == (1, "4 encoded, 0 skipped, 4 failed")
    assert "another model" in index("videos", "--bundle", siglip_bundle).err
    assert "another model" in cli("search", LIBRARY, "--query", "a", *flags, "--bundle", siglip_bundle).err
    with pytest.raises(OptionError, match="needs a Query"):
        Library(LIBRARY).search(query.vector)


def test_damaged_features_are_reported_and_the_rest_is_searched(index, cli, flags, videos, query):
    index("videos")
    damaged = next((LIBRARY / "features").glob("*.npz"))
    damaged.write_bytes(damaged.read_bytes()[:100])
    result = cli("search", LIBRARY, "--query", "a", "--top", 99, "--json", *flags)
    assert (result.code, damaged.name in result.err) == (1, True)
    assert len({hit["video_id"] for hit in json.loads(result.out)}) == 3
    assert index("videos").out.startswith("1 encoded, 3 skipped")
    damaged.unlink()
    assert index().out.startswith("1 encoded, 0 skipped")
    assert len({hit.video_id for hit in Library(LIBRARY).search(query, top=99)}) == 4


def test_a_library_inside_its_videos_folder_does_not_index_itself(index, videos, residual_bundle):
    for state in ("encoded", "skipped"):
        outcomes = Library("videos/library").index("videos", bundle=residual_bundle, backend="cpu", threads=1)
        assert [(each.state, each.output.is_file()) for each in outcomes] == [(state, True)] * 4


def test_videos_that_move_into_the_librarys_folder_are_found_there(index, videos, query):
    index("videos")
    Path("videos").rename(LIBRARY / "videos")
    assert index(LIBRARY, "--prune").out == "0 encoded, 4 skipped, 0 failed\n"
    assert [missing for _, missing in places(query).values()] == [False] * 4


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def test_the_quantised_index_agrees_with_reading_everything(index, encoder, query, monkeypatch):
    """Shots of many lengths, as drifting points. A second batch fills the first one's last shard."""
    monkeypatch.setattr("rvit_deploy.library.retrieval._LEAST_SPANS", 100)  # fewer than the library has
    random, size = np.random.default_rng(0), tiny.VISION.feature_size
    monkeypatch.setattr(vector_index, "SHARD_BYTES", 20_000)
    bank = unit(random.standard_normal((200, size)) + 0.5)
    shared = Bank.of({"texts": bank, "pictures": unit(random.standard_normal((4, size)) + 1)})
    calibrations = [Calibration.for_text(vector, shared) for vector in bank[:9]]
    for number in range(60):
        lengths = random.integers(1, 25, 40)
        rows = np.repeat(random.standard_normal((40, size)) + 1, lengths, 0)
        rows = unit(rows + 0.15 * random.standard_normal(rows.shape))
        features = random_features(len(rows), seed=number, fingerprint=encoder.fingerprint)
        replace(features, features=rows).save(f"batch{number // 30}/{number}.npz")
    assert (index("batch0").code, index("batch1").code) == (0, 0)
    assert len(list((LIBRARY / "index").iterdir())) > 3
    library, read = Library(LIBRARY), []
    whole = layout.read_pieces
    monkeypatch.setattr(layout, "read_pieces", lambda file, rows: read.append(file) or whole(file, rows=rows))
    picture = Calibration.for_picture(rows[5], 0.5)
    cases = [(bank[0], calibrations[0], {"preset": "mad"}), (bank[1], None, {}), (rows[5], picture, {})]
    cases += [(bank[2], calibrations[2], {"min_confidence": 0.999})]
    for vector, its_own, options in cases + [(bank[at], calibrations[at], {}) for at in range(3, 9)]:
        asked = Query(vector=vector, fingerprint=query.fingerprint, calibration=its_own)
        read.clear()
        found = library.search(asked, **options)
        assert len(read) < 15
        assert read or not found
        assert found == library.search(asked, exact=True, **options)


def test_a_video_that_matches_throughout_hides_no_other(index, query, monkeypatch):
    monkeypatch.setattr("rvit_deploy.library.retrieval._LEAST_SPANS", 100)  # fewer than the library has
    near = unit(query.vector + 0.02 * np.random.default_rng(0).standard_normal(len(query.vector)))
    for name, vector, rows in (("long", query.vector, 200 * 61), ("short", near, 30)):
        features = random_features(rows, fingerprint=query.fingerprint, source=name)
        features.features[:] = vector
        features.save(f"in/{name}.npz")
    index("in")
    assert {hit.video for hit in Library(LIBRARY).search(query)} == {"long", "short"}
