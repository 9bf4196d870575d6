"""The text tower."""

import torch
from torch import Tensor, nn

from rvit_deploy.bundle import TextConfig
from rvit_deploy.model.transformer import HIDDEN, Block, unit_length


class TextTower(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = (
            nn.Identity() if config.host_embedding else nn.Embedding(config.vocabulary_size, config.width)
        )
        self.positions = nn.Parameter(torch.empty(config.context_length, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.post_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.projection = nn.Linear(config.width, config.feature_size, bias=config.projection_bias)

    def forward(self, tokens: Tensor) -> Tensor:
        """Unit features for token ids or, with `host_embedding`, for the tokens' vectors."""
        x = self.token_embedding(tokens).to(self.positions.dtype) + self.positions
        places = torch.arange(self.config.context_length, device=x.device)
        later = ((places > places[:, None]).to(x.dtype) * HIDDEN)[None, None] if self.config.causal else None
        for block in self.blocks:
            x = block(x, later)[0]
        if self.config.pooling == "end_token":  # it has the highest id. TensorRT's ArgMax wants floats.
            x = (tokens.float().argmax(1, keepdim=True) == places).to(x.dtype)[:, None] @ x
        return unit_length(self.projection(self.post_norm(x[:, -1].to(self.post_norm.weight.dtype))))
