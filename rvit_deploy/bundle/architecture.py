"""The shape of a model and of its P-frames, as both export and the runtime know it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from pydantic import NonNegativeInt, PositiveInt

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.utils import check_choice, check_count

ReductionKind: TypeAlias = Literal["drop", "merge", "resize"]
REDUCTIONS: tuple[ReductionKind, ...] = get_args(ReductionKind)
DEFAULT_DROP = 0.85

# The paper's settings for B/16, as shares, so that they carry over to other grids.
_MERGED_SHARE = 40 / 196
_RESIZED_SHARE = 96 / 224
Activation: TypeAlias = Literal["gelu", "gelu_tanh", "quick_gelu"]
PEncoder: TypeAlias = Literal["residual", "cached"]
P_ENCODERS: tuple[PEncoder, ...] = get_args(PEncoder)
ResizeFilter: TypeAlias = Literal["bicubic", "bilinear"]
# "i" is the plain ViT. "i_cached" is the same, and also returns each layer's keys and values.
Role: TypeAlias = Literal["i", "i_cached", "p", "text"]


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """Under `drop` the host chooses patches. Under the others it sends all, and the P graph reduces them."""

    kind: ReductionKind = "drop"
    merge_tokens: NonNegativeInt = 0  # the most that one layer merges away: the paper's r
    resize_pixels: NonNegativeInt = 0
    lora_rank: NonNegativeInt = 0  # of the adapter on the patch embedding of resized frames

    def __post_init__(self) -> None:
        resizes = self.kind == "resize"
        if (
            (self.merge_tokens and self.kind != "merge")
            or resizes != bool(self.resize_pixels)
            or (self.lora_rank and not resizes)
        ):
            raise ValueError(f"the numbers of the reduction do not agree with {self.kind!r}")

    def __str__(self) -> str:
        if self.kind == "merge":
            return f"`merge` of {self.merge_tokens} tokens a layer"
        if self.kind == "resize":
            return f"`resize` to {self.resize_pixels} pixels" + (" with LoRA" if self.lora_rank else "")
        return "`drop`"

    def merged_from(self, tokens: int) -> int:
        return min(self.merge_tokens, tokens // 2)

    def settle_drop(self, drop: float | None, default: float | None = None) -> float:
        """The share of the patches that the host leaves out."""
        if self.kind != "drop":
            if drop is not None:
                raise OptionError(
                    f"{mention('drop')} has no use under `{self.kind}`, which reads every patch."
                )
            return 0.0
        if drop is None:
            return DEFAULT_DROP if default is None else default
        if not 0 <= drop < 1:
            raise OptionError(
                f"drop cannot be {drop!r}. Give a share of the patches, from 0 up to but not 1."
            )
        return drop


@dataclass(frozen=True, kw_only=True)
class ReductionOptions:
    """What was asked for, before the backbone is known. None leaves a choice open."""

    kind: ReductionKind | None = None
    merge_tokens: int | None = None
    resize_pixels: int | None = None
    lora_rank: int | None = None

    def __post_init__(self) -> None:
        if self.kind is not None:
            check_choice("reduction", self.kind, REDUCTIONS)
        for name, kind in (("merge_tokens", "merge"), ("resize_pixels", "resize"), ("lora_rank", "resize")):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, minimum=0)
                if self.kind != kind:
                    raise OptionError(f"{mention(name)} is for the reduction `{kind}`.")

    def allows(self, reduction: Reduction) -> bool:
        return all(value in (None, getattr(reduction, name)) for name, value in vars(self).items())

    def settle(self, *, grid: int, patch_size: int) -> Reduction:
        if self.kind == "merge":
            usual = max(1, round(grid**2 * _MERGED_SHARE))
            return Reduction(
                kind="merge", merge_tokens=usual if self.merge_tokens is None else self.merge_tokens
            )
        if self.kind == "resize":
            usual = max(1, round(grid * _RESIZED_SHARE)) * patch_size
            pixels = usual if self.resize_pixels is None else self.resize_pixels
            if pixels % patch_size or not 0 < pixels <= grid * patch_size:
                raise OptionError(
                    f"{mention('resize_pixels')} cannot be {pixels}. Give a multiple of the patch size, "
                    f"{patch_size}, up to {grid * patch_size}, such as {usual}."
                )
            if (self.lora_rank or 0) > (values := 3 * patch_size**2):
                raise OptionError(
                    f"{mention('lora_rank')} cannot be {self.lora_rank}. Give at most {values}."
                )
            return Reduction(kind="resize", resize_pixels=pixels, lora_rank=self.lora_rank or 0)
        return Reduction()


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
