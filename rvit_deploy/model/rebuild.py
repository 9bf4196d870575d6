"""The torch modules in either precision, from a bundle's weight files. Needs only torch and NumPy."""

from typing import cast

import numpy as np
import torch
from torch import nn

from rvit_deploy.bundle import Bundle, Role, read_extents
from rvit_deploy.model.backbone import Tower, build_tower
from rvit_deploy.model.towers import TextTower, ViT

# These layers stay in FP32 in an FP16 tower. The patch embedding takes raw pixels, so many of its weights
# would be subnormal, and its bias cancels most of its sum. The resizer feeds it. The others see one token,
# so they cost nothing.
_ALWAYS_FP32 = ("patch_embedding.", "resizer.", "post_norm.", "projection.")


def rebuild_tower(bundle: Bundle, role: Role, precision: str) -> nn.Module:
    """The torch module that matches a graph, on the CPU. Move it with `.to(device)`; never cast it."""
    path = bundle.verified(bundle.graph(role, precision).weights)
    data = np.memmap(path, np.uint8, "r")
    weights = {
        name: torch.tensor(np.ndarray(extent.shape, extent.dtype, data, extent.offset))
        for name, extent in read_extents(path).items()
    }
    if role == "text":
        return build_tower(TextTower, bundle.manifest.text, weights)
    return build_tower(ViT, bundle.manifest.vision, weights)


def rebuild_vision(bundle: Bundle) -> ViT:
    return cast(ViT, rebuild_tower(bundle, "i", "fp32"))


def to_precision(tower: Tower, precision: str) -> Tower:
    """A copy whose layers have the dtypes of the fp32 or fp16 graphs. Unchanged weights are shared."""
    assert isinstance(tower, ViT | TextTower)
    weights = {
        name: tensor.half() if precision == "fp16" and not name.startswith(_ALWAYS_FP32) else tensor.float()
        for name, tensor in tower.state_dict().items()
    }
    return build_tower(type(tower), tower.config, weights)
