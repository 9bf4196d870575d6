"""SigLIP against transformers, and both P-encoders against references written on transformers' modules."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from benchmarks.parity import perturb
from rvit_deploy import Encoder
from rvit_deploy.bundle import Reduction
from rvit_deploy.errors import BundleError, ExportError, OptionError
from rvit_deploy.model import distilled
from rvit_deploy.model.load import load_backbone, read_blueprint
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.model import originals
from tests.model.originals import PATCH, assert_same, edit_json
from tests.model.test_p_encoders import PATCHES, most_changed

# As in so400m at 384, some pixels are left over after the last whole patch.
SIZE, SEEN = 67, 64
HALVES = ((0.5,) * 3, (0.5,) * 3)


def save(folder, model):
    model.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": SIZE, "width": SIZE}, resample=2).save_pretrained(
        folder
    )
    (folder / "tokenizer.json").write_text(tiny.byte_vocabulary(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "pad_token": "<pad>"}))
    return str(folder)


@pytest.fixture(scope="module")
def model():
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    text = tower | {"hidden_size": 16, "projection_size": 32, "vocab_size": 258}
    torch.manual_seed(0)
    model = transformers.SiglipModel(
        transformers.SiglipConfig(
            vision_config=tower | {"image_size": SIZE, "patch_size": PATCH},
            text_config=text | {"bos_token_id": None, "eos_token_id": 1},
        )
    ).requires_grad_(False)
    perturb(model)
    model.text_model.embeddings.token_embedding.half().float()  # as the bundle stores it
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(tmp_path_factory.mktemp("siglip"), model)


@pytest.fixture(scope="module")
def backbone(folder):
    return load_backbone(folder)


@pytest.fixture(scope="module")
def encoder(backbone, export_once):
    bundle = originals.export(export_once, "transformers-siglip", backbone)
    with Encoder(bundle, backend="cpu", precision="fp32", threads=1) as encoder:
        yield encoder


def frames(count):
    return originals.pictures(count, SIZE)


def cut(frame):
    rows = frame[:SEEN, :SEEN].split(PATCH)
    return torch.stack([patch.flatten() for row in rows for patch in row.split(PATCH, 1)])


def tokens(model, frame):
    return model.vision_model.embeddings(originals.normalised(frame[None], HALVES))[0]


def full(model, pictures):
    return model.vision_model(originals.normalised(pictures, HALVES)).pooler_output


class ReferenceCached:
    """Keeps each layer's latest input for every patch, runs all of them, and carries the kept ones on."""

    def __init__(self, model):
        self.model, self.tower = model, model.vision_model
        self.seen = torch.full((len(self.tower.encoder.layers) + 1, PATCHES, 32), np.nan)

    def encode(self, frame, positions):
        x = tokens(self.model, frame)[positions]
        for layer, seen in zip(self.tower.encoder.layers, self.seen, strict=False):
            seen[positions] = x
            x = layer(seen[None], None)[0, positions]
        self.seen[-1, positions] = x
        return self.tower.head(self.tower.post_layernorm(self.seen[-1:]))[0]


def test_the_bundle_gives_transformers_features(model, encoder):
    assert_same(encoder.encode_frames(frames(3).numpy(), interleave=0).features, full(model, frames(3)))
    letters = json.loads(tiny.byte_vocabulary())["model"]["vocab"]
    ids = [[letters["c"], letters["a"], letters["t"], 1] + [0] * 60, [letters["x"]] * 63 + [1]]
    queries = encoder.encode_text([" CAT\n", "x" * 100])
    assert_same([query.vector for query in queries], model.text_model(torch.tensor(ids)).pooler_output)


def test_cached_equals_the_full_model_with_every_patch_kept(model, backbone):
    first, second = frames(2)
    _, *cache = backbone.vision.i_cached(first[None])
    every = torch.randperm(PATCHES)
    found = backbone.vision.p_cached(cut(second)[every][None], every[None], *cache)[0]
    assert_same(found, full(model, second[None]))


def test_cached_equals_the_reference_on_changing_frames(model, encoder):
    pictures, reference, expected = frames(7), ReferenceCached(model), []
    known = cut(pictures[0])
    for index, frame in enumerate(pictures):
        positions = most_changed(cut(frame), known) if index % 3 else torch.arange(PATCHES)
        known[positions] = cut(frame)[positions]
        expected.append(reference.encode(frame, positions))
    features = encoder.encode_frames(pictures.numpy(), interleave=2).features
    assert_same(features, torch.stack(expected))
    assert tiny.cosines(features[2], full(model, pictures[2:3])) < 0.9999
    assert tiny.cosines(features[2], features[1]) < 0.9999


