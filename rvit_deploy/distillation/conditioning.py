"""What makes the `fast` recipe fast: noise on the features, a whitened input, and Muon.

The tokenizer must learn to pass any feature through the frozen ViT. A few videos show it only a few
directions of the feature space, and at very unequal scales. Noise shows it the others, and whitening and
Muon let it learn them all at one pace.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rvit_deploy.utils import Floats

NOISE = 0.5  # its length, beside a unit feature
_MOMENTUM = 0.95
_LEAST_SINGULAR_VALUE = 0.002  # of the update's norm; smaller ones are not raised to 1


def with_noise(features: Floats, generator: np.random.Generator) -> Floats:
    """Unit `[N, D]` rows that have all been moved by the same random vector."""
    size = features.shape[1]
    moved = features + generator.standard_normal(size, np.float32) * np.float32(NOISE / size**0.5)
    unit: Floats = moved / np.linalg.norm(moved, axis=1, keepdims=True)
    return unit


class Whitening:
    """Gives noisy I-features a mean of zero, and the same variance in every direction."""

    def __init__(self, features: Tensor) -> None:
        count, size = features.shape
        self.mean = features.mean(0)
        centred = (features - self.mean).double()
        variances, axes = torch.linalg.eigh(centred.T @ centred / count)
        self.matrix: Tensor = ((axes / (variances * size + NOISE**2).sqrt()) @ axes.T).float()

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> None:
        """Make a layer that was trained on whitened features read plain ones."""
        layer.weight.copy_(layer.weight @ self.matrix)
        layer.bias.sub_(layer.weight @ self.mean)


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum of one matrix (Jordan et al., 2024).

    torch's own Muon iterates in bfloat16, which takes seconds a step on a CPU that has no such type.
    """

    def __init__(self, weight: Tensor, lr: float) -> None:
        super().__init__([weight], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (weight,) = group["params"]
        momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
        update = weight.grad + _MOMENTUM * momentum.mul_(_MOMENTUM).add_(weight.grad)
        left, values, right = torch.linalg.svd(update, full_matrices=False)
        values = values / values.hypot(_LEAST_SINGULAR_VALUE * values.norm()).clamp(min=1e-30)
        weight.sub_(group["lr"] * (left * values) @ right)
