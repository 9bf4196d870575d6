"""Bipartite token merging (Bolya et al., arXiv 2210.09461), at fixed shapes.

It is written with comparisons and matrix products. A sort, a gather or a scatter would put the batch size in
the graph (see export/graphs.py), and runtimes break their ties in different ways.
"""

import torch
from torch import Tensor

from rvit_deploy.bundle import VisionConfig


class Merger:
    """Merges one batch's tokens at each layer, and tracks how many patches each token stands for."""

    def __init__(self, config: VisionConfig) -> None:
        self._reduction = config.reduction
        self._spared = config.prefix_tokens + 1  # with the residual token
        self._sizes: Tensor | None = None  # [B, 1, T]

    @property
    def attention_bias(self) -> Tensor | None:
        """Lets a merged token draw as much attention as its parts would."""
        return None if self._sizes is None else self._sizes.log()[:, None]

    def merge(self, x: Tensor, keys: Tensor) -> Tensor:
        """Merge one layer's tokens. The order is: protected tokens, unmerged even ones, then odd ones."""
        spared = self._spared
        count = self._reduction.merged_from(x.shape[1] - spared)
        if not count:
            return x
        sizes = 1 + 0 * x[:, :, :1].transpose(1, 2) if self._sizes is None else self._sizes
        even, odd = slice(spared, None, 2), slice(spared + 1, None, 2)
        directions = _directions(keys.mean(1))
        stays, joins = _match(directions[:, even] @ directions[:, odd].transpose(1, 2), count)

        joined, own = joins * sizes[:, :, even], sizes[:, :, odd].transpose(1, 2)
        total = own + joined.sum(2, keepdim=True)
        # Shares and not sums, which would overflow FP16.
        merged = (own / total) * x[:, odd] + (joined / total) @ x[:, even]
        tokens, counts = [x[:, :spared], merged], [sizes[:, :, :spared], total.transpose(1, 2)]
        if stays is not None:
            tokens.insert(1, stays @ x[:, even])
            counts.insert(1, sizes[:, :, even] @ stays.transpose(1, 2))
        self._sizes = torch.cat(counts, 2)
        return torch.cat(tokens, 1)


def _directions(keys: Tensor) -> Tensor:
    keys = keys / (keys.abs().amax(2, keepdim=True) + 1e-4)  # or the squares could overflow FP16
    return keys / ((keys * keys).sum(2, keepdim=True) + 1e-7).sqrt()


def _match(cosines: Tensor, count: int) -> tuple[Tensor | None, Tensor]:
    """Choose the `count` even tokens that are nearest to an odd one. The earlier token wins a tie.

    Both results have a column for each even token, with a 1 in the row that it goes to: among the even
    tokens that stay, if any does, or among the odd ones.
    """
    evens, odds = (torch.arange(size, device=cosines.device) for size in cosines.shape[1:])
    partners = (cosines.argmax(2)[:, None] == odds[:, None]).to(cosines.dtype)
    if count == len(evens):
        return None, partners
    earlier = (evens[:, None] < evens).to(cosines.dtype)
    best = cosines.amax(2, keepdim=True)
    other = best.transpose(1, 2)
    ahead = (best > other).to(cosines.dtype) + (best == other).to(cosines.dtype) * earlier
    staying = (ahead.sum(1, keepdim=True) > count - 0.5).to(cosines.dtype)
    rows = (staying.transpose(1, 2) * earlier).sum(1, keepdim=True)
    places = evens[: len(evens) - count, None].to(cosines.dtype)
    return (rows == places).to(cosines.dtype) * staying, partners * (1 - staying)
