import json

import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.parity import REAL, clip_frames
from rvit_deploy.errors import DownloadError, ExportError, OptionError
from rvit_deploy.model.load import load_backbone, read_blueprint
from tests.model import originals
from tests.model.originals import (
    ODD_PIXELS,
    assert_same,
    edit_json,
    normalised,
    pictures,
    transformers_folder,
    transformers_model,
)
from tests.tiny import cosines

pytestmark = pytest.mark.slow

CLASSIFIER = "ViTForImageClassification"


def assert_equals_transformers(backbone, model, pixels=ODD_PIXELS):
    frames = pictures(size=backbone.blueprint.vision.image_size)
    if backbone.text:
        ids = open_clip.tokenize(originals.SENTENCES)
        output = model(input_ids=ids, pixel_values=normalised(frames, pixels))
        assert_same(backbone.vision(frames), output.image_embeds)
        assert_same(backbone.text(ids), output.text_embeds)
    else:
        output = model.base_model(normalised(frames, pixels))
        assert_same(backbone.vision(frames), output.last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("CLIPModel", {}),
        ("CLIPModel", {"hidden_act": "gelu", "layer_norm_eps": 0.01, "eos_token_id": 2}),
        (CLASSIFIER, {}),
        (CLASSIFIER, {"hidden_act": "gelu_new", "qkv_bias": False}),
        ("ViTModel", {"hidden_act": "gelu_pytorch_tanh", "image_size": [32, 32]}),
        ("Dinov2Model", {}),
        ("Dinov2Model", {"image_size": 518, "layer_norm_eps": 0.01}),
        ("Dinov2Model", {"image_size": 224, "patch_size": 16}),
    ],
)
def test_a_saved_folder_gives_transformers_features(tmp_path, caplog, kind, settings):
    model = transformers_model(kind, **settings)
    backbone = load_backbone(transformers_folder(tmp_path, model))
    assert not caplog.text
    assert_equals_transformers(backbone, model)


@pytest.mark.parametrize("kind", ["CLIPModel", CLASSIFIER, "Dinov2Model"])
def test_every_way_to_store_the_weights_gives_one_model(tmp_path, kind):
    model = transformers_model(kind)
    saved = load_backbone(transformers_folder(tmp_path / "saved", model))
    sharded = transformers_folder(tmp_path / "sharded", model, max_shard_size="20KB")
    assert (tmp_path / "sharded/model.safetensors.index.json").exists()
    # state_dict() has other names than save_pretrained writes. Old files also hold this buffer.
    (tmp_path / "saved/model.safetensors").unlink()
    state = model.state_dict() | {"text_model.embeddings.position_ids": torch.arange(77)}
    torch.save(state, tmp_path / "saved/pytorch_model.bin")
    for folder in (sharded, str(tmp_path / "saved")):
        backbone = load_backbone(folder)
        assert backbone.fingerprint == saved.fingerprint
        assert_equals_transformers(backbone, model)


@pytest.mark.parametrize("name", REAL.values())
def test_real_models_give_transformers_features(name):
    try:
        backbone = load_backbone(name)
    except DownloadError as error:
        pytest.skip(f"needs {name}: {error}")
    frame = clip_frames()[0]
    processor = transformers.AutoImageProcessor.from_pretrained(name, local_files_only=True)
    pixels = processor(frame, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(name, local_files_only=True)(pixels)
    ours = backbone.vision(torch.from_numpy(frame)[None])
    assert cosines(ours, theirs.last_hidden_state[:, 0]) > 0.999999
    if backbone.label_vectors is not None:
        assert "cat" in backbone.blueprint.labels[(backbone.label_vectors @ ours[0]).argmax()]


@pytest.mark.parametrize(
    "settings",
    [
        {"do_normalize": False},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 70]},
        {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 2},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_pixels_are_scaled_as_the_image_processor_does(tmp_path, settings, nested):
    model, frames = transformers_model("ViTModel"), pictures()
    model.save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(do_resize=False, **settings)
    if nested:
        content = {"image_processor": json.loads(processor.to_json_string())}
        (tmp_path / "processor_config.json").write_text(json.dumps(content))
    else:
        processor.save_pretrained(tmp_path)
    theirs = model(processor(list(frames.numpy()), return_tensors="pt").pixel_values)
    assert_same(load_backbone(str(tmp_path)).vision(frames), theirs.last_hidden_state[:, 0])


def test_a_folder_with_no_image_processor_warns(tmp_path, caplog):
    (model := transformers_model("CLIPModel")).save_pretrained(tmp_path)
    assert_equals_transformers(load_backbone(str(tmp_path)), model, originals.CLIP_PIXELS)
    assert "no preprocessor_config.json" in caplog.text


@pytest.mark.parametrize("family", ["clip", "vit", "dinov2"])
def test_what_a_config_leaves_out_is_at_transformers_default(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    bare = read_blueprint(str(tmp_path))
    transformers.AutoConfig.for_model(family).to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_blueprint(str(tmp_path)) == bare


def test_dinov2s_classifier_gives_no_queries(tmp_path, caplog):
    model = transformers_model("Dinov2ForImageClassification")
    backbone = load_backbone(transformers_folder(tmp_path, model))
    assert_equals_transformers(backbone, model)
    assert backbone.label_vectors is None
    assert "labels cannot be queries" in caplog.text


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        ("ResNetConfig", {}, "'resnet'"),
        ("Siglip2Config", {}, "NaFlex"),
        ("SiglipConfig", {"vision_config": {"vision_use_head": False}}, "no pooling head"),
        ("ConvNextConfig", {}, "'convnext'"),
        ("DeiTConfig", {}, "'deit'"),
        ("ViTMAEConfig", {}, "'vit_mae'"),
        ("Dinov2WithRegistersConfig", {}, "'dinov2_with_registers'"),
        ("Dinov2Config", {"use_swiglu_ffn": True}, "SwiGLU"),
        ("ViTConfig", {"hidden_act": "relu"}, "'relu'"),
        ("ViTConfig", {"num_channels": 1}, "num_channels=1"),
        ("ViTConfig", {"image_size": [224, 112]}, r"\[224, 112\]"),
        ("ViTConfig", {"image_size": 40}, "image_size=40"),
        ("CLIPConfig", {"text_config": {"vocab_size": 250000}}, "vocabulary"),
        ("CLIPConfig", {"text_config": {"eos_token_id": 3}}, "vocabulary"),
    ],
)
def test_other_architectures_are_refused_before_their_weights_are_read(tmp_path, config, settings, cause):
    getattr(transformers, config)(**settings).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match=f"{cause}.*cannot represent"):
        load_backbone(str(tmp_path))


