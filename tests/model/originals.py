"""Tiny models of open_clip and transformers, the files that they are kept in, and their own features."""

import json
from dataclasses import replace

import numpy as np
import open_clip
import torch
import transformers
from torch import nn

from benchmarks.parity import perturb
from tests import tiny

SIZE, PATCH, WIDTH, FEATURES = 64, 8, 32, 24
CONFIG = {
    "embed_dim": FEATURES,
    "quick_gelu": True,
    "vision_cfg": {"image_size": SIZE, "patch_size": PATCH, "width": WIDTH, "head_width": 8, "layers": 3},
    "text_cfg": {"width": 16, "heads": 2, "layers": 2},
}
CLIP_PIXELS = (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
ODD_PIXELS = ((0.3, 0.5, 0.6), (0.2, 0.3, 0.4))
SENTENCES = ["a cat", "Wow!!! so! many!", "word " * 100]
LABELS = ["tabby, tabby cat", "espresso", "Great Dane"]
_TOWER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}


def open_clip_model(config=CONFIG, seed=0):
    config = dict(config)
    kind = open_clip.CustomTextCLIP if config.pop("custom_text", False) else open_clip.CLIP
    torch.manual_seed(seed)
    model = kind(**config)
    perturb(model)
    return model.requires_grad_(False)


def open_clip_folder(folder, model=None, config=CONFIG, **preprocess):
    folder.mkdir(exist_ok=True)
    content = {"model_cfg": config, "preprocess_cfg": preprocess}
    (folder / "open_clip_config.json").write_text(json.dumps(content))
    if model is not None:
        torch.save(model.state_dict(), folder / "open_clip_pytorch_model.bin")
    return str(folder)


def residual_tokenizer(depth=1):
    torch.manual_seed(depth)
    layers = [nn.Linear(FEATURES, WIDTH)]
    for _ in range(depth - 1):
        layers += [nn.ReLU(), nn.Linear(WIDTH, WIDTH)]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight)  # large enough that the I-feature, and not the bias, makes the token
    return nn.Sequential(*layers).requires_grad_(False)


def save_as_authors(path, model, tokenizer):
    """Write a training checkpoint in mixed precision, and round both modules' weights to match."""
    for module in (model, tokenizer):
        open_clip.convert_weights_to_lp(module)
    state = model.state_dict()
    for copy in ("projection_residual_feature", "proj_head"):
        state |= {f"visual.{copy}.{name}": tensor for name, tensor in tokenizer.state_dict().items()}
    assert {tensor.dtype for tensor in state.values()} == {torch.float16, torch.float32}
    trained = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(trained.parameters())
    trained(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "epoch": 5,
        "name": "run",
        "state_dict": {f"module.{name}": tensor for name, tensor in state.items()},
        "optimizer": optimizer.state_dict(),
        "scaler": {"scale": 65536.0, "_growth_tracker": 12},
    }
    torch.save(checkpoint, path)
    model.float()
    tokenizer.float()
    return path


def transformers_model(kind, **settings):
    """`kind` is the name of a class of transformers."""
    tower = _TOWER | {"initializer_range": 0.2} | settings
    vision = {"image_size": SIZE, "patch_size": PATCH, "intermediate_size": 48} | tower
    model_class = getattr(transformers, kind)
    if kind == "CLIPModel":
        text = tower | {"hidden_size": 16, "intermediate_size": 40}
        vision = {"vision_config": vision, "text_config": text, "projection_dim": FEATURES}
    elif kind.startswith("Dinov2"):
        vision = {"image_size": 70, "patch_size": 14, "mlp_ratio": 2} | tower
    if kind.endswith("Classification"):
        vision["id2label"] = dict(enumerate(LABELS))
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**vision))
    perturb(model)
    return model.requires_grad_(False)


def transformers_folder(folder, model, pixels=ODD_PIXELS, **options):
    model.save_pretrained(folder, **options)
    transformers.ViTImageProcessor(image_mean=pixels[0], image_std=pixels[1]).save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pictures(count=2, size=SIZE):
    return torch.from_numpy(np.stack(tiny.changing_frames(count, size=size)))


def normalised(frames, pixels=CLIP_PIXELS):
    mean, std = map(torch.tensor, pixels)
    return ((frames / 255 - mean) / std).permute(0, 3, 1, 2)


def assert_same(ours, theirs):
    """Far stricter than a cosine of 0.9999, which the wrong GELU would pass."""
    np.testing.assert_allclose(ours, nn.functional.normalize(theirs, dim=-1), rtol=0, atol=1e-5)


def export(export_once, name, backbone):
    """An FP32 bundle. The weights are random, so the check for collapse is skipped."""
    backbone = replace(backbone, random_weights=True)
    name = f"{name}-{backbone.fingerprint[-8:]}"
    return export_once(name, lambda path: tiny.export(backbone, path, precisions=("fp32",), threads=1))
