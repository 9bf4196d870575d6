"""SigLIP and SigLIP 2 at a fixed resolution, as `transformers` stores them."""

import json
import re
import string
from functools import cache, partial

from rvit_deploy.bundle import ResizeFilter, TextConfig, TokenizerConfig, VisionConfig
from rvit_deploy.model.backbone import Blueprint, RawWeights
from rvit_deploy.model.families import hugging_face as hf
from rvit_deploy.model.repository import Repository, Settings
from rvit_deploy.model.tensors import take_towers, unsupported

_TOWER: Settings = hf.BASE_SIZE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_USUAL_VISION = _TOWER | {"image_size": 224, "patch_size": 16, "vision_use_head": True}
_USUAL_TEXT = _TOWER | {"vocab_size": 32000, "max_position_embeddings": 64}
_PILLOW_FILTERS: dict[int, ResizeFilter] = {2: "bilinear", 3: "bicubic"}
_POOL = {
    "post_layernorm": "norm1",
    "head.probe": "probe",
    "head.attention.in_proj": "qkv",
    "head.attention.out_proj": "out",
    "head.layernorm": "norm2",
    "head.mlp.fc1": "up",
    "head.mlp.fc2": "down",
}


def read_blueprint(repository: Repository, config: Settings) -> Blueprint:
    name = repository.name
    vision = _USUAL_VISION | (config.get("vision_config") or {})
    text = _USUAL_TEXT | (config.get("text_config") or {})
    size, processor = vision["hidden_size"], hf.read_image_processor(repository)
    if not vision["vision_use_head"]:
        raise unsupported(name, "has no pooling head (vision_use_head)")
    if (resample := processor.get("resample", 3)) not in _PILLOW_FILTERS:
        raise unsupported(name, f"has Pillow's filter {resample!r}", "It takes bilinear (2) and bicubic (3).")
    settings = repository.read_json("tokenizer_config.json", required=True)
    end, padding = (_content(settings[key]) for key in ("eos_token", "pad_token"))
    start = _content(settings["bos_token"]) if settings.get("add_bos_token") else None
    drops_punctuation = settings.get("tokenizer_class") == "SiglipTokenizer"
    return Blueprint(
        vision=VisionConfig(
            **hf.vision_fields(name, vision, size),
            pre_norm=False,
            projection=False,
            pooling="attention",
            prefix_tokens=0,
        ),
        text=TextConfig(
            **hf.transformer_fields(name, text, size),
            vocabulary_size=text["vocab_size"],
            context_length=text["max_position_embeddings"],
            causal=False,
            pooling="last_row",
            projection_bias=True,
            host_embedding=True,
            tokenizer=TokenizerConfig(
                repair_text=False, start_token=start, end_token=end, padding_token=padding
            ),
        ),
        resize=_PILLOW_FILTERS[resample],
        fit="stretch",
        read_vocabulary=cache(partial(_read_vocabulary, repository, drops_punctuation)),
        **hf.normalisation(name, processor, 0.5, 0.5),
    )


def read_weights(repository: Repository, config: Settings, blueprint: Blueprint) -> RawWeights:
    pool = {theirs: f"blocks.{blueprint.vision.layers}.{ours}" for theirs, ours in _POOL.items()}
    vision = (r"vision_model\.", hf.VISION_NAMES | pool)
    text = (r"text_model\.", hf.TEXT_NAMES | {"head": "projection"})
    ignored = r"logit_(scale|bias)|.*position_ids"
    return take_towers(hf.read_state(repository), repository.name, vision, text, ignored=ignored)


def _content(token: str | Settings) -> str:
    return token if isinstance(token, str) else token["content"]


def _read_vocabulary(repository: Repository, drops_punctuation: bool) -> str:
    content = repository.read_json("tokenizer.json", required=True)
    content |= {"padding": None, "truncation": None}
    if drops_punctuation:  # SiglipTokenizer drops all of it, but the first SigLIP's file spares / < and >
        drop = {"type": "Replace", "pattern": {"Regex": f"[{re.escape(string.punctuation)}]"}, "content": ""}
        steps = filter(None, [drop, content.get("normalizer")])
        content["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
    # Merges as "left right", and not as pairs, load in half of the time and memory.
    merges = content.get("model", {}).get("merges", [])
    if all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
        merges[:] = map(" ".join, merges)
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))
