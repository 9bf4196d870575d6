"""The two reductions that a P graph makes itself: token merging, and resizing.

It is written with comparisons and matrix products. A sort, a gather or a scatter would put the batch size in
the graph (see export/graphs.py), and runtimes break their ties in different ways.

The graph resizes, and not the host: that is under 1% of a P pass, and training and every backend then see the
same pixels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvit_deploy.bundle import VisionConfig
from rvit_deploy.model.transformer import Linear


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


class Resizer(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        side, rank = config.reduction.resize_pixels, config.reduction.lora_rank
        self.shrink = Linear(config.grid * config.patch_size, side, bias=False)  # along one axis
        self.positions = nn.Parameter(torch.empty((side // config.patch_size) ** 2, config.width))
        self.lora = nn.Sequential()
        if rank:
            self.lora.append(Linear(config.patch_values, rank, bias=False))
            self.lora.append(Linear(rank, config.width, bias=False))

    def forward(self, patches: Tensor, positions: Tensor, patch_embedding: nn.Module) -> Tensor:
        """Tokens for a whole frame's patches, which come row by row."""
        grid, patch, size = self.config.grid, self.config.patch_size, self.shrink.in_features
        few = self.shrink.out_features // patch
        x = patches.to(self.positions.dtype).view(-1, grid, grid, patch, patch, 3)
        x = x.permute(0, 5, 1, 3, 2, 4).contiguous().view(-1, 3, size, size)
        x = self.shrink(self.shrink(x).transpose(2, 3)).view(-1, 3, few, patch, few, patch)  # x before y
        x = x.permute(0, 4, 2, 5, 3, 1).contiguous().view(-1, few * few, self.config.patch_values)
        tokens: Tensor = patch_embedding(x) + self.positions
        if len(self.lora):
            tokens = tokens + self.lora(x / 127.5 - 1)
        # `positions` tells nothing here. It is read so that no runtime takes the input out of the graph.
        return tokens + 0 * positions[:, :1, None].to(tokens.dtype)


def fixed_weights(config: VisionConfig, patch_positions: Tensor) -> dict[str, Tensor]:
    """The Resizer's untrained weights: the bicubic matrix and the resized position embeddings."""
    side, size = config.reduction.resize_pixels, config.grid * config.patch_size
    identity = torch.eye(size)[None, None]
    shrink = functional.interpolate(identity, (side, size), mode="bicubic", antialias=True)
    return {
        "shrink.weight": shrink[0, 0],
        "positions": resize_grid(patch_positions, side // config.patch_size).clone(),
    }


def resize_grid(positions: Tensor, grid: int) -> Tensor:
    side = round(len(positions) ** 0.5)
    planes = positions.T.reshape(1, -1, side, side)
    resized: Tensor = functional.interpolate(planes, size=(grid, grid), mode="bicubic", align_corners=False)
    return resized.reshape(-1, grid * grid).T
