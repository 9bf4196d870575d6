"""Reads weight files, and renames their tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from rvit_deploy.errors import ExportError
from rvit_deploy.model.backbone import Weights


def read_tensors(path: Path) -> Weights:
    """The tensors of a safetensors or `torch.save` file. No code in the file is run."""
    from safetensors.torch import load_file

    if not path.is_file():
        raise ExportError(f"{path} is not a file.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise ExportError(
            f"{path} is damaged, or is not a checkpoint of plain tensors ({type(error).__name__})."
        ) from error
    if isinstance(content, Mapping):
        content = content.get("state_dict", content)
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise ExportError(f"{path} holds no state_dict.")
    return {
        str(name).removeprefix("module."): value
        for name, value in content.items()
        if isinstance(value, Tensor)
    }


def take(source: Weights, prefix: str, names: Mapping[str, str]) -> Weights:
    """Move out of `source` each tensor whose name is `prefix`, a pattern of `names`, and perhaps a suffix."""
    taken = {}
    for pattern, ours in names.items():
        matcher = re.compile(rf"{prefix}{pattern}(?P<suffix>[._]weight|[._]bias|)")
        for name in list(source):
            if match := matcher.fullmatch(name):
                taken[match.expand(ours) + match["suffix"].replace("_", ".")] = source.pop(name)
    return taken


def in_blocks(pattern: str, names: Mapping[str, str]) -> dict[str, str]:
    """The `names` of one block, for every block under `pattern`."""
    return {rf"{pattern}\.(\d+)\.{theirs}": rf"blocks.\1.{ours}" for theirs, ours in names.items()}


def refuse_leftovers(source: Weights, ignored: str, origin: str) -> None:
    """A tensor that we have no place for is a part of the model that we would silently leave out."""
    if left := sorted(name for name in source if not re.fullmatch(ignored, name)):
        raise ExportError(
            f"{origin} is not a plain ViT: it has {len(left)} tensors that this model has no place for, "
            f"such as {left[0]}."
        )


def require(weights: Weights, names: list[str], origin: str) -> None:
    if missing := [name for name in names if name not in weights]:
        raise ExportError(f"{origin} does not hold the whole model: it has nothing for {missing[0]}.")
