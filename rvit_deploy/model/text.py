"""CLIP's text tower."""

import torch
from torch import Tensor, nn

from rvit_deploy.architecture import TextConfig
from rvit_deploy.model.transformer import HIDDEN, Block, unit_length


class TextTower(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocabulary_size, config.width)
        self.positions = nn.Parameter(torch.empty(config.context_length, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.post_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.projection = nn.Linear(config.width, config.feature_size, bias=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        x = self.token_embedding(token_ids) + self.positions
        places = torch.arange(self.config.context_length, device=x.device)
        later = (places > places[:, None]).to(x.dtype) * HIDDEN
        for block in self.blocks:
            x = block(x, later[None, None])[0]
        # The end-of-text token has the highest id. TensorRT's ArgMax wants floats.
        at_end = (token_ids.float().argmax(1, keepdim=True) == places).to(x.dtype)
        last = (at_end[:, None] @ x)[:, 0].to(self.post_norm.weight.dtype)
        return unit_length(self.projection(self.post_norm(last)))
