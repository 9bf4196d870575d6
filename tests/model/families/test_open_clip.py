import open_clip
import pytest
import torch
from safetensors.torch import save_file

from rvit_deploy.errors import ExportError, OptionError
from rvit_deploy.model.load import load_backbone, read_blueprint
from tests.model import originals
from tests.model.originals import CONFIG, ODD_PIXELS, assert_same, normalised, open_clip_folder, pictures


@pytest.fixture(scope="module")
def model():
    return originals.open_clip_model()


@pytest.fixture
def folder(tmp_path):
    """Names the tiny model's shape, and has no weights."""
    return open_clip_folder(tmp_path / "tiny")


def assert_equals_open_clip(backbone, model, pixels=originals.CLIP_PIXELS):
    frames = pictures(size=backbone.blueprint.vision.image_size)
    ids = open_clip.tokenize(originals.SENTENCES, model.context_length)
    assert_same(backbone.vision(frames), model.encode_image(normalised(frames, pixels)))
    assert_same(backbone.text(ids), model.encode_text(ids))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quick_gelu": False},
        {"custom_text": True},
        {"init_logit_bias": -10},
        {"vision_cfg": CONFIG["vision_cfg"] | {"no_ln_pre": True, "mlp_ratio": 2.3, "patch_dropout": 0.5}},
        {"text_cfg": CONFIG["text_cfg"] | {"context_length": 16}},
    ],
    ids=lambda changes: "".join(changes),
)
def test_a_folder_gives_open_clips_features(tmp_path, changes):
    model = originals.open_clip_model(CONFIG | changes)
    folder = open_clip_folder(tmp_path, model, CONFIG | changes, mean=ODD_PIXELS[0], std=ODD_PIXELS[1])
    assert_equals_open_clip(load_backbone(folder), model, ODD_PIXELS)


def test_each_model_of_open_clip_is_refused_by_name_or_gives_its_features(tmp_path):
    accepted = set()
    for name in open_clip.list_models():
        try:
            read_blueprint(name)
        except ExportError as error:
            message = str(error)
        else:
            message = None
        if message:
            assert message.startswith(f"{name} has ")
            assert "cannot represent" in message
            continue
        accepted.add(name)
        # Only the sizes shrink. Whatever else the configuration says still holds.
        config = open_clip.get_model_config(name) | {"embed_dim": 8}
        vision, text = config["vision_cfg"], config["text_cfg"]
        vision |= {"layers": 1, "width": 32, "head_width": 16, "image_size": 4 * vision["patch_size"]}
        text |= {"layers": 1, "width": 8, "heads": 2}
        model = originals.open_clip_model(config)
        assert_equals_open_clip(load_backbone(open_clip_folder(tmp_path / name, model, config)), model)
    assert {"ViT-B-32", "ViT-L-14-336", "ViT-H-14-378-quickgelu", "ViT-bigG-14"} <= accepted


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-L-14-336", "ViT-H-14", "ViT-g-14", "ViT-bigG-14"])
def test_full_sizes_are_open_clips(name):
    with torch.device("meta"):
        model = open_clip.CLIP(**open_clip.get_model_config(name))
    blueprint = read_blueprint(name)
    for ours, tower in ((blueprint.vision, model.visual.transformer), (blueprint.text, model.transformer)):
        block = tower.resblocks[0]
        theirs = (tower.width, len(tower.resblocks), block.attn.num_heads, block.mlp.c_fc.out_features)
        assert (ours.width, ours.layers, ours.heads, ours.mlp_width) == theirs
    assert blueprint.vision.patches + 1 == len(model.visual.positional_embedding)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("RN50:openai", "ResNet"),
        ("ViT-B-16-SigLIP:webli", "vit_base_patch16_siglip_224"),
        ("convnext_base_w", "timm's image tower convnext_base"),
        ("coca_ViT-B-32", "attentional_pool"),
        ("ViT-L-14-CLIPA", "pool_type='avg'"),
        ("roberta-ViT-B-32", "roberta-base"),
    ],
)
def test_a_refusal_names_the_part(name, cause):
    with pytest.raises(ExportError, match=cause):
        load_backbone(name, random_weights=True)


@pytest.mark.parametrize(("size", "kept"), [("B/32", 7), ("b/16", 29), ("L/14", 38)])
def test_the_papers_sizes_mean_quick_gelu(size, kept):
    blueprint = read_blueprint(size)
    assert blueprint.vision.activation == blueprint.text.activation == "quick_gelu"
    assert (blueprint.mean, blueprint.std) == originals.CLIP_PIXELS
    assert blueprint.vision.kept_patches(0.85) == kept


