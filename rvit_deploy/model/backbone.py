"""Builds a `Backbone`, the torch modules and their fingerprint, from a checkpoint's renamed tensors."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from rvit_deploy.bundle import FORMAT_VERSION, Manifest, Preprocessing, ResizeFilter, TextConfig, VisionConfig
from rvit_deploy.errors import ExportError
from rvit_deploy.model.reductions import resize_grid
from rvit_deploy.model.towers import TextTower, ViT
from rvit_deploy.options import Fit
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.text.vocabulary import tokenizer_json
from rvit_deploy.utils import Array

Tower = TypeVar("Tower", bound=nn.Module)
Weights = dict[str, Tensor]

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
CLIP_LOGIT_SCALE = 100.0
_TOKEN_TABLE = "token_embedding.weight"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """A model's architecture and preprocessing: everything but its weights."""

    vision: VisionConfig
    text: TextConfig | None = None
    labels: tuple[str, ...] = ()
    mean: tuple[float, ...] = CLIP_MEAN  # of pixels scaled to 0..1
    std: tuple[float, ...] = CLIP_STD
    resize: ResizeFilter = "bicubic"
    fit: Fit = "crop"  # as the model was trained
    resize_grid: bool = False  # the position embeddings were learnt at another picture size
    read_vocabulary: Callable[[], str] = field(default=tokenizer_json, compare=False)  # a tokenizer.json

    @property
    def default_fit(self) -> Fit:
        """It shows the whole picture. docs/measurements.md#fit compares the two that do."""
        return "pad" if self.fit == "crop" else self.fit

    def with_tokenizer(self, widths: tuple[int, ...]) -> Self:
        """The same model with a residual tokenizer of these layer widths; with none, if they are empty."""
        return replace(self, vision=replace(self.vision, residual_widths=widths))


@dataclass
class RawWeights:
    """Tensors under our modules' names, with the values that the source holds.

    `vision` differs from `ViT` where `_fold` has work to do: `patch_embedding.weight` is a convolution's,
    `positions` covers the prefix tokens and a grid of any size, and a block may have `out.scale` and
    `down.scale`. `text` always has `token_embedding.weight`.
    """

    vision: Weights
    text: Weights = field(default_factory=dict)
    classifier: Tensor | None = None
    logit_scale: Tensor | None = None  # its logarithm, as CLIP learns it
    residual_widths: tuple[int, ...] = ()  # of the tokenizer in `vision`, if the source has one


@dataclass(frozen=True, kw_only=True)
class Backbone:
    blueprint: Blueprint
    vision: ViT
    text: TextTower | None
    token_table: Array | None  # under `host_embedding`
    label_vectors: Tensor | None
    fingerprint: str
    source: str
    random_weights: bool
    logit_scale: float = CLIP_LOGIT_SCALE  # turns cosines of pictures and sentences into logits
    distilled_drop: float | None = None  # the share of patches that `distill` dropped

    @property
    def towers(self) -> dict[str, nn.Module]:
        return {"image": self.vision, "text": self.text} if self.text else {"image": self.vision}

    def sentence_tokenizer(self) -> SentenceTokenizer:
        assert self.blueprint.text
        return SentenceTokenizer(self.blueprint.read_vocabulary(), self.blueprint.text, self.token_table)


def describe(backbone: Backbone, drop: float | None = None) -> Manifest:
    """The backbone's manifest, with no graphs and no files yet."""
    blueprint = backbone.blueprint
    drop = blueprint.vision.reduction.settle_drop(drop, backbone.distilled_drop)
    return Manifest(
        format_version=FORMAT_VERSION,
        source=backbone.source,
        fingerprint=backbone.fingerprint,
        random_weights=backbone.random_weights,
        collapsed=False,
        p_encoder=blueprint.vision.p_encoder,
        drop=drop,
        kept_patches=blueprint.vision.kept_patches(drop),
        preprocessing=Preprocessing(
            resize=blueprint.resize,
            fit=blueprint.default_fit,
            trained_fit=blueprint.fit,
            mean=blueprint.mean,
            std=blueprint.std,
        ),
        vision=blueprint.vision,
        text=blueprint.text,
        graphs={},
        files={},
    )


def per_channel(values: ArrayLike, divisor: float = 1) -> tuple[float, ...]:
    """A mean or a deviation for each of R, G and B, from one number or three."""
    return tuple(float(value) / divisor for value in np.broadcast_to(values, 3))


