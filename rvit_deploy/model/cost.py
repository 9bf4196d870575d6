"""Counts multiply-adds as the paper does: those of the linear layers only, through forward hooks."""

import torch
from torch import Tensor, nn

from rvit_deploy.bundle import VisionConfig
from rvit_deploy.model.vit import ViT


def multiply_adds(config: VisionConfig, kept: int, *, as_paper: bool) -> tuple[int, int]:
    """The count for one I-frame and for one P-frame.

    The paper embeds every patch and runs the last layer in full. The exported graphs do neither.
    """
    counts: list[int] = []

    def count(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        counts[-1] += output.numel() * inputs[0].shape[-1]

    with torch.device("meta"):
        vit = ViT(config)
        for layer in vit.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(count)
        pixels = torch.empty(1, config.image_size, config.image_size, 3)

        counts.append(0)
        features, _ = vit.transform(vit.embed_pixels(pixels), prune=not as_paper)

        counts.append(0)
        if config.reduction.kind != "drop":  # the paper gives no count for these
            vit.p_residual(torch.empty(1, kept, config.patch_values), torch.arange(kept)[None], features)
            return counts[0], counts[1]
        if as_paper:
            tokens = vit.embed_pixels(pixels)[:, :kept]
        else:
            tokens = vit.embed_patches(torch.empty(1, kept, config.patch_values), torch.arange(kept)[None])
        if config.residual_widths:
            tokens = torch.cat([vit.residual_token(features), tokens], 1)
        vit.transform(tokens, prune=not as_paper)
    return counts[0], counts[1]
