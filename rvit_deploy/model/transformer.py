"""The pre-norm transformer that both towers are made of."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvit_deploy.bundle import Activation, TransformerConfig

# The attention mask's value for a hidden key. Finite, so that it survives FP16.
HIDDEN = -30000.0
_QUICK_GELU = 1.702


class Linear(nn.Linear):
    """Flattens its input to 2-D, so that it exports as one Gemm with no transposed copy of the weight."""

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input.contiguous().view(-1, self.in_features))
        return rows.view(-1, *input.shape[1:-1], self.out_features)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "quick_gelu":
        return x * torch.sigmoid(_QUICK_GELU * x)
    if torch.compiler.is_exporting():  # spelled out in the order that ONNX Runtime fuses
        if activation == "gelu":
            return x * (torch.erf(x / 2**0.5) + 1) * 0.5
        return x * 0.5 * (torch.tanh((x + x**3 * 0.044715) * (2 / math.pi) ** 0.5) + 1)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if torch.compiler.is_exporting():
        return spelled_out_attention(queries, keys, values, mask)
    return functional.scaled_dot_product_attention(queries, keys, values, mask)


def spelled_out_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Attention as MatMul, Softmax and MatMul: the pattern that every TensorRT version fuses.

    It wants the scale before the first product, where that also keeps the scores from overflowing FP16.
    """
    scores: Tensor = (queries * queries.shape[3] ** -0.5) @ keys.transpose(2, 3)
    return (scores if mask is None else scores + mask).softmax(3) @ values


def for_each_row(token: Tensor, batch: Tensor) -> Tensor:
    """Repeat `token` for each row by broadcasting: no graph may hold the batch size (export/graphs.py)."""
    return token + 0 * batch[:, :1]


def unit_length(x: Tensor) -> Tensor:
    # In FP32 whatever the model's precision: a sum of squares overflows FP16.
    x = x.float()
    return x / (x * x).sum(1, keepdim=True).sqrt()


class Block(nn.Module):
    """One that `pools` has a learned probe as its only query. It gives one token; attention has no skip."""

    def __init__(self, config: TransformerConfig, *, pools: bool = False) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.probe = nn.Parameter(torch.empty(1, 1, width)) if pools else None
        self.norm1 = nn.LayerNorm(width, config.norm_eps)
        self.query = Linear(width, width)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.out = Linear(width, width)
        self.norm2 = nn.LayerNorm(width, config.norm_eps)
        self.up = Linear(width, config.mlp_width)
        self.down = Linear(config.mlp_width, width)
        self.activate: Callable[[Tensor], Tensor] = partial(activate, activation=config.activation)

    def fold_activation(self) -> None:
        """For inference: QuickGELU is SiLU between two scalings, which go into the weights, once.

        It is then one kernel and not three, and reads and writes the widest tensor twice and not 7 times.
        """
        if self.config.activation == "quick_gelu":
            # New tensors, since another module may share the old ones.
            self.up.weight = nn.Parameter(self.up.weight * _QUICK_GELU, requires_grad=False)
            self.up.bias = nn.Parameter(self.up.bias * _QUICK_GELU, requires_grad=False)
            self.down.weight = nn.Parameter(self.down.weight / _QUICK_GELU, requires_grad=False)
            self.activate = functional.silu

    def split_heads(self, x: Tensor) -> Tensor:
        return x.view(-1, x.shape[1], self.config.heads, self.config.head_width).transpose(1, 2)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        cache: Sequence[Tensor] = (),
        first_only: bool = False,
        merge: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new tokens, and the keys and values of `x`.

        `cache` is keys and values to attend to, ahead of those of `x`. With `first_only`, only the
        first token is carried on. `merge` turns the tokens and their keys into fewer tokens, for the MLP.
        """
        normed = self.norm1(x)
        keys, values = self.split_heads(self.key(normed)), self.split_heads(self.value(normed))
        if self.probe is not None:
            x = self.attention(for_each_row(self.probe, normed), keys, values, mask, cache)
        elif first_only:
            x = x[:, :1] + self.attention(normed[:, :1], keys, values, mask, cache)
        else:
            x = x + self.attention(normed, keys, values, mask, cache)
            x = merge(x, keys) if merge else x
        return x + self.down(self.activate(self.up(self.norm2(x)))), keys, values

    def attention(
        self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, cache: Sequence[Tensor]
    ) -> Tensor:
        seen = [torch.cat(pair, 2) for pair in zip(cache, (keys, values), strict=False)] or [keys, values]
        mixed = attend(self.split_heads(self.query(x)), seen[0], seen[1], mask)
        result: Tensor = self.out(mixed.transpose(1, 2).contiguous().view(-1, x.shape[1], self.config.width))
        return result
