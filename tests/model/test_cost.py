import pytest
import torch
from multiply_adds import multiply_adds
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.multiply_adds import billions
from tests import tiny
from tests.model.originals import pictures


@pytest.mark.parametrize(
    ("size", "clip", "residual"), [("B/32", 4.36, 2.04), ("B/16", 16.86, 7.46), ("L/14", 77.84, 34.2)]
)
def test_multiply_adds_match_the_papers_table(size, clip, residual):
    counted = billions(size, residual=True, as_paper=True)
    assert counted == pytest.approx((clip, residual), rel=0.02)
    shipped = billions(size, residual=True, as_paper=False)
    assert all(0.85 * paper < ours < paper for ours, paper in zip(shipped, counted, strict=True))


@pytest.mark.parametrize("p_encoder", ["residual", "cached"])
def test_the_graphs_count_is_what_torch_counts_in_their_methods(p_encoder):
    def count(method, *inputs):
        with FlopCounterMode(display=False) as counter:
            method(*inputs)
        flops = counter.get_flop_counts()["Global"]
        return (flops[torch.ops.aten.addmm] + flops[torch.ops.aten.mm]) // 2

    vit, frame = tiny.backbone(p_encoder, text=False).vision, pictures(1)
    features, *cache = vit.i_cached(frame)
    kept = (torch.zeros(1, 5, vit.config.patch_values, dtype=torch.uint8), torch.arange(5)[None])
    p_frame = (
        count(vit.p_cached, *kept, *cache)
        if p_encoder == "cached"
        else count(vit.p_residual, *kept, features)
    )
    assert multiply_adds(vit.config, 5, as_paper=False) == (count(vit, frame), p_frame)