def assemble(blueprint: Blueprint, raw: RawWeights, source: str, *, random_weights: bool = False) -> Backbone:
    classifier = {} if raw.classifier is None else {"classifier.weight": raw.classifier}
    # Not merged into one dict: the towers use the same names.
    for name, tensor in (*raw.vision.items(), *raw.text.items(), *classifier.items()):
        if tensor.dtype not in _FLOATS:
            raise ExportError(f"{source} is quantised: {name} is {tensor.dtype}. Give its float weights.")
        if not tensor.isfinite().all():
            raise ExportError(f"{source} is damaged: {name} holds NaN or infinity.")
    if raw.classifier is not None and raw.classifier.shape != (len(blueprint.labels), blueprint.vision.width):
        raise ExportError(f"{source} has {len(raw.classifier)} classes but {len(blueprint.labels)} labels.")
    text, table = None, None
    try:
        vision = build_tower(ViT, blueprint.vision, _fold(blueprint, raw.vision))
        if blueprint.text:
            weights = dict(raw.text)
            if blueprint.text.host_embedding:
                # FP16 halves a bundle's largest file, and moves a cosine by under 1e-6.
                table = weights.pop(_TOKEN_TABLE).half().numpy()
                if table.shape != (blueprint.text.vocabulary_size, blueprint.text.width):
                    raise RuntimeError(f"{_TOKEN_TABLE} has the shape {list(table.shape)}.")
            text = build_tower(TextTower, blueprint.text, weights).float()
    except (IndexError, KeyError, RuntimeError) as error:
        cause = str(error).splitlines()[-1].strip()[:250]
        raise ExportError(f"The weights of {source} do not fit the model that was named: {cause}") from error
    log_scale = raw.logit_scale
    return Backbone(
        blueprint=blueprint,
        vision=vision,
        text=text,
        token_table=table,
        label_vectors=None if raw.classifier is None else functional.normalize(raw.classifier.float()),
        fingerprint=fingerprint(blueprint, raw.vision),
        source=source,
        random_weights=random_weights,
        logit_scale=CLIP_LOGIT_SCALE if log_scale is None else float(log_scale.float().exp().mean()),
    )


def shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def build_tower(kind: Callable[[Any], Tower], config: object, weights: Mapping[str, Tensor]) -> Tower:
    """A frozen `kind(config)` that shares these weights. No memory is spent on initial values."""
    with torch.device("meta"):
        tower = kind(config)
    tower.load_state_dict({name: tensor.contiguous() for name, tensor in weights.items()}, assign=True)
    return tower.eval().requires_grad_(False)


def fingerprint(blueprint: Blueprint, vision: Weights) -> str:
    """A hash that identifies the embedding space. Feature files store it, so it must never change.

    It hashes the source's own values, since arithmetic rounds differently from machine to machine, and
    rounds them to FP16, so that a mixed-precision copy of a model is the same model.
    """
    config = blueprint.vision
    pixels = [f"{value:.4f}" for value in (*blueprint.mean, *blueprint.std)]
    digest = hashlib.sha256(json.dumps([config.activation, config.heads, pixels]).encode())
    for name in sorted(vision):
        if not name.startswith("residual_tokenizer."):
            digest.update(name.encode())
            digest.update(vision[name].half().contiguous().numpy().astype("<f2", copy=False).data)
    return f"v1:{digest.hexdigest()[:32]}"


def _fold(blueprint: Blueprint, raw: Weights) -> Weights:
    """Fold the pixel normalisation, the layer scales and the class token's position into other weights."""
    weights = {name: tensor.float() for name, tensor in raw.items()}

    kernel = weights["patch_embedding.weight"].double().permute(0, 2, 3, 1)  # to the order of RGB pixels
    mean, std = (torch.tensor(values, dtype=torch.float64) for values in (blueprint.mean, blueprint.std))
    shift = (kernel * (mean / std)).sum((1, 2, 3))
    weights["patch_embedding.weight"] = (kernel / (255 * std)).flatten(1).float()
    weights["patch_embedding.bias"] = (weights.get("patch_embedding.bias", 0) - shift).float()

    positions = weights.pop("positions").flatten(0, -2)
    if prefix := blueprint.vision.prefix_tokens:
        weights["class_token"] = (weights["class_token"].flatten() + positions[0]).reshape(1, 1, -1)
    grid = positions[prefix:].clone()
    weights["patch_positions"] = resize_grid(grid, blueprint.vision.grid) if blueprint.resize_grid else grid

    for name in [name for name in weights if name.endswith(".scale")]:
        scale, layer = weights.pop(name), name.removesuffix("scale")
        weights[layer + "weight"] = weights[layer + "weight"] * scale[:, None]
        weights[layer + "bias"] = weights[layer + "bias"] * scale
    return weights


def seeded_weights(blueprint: Blueprint, seed: int = 0) -> RawWeights:
    """Random weights on the scale of a fresh model's, for timing and tests."""
    generator = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.from_numpy(generator.standard_normal(shape, np.float32))
        if name.endswith("weight") and len(shape) == 1:
            return 1 + 0.02 * values
        return values.mul_(values[0].numel() ** -0.5 if name.endswith("weight") else 0.02)

    config = blueprint.vision
    with torch.device("meta"):
        vision = shapes(ViT(config).state_dict())
        text = shapes(TextTower(blueprint.text).state_dict()) if blueprint.text else {}
    del vision["patch_positions"]
    vision["positions"] = (config.prefix_tokens + config.patches, config.width)
    if blueprint.text:
        text[_TOKEN_TABLE] = (blueprint.text.vocabulary_size, blueprint.text.width)
    vision["patch_embedding.weight"] = (config.width, 3, config.patch_size, config.patch_size)
    # The tokenizer is drawn last, so that both P-encoders get the same backbone.
    tokenizer = {name: vision.pop(name) for name in list(vision) if name.startswith("residual_tokenizer.")}
    raw = RawWeights(
        vision={name: draw(name, shape) for name, shape in vision.items()},
        text={name: draw(name, shape) for name, shape in text.items()},
        classifier=draw("weight", (len(blueprint.labels), config.width)) if blueprint.labels else None,
    )
    raw.vision |= {name: draw(name, shape) for name, shape in tokenizer.items()}
    return raw
