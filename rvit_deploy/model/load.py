"""Finds the weights that a backbone's name refers to, and decides which P-encoder they support."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rvit_deploy.bundle import PEncoder, ReductionOptions, from_json
from rvit_deploy.errors import DownloadError, ExportError, OptionError, mention
from rvit_deploy.model import distilled
from rvit_deploy.model.authors import read_authors_checkpoint
from rvit_deploy.model.backbone import Backbone, Blueprint, RawWeights, assemble, seeded_weights
from rvit_deploy.model.families import family_of
from rvit_deploy.model.families import open_clip as from_open_clip
from rvit_deploy.model.repository import Repository
from rvit_deploy.model.tensors import read_content, read_tensors, tensors_of
from rvit_deploy.utils import logger

PAPER_SIZES = {"B/32": "ViT-B-32:openai", "B/16": "ViT-B-16:openai", "L/14": "ViT-L-14:openai"}
_OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


class _Source(NamedTuple):
    blueprint: Blueprint
    read_weights: Callable[[], RawWeights]
    is_open_clip: bool = True
    quick_gelu_name: str | None = None  # of the same model with QuickGELU, where the name leaves that open


def load_backbone(
    name: str,
    *,
    checkpoint: Path | None = None,
    random_weights: bool = False,
    p_encoder: PEncoder | None = None,
    reduction: ReductionOptions | None = None,
) -> Backbone:
    """Load a model. It has a residual tokenizer if, and only if, its P-encoder is to be `residual`."""
    if checkpoint and random_weights:
        raise OptionError(f"{mention('checkpoint')} and {mention('random_weights')} exclude each other.")
    options = reduction or {}
    kind = options.get("reduction") or "drop"
    if kind != "drop" and p_encoder == "cached":
        raise OptionError(f"`cached` cannot {kind} patches. Use {mention('p_encoder', 'residual')}.")
    content = read_content(checkpoint) if checkpoint else None
    load_plain = partial(load_backbone, name, random_weights=random_weights, p_encoder="cached")
    if checkpoint and distilled.is_distilled(content):
        if p_encoder == "cached":
            raise OptionError(
                f"{checkpoint} holds only a tokenizer, which `cached` does not use.",
                f"Leave out {mention('p_encoder')}.",
            )
        return distilled.load_distilled(checkpoint, content, options, load_plain)
    if kind == "drop":
        return _load_whole(name, checkpoint, content, random_weights, p_encoder)
    if not random_weights:
        raise ExportError(
            f"`{kind}` needs a tokenizer that was trained for it.",
            f"Pass as {mention('checkpoint')} the file of: rvit-deploy distill VIDEOS --reduction {kind} ...",
        )
    plain = load_plain()
    return distilled.with_tokenizer(plain, plain.vision.config.choose_reduction(options))


def _load_whole(
    name: str, checkpoint: Path | None, content: object, random_weights: bool, p_encoder: PEncoder | None
) -> Backbone:
    """Load a model whose residual tokenizer, if it has one, is in the same checkpoint."""
    if name.upper() in PAPER_SIZES:
        name = name.upper()
    blueprint, read_weights, is_open_clip, quick_gelu_name = _locate(PAPER_SIZES.get(name, name))
    from_authors = name in PAPER_SIZES and p_encoder != "cached"

    if random_weights:
        if from_authors or p_encoder == "residual":
            blueprint = blueprint.with_tokenizer((blueprint.vision.width,))
        return assemble(blueprint, seeded_weights(blueprint), f"{name}, random weights", random_weights=True)

    if checkpoint:
        if not is_open_clip:
            raise OptionError(
                f"{mention('checkpoint')} takes an open_clip model's weights, and {name} is not one.",
                "For any other backbone, it takes only a file from distill.",
            )
        origin = f"{name}, from {checkpoint.name}"
        raw = from_open_clip.read_weights(blueprint, tensors_of(content, checkpoint), origin)
        if quick_gelu_name:  # a state dict does not say which activation it was trained with
            advice = "%s uses plain GELU. If %s holds OpenAI's or the authors' weights, use the backbone %s."
            logger.warning(advice, name, checkpoint.name, quick_gelu_name)
    elif from_authors:
        origin, p_encoder = f"{name}, the authors' checkpoint", "residual"
        state, path = read_authors_checkpoint(name)
        raw = from_open_clip.read_weights(blueprint, state, str(path))
    else:
        origin, raw = PAPER_SIZES.get(name, name), read_weights()

    if p_encoder == "cached":
        raw.vision = {key: value for key, value in raw.vision.items() if "residual_tokenizer" not in key}
    elif raw.residual_widths:
        blueprint = blueprint.with_tokenizer(raw.residual_widths)
    elif p_encoder == "residual":
        raise ExportError(
            f"{origin} has no trained residual tokenizer, and an untrained one gives wrong features.",
            f"Pass a checkpoint from distill, or use {mention('p_encoder', 'cached')}.",
        )
    elif checkpoint:
        logger.warning("%s has no residual tokenizer, so the P-encoder is `cached`.", checkpoint)
    return assemble(blueprint, raw, origin)


def read_blueprint(name: str) -> Blueprint:
    """The architecture of the model that `name` refers to, without fetching its weights."""
    return _locate(PAPER_SIZES.get(name.upper(), name)).blueprint


def _locate(name: str) -> _Source:
    if os.path.isdir(name):  # noqa: PTH112 (Path takes "" for the working folder, and raises on a long name)
        return _in_repository(Repository(name, on_hub=False))
    if os.path.isfile(name):  # noqa: PTH113
        raise OptionError(f"{name} is a file. Pass it as {mention('checkpoint')}, with its model's name.")
    hub_id = name.removeprefix("hf-hub:")
    if hub_id.count("/") == 1 and ":" not in hub_id and not hub_id.startswith((".", "/", "~", "ViT-")):
        return _in_repository(Repository(hub_id, on_hub=True))
    return _in_open_clip(name)


def _in_repository(repository: Repository) -> _Source:
    name = repository.name
    try:
        config = repository.read_json("config.json", "open_clip_config.json", required=True)
        if "model_type" in config:
            family = family_of(name, config["model_type"])
            blueprint = family.read_blueprint(repository, config)
            read_weights = partial(family.read_weights, repository, config, blueprint)
        elif own := repository.read_json("open_clip_config.json"):
            blueprint = from_open_clip.read_blueprint(name, own["model_cfg"], own.get("preprocess_cfg", {}))
            read_weights = partial(_read_open_clip, repository, blueprint, name)
        else:
            raise ExportError(f"{name} is not a transformers or an open_clip model: it names no model_type.")
        _validate(blueprint)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ExportError(f"The configuration of {name} is not valid: {cause}.") from error
    return _Source(blueprint, read_weights, is_open_clip="model_type" not in config)


def _validate(blueprint: Blueprint) -> None:
    for tower in filter(None, (blueprint.vision, blueprint.text)):
        from_json(asdict(tower), type(tower))  # whatever a manifest's reader would refuse
        if tower.width % tower.heads:
            raise ValueError(f"a width of {tower.width} does not divide into {tower.heads} heads")
    if not all(map(math.isfinite, blueprint.mean + blueprint.std)) or min(blueprint.std) <= 0:
        raise ValueError(f"the pixel mean is {blueprint.mean} and the deviation {blueprint.std}")


def _in_open_clip(name: str) -> _Source:
    import open_clip

    model, _, tag = name.partition(":")
    model = model.replace("/", "-")  # OpenAI writes ViT-B/32, and open_clip accepts that
    if model not in (known := open_clip.list_models()):
        raise OptionError(
            f"Unknown backbone {name!r}. Give B/32, B/16, L/14, an open_clip NAME:TAG, "
            "a Hugging Face id such as google/siglip2-base-patch16-224, or a folder."
        )
    pretrained = open_clip.get_pretrained_cfg(model, tag)
    blueprint = from_open_clip.read_blueprint(name, open_clip.get_model_config(model), pretrained)
    tags = ", ".join(open_clip.list_pretrained_tags_by_model(model)) or "none"
    no_tag = OptionError(f"{name} names no published weights. Give {model}:TAG (tags: {tags}).")
    if tag and not pretrained:
        raise no_tag

    def read_weights() -> RawWeights:
        if not pretrained:
            raise no_tag
        hub_id, _, file = pretrained.get("hf_hub", "").rpartition("/")
        if not hub_id:
            raise DownloadError(
                f"{name} is not on the hub. Its file is {pretrained['url']}.",
                f"Fetch it, and pass it as {mention('checkpoint')}.",
            )
        return _read_open_clip(Repository(hub_id, on_hub=True), blueprint, name, file)

    sibling = f"{model}-quickgelu"
    return _Source(blueprint, read_weights, quick_gelu_name=sibling if not tag and sibling in known else None)


def _read_open_clip(repository: Repository, blueprint: Blueprint, name: str, file: str = "") -> RawWeights:
    path = repository.get(file) if file else repository.get(*_OPEN_CLIP_FILES)
    return from_open_clip.read_weights(blueprint, read_tensors(path), name)
