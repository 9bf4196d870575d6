"""Rebuilds the torch modules from a bundle's weight files."""

import torch
from torch import Tensor

from rvit_deploy.bundle import Bundle
from rvit_deploy.model.backbone import fill
from rvit_deploy.model.vit import ViT
from rvit_deploy.weight_file import read_weight_file


def rebuild_vision(bundle: Bundle) -> ViT:
    with torch.device("meta"):
        vit = ViT(bundle.manifest.vision)
    return fill(vit, _tensors(bundle, bundle.graph("i", "fp32").weights))


def _tensors(bundle: Bundle, file: str) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in read_weight_file(bundle.verified(file)).items()}
