"""The configurations and weight files of Hugging Face's CLIP, ViT and DINOv2 models."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from rvit_deploy.architecture import Activation, TextConfig, VisionConfig
from rvit_deploy.errors import ExportError
from rvit_deploy.model.backbone import CLIP_MEAN, CLIP_STD, Blueprint, RawWeights, Weights, per_channel
from rvit_deploy.model.repository import Repository
from rvit_deploy.model.tensors import in_blocks, read_tensors, refuse_leftovers, require, take
from rvit_deploy.text.vocabulary import VOCABULARY_SIZE, is_clip_vocabulary

logger = logging.getLogger(__name__)

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_PIXELS = {
    "clip": (CLIP_MEAN, CLIP_STD),
    "vit": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "dinov2": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# A config.json may leave out whatever is at transformers' default.
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": _BASE | {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "image_size": 224, "patch_size": 16},
    "dinov2": _BASE | {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "patch_size": 14, "mlp_ratio": 4},
    "vision_config": _CLIP | {"image_size": 224, "patch_size": 32},
    "text_config": _CLIP | {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048},
}

_CLIP_BLOCKS = in_blocks(
    r"encoder\.layers",
    {
        "layer_norm1": "norm1",
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "self_attn.out_proj": "out",
        "layer_norm2": "norm2",
        "mlp.fc1": "up",
        "mlp.fc2": "down",
    },
)
_CLIP_VISION = _CLIP_BLOCKS | {
    "embeddings.patch_embedding": "patch_embedding",
    "embeddings.class_embedding": "class_token",
    "embeddings.position_embedding.weight": "positions",
    "pre_layrnorm": "pre_norm",  # sic
    "post_layernorm": "post_norm",
    "visual_projection": "projection",
}
_CLIP_TEXT = _CLIP_BLOCKS | {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positions",
    "final_layer_norm": "post_norm",
    "text_projection": "projection",
}
# The second spellings are those of transformers 5's state_dict(). Its save_pretrained writes the first.
_VIT_AND_DINOV2 = in_blocks(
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


def read_blueprint(repository: Repository, config: Mapping[str, Any]) -> Blueprint:
    name, family = repository.name, config["model_type"]
    if family not in _PIXELS:
        raise ExportError(
            f"{name} is a {family!r} model, which this model cannot represent. It takes {', '.join(_PIXELS)}."
        )
    mean, std = _read_normalisation(repository, family)
    if family == "clip":
        vision, text = (
            _DEFAULTS[key] | (config.get(f"{key}_dict") or config.get(key) or {})
            for key in ("vision_config", "text_config")
        )
        _check_vocabulary(repository, text)
        size = config.get("projection_dim", 512)
        return Blueprint(
            vision=_vision_config(name, vision, size, is_clip=True),
            text=TextConfig(
                **_transformer(name, text, size),
                vocabulary_size=VOCABULARY_SIZE,
                context_length=text.get("max_position_embeddings", 77),
            ),
            mean=mean,
            std=std,
        )

    vision = _DEFAULTS[family] | dict(config)
    if family == "dinov2":
        vision |= {"image_size": 224, "intermediate_size": int(vision["hidden_size"] * vision["mlp_ratio"])}
    labels: tuple[str, ...] = ()
    if family == "vit" and "ViTForImageClassification" in (config.get("architectures") or ()):
        names = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
        labels = tuple(str(names[key]) for key in sorted(names, key=int))
    return Blueprint(
        vision=_vision_config(name, vision, vision["hidden_size"], is_clip=False),
        labels=labels,
        mean=mean,
        std=std,
        resize_grid=family == "dinov2",
    )


def read_weights(repository: Repository, config: Mapping[str, Any], blueprint: Blueprint) -> RawWeights:
    state = _read_state(repository)
    if blueprint.text:
        raw = RawWeights(
            vision=take(state, r"(?:vision_model\.)?", _CLIP_VISION),
            text=take(state, r"(?:text_model\.)?", _CLIP_TEXT),
        )
    else:
        raw = RawWeights(vision=take(state, r"(?:vit\.|dinov2\.)?", _VIT_AND_DINOV2))
        for name, tensor in list(raw.vision.items()):
            if not config.get("qkv_bias", True) and name.endswith(
                ("query.weight", "key.weight", "value.weight")
            ):
                raw.vision[name.removesuffix("weight") + "bias"] = torch.zeros(len(tensor))
        if blueprint.labels:
            require(state, ["classifier.weight"], repository.name)
            raw.classifier = state["classifier.weight"]
        elif "classifier.weight" in state:
            logger.warning(
                "%s is not a ViTForImageClassification, whose classifier reads the class token alone, "
                "so its labels cannot be queries.",
                repository.name,
            )
    raw.logit_scale = state.get("logit_scale")
    require(raw.vision, ["patch_embedding.weight", "class_token", "positions"], repository.name)
    refuse_leftovers(
        state, r"logit_scale|.*(position_ids|mask_token)|(.*\.)?(pooler|classifier)\..*", repository.name
    )
    return raw


def _transformer(name: str, tower: Mapping[str, Any], feature_size: int) -> dict[str, Any]:
    if tower.get("use_swiglu_ffn"):
        raise ExportError(f"{name} has a SwiGLU MLP (use_swiglu_ffn), which this model cannot represent.")
    if tower["hidden_act"] not in _ACTIVATIONS:
        raise ExportError(
            f"{name} has the activation {tower['hidden_act']!r}, which this model cannot represent. "
            f"It takes {', '.join(_ACTIVATIONS)}."
        )
    return {
        "width": tower["hidden_size"],
        "layers": tower["num_hidden_layers"],
        "heads": tower["num_attention_heads"],
        "mlp_width": tower["intermediate_size"],
        "activation": _ACTIVATIONS[tower["hidden_act"]],
        "norm_eps": tower["layer_norm_eps"],
        "feature_size": feature_size,
    }


def _vision_config(name: str, tower: Mapping[str, Any], feature_size: int, *, is_clip: bool) -> VisionConfig:
    size, patch = (
        side[0] if isinstance(side, list) and len(set(side)) == 1 else side
        for side in (tower["image_size"], tower["patch_size"])
    )
    channels = tower.get("num_channels", 3)
    if not (isinstance(size, int) and isinstance(patch, int)) or size % patch or channels != 3:
        raise ExportError(
            f"{name} has image_size={size}, patch_size={patch} and num_channels={channels}, which this "
            "model cannot represent. It takes square RGB pictures made of whole patches."
        )
    return VisionConfig(
        **_transformer(name, tower, feature_size),
        image_size=size,
        patch_size=patch,
        pre_norm=is_clip,
        projection=is_clip,
    )


def _read_normalisation(repository: Repository, family: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    settings = _read_image_processor(repository)
    mean, std = _PIXELS[family]
    if not settings:
        logger.warning(
            "%s has no preprocessor_config.json: using the usual pixel mean and deviation of %s models.",
            repository.name,
            family,
        )
        return mean, std
    pair = (settings.get("image_mean", mean), settings.get("image_std", std))
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    if not settings.get("do_normalize", True):
        pair = (0, 1)
    return per_channel(pair[0], scale), per_channel(pair[1], scale)


def _read_image_processor(repository: Repository) -> dict[str, Any]:
    path = repository.find("preprocessor_config.json", "processor_config.json")
    if path and path.name == "processor_config.json":  # transformers 5 nests the settings here
        nested: dict[str, Any] | None = repository.read_json(path.name).get("image_processor")
        return nested or repository.read_json("preprocessor_config.json")
    return repository.read_json(path.name) if path else {}


def _check_vocabulary(repository: Repository, text: Mapping[str, Any]) -> None:
    vocabulary = repository.read_json("vocab.json", "tokenizer.json")
    if isinstance(vocabulary.get("model"), dict):  # in vocab.json, "model" is a token
        vocabulary = vocabulary["model"].get("vocab")
    # transformers pools at the highest id when eos_token_id is 2, its value in the first CLIP configs.
    if (
        text.get("vocab_size", VOCABULARY_SIZE) != VOCABULARY_SIZE
        or text.get("eos_token_id", 2) not in (2, VOCABULARY_SIZE - 1)
        or (vocabulary and not is_clip_vocabulary(vocabulary))
    ):
        raise ExportError(
            f"{repository.name} has a text vocabulary other than CLIP's {VOCABULARY_SIZE} tokens, "
            "which this model cannot represent."
        )


def _read_state(repository: Repository) -> Weights:
    path = repository.get(*(name + ending for name in _WEIGHT_FILES for ending in ("", ".index.json")))
    if path.suffix != ".json":
        return read_tensors(path)
    shards = repository.read_json(path.name).get("weight_map")
    if not isinstance(shards, dict):
        raise ExportError(f"Cannot read {path.name} of {repository.name}: it has no weight_map.")
    files = [repository.get(shard) for shard in sorted(set(map(str, shards.values())))]
    return {key: tensor for file in files for key, tensor in read_tensors(file).items()}
