"""ViT and DINOv2, which have no text tower. A ViT classifier's labels serve as queries."""

import torch

from rvit_deploy.bundle import VisionConfig
from rvit_deploy.model.backbone import Blueprint, RawWeights
from rvit_deploy.model.families import hugging_face as hf
from rvit_deploy.model.repository import Repository, Settings
from rvit_deploy.model.tensors import in_blocks, require, take_towers
from rvit_deploy.utils import logger

_PIXELS = {"vit": (0.5, 0.5), "dinov2": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}
_TOWER = hf.BASE_SIZE | {"hidden_act": "gelu"}
_DEFAULTS: dict[str, Settings] = {
    "vit": _TOWER | {"layer_norm_eps": 1e-12, "image_size": 224, "patch_size": 16},
    "dinov2": _TOWER | {"layer_norm_eps": 1e-6, "patch_size": 14, "mlp_ratio": 4},
}
# The second spellings are those of transformers 5's state_dict(). Its save_pretrained writes the first.
_NAMES = in_blocks(
    r"(?:encoder\.layer|layers)",
    {
        "(?:layernorm_before|norm1)": "norm1",
        "attention.(?:attention.query|q_proj)": "query",
        "attention.(?:attention.key|k_proj)": "key",
        "attention.(?:attention.value|v_proj)": "value",
        "attention.(?:output.dense|o_proj)": "out",
        "layer_scale1.lambda1": "out.scale",
        "(?:layernorm_after|norm2)": "norm2",
        "(?:intermediate.dense|mlp.fc1)": "up",
        "(?:output.dense|mlp.fc2)": "down",
        "layer_scale2.lambda1": "down.scale",
    },
) | {
    "embeddings.patch_embeddings.projection": "patch_embedding",
    "embeddings.cls_token": "class_token",
    "embeddings.position_embeddings": "positions",
    "layernorm": "post_norm",
}


def read_blueprint(repository: Repository, config: Settings) -> Blueprint:
    name, family = repository.name, config["model_type"]
    vision = _DEFAULTS[family] | dict(config)
    if family == "dinov2":
        vision |= {"image_size": 224, "intermediate_size": int(vision["hidden_size"] * vision["mlp_ratio"])}
    labels: tuple[str, ...] = ()
    if family == "vit" and "ViTForImageClassification" in (config.get("architectures") or ()):
        names = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
        labels = tuple(str(names[key]) for key in sorted(names, key=int))
    fields = hf.vision_fields(name, vision, vision["hidden_size"])
    return Blueprint(
        vision=VisionConfig(**fields, pre_norm=False, projection=False),
        labels=labels,
        resize_grid=family == "dinov2",
        **hf.normalisation(name, hf.read_image_processor(repository), *_PIXELS[family]),
    )


def read_weights(repository: Repository, config: Settings, blueprint: Blueprint) -> RawWeights:
    state = hf.read_state(repository)
    ignored = r".*(position_ids|mask_token)|(.*\.)?(pooler|classifier)\..*"
    raw = take_towers(state, repository.name, (r"(?:vit\.|dinov2\.)?", _NAMES), ("", {}), ignored=ignored)
    for name, tensor in list(raw.vision.items()):
        if not config.get("qkv_bias", True) and name.endswith(("query.weight", "key.weight", "value.weight")):
            raw.vision[name.removesuffix("weight") + "bias"] = torch.zeros(len(tensor))
    if blueprint.labels:
        raw.classifier = require(state, "classifier.weight", repository.name)
    elif "classifier.weight" in state:
        logger.warning(
            "%s is not a ViTForImageClassification, whose classifier reads the class token alone, "
            "so its labels cannot be queries.",
            repository.name,
        )
    return raw