def test_a_tag_sets_the_activation_and_the_normalisation(caplog):
    laion = read_blueprint("ViT-L-14:laion2b_s32b_b82k")
    assert (laion.vision.activation, laion.mean) == ("gelu", (0.5, 0.5, 0.5))
    assert read_blueprint("ViT-B/32:laion400m_e32").vision.activation == "quick_gelu"
    assert not caplog.text
    assert (laion.fit, read_blueprint("ViT-H-14:dfn5b").fit) == ("crop", "stretch")


def test_a_checkpoint_whose_activation_is_open_gets_a_warning(tmp_path, monkeypatch, model, caplog):
    monkeypatch.setattr(open_clip, "get_model_config", lambda name: CONFIG)
    torch.save(model.state_dict(), file := tmp_path / "weights.pt")
    load_backbone("B/32", checkpoint=file, p_encoder="cached")
    assert not caplog.text
    load_backbone("ViT-B-32", checkpoint=file, p_encoder="cached")
    assert "backbone ViT-B-32-quickgelu" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "Unknown backbone"),
        ("ViT-Z-99", "Unknown backbone"),
        ("./absent/folder", "Unknown backbone"),
        pytest.param("x" * 300, "Unknown backbone", id="long"),
        ("ViT-B-32", "tags: openai"),
        ("ViT-B-32:nobody", "tags: openai"),
        (__file__, "as checkpoint"),
    ],
)
def test_a_name_that_gives_no_weights(name, message):
    with pytest.raises(OptionError, match=message):
        load_backbone(name)


@pytest.mark.parametrize(
    "save",
    [
        lambda state, file: save_file(state, file),
        lambda state, file: torch.save(state, file, _use_new_zipfile_serialization=False),
        lambda state, file: torch.save({f"module._orig_mod.{k}": v for k, v in state.items()}, file),
        lambda state, file: torch.save({k: torch.nn.Parameter(v) for k, v in state.items()}, file),
        lambda state, file: torch.save(state | {"input_resolution": torch.tensor(64)}, file),
    ],
    ids=["safetensors", "legacy", "compiled", "parameters", "openai"],
)
@pytest.mark.parametrize("file", ["weights.pt", "weights.safetensors"])
def test_a_checkpoint_is_known_by_its_content(tmp_path, folder, model, save, file):
    save(model.state_dict(), tmp_path / file)
    assert_equals_open_clip(load_backbone(folder, checkpoint=tmp_path / file), model)


def test_residual_needs_a_trained_tokenizer(tmp_path, folder, model, caplog):
    torch.save(model.state_dict(), file := tmp_path / "plain.pt")
    with pytest.raises(ExportError, match=r"no trained residual tokenizer.*p_encoder='cached'"):
        load_backbone(folder, checkpoint=file, p_encoder="residual")
    assert not load_backbone(folder, checkpoint=file).blueprint.vision.residual_widths
    assert "the P-encoder is `cached`" in caplog.text
    with pytest.raises(OptionError, match="exclude each other"):
        load_backbone(folder, checkpoint=file, random_weights=True)


_TOKENIZER = "visual.projection_residual_feature."


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"visual.ln_post.bias": None}, "post_norm.bias"),
        ({"visual.proj": None}, "projection.weight"),
        ({"visual.conv1.weight": torch.ones(32, 3, 16, 16)}, "size mismatch"),
        ({"visual.conv1.weight": torch.ones(32, 192)}, "do not fit"),
        ({"visual.positional_embedding": torch.ones(50, 32)}, "size mismatch"),
        ({"visual.transformer.resblocks.3.ln_1.bias": torch.ones(32)}, "blocks.3"),
        ({"visual.transformer.resblocks.0.ls_1.gamma": torch.ones(32)}, "ls_1.gamma"),
        ({"visual.ln_post.bias": torch.full((32,), torch.nan)}, "NaN"),
        ({"ln_final.bias": torch.full((16,), torch.inf)}, "NaN or infinity"),
        ({"visual.proj": torch.ones(32, 24, dtype=torch.int8)}, "quantised"),
        ({_TOKENIZER + "0.weight": torch.ones(32, 24)}, "0.bias"),
        ({_TOKENIZER + "0.weight": torch.ones(48, 24), _TOKENIZER + "0.bias": torch.ones(48)}, "width 48"),
        ({_TOKENIZER + "0.weight": torch.ones(32, 9), _TOKENIZER + "0.bias": torch.ones(32)}, "mismatch"),
        ({_TOKENIZER + "1.weight": torch.ones(32)}, "1.weight"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, folder, model, changes, message):
    state = {name: tensor for name, tensor in (model.state_dict() | changes).items() if tensor is not None}
    torch.save(state, tmp_path / "odd.pt")
    with pytest.raises(ExportError, match=message) as caught:
        load_backbone(folder, checkpoint=tmp_path / "odd.pt")
    assert "odd.pt" in str(caught.value)
    assert "\n" not in str(caught.value)
