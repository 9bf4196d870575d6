"""The fingerprint, and seeded weights."""

from dataclasses import replace

import pytest
import torch

from rvit_deploy.model import load
from rvit_deploy.model.backbone import Blueprint, assemble, seeded_weights
from rvit_deploy.model.load import load_backbone
from tests import tiny
from tests.model import originals
from tests.model.originals import CONFIG, open_clip_folder

BLUEPRINT = Blueprint(vision=tiny.VISION)


def fingerprint(blueprint, raw):
    return assemble(blueprint, raw, "test").fingerprint


def test_the_fingerprint_never_changes(tmp_path):
    """Feature files store it. The weights follow no random generator, whose stream could change."""
    model = originals.open_clip_model()
    for name, tensor in model.state_dict().items():
        tensor.copy_((torch.arange(tensor.numel()) * len(name) % 101 - 50).view(tensor.shape) / 97)
    assert (
        load_backbone(open_clip_folder(tmp_path, model)).fingerprint == "v1:866f504f6260953c186949710ae73979"
    )


def test_precision_and_p_encoder_leave_the_fingerprint_alone(tmp_path):
    model = originals.open_clip_model()
    folder = open_clip_folder(tmp_path / "fp32", model)
    file = originals.save_as_authors(tmp_path / "mixed.pt", model, originals.residual_tokenizer())
    backbones = [
        load_backbone(folder),
        load_backbone(folder, checkpoint=file, p_encoder="residual"),
        load_backbone(folder, checkpoint=file, p_encoder="cached"),
        load_backbone(open_clip_folder(tmp_path / "fp16", model.half())),
    ]
    assert len({backbone.fingerprint for backbone in backbones}) == 1


def test_one_clip_has_one_fingerprint_in_both_libraries(tmp_path):
    theirs = originals.transformers_model("CLIPModel", num_hidden_layers=3, intermediate_size=128)
    model = originals.open_clip_model()
    tower, visual = theirs.vision_model, model.visual
    visual.conv1, visual.ln_pre, visual.ln_post = (
        tower.embeddings.patch_embedding,
        tower.pre_layrnorm,
        tower.post_layernorm,
    )
    visual.class_embedding.copy_(tower.embeddings.class_embedding)
    visual.positional_embedding.copy_(tower.embeddings.position_embedding.weight)
    visual.proj.copy_(theirs.visual_projection.weight.T)
    for block, layer in zip(visual.transformer.resblocks, tower.encoder.layers, strict=True):
        attention = layer.self_attn
        block.ln_1, block.ln_2 = layer.layer_norm1, layer.layer_norm2
        block.mlp.c_fc, block.mlp.c_proj = layer.mlp.fc1, layer.mlp.fc2
        block.attn.out_proj = attention.out_proj
        for kind in ("weight", "bias"):
            parts = [getattr(getattr(attention, f"{part}_proj"), kind) for part in "qkv"]
            block.attn.state_dict()[f"in_proj_{kind}"].copy_(torch.cat(parts))
    first = load_backbone(originals.transformers_folder(tmp_path / "a", theirs, originals.CLIP_PIXELS))
    assert first.fingerprint == load_backbone(open_clip_folder(tmp_path / "b", model)).fingerprint


def test_any_change_to_the_embedding_space_changes_the_fingerprint():
    raw = seeded_weights(BLUEPRINT)
    blueprints = [
        BLUEPRINT,
        replace(BLUEPRINT, vision=replace(tiny.VISION, activation="gelu")),
        replace(BLUEPRINT, vision=replace(tiny.VISION, heads=4)),
        replace(BLUEPRINT, mean=(0.5, 0.5, 0.5)),
        replace(BLUEPRINT, std=(0.5, 0.5, 0.5)),
    ]
    found = [fingerprint(blueprint, raw) for blueprint in blueprints]
    for name, tensor in raw.vision.items():
        changed = tensor.clone()
        changed.view(-1)[-1] += 0.01
        found.append(fingerprint(BLUEPRINT, replace(raw, vision=raw.vision | {name: changed})))
    assert len(set(found)) == len(found) > 30


@pytest.mark.parametrize(
    ("paper", "asked", "residual"),
    [(True, None, True), (True, "cached", False), (False, None, False), (False, "residual", True)],
)
def test_random_weights_are_seeded_and_marked(tmp_path, monkeypatch, paper, asked, residual):
    folder = open_clip_folder(tmp_path, config=CONFIG)
    monkeypatch.setitem(load.PAPER_SIZES, "B/32", folder)
    backbone = load_backbone("B/32" if paper else folder, random_weights=True, p_encoder=asked)
    assert backbone.random_weights
    assert bool(backbone.blueprint.vision.residual_widths) == residual
    assert backbone.fingerprint == load_backbone(folder, random_weights=True).fingerprint
