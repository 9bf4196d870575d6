import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Encoder
from rvit_deploy.bundle import MANIFEST, Bundle, Manifest
from rvit_deploy.bundle.reader import default_bundle
from rvit_deploy.errors import BundleError, OptionError
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny


@pytest.fixture
def copy(residual_bundle, tmp_path):
    return shutil.copytree(residual_bundle, tmp_path / "bundle")


def use(bundle, precision="fp32"):
    with Encoder(bundle, backend="cpu", precision=precision, threads=1) as encoder:
        features = encoder.encode_frames(tiny.changing_frames(3)).features
        return np.vstack([features, encoder.encode_text(["a cat"])[0].vector])


def edit_manifest(bundle, change):
    content = json.loads((bundle / MANIFEST).read_text())
    change(content)
    (bundle / MANIFEST).write_text(json.dumps(content))


def alter(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is missing": lambda path: path.unlink(),
    "bytes, not": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "does not match its checksum": alter,
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("name", ["p.fp32.onnx", "image.fp16.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_named(copy, name, cause):
    DAMAGE[cause](copy / name)
    with pytest.raises(BundleError, match=f"is damaged: {name} .*{cause}.*export it again"):
        use(copy, "fp16" if "fp16" in name else "fp32")


def test_encoding_with_a_damaged_bundle_gives_one_error_and_no_file(cli, copy, tmp_path):
    alter(copy / "image.fp32.safetensors")
    result = cli("encode", SAMPLE_VIDEO, "--bundle", copy, "--backend", "cpu", "-o", tmp_path / "out")
    assert result.code == 1
    assert result.err.count("image.fp32.safetensors does not match its checksum") == 1
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"null", b"{}", b"\xff\xfe\x00", b"[" * 100000], ids=len)
def test_a_manifest_that_is_not_one(copy, text):
    (copy / MANIFEST).write_bytes(text)
    with pytest.raises(BundleError, match=r"manifest\.json is not valid"):
        Bundle(copy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=3), "format version 3.*Upgrade rvit-deploy"),
        (lambda m: m.pop("fingerprint"), "fingerprint is missing"),
        (lambda m: m.update(kept_patches=11), "kept_patches does not follow"),
        (lambda m: m.update(p_encoder="cached"), "p_encoder does not agree"),
        (lambda m: m["vision"].update(layers=0), "layers cannot be 0"),
        (lambda m: m["files"].update({"../x": m["files"]["reference.npz"]}), "cannot be '../x'"),
        (lambda m: m["files"].pop("i.fp16.onnx"), "i.fp16.onnx has no checksum"),
        (lambda m: m["graphs"]["fp32"]["i"].update(precision="fp16"), "cannot be 'fp16'"),
        (lambda m: m["graphs"]["fp32"].pop("p"), "lists no p graph in fp32"),
    ],
)
def test_a_manifest_that_is_wrong_says_where(copy, change, cause):
    edit_manifest(copy, change)
    with pytest.raises(BundleError, match=cause):
        use(copy)


def test_graphs_that_share_state_must_share_a_precision(cached_bundle):
    content = json.loads((cached_bundle / MANIFEST).read_text())
    content["graphs"]["fp16"]["p"] = content["graphs"]["fp32"]["p"]
    with pytest.raises(ValueError, match="differ in precision"):
        Manifest.parse(content)


@given(
    data=st.data(),
    value=st.sampled_from([None, True, -1, 0, 7, 1e308, 10**400, float("nan"), "", "x", [], {}]),
)
def test_any_value_anywhere_parses_or_is_a_value_error(residual_bundle, data, value):
    content = parent = json.loads((residual_bundle / MANIFEST).read_text())
    key = data.draw(st.sampled_from(sorted(parent)))
    while isinstance(parent[key], dict) and data.draw(st.booleans()):
        parent = parent[key]
        key = data.draw(st.sampled_from(sorted(parent)))
    parent[key] = value
    try:
        manifest = Manifest.parse(content)
    except ValueError:
        return
    assert Manifest.parse(json.loads(manifest.to_json())) == manifest


@pytest.mark.parametrize("drop", [1e308, 10**400, -1, 1], ids=lambda drop: str(drop)[:6])
def test_an_impossible_drop_is_damage(copy, drop):
    edit_manifest(copy, lambda manifest: manifest.update(drop=drop))
    with pytest.raises(BundleError, match="is not valid"):
        Bundle(copy)


def test_what_is_no_bundle_at_all(tmp_path):
    (tmp_path / "file").touch()
    for path, cause in [
        (".", "no manifest.json"),
        ("file", "no manifest.json"),
        ("absent", "no such folder"),
    ]:
        with pytest.raises(BundleError, match=f"is not a bundle: .*{cause}"):
            Bundle(tmp_path / path)


def test_a_bundle_of_links_to_files_with_other_names_works(residual_bundle, tmp_path):
    (tmp_path / "links").mkdir()
    for number, file in enumerate(residual_bundle.iterdir()):
        (tmp_path / "links" / file.name).symlink_to(shutil.copy(file, tmp_path / f"blob{number}"))
    np.testing.assert_array_equal(use(tmp_path / "links"), use(residual_bundle))


def test_the_default_bundle(tmp_path, monkeypatch):
    def add(name):
        (tmp_path / "engines" / name).mkdir(parents=True)
        (tmp_path / "engines" / name / MANIFEST).touch()

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RVIT_BUNDLE", raising=False)
    add(".rvit-0.partial")
    with pytest.raises(OptionError, match="engines/ has none"):
        default_bundle()
    add("a")
    assert default_bundle().name == "a"
    add("b")
    with pytest.raises(OptionError, match="several bundles"):
        default_bundle()
    monkeypatch.setenv("RVIT_BUNDLE", "elsewhere")
    assert default_bundle().name == "elsewhere"
