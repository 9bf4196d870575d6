"""Finds the weights that a `--backbone` names, and decides which P-encoder they support."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rvit_deploy.bundle import PEncoder, ReductionOptions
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


@dataclass(frozen=True)
class _Source:
    blueprint: Blueprint
    read: Callable[[], tuple[Blueprint, RawWeights]]
    is_open_clip: bool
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
        raise OptionError(
            "A checkpoint and random weights exclude each other.", f"Leave out {mention('random_weights')}."
        )
    options = reduction or ReductionOptions()
    reduces = options.kind not in (None, "drop")
    if reduces and p_encoder == "cached":
        raise OptionError(
            f"`cached` can only drop patches, and cannot {options.kind}.",
            f"Use {mention('p_encoder', 'residual')}.",
        )
    content = read_content(checkpoint) if checkpoint else None
    if checkpoint and distilled.is_distilled(content):
        if p_encoder == "cached":
            raise OptionError(
                f"{checkpoint} holds only a tokenizer, which `cached` does not use.",
                f"Leave out {mention('p_encoder')}.",
            )
        trained_for = distilled.read_reduction(checkpoint, content, options)
        return distilled.attach(load_backbone(name, p_encoder="cached"), trained_for, checkpoint, content)
    if not reduces:
        return _load_whole(name, checkpoint, content, random_weights, p_encoder)
    if not random_weights:
        raise ExportError(
            f"`{options.kind}` needs a tokenizer that was trained for it.",
            f"Pass as {mention('checkpoint')} the file of: "
            f"rvit-deploy distill VIDEOS --reduction {options.kind} ...",
        )
    plain = load_backbone(name, random_weights=True, p_encoder="cached")
    chosen = options.settle(grid=plain.vision.config.grid, patch_size=plain.vision.config.patch_size)
    return distilled.with_tokenizer(plain, chosen, distilled.untrained_weights(plain, chosen, 0))


def _load_whole(
    name: str, checkpoint: Path | None, content: object, random_weights: bool, p_encoder: PEncoder | None
) -> Backbone:
    """Load a model whose residual tokenizer, if it has one, is in the same checkpoint."""
    name = name.upper() if name.upper() in PAPER_SIZES else name
    source = _locate(PAPER_SIZES.get(name, name))
    from_authors = name in PAPER_SIZES and p_encoder != "cached"

    if random_weights:
        blueprint = source.blueprint
        if from_authors or p_encoder == "residual":
            blueprint = blueprint.with_tokenizer((blueprint.vision.width,))
        return assemble(blueprint, seeded_weights(blueprint), f"{name}, random weights", random_weights=True)

    if checkpoint:
        if not source.is_open_clip:
            raise OptionError(
                f"{mention('checkpoint')} takes an open_clip model's weights, and {name} is not one.",
                "For any other backbone, it takes only a file from distill.",
            )
        origin = f"{name}, from {checkpoint.name}"
        blueprint, raw = from_open_clip.read_weights(
            source.blueprint, tensors_of(content, checkpoint), origin
        )
        if source.quick_gelu_name:  # a state dict does not say which activation it was trained with
            logger.warning(
                "%s uses plain GELU. If %s holds OpenAI's or the authors' weights, use the backbone %s.",
                name,
                checkpoint.name,
                source.quick_gelu_name,
            )
    elif from_authors:
        origin, p_encoder = f"{name}, the authors' checkpoint", "residual"
        state, path = read_authors_checkpoint(name)
        blueprint, raw = from_open_clip.read_weights(source.blueprint, state, str(path))
    else:
        origin = PAPER_SIZES.get(name, name)
        blueprint, raw = source.read()

    if p_encoder == "cached":
        blueprint = blueprint.with_tokenizer(())
        raw.vision = {key: value for key, value in raw.vision.items() if "residual_tokenizer" not in key}
    elif not blueprint.vision.residual_widths:
        if p_encoder == "residual":
            raise ExportError(
                f"{origin} has no trained residual tokenizer, and an untrained one gives wrong features.",
                f"Pass a checkpoint from distill, or use {mention('p_encoder', 'cached')}.",
            )
        if checkpoint:
            logger.warning("%s has no residual tokenizer, so the P-encoder is `cached`.", checkpoint)
    return assemble(blueprint, raw, origin)


def read_blueprint(name: str) -> Blueprint:
    """The architecture of the model that `name` refers to, without fetching its weights."""
    return _locate(PAPER_SIZES.get(name.upper(), name)).blueprint


def _locate(name: str) -> _Source:
    if os.path.isdir(name):  # noqa: PTH112 (Path takes "" for the working folder, and raises on a long name)
        return _in_repository(Repository(name, on_hub=False))
    if os.path.isfile(name):  # noqa: PTH113
        raise OptionError(
            f"{name} is a file.", f"Pass it as {mention('checkpoint')}, and name its model as the backbone."
        )
    hub_id = name.removeprefix("hf-hub:")
    if hub_id.count("/") == 1 and ":" not in hub_id and not hub_id.startswith((".", "/", "~", "ViT-")):
        return _in_repository(Repository(hub_id, on_hub=True))
    return _in_open_clip(name)


def _in_repository(repository: Repository) -> _Source:
    name = repository.name
    try:
        config = repository.read_json(repository.get("config.json", "open_clip_config.json").name)
        if "model_type" in config:
            family = family_of(name, config["model_type"])
            blueprint = family.read_blueprint(repository, config)
            return _Source(
                blueprint,
                lambda: (blueprint, family.read_weights(repository, config, blueprint)),
                is_open_clip=False,
            )
        if not (config := repository.read_json("open_clip_config.json")):
            raise ExportError(
                f"{name} is not a transformers or an open_clip model: its config.json names no model_type."
            )
        blueprint = from_open_clip.read_blueprint(name, config["model_cfg"], config.get("preprocess_cfg", {}))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ExportError(f"The configuration of {name} is not valid: {cause}.") from error
    return _open_clip_source(name, blueprint, lambda: repository.get(*_OPEN_CLIP_FILES))


def _in_open_clip(name: str) -> _Source:
    import open_clip

    model, _, tag = name.partition(":")
    model = model.replace("/", "-")  # OpenAI writes ViT-B/32, and open_clip accepts that
    models = open_clip.list_models()
    if model not in models:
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

    def download() -> Path:
        if not pretrained:
            raise no_tag
        hub_id, _, file = pretrained.get("hf_hub", "").rpartition("/")
        if not hub_id:
            raise DownloadError(
                f"{name} is not on the hub. Its file is {pretrained['url']}.",
                f"Fetch it, and pass it as {mention('checkpoint')}.",
            )
        return Repository(hub_id, on_hub=True).get(*((file,) if file else _OPEN_CLIP_FILES))

    sibling = f"{model}-quickgelu"
    return _open_clip_source(name, blueprint, download, sibling if not tag and sibling in models else None)


def _open_clip_source(
    name: str, blueprint: Blueprint, file: Callable[[], Path], quick_gelu_name: str | None = None
) -> _Source:
    return _Source(
        blueprint,
        lambda: from_open_clip.read_weights(blueprint, read_tensors(file()), name),
        is_open_clip=True,
        quick_gelu_name=quick_gelu_name,
    )