@pytest.mark.parametrize("file", ["vocab.json", "tokenizer.json"])
def test_a_clip_must_have_clips_vocabulary(tmp_path, file):
    folder = transformers_folder(tmp_path, transformers_model("CLIPModel"))

    def load_with(vocabulary):
        content = vocabulary if file == "vocab.json" else {"model": {"vocab": vocabulary}}
        (tmp_path / file).write_text(json.dumps(content))
        return load_backbone(folder)

    vocabulary = open_clip.SimpleTokenizer().encoder
    assert load_with(vocabulary).text
    with pytest.raises(ExportError, match="vocabulary"):
        load_with(vocabulary | {"cat</w>": 1})


@pytest.fixture
def classifier(tmp_path):
    transformers_folder(tmp_path, transformers_model(CLASSIFIER))
    return tmp_path


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"num_attention_heads": 5}, "5 heads"),
        ("config.json", {"num_hidden_layers": 0}, "layers cannot be 0"),
        ("config.json", {"num_hidden_layers": 3}, "blocks.2"),
        ("config.json", {"hidden_size": "32"}, "width cannot be '32'"),
        ("config.json", {"layer_norm_eps": None}, "not valid"),
        ("config.json", {"patch_size": 0}, "not valid"),
        ("config.json", {"id2label": {"0": "cat"}}, "3 classes but 1 labels"),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "deviation"),
        ("preprocessor_config.json", {"image_mean": [1, 1]}, "not valid"),
    ],
)
def test_a_wrong_configuration_is_refused(classifier, file, changes, message):
    edit_json(classifier / file, **changes)
    with pytest.raises(ExportError, match=message):
        load_backbone(str(classifier))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vit.embeddings.distillation_token": torch.ones(1, 1, 32)}, "distillation_token"),
        ({"vit.embeddings.register_tokens": torch.ones(1, 4, 32)}, "register_tokens"),
        ({"vit.encoder.layer.0.attention.attention.query.bias": None}, "query.bias"),
        ({"classifier.weight": None}, "classifier.weight"),
        ({"classifier.weight": torch.full((3, 32), torch.nan)}, "NaN"),
    ],
)
def test_a_tensor_too_many_or_too_few_is_refused(classifier, changes, message):
    state = {k: v.clone() for k, v in load_file(classifier / "model.safetensors").items()} | changes
    save_file({k: v for k, v in state.items() if v is not None}, classifier / "model.safetensors")
    with pytest.raises(ExportError, match=message):
        load_backbone(str(classifier))


def test_a_folder_that_lacks_a_part_is_refused(classifier):
    folder = str(classifier)
    with pytest.raises(OptionError, match="open_clip"):
        load_backbone(folder, checkpoint=classifier / "model.safetensors")
    with pytest.raises(ExportError, match="no trained residual tokenizer"):
        load_backbone(folder, p_encoder="residual")
    (classifier / "model.safetensors").unlink()
    with pytest.raises(ExportError, match=r"has no model\.safetensors"):
        load_backbone(folder)
    for content, message in (("{", "Cannot read config.json"), ("[]", "JSON object"), ("{}", "model_type")):
        (classifier / "config.json").write_text(content)
        with pytest.raises(ExportError, match=message):
            load_backbone(folder)
    (classifier / "config.json").unlink()
    with pytest.raises(ExportError, match=r"has no config\.json"):
        load_backbone(folder)
