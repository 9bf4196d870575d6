"""Export's check in true FP16, and the graphs that it keeps in FP32."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional

from rvit_deploy import Encoder
from rvit_deploy.bundle import Bundle
from rvit_deploy.export.checks import TrueFp16
from rvit_deploy.model.rebuild import rebuild_tower
from rvit_deploy.model.transformer import attend
from tests import tiny
from tests.export.models import variant


def precisions(path):
    return {role: graph.precision for role, graph in Bundle(path).manifest.graphs["fp16"].items()}


def test_products_round_as_torchs_own_fp16_does():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(16, 64, generator=generator).half() for _ in range(2))
    with TrueFp16():
        ours = functional.linear(x, weight, weight[:, 0])
    torch.testing.assert_close(ours, functional.linear(x, weight, weight[:, 0]))


def test_attention_scores_overflow_as_the_graphs_do():
    fitting, large = (torch.full((1, 1, 2, 16), size).half() for size in (100.0, 200.0))
    assert attend(large, large, large, None).isfinite().all()
    with TrueFp16():
        assert attend(fitting, fitting, fitting, None).isfinite().all()  # 160,000 if it were not scaled first
        assert attend(large, large, large, None).isnan().all()


def test_a_text_tower_with_outlier_activations_stays_in_fp32(tmp_path, caplog):
    def add_outliers(raw):
        # Every weight fits FP16, but one channel of the residual stream passes 65504.
        raw.text["blocks.0.out.bias"][3] = raw.text["blocks.0.down.bias"][3] = 40000

    model = variant("residual", text=True, change=add_outliers)
    report = tiny.export(model, tmp_path, threads=1)
    assert precisions(tmp_path) == {"i": "fp16", "p": "fp16", "text": "fp32"}
    assert "The text graph stays in FP32, and is slower for it: in FP16 it gives NaN." in caplog.messages
    assert "text in true FP16: cosine nan to FP32; it stays in FP32" in report.describe()
    assert not list(tmp_path.glob("text.fp16*"))
    assert rebuild_tower(report.bundle, "text", "fp16").positions.dtype == torch.float32
    vectors = []
    for precision in ("fp32", "fp16"):
        with Encoder(tmp_path, backend="cpu", precision=precision, threads=1) as encoder:
            vectors.append(encoder.encode_text(["a cat"])[0].vector)
    assert np.isfinite(vectors).all()
    np.testing.assert_array_equal(*vectors)


def test_image_graphs_that_lose_their_signal_to_rounding_stay_in_fp32(tmp_path, caplog):
    def add_offset(raw):
        raw.vision["blocks.0.out.bias"] += 3000  # LayerNorm removes it, but FP16 then counts in steps of 2

    report = tiny.export(variant("cached", change=add_offset), tmp_path, threads=1)
    cosines = re.findall(r"in true FP16: cosine (\S+)", report.describe())
    assert [float(cosine) < 0.999 for cosine in cosines] == [True] * 3
    assert precisions(tmp_path) == {"i": "fp32", "i_cached": "fp32", "p": "fp32"}
    assert "under 0.999" in caplog.text
    assert not list(tmp_path.glob("*.fp16.*"))
    with Encoder(tmp_path, backend="cpu", precision="fp16", threads=1) as encoder:
        assert np.isfinite(encoder.encode_frames(tiny.changing_frames(3)).features).all()


@pytest.mark.parametrize("level", [0, 255])
def test_a_p_graph_that_fails_only_on_flat_patches_takes_i_cached_with_it(tmp_path, caplog, level):
    from rvit_deploy.model.towers import ViT

    def overflowing(self, patches, *rest, real=ViT.p_cached):
        features, *rows = real(self, patches, *rest)
        if rows[0].dtype == torch.float16:
            features[(patches == level).flatten(1).all(1)] = torch.nan
        return features, *rows

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ViT, "p_cached", overflowing)
        tiny.export(variant("cached"), tmp_path, threads=1)
    assert precisions(tmp_path) == {"i": "fp16", "i_cached": "fp32", "p": "fp32"}
    assert "it shares its state with the p graph" in caplog.text
