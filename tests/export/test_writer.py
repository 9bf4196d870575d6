"""What export refuses, what it warns of, and what it leaves behind."""

import shutil
from pathlib import Path

import pytest

from rvit_deploy import Encoder, Features
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import ExportError, OptionError, OutputError
from rvit_deploy.export import graphs
from rvit_deploy.export.arguments import check_destination, check_precisions, default_destination
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.export.models import variant


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def export(cli, monkeypatch):
    def run(model, *flags):
        monkeypatch.setattr("rvit_deploy.model.load.load_backbone", lambda *_, **__: model)
        return cli("export", "--backbone", "any", "--threads", 1, "--no-build", *flags)

    return run


def test_collapsed_p_features_are_refused_or_else_warned_of_at_every_use(export, cli, tmp_path, caplog):
    def drown_the_patches(raw):
        # The residual token's key and value stand out, so that every P-frame gives much the same feature.
        raw.vision["residual_tokenizer.0.weight"] *= 0
        raw.vision["patch_embedding.weight"][:4] = 0
        raw.vision["patch_embedding.bias"][:4] = 0
        raw.vision["residual_tokenizer.0.bias"][0] = 1000
        raw.vision["blocks.0.value.weight"][:, 0] *= 100
        raw.vision["blocks.0.key.weight"] *= 0

    model, bundle = variant("residual", change=drown_the_patches, random_weights=False), tmp_path / "bundle"
    refused = export(model, "-o", bundle, "--precision", "fp32")
    assert refused.code == 1
    assert "have collapsed" in refused.err
    assert "--allow-collapse" in refused.err
    assert not contents(tmp_path)

    allowed = export(model, "-o", bundle, "--precision", "fp32", "--allow-collapse")
    assert "nearest their own scene" in allowed.out
    assert "p.fp32.onnx: cosine 1.000000 to the torch module" in allowed.out
    encoded = cli("encode", SAMPLE_VIDEO, "--end", 1, "--bundle", bundle, "--backend", "cpu", "-o", tmp_path)
    for result in (allowed, encoded):
        assert result.code == 0
        assert "Warning: This bundle's P-features have collapsed" in result.err
    assert "collapsed" in Features.load(tmp_path / "scenes.mp4.npz").metadata["warnings"][0]
    caplog.clear()
    Encoder(bundle, backend="cpu").close()
    assert "collapsed" in caplog.text


def test_sound_p_features_pass_with_no_warning(export, tmp_path):
    result = export(variant("cached", random_weights=False), "-o", tmp_path, "--precision", "FP16")
    assert result.code == 0
    assert "Warning" not in result.err
    assert "The FP32 graphs are written too" in result.err
    assert "P-features: mean cosine" in result.out
    assert list(Bundle(tmp_path).manifest.graphs) == ["fp32", "fp16"]
    assert not Bundle(tmp_path).warnings


def test_random_weights_are_warned_of_at_every_use(cli, residual_bundle):
    flags = ["--bundle", residual_bundle, "--backend", "cpu", "--end", 2, "--threads", 1]
    assert (
        "Warning: This bundle has random weights"
        in cli("search", SAMPLE_VIDEO, "--query", "a cat", *flags).err
    )
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        assert "random weights" in encoder.encode_frames(tiny.changing_frames(1)).metadata["warnings"][0]


def test_a_graph_that_differs_from_the_module_is_refused_and_the_old_bundle_stays(
    cached_bundle, tmp_path, monkeypatch
):
    shutil.copytree(cached_bundle, tmp_path / "bundle")
    before, write_weights = contents(tmp_path), graphs.write_weights
    wrong = variant("residual", change=lambda raw: raw.vision["blocks.0.up.weight"].neg_())
    monkeypatch.setattr(
        graphs, "write_weights", lambda _, path: write_weights(wrong.vision.state_dict(), path)
    )
    with pytest.raises(ExportError, match=r"i\.fp32\.onnx differs from the torch module"):
        tiny.export(variant("residual"), tmp_path / "bundle", precisions=["fp32"], threads=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("fault", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), OutputError)]
)
def test_a_failure_halfway_leaves_nothing(tmp_path, monkeypatch, fault, seen):
    def fail(*_):
        raise fault

    monkeypatch.setattr(graphs, "write_graph", fail)
    with pytest.raises(seen):
        tiny.export(variant("cached"), tmp_path / "bundle", threads=1)
    assert not contents(tmp_path)


def test_a_weight_file_that_cannot_be_written_is_an_output_error(tmp_path):
    with pytest.raises(OutputError, match="Cannot write"):
        graphs.write_weights(variant("cached").vision.state_dict(), tmp_path / "absent" / "image.safetensors")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("notes.txt", "it is a file"),
        ("notes.txt/bundle", "a file is in the way"),
        ("photos", "it holds cat.jpg, which would be lost"),
        ("bundle", "it holds mine.plan, which would be lost"),
        (".", "it is the working folder"),
    ],
)
def test_a_bad_destination_is_refused_before_any_work(
    cli, cached_bundle, tmp_path, monkeypatch, output, cause
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cached_bundle, "bundle")
    Path("photos").mkdir()
    for name in ("notes.txt", "photos/cat.jpg", "bundle/mine.plan"):
        Path(name).write_text("precious")
    before = contents(tmp_path)
    result = cli("export", "--backbone", "never looked up", "-o", output)
    assert result.code == 1
    assert cause in result.err
    assert contents(tmp_path) == before


def test_what_a_build_leaves_may_be_replaced_in_a_bundle_but_not_in_an_engine_cache(cached_bundle, tmp_path):
    plan = f"i.fp16.sm89.tensorrt-11.4.b64.{'a' * 12}.{'b' * 12}.plan"
    for name in (plan, ".build.lock", "sm89.tensorrt-11.4.timing-cache", ".rvit-0a1b.partial"):
        (tmp_path / name).touch()
    with pytest.raises(OutputError, match="would be lost"):
        check_destination(tmp_path)
    shutil.copytree(cached_bundle, tmp_path, dirs_exist_ok=True)
    check_destination(tmp_path)


@pytest.mark.parametrize("precision", ["int4", "", "fp32,", "fp32 fp16"])
def test_an_unknown_precision_is_a_wrong_call(cli, tmp_path, precision):
    result = cli("export", "--backbone", "B/32", "-o", tmp_path / "bundle", "--precision", precision)
    assert result.code == 2
    assert "Choose from: fp32, fp16" in result.err
    assert not contents(tmp_path)


def test_precisions_are_put_in_order():
    assert check_precisions(["fp16", "fp32", "fp16"]) == check_precisions("fp16") == ("fp32", "fp16")
    with pytest.raises(OptionError, match="No precision"):
        check_precisions([])


@pytest.mark.parametrize(
    ("backbone", "name"),
    [("L/14", "l14"), ("facebook/dinov2-small", "dinov2-small"), ("ViT-B-32:laion2b", "vit-b-32-laion2b")],
)
def test_the_default_destination_is_named_for_the_backbone(backbone, name):
    assert default_destination(backbone) == Path("engines", name)
