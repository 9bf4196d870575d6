"""Prints the paper's multiply-adds a frame, ours counted the same way, and those of the exported graphs.

    python benchmarks/multiply_adds.py

Nothing is timed or downloaded: hooks count the linear layers of a module that has no weights.
"""

from dataclasses import replace

from rvit_deploy.model.cost import multiply_adds
from rvit_deploy.model.load import read_blueprint

INTERLEAVE, DROP = 2, 0.85
# Billions a frame, for CLIP and for ResidualViT: the paper's Table 3, divided by its 5 frames a second.
PAPER = {"B/32": (4.36, 2.04), "B/16": (16.86, 7.46), "L/14": (77.84, 34.2)}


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