@pytest.mark.parametrize(
    "reduction", [Reduction(), Reduction(kind="merge"), Reduction(kind="resize", resize_pixels=SEEN)], ids=str
)
def test_residual_equals_the_reference(model, backbone, reduction):
    vit, tower = distilled.with_tokenizer(backbone, reduction).vision, model.vision_model
    first, second = frames(2)
    positions = torch.tensor([63, 0, 9, 30]) if reduction.kind == "drop" else torch.arange(PATCHES)
    i_feature = torch.nn.functional.normalize(full(model, first[None]))
    token = torch.nn.functional.linear(i_feature, *distilled.trained_weights(vit).values())
    x = tower.encoder(torch.cat([token, tokens(model, second)[positions]])[None]).last_hidden_state
    ours = vit.p_residual(cut(second)[positions][None], positions[None], i_feature)
    assert_same(ours, tower.head(tower.post_layernorm(x)))


def test_pictures_are_stretched_with_the_models_own_filter(model, folder, encoder):
    picture = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(
        picture, return_tensors="pt"
    ).pixel_values
    bicubic = np.array(Image.fromarray(picture).resize((SIZE, SIZE), Image.Resampling.BICUBIC))
    theirs = model.vision_model(pixels).pooler_output[0]
    wrong = 1 - tiny.cosines(encoder.encode_image([bicubic])[0], theirs)
    for ours in (encoder.encode_image([picture])[0], encoder.encode_frames([picture]).features[0]):
        assert 1 - tiny.cosines(ours, theirs) < wrong / 10
    assert 1 - tiny.cosines(encoder.encode_image([picture], fit="crop")[0], theirs) > wrong
    assert encoder.encode(SAMPLE_VIDEO, end=1).metadata["settings"]["fit"] == "stretch"


@pytest.mark.parametrize("keep", ["motion", "change", "center", "uniform", "random"])
@pytest.mark.parametrize("schedule", ["fixed", "adaptive"])
def test_every_strategy_and_schedule_stays_near_the_full_model(encoder, keep, schedule):
    ours = encoder.encode(SAMPLE_VIDEO, start=6, end=12, keep=keep, schedule=schedule)
    assert set(ours.kinds) > {"I"}
    assert (
        tiny.cosines(
            ours.features, encoder.encode(SAMPLE_VIDEO, start=6, end=12, interleave=0).features
        ).min()
        > 0.9
    )


def test_text_that_is_not_utf8_is_refused(encoder):
    with pytest.raises(OptionError, match="not UTF-8"):
        encoder.encode_text("caf\udce9")


@pytest.mark.parametrize("loss", ["mse", "ce"])
def test_distill_trains_a_tokenizer_that_loads(cli, folder, tmp_path, loss):
    (tmp_path / "captions.csv").write_text("video,caption\nscenes,a cat\nscenes,a cup\n")
    flags = ["--captions", tmp_path / "captions.csv"] if loss == "ce" else []
    flags += ["--backbone", folder, "--backend", "cpu", "--hold-out", 0, "--batch-size", 4, "--threads", 1]
    flags += ["--recipe", "paper"]
    assert cli("distill", SAMPLE_VIDEO, *flags, "--loss", loss, "-o", tmp_path / "t.pt").code == 0
    content = torch.load(tmp_path / "t.pt")
    assert content["settings"]["fit"] == "stretch"
    assert content["report"]["trained"] > content["report"]["untrained"]
    assert load_backbone(folder, checkpoint=tmp_path / "t.pt").vision.config.residual_widths == (32,)


def test_what_a_config_leaves_out_is_at_transformers_default(model, tmp_path):
    save(tmp_path, model)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "siglip"}))
    bare = read_blueprint(str(tmp_path))
    transformers.SiglipConfig().to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_blueprint(str(tmp_path)) == bare


def test_a_folder_with_unusable_preprocessing_is_refused(model, tmp_path):
    backbone = load_backbone(save(tmp_path, model))
    text = replace(backbone.blueprint.text, vocabulary_size=100)
    with pytest.raises(BundleError, match="258 tokens"):
        replace(backbone, blueprint=replace(backbone.blueprint, text=text)).sentence_tokenizer()
    edit_json(tmp_path / "tokenizer_config.json", eos_token="</s>")
    with pytest.raises(BundleError, match="lacks the token '</s>'"):
        load_backbone(str(tmp_path)).sentence_tokenizer()
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(ExportError, match=r"has no tokenizer_config\.json"):
        load_backbone(str(tmp_path))
    edit_json(tmp_path / "preprocessor_config.json", resample=1)
    with pytest.raises(ExportError, match="filter 1"):
        load_backbone(str(tmp_path))
