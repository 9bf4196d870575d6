import json
import shutil
from dataclasses import asdict, replace

import av
import pytest
from PIL import Image

from rvit_deploy import Encoder, Features, ground
from rvit_deploy.bundle import Bundle
from rvit_deploy.grounding import preset_options
from rvit_deploy.utils import SAMPLE_VIDEO


@pytest.fixture(scope="module")
def encoded(residual_bundle, tmp_path_factory):
    """The embedded clip's feature file, and the library's moments for "a cat"."""
    path = tmp_path_factory.mktemp("features") / "scenes.mp4.npz"
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        features = encoder.encode(SAMPLE_VIDEO)
        features.save(path)
        return path, ground(features, encoder.encode_text("a cat")[0], top=5)


@pytest.fixture
def search(cli, residual_bundle):
    return lambda *arguments: cli("search", *arguments, "--bundle", residual_bundle, "--backend", "cpu")


def errors(result):
    return [line for line in result.err.splitlines() if line.startswith("Error")]


def test_a_video_and_its_features_give_the_librarys_moments(search, encoded):
    path, moments = encoded
    for source in (path, path.parent, SAMPLE_VIDEO):
        result = search(source, "--query", "a cat", "--json")
        assert result.code == 0
        assert "random weights" in result.err
        assert json.loads(result.out) == [
            pytest.approx({"query": "a cat"} | asdict(m), abs=1e-5) for m in moments
        ]


def test_several_queries_are_ranked_together(search, encoded):
    rows = json.loads(search(encoded[0], "--query", "a", "--query", "b", "--top", "1", "--json").out)
    assert sorted(row["query"] for row in rows) == ["a", "b"]
    assert rows[0]["confidence"] >= rows[1]["confidence"]


def test_weak_hits_are_marked_and_min_confidence_may_leave_nothing(search, encoded, tmp_path):
    lines = search(encoded[0], "--query", "a cat").out.splitlines()[1:]
    assert ["weak" in line for line in lines] == [moment.confidence < 0.5 for moment in encoded[1]]
    result = search(encoded[0], "--query", "a cat", "--min-confidence", 1, "--plot", tmp_path / "plot.svg")
    assert (result.code, result.out) == (0, "a cat\n  nothing found\n")
    assert "Nothing found for 'a cat'" in result.err
    assert "confidence" in (tmp_path / "plot.svg").read_text()
    assert json.loads(search(encoded[0], "--query", "a cat", "--min-confidence", 1, "--json").out) == []


def test_a_frame_of_the_video_finds_itself(cli, cached_bundle, tmp_path):
    picture = tmp_path / "cup.png"
    with av.open(SAMPLE_VIDEO) as container:
        next(frame for frame in container.decode(video=0) if frame.time >= 12).to_image().save(picture)
    flags = ("--bundle", cached_bundle, "--backend", "cpu", "--fps", "0.25", "--interleave", "0", "--json")
    best = json.loads(cli("search", SAMPLE_VIDEO, "--image", picture, *flags).out)[0]
    assert best["start_seconds"] <= 12 < best["end_seconds"] < 32
    assert best["score"] > 0.9995


def test_a_video_beside_its_features_counts_once(search, encoded, tmp_path):
    shutil.copy(SAMPLE_VIDEO, tmp_path)
    shutil.copy(encoded[0], tmp_path)
    assert search(tmp_path, "--query", "a cat").out == search(encoded[0], "--query", "a cat").out


def test_the_plot_has_thumbnails_while_the_video_is_there(search, encoded, tmp_path):
    features = Features.load(encoded[0])
    replace(features, metadata=features.metadata | {"source_file": {"path": "gone.mp4"}}).save(
        tmp_path / "moved.npz"
    )
    heights = []
    for source in (encoded[0], tmp_path / "moved.npz"):
        result = search(source, "--query", r"$5 \frac 猫 $", "--plot", tmp_path / "plot.png")
        assert result.code == 0
        assert ("no thumbnails" in result.err) == (source.name == "moved.npz")
        with Image.open(tmp_path / "plot.png") as picture:
            heights.append(picture.height)
    assert heights[0] > heights[1]


def test_a_bad_file_is_reported_and_the_rest_is_searched(search, encoded, tmp_path):
    (tmp_path / "cut.npz").write_bytes(encoded[0].read_bytes()[:2000])
    result = search(tmp_path / "cut.npz", encoded[0], "--query", "a cat", "--json")
    assert (result.code, len(errors(result))) == (1, 1)
    assert len(json.loads(result.out)) == len(encoded[1])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["missing.mp4", "--query", "a"], 1, "missing.mp4: No such file"),
        (["missing.npz", "--query", "a"], 1, "missing.npz: No such file"),
        (["text.mp4", "--query", "a"], 1, "text.mp4"),
        (["other.npz", "--query", "a"], 1, "another model"),
        (["good.npz", "--image", "text.mp4"], 1, "text.mp4"),
        (["good.npz", "--query", "a", "--plot", "text.mp4/plot.png"], 1, "Cannot write"),
        (["good.npz", "--query", "a", "--plot", "plot.doc"], 2, ".png"),
        (["good.npz", "--query", " "], 2, "empty"),
        (["good.npz", "--query", "a", "--start", "3"], 2, "already encoded"),
        (["good.npz", "--query", "a", "--min-confidence", "50"], 2, "confidence cannot be"),
        (["good.npz"], 2, "--query"),
    ],
)
def test_one_clear_error(search, encoded, tmp_path, monkeypatch, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    features = Features.load(encoded[0])
    features.save("good.npz")
    replace(features, metadata=features.metadata | {"fingerprint": "v1:other"}).save("other.npz")
    (tmp_path / "text.mp4").write_text("not a video")
    result = search("--plot", "early.png", *arguments)
    (error,) = errors(result)
    assert (result.code, result.out) == (code, "")
    assert message in error
    assert sorted(file.name for file in tmp_path.iterdir()) == ["good.npz", "other.npz", "text.mp4"]


def test_the_default_bundle(cli, encoded, residual_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RVIT_BUNDLE", raising=False)
    arguments = ("search", encoded[0], "--query", "a cat", "--backend", "cpu")
    assert "engines/ has none" in cli(*arguments).err
    (tmp_path / "engines").mkdir()
    (tmp_path / "engines/one").symlink_to(residual_bundle)
    assert cli(*arguments).code == 0
    (tmp_path / "engines/two").symlink_to(residual_bundle)
    assert "several bundles" in cli(*arguments).err
    monkeypatch.setenv("RVIT_BUNDLE", "engines/two")
    assert cli(*arguments).code == 0


def test_a_preset_encodes_as_the_paper_does_unless_a_quality_is_asked_for(residual_bundle):
    manifest, paper = Bundle(residual_bundle).manifest, {"fps": 5, "fit": "crop"}
    assert manifest.preprocessing.fit == "pad"
    assert preset_options("mad", manifest, {}) == paper | {"schedule": "fixed", "keep": "center"}
    for given in ({"quality": 0.98}, {"schedule": "quality", "fps": 2, "fit": "pad"}):
        assert preset_options("mad", manifest, given) == paper | given
