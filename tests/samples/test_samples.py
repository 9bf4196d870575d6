"""What any release wrote must open whole in this one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rvit_deploy import Encoder, Features, Library
from rvit_deploy.bundle import manifest
from rvit_deploy.features import formats as features
from rvit_deploy.library import layout
from tests.library.support import holders
from tests.support import stamps

HERE = Path(__file__).parent


def test_every_format_version_has_its_samples():
    for version in range(1, manifest.FORMAT_VERSION + 1):
        assert len(list(HERE.glob(f"bundle-v{version}-*.zip"))) >= 2
    for version in range(1, layout.FORMAT_VERSION + 1):
        assert (HERE / f"library-v{version}.zip").exists()
    for version in range(1, features.FORMAT_VERSION + 1):
        assert {path.suffix for path in HERE.glob(f"features-v{version}.*")} == {".npz", ".parquet"}


@pytest.mark.parametrize("sample", sorted(HERE.glob("bundle-*.zip")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("int8", 2e-2)])
def test_a_bundle_gives_what_it_gave(sample, precision, tolerance, tmp_path):
    shutil.unpack_archive(sample, tmp_path)
    with (
        Encoder(tmp_path / "bundle", backend="cpu", precision=precision) as encoder,
        np.load(tmp_path / "expected.npz") as expected,
    ):
        encoded = encoder.encode_frames(expected["frames"], keep="change")
        np.testing.assert_allclose(encoded.features, expected[precision], atol=tolerance)
        np.testing.assert_allclose(
            encoder.encode_text(str(expected["text"]))[0], expected["query"], atol=tolerance
        )


@pytest.mark.parametrize("sample", sorted(HERE.glob("features-*")), ids=lambda path: path.name)
def test_a_feature_file_opens_whole(sample):
    loaded = Features.load(sample)
    np.testing.assert_allclose(loaded.features, [[1, 0], [0.6, 0.8], [0, 1]])
    assert (loaded.times_seconds.tolist(), loaded.kinds.tolist()) == ([0, 0.5, 1], list("IPS"))
    assert (loaded.fingerprint, loaded.source, loaded.fps, loaded.end_seconds) == (
        "v1:sample",
        "talk.mp4",
        2,
        1.25,
    )


@pytest.mark.parametrize("sample", sorted(HERE.glob("library-*.zip")), ids=lambda path: path.stem)
def test_a_library_opens_whole_and_its_videos_are_not_encoded_again(sample, tmp_path):
    """Each of its videos is named after the schedule that encoded it."""
    shutil.unpack_archive(HERE / "bundle-v2-siglip.zip", tmp_path)
    shutil.unpack_archive(sample, tmp_path)
    library, videos = Library(tmp_path / "library"), sorted(tmp_path.glob("*.mp4"))
    assert [(each.video, each.missing) for each in library.videos()] == [
        (str(path), False) for path in videos
    ]
    with Encoder(tmp_path / "bundle", backend="cpu") as encoder:
        query = encoder.encode_text("a cat")[0]
    assert library.search(query, top=3) == library.search(query, top=3, exact=True) != []
    for video in videos:
        (outcome,) = library.index(video, bundle=tmp_path / "bundle", backend="cpu", schedule=video.stem)
        assert outcome.state != "encoded"
    (other,) = library.index(
        videos[0], bundle=tmp_path / "bundle", backend="cpu", schedule="adaptive", quality=1
    )
    assert (other.state, other.reason) == ("skipped", "it was made with another quality")


@pytest.mark.parametrize("sample", sorted(HERE.glob("library-*.zip")), ids=lambda path: path.stem)
def test_a_library_is_migrated_by_its_first_change_and_not_by_reading(sample, tmp_path):
    shutil.unpack_archive(HERE / "bundle-v2-siglip.zip", tmp_path)
    shutil.unpack_archive(sample, tmp_path)
    library, untouched = Library(tmp_path / "library"), stamps(tmp_path / "library")
    with Encoder(tmp_path / "bundle", backend="cpu") as encoder:
        query = encoder.encode_text("a cat")[0]
        hits, videos = library.search(query, top=99), library.videos(after="2020-01-01")
        assert (len(videos), stamps(tmp_path / "library")) == (3, untouched)
        assert library.remove(library.add(videos[0].video, video_id="new", encoder=encoder)) == ["new"]
    assert layout.check_marker(tmp_path / "library")["format_version"] == layout.FORMAT_VERSION
    assert [path.suffix for path in (tmp_path / "library/index").rglob("*")] == [".npy"]
    for opened in (library, Library(tmp_path / "library")):
        assert (opened.search(query, top=99), opened.videos()) == (hits, videos)
    assert library.remove(videos[0].video_id) == [videos[0].video_id]
    assert (library.videos(), holders(tmp_path / "library", "adaptive.mp4")) == (videos[1:], [])


@pytest.mark.parametrize("lost", ["adaptive.mp4", "fixed.mp4", "quality.mp4"])
def test_the_damaged_features_of_format_1_are_made_again_with_their_recipe(lost, tmp_path):
    shutil.unpack_archive(HERE / "bundle-v2-siglip.zip", tmp_path)
    shutil.unpack_archive(HERE / "library-v1.zip", tmp_path)
    library = Library(tmp_path / "library")
    (video,) = (each for each in library.videos() if each.name == lost)
    library.remove([])
    (tmp_path / f"library/features/{video.video_id}.npz").write_bytes(b"damaged")
    (outcome,) = library.index(bundle=tmp_path / "bundle", backend="cpu")
    assert Features.load(outcome.output).metadata["settings"]["schedule"] == Path(lost).stem


def test_a_library_of_format_2_keeps_its_ids_tags_and_times(tmp_path):
    shutil.unpack_archive(HERE / "library-v2.zip", tmp_path)
    (video,) = Library(tmp_path / "library").videos(tags={"tenant": "é"}, before="2022-01-01")
    assert (video.video_id, video.recorded_utc[:10]) == ("a/b", "2021-02-03")


def test_a_bundle_of_format_1_has_the_quality_schedule(tmp_path):
    shutil.unpack_archive(HERE / "bundle-v1-cached.zip", tmp_path)
    with (
        Encoder(tmp_path / "bundle", backend="cpu") as encoder,
        np.load(tmp_path / "expected.npz") as expected,
    ):
        still = encoder.encode_frames([expected["frames"][0]] * 9, schedule="adaptive")
        np.testing.assert_allclose(still.features, expected["fp32"][[0] * 9], atol=1e-5)
    assert still.metadata["cost"] < 0.5
