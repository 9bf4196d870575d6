"""The commands' work, done through `import rvit_deploy` alone."""

import json
import pickle
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import rvit_deploy
from rvit_deploy import Encoder, Features, FeaturesError, OptionError, encode_folder, search
from tests.model import originals
from tests.support import make_library

ROOT = Path(__file__).parents[1]
SCRIPT = """
import json, sys
import rvit_deploy

assert "torch" not in sys.modules
bundle = rvit_deploy.export_bundle(sys.argv[1], "bundle", precision="fp32", random_weights=True, threads=1)
model = {"bundle": bundle, "backend": "cpu", "threads": 1}
runs = [rvit_deploy.encode_folder("videos", "features", interleave=1, **model) for _ in range(2)]
report = rvit_deploy.verify("videos/day0", query="a cat", interleave=0, min_cosine=0.999, **model)
with rvit_deploy.Encoder(**model) as encoder:
    (query,) = encoder.encode_text("a cat")
files = [rvit_deploy.Features.load(each.output) for each in runs[0] if each.state == "encoded"]
print(json.dumps({
    "states": [sorted(each.state for each in run) for run in runs],
    "verified": [report.passed, json.loads(report.as_json())["pooled"]["chosen"]["mean_cosine"]],
    "found": [[each.video for each in rvit_deploy.search(videos, query)] for videos in ("features", files)],
}))
"""


def test_a_script_exports_encodes_verifies_and_searches(tmp_path):
    make_library(tmp_path / "videos", 3, bad=[1])
    model = originals.open_clip_folder(tmp_path / "model")
    result = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, model], cwd=tmp_path))
    assert result["states"] == [["encoded", "encoded", "failed"], ["failed", "skipped", "skipped"]]
    assert result["verified"] == [True, pytest.approx(1)]
    by_path, in_memory = result["found"]
    assert by_path == in_memory
    assert set(by_path) == {"videos/day0/000.mp4", "videos/day2/002.mp4"}


def test_features_saved_from_python_count_as_finished_unless_they_are_parts(cached_bundle, tmp_path):
    videos, model = make_library(tmp_path, 4), {"bundle": cached_bundle, "backend": "cpu"}
    with Encoder(**model) as encoder:
        made = [
            encoder.encode(videos[0]),
            encoder.encode(videos[1], fps=2),
            next(encoder.stream(videos[2])),
            Features.concatenate([encoder.encode(videos[3], end=1), encoder.encode(videos[3], start=1)]),
        ]
    for video, features in zip(videos, made, strict=True):
        features.save(tmp_path / f"out/{video.name}.npz")
    states = {Path(each.name): each.state for each in encode_folder(videos, tmp_path / "out", **model)}
    assert [states[video] for video in videos] == ["skipped", "skipped", "encoded", "encoded"]


def test_wrong_calls_are_refused(cached_bundle, tmp_path):
    (video,) = make_library(tmp_path, 1)
    for options, named in (({"fsp": 3}, "fsp"), ({"format": "csv"}, "format")):
        with pytest.raises(OptionError, match=named) as raised:
            encode_folder(video, tmp_path / "out", bundle=cached_bundle, **options)
        assert raised.value.option == named
    (tmp_path / "bad.npz").write_text("no features")
    with pytest.raises(FeaturesError, match=r"bad\.npz"):
        search(tmp_path, rvit_deploy.Query(vector=[1, 0], fingerprint="v1:test"))


def test_each_front_end_words_an_errors_option(cli, cached_bundle, tmp_path):
    (video,) = make_library(tmp_path, 1)
    with pytest.raises(OptionError) as raised:
        encode_folder(video, tmp_path, ray_workers=2)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.option, str(error)) == ("ray", "Workers are for Ray. Add ray.")
    assert "Add --ray." in cli("encode", video, "--ray-workers", 2, "-o", tmp_path).err
    assert "--batch-size cannot be 0." in cli("encode", video, "--batch-size", 0, "-o", tmp_path).err


@pytest.mark.slow
def test_mypy_catches_a_mistyped_keyword_or_preset(tmp_path):
    wrong = [
        'watch("a.mp4", "a cat", min_confidense=0.5)',
        'encode_folder("videos", "out", interleav=2)',
        'search("out", [1.0], preset="charade")',
        'Library("library").index("videos", fit="padd")',
        'verify("videos", qualty=0.99)',
    ]
    right = 'watch("a.mp4", "a cat", min_confidence=0.5, live=False, bundle="engines/b32", interleave=2)'
    script = tmp_path / "script.py"
    script.write_text(
        "\n".join(["from rvit_deploy import Library, encode_folder, search, verify, watch", right, *wrong])
    )
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", script], cwd=ROOT, capture_output=True, text=True
    )
    assert {int(line.split(":")[1]) for line in result.stdout.splitlines() if ": error:" in line} == {
        3,
        4,
        5,
        6,
        7,
    }


def test_the_version_is_the_distributions():
    assert rvit_deploy.__version__ == version("rvit-deploy")


def test_an_upward_import_fails_the_lint(tmp_path):
    shutil.copytree(ROOT / "rvit_deploy", tmp_path / "rvit_deploy")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "rvit_deploy/schedules/upward.py").write_text("import rvit_deploy.backends.choice\n")
    result = subprocess.run(
        [Path(sys.executable).with_name("lint-imports")], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 1
    assert b"rvit_deploy.schedules is not allowed to import rvit_deploy.backends" in result.stdout
