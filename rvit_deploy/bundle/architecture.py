"""The shape of a model and of its P-frames, as both export and the runtime know it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.options import Option

ReductionKind: TypeAlias = Literal["drop", "merge", "resize"]
DropShare: TypeAlias = Annotated[float, Field(ge=0, lt=1)]
Activation: TypeAlias = Literal["gelu", "gelu_tanh", "quick_gelu"]
PEncoder: TypeAlias = Literal["residual", "cached"]
P_ENCODERS: tuple[PEncoder, ...] = get_args(PEncoder)
ResizeFilter: TypeAlias = Literal["bicubic", "bilinear"]
# "i" is the plain ViT. "i_cached" is the same, and also returns each layer's keys and values.
Role: TypeAlias = Literal["i", "i_cached", "p", "text"]

DEFAULT_DROP = 0.85
# The paper's settings for B/16, as shares, so that they carry over to other grids.
_MERGED_SHARE = 40 / 196
_RESIZED_SHARE = 96 / 224
_KIND_OF_NUMBER = {"merge_tokens": "merge", "resize_pixels": "resize", "lora_rank": "resize"}


class ReductionOptions(TypedDict, total=False):
    """How a P-frame gets fewer tokens, as `export` and `distill` are asked for it."""

    reduction: Annotated[ReductionKind | None, Option("How a P-frame gets fewer tokens. By default drop.")]
    drop: Annotated[DropShare | None, Option(f"Under drop: the share of patches. By default {DEFAULT_DROP}.")]
    merge_tokens: Annotated[
        NonNegativeInt | None, Option("Under merge: how many each layer merges. By default 40 of 196.")
    ]
    resize_pixels: Annotated[
        NonNegativeInt | None, Option("Under resize: a P-frame's side. By default about 96 of 224.")
    ]


def check_reduction(options: Mapping[str, Any]) -> None:
    """Refuse a number that belongs to another reduction. It needs no backbone, so it comes first."""
    for name, kind in _KIND_OF_NUMBER.items():
        if options.get(name) is not None and options.get("reduction") != kind:
            raise OptionError(f"{mention(name)} is for the reduction `{kind}`.")


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """Under `drop` the host chooses patches. Under the others it sends all, and the P graph reduces them."""

    kind: ReductionKind = "drop"
    merge_tokens: NonNegativeInt = 0  # the most that one layer merges away: the paper's r
    resize_pixels: NonNegativeInt = 0
    lora_rank: NonNegativeInt = 0  # of the adapter on the patch embedding of resized frames

    def __post_init__(self) -> None:
        stray = any(getattr(self, name) for name, kind in _KIND_OF_NUMBER.items() if kind != self.kind)
        if stray or (self.kind == "resize" and not self.resize_pixels):
            raise ValueError(f"the numbers of the reduction do not agree with {self.kind!r}")

    def __str__(self) -> str:
        if self.kind == "merge":
            return f"`merge` of {self.merge_tokens} tokens a layer"
        if self.kind == "resize":
            return f"`resize` to {self.resize_pixels} pixels" + (" with LoRA" if self.lora_rank else "")
        return "`drop`"

    def merged_from(self, tokens: int) -> int:
        return min(self.merge_tokens, tokens // 2)

    def fits(self, options: Mapping[str, Any]) -> bool:
        """Whether the options name nothing but this reduction and its numbers."""
        own = vars(self) | {"reduction": self.kind}
        return all(options.get(name) in (None, value) for name, value in own.items())

    def settle_drop(self, drop: float | None, default: float | None = None) -> float:
        """The share of the patches that the host leaves out."""
        if self.kind == "drop":
            return next(share for share in (drop, default, DEFAULT_DROP) if share is not None)
        if drop is not None:
            raise OptionError(f"{mention('drop')} has no use under `{self.kind}`, which reads every patch.")
        return 0.0


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    activation: Activation
    norm_eps: NonNegativeFloat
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
    def p_encoder(self) -> PEncoder:
        return "residual" if self.residual_widths else "cached"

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

    def choose_reduction(self, options: Mapping[str, Any]) -> Reduction:
        """The reduction that the options ask for. A number that they leave out follows the paper."""
        numbers = {name: options[name] for name in _KIND_OF_NUMBER if options.get(name) is not None}
        if options.get("reduction") == "merge":
            numbers.setdefault("merge_tokens", max(1, round(self.patches * _MERGED_SHARE)))
        elif options.get("reduction") == "resize":
            usual = max(1, round(self.grid * _RESIZED_SHARE)) * self.patch_size
            pixels, largest = numbers.setdefault("resize_pixels", usual), self.grid * self.patch_size
            if pixels % self.patch_size or not 0 < pixels <= largest:
                raise OptionError(
                    f"{mention('resize_pixels')} cannot be {pixels}. Give a multiple of this model's patch "
                    f"size, {self.patch_size}, up to {largest}, such as {usual}."
                )
            if (rank := numbers.get("lora_rank", 0)) > (most := self.patch_values):
                raise OptionError(f"{mention('lora_rank')} cannot be {rank}. Give at most {most}.")
        return Reduction(kind=options.get("reduction") or "drop", **numbers)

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
