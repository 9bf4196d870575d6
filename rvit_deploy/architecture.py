"""The shape of a model, as both export and the runtime know it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from rvit_deploy.reductions import Reduction

Activation: TypeAlias = Literal["gelu", "gelu_tanh", "quick_gelu"]
PEncoder: TypeAlias = Literal["residual", "cached"]
P_ENCODERS: tuple[PEncoder, ...] = get_args(PEncoder)

# "i" is the plain ViT. "i_cached" is the same, and also returns each layer's keys and values.
Role: TypeAlias = Literal["i", "i_cached", "p", "text"]


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    width: int
    layers: int
    heads: int
    mlp_width: int
    activation: Activation
    norm_eps: float
    feature_size: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True, kw_only=True)
class VisionConfig(TransformerConfig):
    image_size: int
    patch_size: int
    pre_norm: bool
    projection: bool
    # The output width of each linear layer of the residual tokenizer; empty if there is none.
    residual_widths: tuple[int, ...] = ()
    reduction: Reduction = field(default_factory=Reduction)

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid**2

    @property
    def patch_values(self) -> int:
        return self.patch_size**2 * 3

    def kept_patches(self, drop: float) -> int:
        return max(1, round(self.patches * (1 - drop)))

    def p_tokens(self, kept: int) -> float:
        """How many frame tokens the mean layer of a P pass works on, if the host sends `kept` patches."""
        if self.reduction.kind == "resize":
            return (self.reduction.resize_pixels // self.patch_size) ** 2
        total, layers = 0.0, max(1, self.layers - 1)  # the last one carries only the class token on
        for _ in range(layers):
            merged = self.reduction.merged_from(kept)
            total += kept - merged * 2 / 3  # the MLP, two thirds of a layer, comes after the merge
            kept -= merged
        return total / layers


@dataclass(frozen=True, kw_only=True)
class TextConfig(TransformerConfig):
    vocabulary_size: int
    context_length: int
