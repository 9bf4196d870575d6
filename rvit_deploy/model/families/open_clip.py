"""Reads open_clip's configurations and state dicts, and the authors' checkpoints, which extend them."""

from dataclasses import asdict

from rvit_deploy.bundle import TextConfig, VisionConfig
from rvit_deploy.errors import ExportError
from rvit_deploy.model.backbone import CLIP_MEAN, CLIP_STD, Blueprint, RawWeights, Weights, per_channel
from rvit_deploy.model.repository import Settings
from rvit_deploy.model.tensors import in_blocks, refuse_leftovers, require, take, take_towers, unsupported
from rvit_deploy.options import Fit
from rvit_deploy.text.vocabulary import VOCABULARY_SIZE

# Any other setting must be at open_clip's default.
_LOSS_SETTINGS = {"init_logit_scale", "init_logit_bias", "nonscalar_logit_scale"}
_MODEL_SETTINGS = _LOSS_SETTINGS | {"embed_dim", "vision_cfg", "text_cfg", "quick_gelu", "custom_text"}
_TOWER_SETTINGS = {"width", "layers", "mlp_ratio"}
_VISION_SETTINGS = _TOWER_SETTINGS | {"head_width", "image_size", "patch_size", "patch_dropout", "no_ln_pre"}
_TEXT_SETTINGS = _TOWER_SETTINGS | {"heads", "context_length"}

_FITS: dict[str, Fit] = {"squash": "stretch", "longest": "pad"}

_BLOCKS = in_blocks(
    r"transformer\.resblocks",
    {
        "ln_1": "norm1",
        "attn.in_proj": "qkv",
        "attn.out_proj": "out",
        "ln_2": "norm2",
        "mlp.c_fc": "up",
        "mlp.c_proj": "down",
    },
)
_VISION = _BLOCKS | {
    "conv1": "patch_embedding",
    "class_embedding": "class_token",
    "positional_embedding": "positions",
    "ln_pre": "pre_norm",
    "ln_post": "post_norm",
    "proj": "projection.weight",
}
_TEXT = _BLOCKS | {
    "token_embedding": "token_embedding",
    "positional_embedding": "positions",
    "ln_final": "post_norm",
    "text_projection": "projection.weight",
}
_TOKENIZERS = ("projection_residual_feature", "proj_head")
_IGNORED = r"logit_(scale|bias)|(text\.)?attn_mask|input_resolution|context_length|vocab_size"


def read_blueprint(name: str, model: Settings, preprocess: Settings) -> Blueprint:
    from open_clip import CLIPTextCfg, CLIPVisionCfg

    odd = [key for key in model if key not in _MODEL_SETTINGS]
    vision, text = asdict(CLIPVisionCfg()), asdict(CLIPTextCfg(vocab_size=VOCABULARY_SIZE))
    for tower, key, free in ((vision, "vision_cfg", _VISION_SETTINGS), (text, "text_cfg", _TEXT_SETTINGS)):
        given = model.get(key, {})
        odd += [f"{key}.{k}={v!r}" for k, v in given.items() if k not in free and v != tower.get(k)]
        tower.update(given)
    if vision["timm_model_name"]:
        odd = [f"timm's image tower {vision['timm_model_name']}"]
    elif isinstance(vision["layers"], list | tuple):
        odd.insert(0, "a ResNet image tower")
    elif not isinstance(vision["image_size"], int) or vision["image_size"] % (vision["patch_size"] or 1):
        odd.append(f"image_size={vision['image_size']} with patch_size={vision['patch_size']}")
    if odd:
        accepted = "It takes a plain ViT with a class token, and CLIP's text tower."
        raise unsupported(name, f"has {', '.join(odd[:3])}", accepted)
    is_quick = model.get("quick_gelu") or preprocess.get("quick_gelu")

    def shared(tower: Settings) -> Settings:
        return {
            "width": tower["width"],
            "layers": tower["layers"],
            "mlp_width": int(tower["width"] * tower["mlp_ratio"]),
            "activation": "quick_gelu" if is_quick else "gelu",
            "norm_eps": 1e-5,
            "feature_size": model["embed_dim"],
        }

    return Blueprint(
        vision=VisionConfig(
            **shared(vision),
            heads=vision["width"] // vision["head_width"],
            image_size=vision["image_size"],
            patch_size=vision["patch_size"],
            pre_norm=not vision["no_ln_pre"],
            projection=True,
        ),
        text=TextConfig(
            **shared(text),
            heads=text["heads"],
            vocabulary_size=VOCABULARY_SIZE,
            context_length=text["context_length"],
        ),
        mean=per_channel(preprocess.get("mean", CLIP_MEAN)),
        std=per_channel(preprocess.get("std", CLIP_STD)),
        resize="bilinear" if preprocess.get("interpolation") == "bilinear" else "bicubic",
        fit=_FITS.get(preprocess.get("resize_mode", ""), "crop"),
    )


def read_weights(blueprint: Blueprint, state: Weights, origin: str) -> RawWeights:
    """Move the tensors out of a state dict, with the residual tokenizer if it has one."""
    # The authors' files hold the tokenizer twice, as a Sequential with a ReLU at each odd index.
    copies = [take(state, rf"visual\.{name}\.", {r"(\d+)": r"\1"}) for name in _TOKENIZERS]
    raw = take_towers(state, origin, (r"visual\.", _VISION), (r"(?:text\.)?", _TEXT), ignored=_IGNORED)
    for tower in (raw.vision, raw.text):
        tower["projection.weight"] = require(tower, "projection.weight", origin).transpose(0, -1)

    tokenizer, name = copies[0] or copies[1], f"The residual tokenizer of {origin}"
    layers = {str(2 * depth): f"residual_tokenizer.{depth}" for depth in range(len(tokenizer))}
    renamed = take(tokenizer, "", layers)
    raw.vision |= renamed
    raw.residual_widths = tuple(len(tensor) for key, tensor in renamed.items() if key.endswith("weight"))
    refuse_leftovers(tokenizer, "", name)
    if raw.residual_widths and raw.residual_widths[-1] != blueprint.vision.width:
        raise ExportError(
            f"{name} makes tokens of width {raw.residual_widths[-1]}, but the backbone's width is "
            f"{blueprint.vision.width}. Name the backbone that it belongs to."
        )
    return raw
