"""The vision tower, with the full pass and both P-encoders as its methods, and the text tower."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvit_deploy.bundle import PEncoder, Role, TextConfig, VisionConfig
from rvit_deploy.model.reductions import Merger, Resizer
from rvit_deploy.model.transformer import HIDDEN, Block, Linear, for_each_row, unit_length


class ViT(nn.Module):
    """Takes uint8 pixels, whose normalisation is folded into `patch_embedding`; gives unit features."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.patch_embedding = Linear(config.patch_values, width)
        self.patch_positions = nn.Parameter(torch.empty(config.patches, width))
        # The class token includes its position embedding.
        self.class_token = nn.Parameter(torch.empty(1, 1, width)) if config.prefix_tokens else None
        self.pre_norm = nn.LayerNorm(width, config.norm_eps) if config.pre_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.post_norm: nn.Module = nn.LayerNorm(width, config.norm_eps)
        if config.pooling == "attention":  # the last LayerNorm comes before the pool, as its `norm1`
            self.blocks.append(Block(config, pools=True))
            self.post_norm = nn.Identity()
        self.projection = (
            nn.Linear(width, config.feature_size, bias=False) if config.projection else nn.Identity()
        )
        self.residual_tokenizer = nn.ModuleList(
            nn.Linear(*sizes) for sizes in pairwise((config.feature_size, *config.residual_widths))
        )
        self.resizer = Resizer(config) if config.reduction.kind == "resize" else None

    @property
    def device(self) -> torch.device:
        return self.patch_positions.device

    @property
    def dtype(self) -> torch.dtype:
        """The tokens' dtype. Some layers of an FP16 tower stay in FP32."""
        return self.patch_positions.dtype

    def embed_patches(self, patches: Tensor, positions: Tensor | None = None) -> Tensor:
        """Tokens for `[B, K, p*p*3]` patches at `[B, K]` places on the grid; by default, the whole grid."""
        table = self.patch_positions
        tokens: Tensor = self.patch_embedding(patches.to(self.patch_embedding.weight.dtype))
        return tokens.to(table.dtype) + (
            table if positions is None else functional.embedding(positions, table)
        )

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        grid, patch = self.config.grid, self.config.patch_size
        # The cast comes first: TensorRT accepts uint8 only as an input.
        pixels = pixels.to(self.patch_embedding.weight.dtype)
        if self.config.image_size % patch:
            pixels = pixels[:, : grid * patch, : grid * patch].contiguous()
        rows = pixels.reshape(-1, grid, patch, grid, patch * 3)
        return self.embed_patches(rows.transpose(2, 3).contiguous().view(-1, grid * grid, patch * patch * 3))

    def residual_token(self, i_features: Tensor) -> Tensor:
        x = i_features.to(self.dtype)
        for depth, layer in enumerate(self.residual_tokenizer):
            x = layer(x.relu() if depth else x)
        return x[:, None]

    def transform(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        cache: Sequence[Tensor] = (),
        *,
        prune: bool = True,
        merger: Merger | None = None,
        with_state: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the feature of `tokens` and, `with_state`, each layer's keys and values.

        Nothing reads the last layer's other tokens, so `prune` skips their queries and MLP.
        """
        if self.class_token is not None:
            tokens = torch.cat([for_each_row(self.class_token, tokens), tokens], 1)
        x = self.pre_norm(tokens)
        state = []
        for layer, block in enumerate(self.blocks):
            last = layer == len(self.blocks) - 1
            bias, merge = (merger.attention_bias, merger.merge) if merger else (mask, None)
            x, keys, values = block(x, bias, cache[2 * layer : 2 * layer + 2], prune and last, merge)
            if with_state:
                state += [keys, values]
        first = x[:, 0].to(self.patch_embedding.weight.dtype)
        return unit_length(self.projection(self.post_norm(first))), state

    def forward(self, pixels: Tensor) -> Tensor:
        """The full pass, on `[B, S, S, 3]` pixels."""
        return self.transform(self.embed_pixels(pixels))[0]

    def i_cached(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """The full pass; returns the features, then the cache."""
        features, cache = self.transform(self.embed_pixels(pixels), with_state=True)
        return features, *cache

    def p_residual(self, patches: Tensor, positions: Tensor, i_features: Tensor) -> Tensor:
        """The paper's P-encoder: a token made from the I-feature, and then the kept patches.

        Under `merge` and `resize` those are all of the patches, in order, and are reduced here.
        """
        if self.resizer is None:
            frame = self.embed_patches(patches, positions)
        else:
            frame = self.resizer(patches, positions, self.patch_embedding).to(self.dtype)
        merger = Merger(self.config) if self.config.reduction.kind == "merge" else None
        return self.transform(torch.cat([self.residual_token(i_features), frame], 1), merger=merger)[0]

    def p_cached(self, patches: Tensor, positions: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        """The kept patches attend to the cache; returns the features, then the cache's new rows.

        The new rows are those of the prefix tokens and of the patches at `positions`. Here they are appended
        and the rows that they replace are masked, which gives the same result as a scatter.
        """
        places = torch.arange(self.config.patches, device=positions.device)
        replaced = (positions[:, :, None] == places).to(self.dtype).sum(1)
        prefix = self.config.prefix_tokens
        stale = functional.pad(replaced, (prefix, 0), value=1.0)
        mask = functional.pad(stale * HIDDEN, (0, prefix + positions.shape[1]))[:, None, None]
        features, rows = self.transform(self.embed_patches(patches, positions), mask, cache, with_state=True)
        return features, *rows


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


class StepModule(nn.Module):
    def __init__(self, tower: nn.Module, role: Role, p_encoder: PEncoder) -> None:
        super().__init__()
        self.tower = tower
        self._method = {"i_cached": "i_cached", "p": f"p_{p_encoder}"}.get(role, "forward")
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: Tensor | tuple[Tensor, ...] = getattr(self.tower, self._method)(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else outputs
