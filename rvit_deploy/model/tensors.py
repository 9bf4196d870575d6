"""Reads weight files, renames their tensors, and refuses a model that ours cannot represent."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from rvit_deploy.errors import ExportError
from rvit_deploy.model.backbone import RawWeights, Weights

Names = dict[str, str]  # from a pattern of their tensors' names to ours
Layout = tuple[str, Names]  # a tower's prefix and names
# What DistributedDataParallel and torch.compile put before each name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def read_tensors(path: Path) -> Weights:
    """The tensors of a safetensors or `torch.save` file. No code in the file is run."""
    return tensors_of(read_content(path), path)


def read_content(path: Path) -> object:
    try:
        stream = path.open("rb")
    except OSError as error:
        raise ExportError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        with stream:
            # A safetensors file opens with the length of its JSON header. Its name may be anything.
            if stream.read(9)[8:] == b"{":
                return load_file(path)
            members = zipfile.ZipFile(stream).namelist() if zipfile.is_zipfile(stream) else []
            if not any(name.endswith("/constants.pkl") for name in members):
                stream.seek(0)
                return torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise ExportError(
            f"{path} is damaged, or is not a checkpoint of plain tensors ({type(error).__name__})."
        ) from error
    raise ExportError(
        f"{path} is a TorchScript archive, which holds code. If you trust it, save its tensors "
        "with: torch.save(torch.jit.load(FILE, 'cpu').state_dict(), NEW_FILE)"
    )


def tensors_of(content: object, path: Path) -> Weights:
    if isinstance(content, Mapping):
        content = content.get("state_dict", content)
    entries = content.items() if isinstance(content, Mapping) else ()
    if not (tensors := {name: value for name, value in entries if isinstance(value, Tensor)}):
        raise ExportError(f"{path} holds no state_dict.")
    return {_WRAPPERS.sub("", str(name)): tensor.detach() for name, tensor in tensors.items()}


def in_blocks(pattern: str, names: Names) -> Names:
    """Expand one block's names to every numbered block under `pattern`."""
    return {rf"{pattern}\.(\d+)\.{theirs}": rf"blocks.\1.{ours}" for theirs, ours in names.items()}


def take(source: Weights, prefix: str, names: Names) -> Weights:
    """Move out of `source` each tensor whose name is `prefix`, a pattern of `names`, and perhaps a suffix."""
    taken = {}
    for pattern, ours in names.items():
        matcher = re.compile(rf"{prefix}{pattern}(?P<suffix>[._]weight|[._]bias|)")
        for name in list(source):
            if match := matcher.fullmatch(name):
                taken[match.expand(ours) + match["suffix"].replace("_", ".")] = source.pop(name)
    # `nn.MultiheadAttention` keeps three layers in one tensor.
    for name in [name for name in taken if ".qkv." in name]:
        for part, tensor in zip(("query", "key", "value"), taken.pop(name).tensor_split(3), strict=True):
            taken[name.replace("qkv", part)] = tensor.clone()
    return taken


def take_towers(state: Weights, origin: str, vision: Layout, text: Layout, *, ignored: str) -> RawWeights:
    """Move both towers out of `state`. What stays there must match `ignored`."""
    raw = RawWeights(take(state, *vision), take(state, *text), logit_scale=state.get("logit_scale"))
    require(raw.vision, "patch_embedding.weight", origin)
    refuse_leftovers(state, ignored, origin)
    return raw


def unsupported(name: str, feature: str, remedy: str = "") -> ExportError:
    return ExportError(f"{name} {feature}, which this model cannot represent.", remedy)


def refuse_leftovers(source: Weights, ignored: str, origin: str) -> None:
    """Raise if a tensor is unused and does not match `ignored`: part of the model would be left out."""
    if left := sorted(name for name in source if not re.fullmatch(ignored, name)):
        raise ExportError(
            f"{origin} is not a plain ViT: this model has no place for {len(left)} of its tensors, "
            f"such as {left[0]}."
        )


def require(weights: Weights, name: str, origin: str) -> Tensor:
    if name not in weights:
        raise ExportError(f"{origin} does not hold the model that was named: it has nothing for {name}.")
    return weights[name]
