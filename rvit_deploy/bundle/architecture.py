"""The shape of a model, as both export and the runtime know it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from pydantic import PositiveInt

from rvit_deploy.bundle.reductions import Reduction

Activation: TypeAlias = Literal["gelu", "gelu_tanh", "quick_gelu"]
PEncoder: TypeAlias = Literal["residual", "cached"]
P_ENCODERS: tuple[PEncoder, ...] = get_args(PEncoder)

ResizeFilter: TypeAlias = Literal["bicubic", "bilinear"]

# "i" is the plain ViT. "i_cached" is the same, and also returns each layer's keys and values.
Role: TypeAlias = Literal["i", "i_cached", "p", "text"]


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    activation: Activation
    norm_eps: float
    feature_size: PositiveInt

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True, kw_only=True)
class VisionConfig(TransformerConfig):
    image_size: PositiveInt
    patch_size: PositiveInt
    pre_norm: bool
    projection: bool
    # The feature is the class token, or else what one learned probe gathers by attending to every token.
    pooling: Literal["class_token", "attention"] = "class_token"
    prefix_tokens: Literal[0, 1] = 1  # learned tokens ahead of the patches
    # The output width of each linear layer of the residual tokenizer; empty if there is none.
    residual_widths: tuple[PositiveInt, ...] = ()
    reduction: Reduction = field(default_factory=Reduction)

    def __post_init__(self) -> None:
        if self.prefix_tokens != (self.pooling == "class_token"):
            raise ValueError(f"prefix_tokens cannot be {self.prefix_tokens} with {self.pooling} pooling")

    @property
    def grid(self) -> int:
        """Patches along a side. Pixels that are left over, at the right and the bottom, are not seen."""
        return self.image_size // self.patch_size

    @property
    def attention_layers(self) -> int:
        """Each has keys and values, which `cached` keeps."""
        return self.layers + (self.pooling == "attention")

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
        total, layers = 0.0, max(1, self.attention_layers - 1)  # the last one carries only one token on
        for _ in range(layers):
            merged = self.reduction.merged_from(kept)
            total += kept - merged * 2 / 3  # the MLP, two thirds of a layer, comes after the merge
            kept -= merged
        return total / layers


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """What surrounds the vocabulary in `tokenizer.json`. The defaults are CLIP's."""

    lower_case: bool = True
    repair_text: bool = True  # undo mojibake and HTML escapes, as open_clip does
    start_token: str | None = "<start_of_text>"
    end_token: str = "<end_of_text>"
    padding_token: str = "!"  # fills every text up to the context length


@dataclass(frozen=True, kw_only=True)
class TextConfig(TransformerConfig):
    """The defaults are CLIP's."""

    vocabulary_size: PositiveInt
    context_length: PositiveInt
    causal: bool = True
    pooling: Literal["end_token", "last_row"] = "end_token"
    projection_bias: bool = False
    # The host looks tokens up in a memory-mapped table, so that no graph has to load a large one.
    host_embedding: bool = False
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
