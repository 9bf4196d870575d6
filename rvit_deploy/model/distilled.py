"""The residual tokenizer that `distill` trains: initial weights, saving and loading."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rvit_deploy.bundle import DropShare, Reduction, ReductionOptions, from_json
from rvit_deploy.errors import ExportError, OptionError
from rvit_deploy.model.backbone import Backbone, Weights, build_tower, shapes
from rvit_deploy.model.reductions import fixed_weights
from rvit_deploy.model.tensors import tensors_of
from rvit_deploy.model.towers import ViT
from rvit_deploy.utils import staged_file

FORMAT, FORMAT_VERSION = "rvit-deploy residual tokenizer", 1
TRAINED = ("residual_tokenizer.", "resizer.lora.")


def with_tokenizer(backbone: Backbone, reduction: Reduction, seed: int = 0) -> Backbone:
    """A `residual` backbone that shares the frozen weights of a plain one, and so its fingerprint.

    It is untrained: the tokenizer has `nn.Linear`'s distribution, and the LoRA adds zero.
    """
    plain = backbone.vision.config
    config = replace(plain, residual_widths=(plain.width,), reduction=reduction)
    generator = np.random.default_rng(seed)  # torch's seed is global

    def draw(inputs: int, *shape: int) -> torch.Tensor:
        return torch.from_numpy(generator.uniform(-1, 1, shape) / inputs**0.5).float()

    weights = dict(backbone.vision.state_dict()) | {
        "residual_tokenizer.0.weight": draw(config.feature_size, config.width, config.feature_size),
        "residual_tokenizer.0.bias": draw(config.feature_size, config.width),
    }
    if rank := reduction.lora_rank:
        weights["resizer.lora.0.weight"] = draw(config.patch_values, rank, config.patch_values)
        weights["resizer.lora.1.weight"] = torch.zeros(config.width, rank)
    if reduction.kind == "resize":
        fixed = fixed_weights(config, weights["patch_positions"])
        weights |= {f"resizer.{name}": tensor for name, tensor in fixed.items()}
    blueprint = replace(backbone.blueprint, vision=config)
    return replace(backbone, blueprint=blueprint, vision=build_tower(ViT, config, weights))


def trained_weights(vision: ViT) -> Weights:
    weights = vision.state_dict().items()
    return {name: tensor.cpu().clone() for name, tensor in weights if name.startswith(TRAINED)}


def save_distilled(path: Path, student: Backbone, drop: float, record: Mapping[str, Any]) -> None:
    """Write the trained weights. `record` describes the training, for people; no code reads it back."""
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "backbone": student.source,
        "fingerprint": student.fingerprint,
        "reduction": asdict(student.blueprint.vision.reduction),
        "drop": drop,
        "state_dict": trained_weights(student.vision),
    }
    save_content(path, content | dict(record))


def save_content(path: Path, content: Mapping[str, Any]) -> None:
    buffer = BytesIO()  # torch would hide a full disk's OSError behind an error of its own
    torch.save(content, buffer)
    with staged_file(path) as stream:
        stream.write(buffer.getbuffer())


def check_intact(path: Path) -> None:
    """Verify the archive's checksums, which `torch.load` does not."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return
    raise ExportError(f"{path} is damaged: it does not match its checksums.")


def is_distilled(content: object) -> bool:
    return isinstance(content, Mapping) and content.get("format") == FORMAT


def load_distilled(
    path: Path, content: Any, options: ReductionOptions, load_plain: Callable[[], Backbone]
) -> Backbone:
    """A backbone with a distilled file's tokenizer. The file is validated before anything is downloaded."""
    check_intact(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ExportError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade rvit-deploy.")
    try:
        reduction = from_json(content.get("reduction"), Reduction)
        drop = from_json(content.get("drop"), DropShare)
        reduction.settle_drop(drop or None)
    except ValueError as error:
        raise ExportError(f"{path} is damaged: {error}.") from error
    if not reduction.fits(options):
        raise OptionError(
            f"{path} was distilled for {reduction}, and fits no other reduction. "
            "Leave out the reduction's options, or run distill with them."
        )
    backbone = load_plain()
    if content.get("fingerprint") != backbone.fingerprint:
        raise ExportError(
            f"{path} was distilled for {content.get('backbone')} ({content.get('fingerprint')}), not for "
            f"{backbone.source} ({backbone.fingerprint}). Name that backbone, or run distill on this one."
        )
    trained = {name: tensor.float() for name, tensor in tensors_of(content, path).items()}
    student = with_tokenizer(backbone, reduction)
    expected = trained_weights(student.vision)
    if shapes(trained) != shapes(expected) or not all(each.isfinite().all() for each in trained.values()):
        raise ExportError(f"{path} is damaged: its tensors are not those of a tokenizer for this backbone.")
    student.vision.load_state_dict(trained, strict=False)
    return replace(student, source=f"{backbone.source}, with the tokenizer {path.name}", distilled_drop=drop)
