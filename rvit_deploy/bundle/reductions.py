"""How a `residual` P-frame comes to have fewer tokens than an I-frame."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from pydantic import NonNegativeInt

from rvit_deploy.errors import OptionError
from rvit_deploy.utils import check_choice, check_count

ReductionKind: TypeAlias = Literal["drop", "merge", "resize"]
REDUCTIONS: tuple[ReductionKind, ...] = get_args(ReductionKind)
DEFAULT_DROP = 0.85

# The paper's settings for B/16, as shares, so that they carry over to other grids.
_MERGED_SHARE = 40 / 196
_RESIZED_SHARE = 96 / 224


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
                    f"drop has no use under `{self.kind}`, which reads every patch.", option="drop"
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
                    raise OptionError(f"{name} is for the reduction `{kind}`.", option=name)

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
                    f"resize_pixels cannot be {pixels}. Give a multiple of this model's patch size, "
                    f"{patch_size}, up to {grid * patch_size}, such as {usual}.",
                    option="resize_pixels",
                )
            if (self.lora_rank or 0) > (values := 3 * patch_size**2):
                raise OptionError(
                    f"lora_rank cannot be {self.lora_rank}. Give at most {values}, the values in a patch.",
                    option="lora_rank",
                )
            return Reduction(kind="resize", resize_pixels=pixels, lora_rank=self.lora_rank or 0)
        return Reduction()
