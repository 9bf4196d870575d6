"""Prints the paper's multiply-adds a frame, ours counted the same way, and those of the exported graphs.

    python benchmarks/multiply_adds.py

Nothing is timed or downloaded: hooks count the linear layers of a module that has no weights.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from rvit_deploy.bundle import VisionConfig
from rvit_deploy.model.load import read_blueprint
from rvit_deploy.model.towers import ViT

INTERLEAVE, DROP = 2, 0.85
# Billions a frame, for CLIP and for ResidualViT: the paper's Table 3, divided by its 5 frames a second.
PAPER = {"B/32": (4.36, 2.04), "B/16": (16.86, 7.46), "L/14": (77.84, 34.2)}


def multiply_adds(config: VisionConfig, kept: int, *, as_paper: bool) -> tuple[int, int]:
    """The linear layers' count for one I-frame and for one P-frame, as the paper takes it.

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


def billions(size: str, *, residual: bool, as_paper: bool) -> tuple[float, float]:
    """For a full pass, and for the mean frame of a group."""
    config = read_blueprint(size).vision
    config = replace(config, residual_widths=(config.width,) if residual else ())
    i_frame, p_frame = multiply_adds(config, config.kept_patches(DROP), as_paper=as_paper)
    return i_frame / 1e9, (i_frame + INTERLEAVE * p_frame) / (INTERLEAVE + 1) / 1e9


def main() -> None:
    counted = [billions(size, residual=True, as_paper=True) for size in PAPER]
    residual = [billions(size, residual=True, as_paper=False) for size in PAPER]
    cached = [billions(size, residual=False, as_paper=False) for size in PAPER]
    rows = {
        "Full ViT: the paper": (PAPER.values(), 0),
        "Full ViT: ours, counted as the paper does": (counted, 0),
        "Full ViT: our graph": (residual, 0),
        "`residual`: the paper": (PAPER.values(), 1),
        "`residual`: ours, counted as the paper does": (counted, 1),
        "`residual`: our graphs": (residual, 1),
        "`cached`: our graphs": (cached, 1),
    }
    print(f"| Billions a frame | {' | '.join(PAPER)} |\n{'|---' * (len(PAPER) + 1)}|")
    for title, (pairs, column) in rows.items():
        print(f"| {title} | {' | '.join(f'{pair[column]:.2f}' for pair in pairs)} |")


if __name__ == "__main__":
    main()
