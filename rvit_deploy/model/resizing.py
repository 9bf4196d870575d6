"""Embeds a P-frame at a low resolution.

The graph resizes, and not the host: that is under 1% of a P pass, and training and every backend then see the
same pixels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvit_deploy.bundle import VisionConfig
from rvit_deploy.model.transformer import Linear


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
