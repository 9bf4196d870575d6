"""`merge` and `resize` against loops written on open_clip's modules, then as graphs and through `encode`."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from multiply_adds import multiply_adds
from torch.nn import functional

from rvit_deploy import Encoder, Features
from rvit_deploy.bundle import MANIFEST, Bundle, Manifest, Reduction
from rvit_deploy.model.distilled import with_tokenizer
from rvit_deploy.model.load import load_backbone, read_blueprint
from rvit_deploy.model.rebuild import rebuild_vision
from rvit_deploy.model.reductions import Merger
from rvit_deploy.schedules import to_patches
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.model import originals
from tests.model.originals import PATCH, SIZE

pytestmark = pytest.mark.slow

GRID = SIZE // PATCH
REDUCED = {
    "merge": Reduction(kind="merge", merge_tokens=13),
    "resize": Reduction(kind="resize", resize_pixels=24, lora_rank=2),
}


def normalised(frames):
    return originals.normalised(torch.from_numpy(frames))


def trained(backbone, reduction):
    """Large enough that the I-feature and the LoRA both count."""
    student = with_tokenizer(backbone, reduction)
    weights = student.vision.state_dict()
    weights["residual_tokenizer.0.weight"] *= 5
    if reduction.lora_rank:
        weights["resizer.lora.1.weight"].normal_(generator=torch.Generator().manual_seed(0))
    return student


def p_features(vit, i_frames, p_frames):
    patches = torch.from_numpy(np.stack([to_patches(frame, GRID) for frame in p_frames]))
    positions = torch.arange(GRID**2).expand(len(patches), -1)
    return vit.p_residual(patches, positions, vit(torch.from_numpy(np.stack(i_frames))))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    model = originals.open_clip_model()
    return model, load_backbone(originals.open_clip_folder(tmp_path_factory.mktemp("clip"), model))


def reference(model, vit, i_frame, tokens, r=0):
    """One frame, with its tokens in Python lists."""
    visual = model.visual
    token = vit.residual_tokenizer[0](model.encode_image(normalised(i_frame[None]), normalize=True))
    first = visual.class_embedding + visual.positional_embedding[0]
    x = visual.ln_pre(torch.cat([first[None], token, tokens]))
    sizes = [1.0] * len(x)
    for block in visual.transformer.resblocks:
        normed = block.ln_1(x)
        bias = torch.tensor(sizes).log().expand(len(x), -1)
        x = x + block.attention(normed[None], attn_mask=bias)[0]
        state = block.attn.state_dict()
        keys = functional.linear(normed, state["in_proj_weight"], state["in_proj_bias"]).chunk(3, 1)[1]
        keys = functional.normalize(keys.unflatten(1, (block.attn.num_heads, -1)).mean(1))
        even, odd = range(2, len(x), 2), range(3, len(x), 2)
        edges = [max((float(keys[a] @ keys[b]), a, b) for b in odd) for a in even if odd]
        rows, gone = list(x), set()
        for _, a, b in sorted(edges, reverse=True)[: min(r, len(odd))]:
            rows[b] = (rows[a] * sizes[a] + rows[b] * sizes[b]) / (sizes[a] + sizes[b])
            sizes[b] += sizes[a]
            gone.add(a)
        order = [index for index in (0, 1, *even, *odd) if index not in gone]
        x, sizes = torch.stack([rows[index] for index in order]), [sizes[index] for index in order]
        x = x + block.mlp(block.ln_2(x))
    return functional.normalize(visual.ln_post(x[0]) @ visual.proj, dim=0)


@pytest.mark.parametrize("r", [1, 13, 31, 64])
def test_merge_equals_a_plain_loop(clip, r):
    (model, plain), frames = clip, tiny.changing_frames(3, seed=r)
    vit = trained(plain, Reduction(kind="merge", merge_tokens=r)).vision
    found = p_features(vit, frames[:2], frames[1:])
    for index, frame in enumerate(frames[1:]):
        visual = model.visual
        tokens = visual.conv1(normalised(frame[None]))[0].flatten(1).T + visual.positional_embedding[1:]
        torch.testing.assert_close(found[index], reference(model, vit, frames[index], tokens, r))
    assert (found - p_features(trained(plain, Reduction()).vision, frames[:2], frames[1:])).abs().max() > 1e-4


@pytest.mark.parametrize(("side", "rank"), [(8, 0), (24, 0), (24, 2), (56, 3)])
def test_resize_equals_a_convolution_on_a_small_picture(clip, side, rank):
    (model, plain), frames = clip, tiny.changing_frames(2)
    vit = trained(plain, Reduction(kind="resize", resize_pixels=side, lora_rank=rank)).vision
    small, raw = (
        functional.interpolate(picture, side, mode="bicubic", antialias=True)
        for picture in (normalised(frames[1][None]), torch.tensor(frames[1]).permute(2, 0, 1)[None].float())
    )
    table = model.visual.positional_embedding[1:].T.reshape(1, -1, GRID, GRID)
    tokens = model.visual.conv1(small) + functional.interpolate(table, side // PATCH, mode="bicubic")
    if rank:
        kernel = (vit.resizer.lora[1].weight @ vit.resizer.lora[0].weight).view(-1, PATCH, PATCH, 3)
        tokens += functional.conv2d(raw / 127.5 - 1, kernel.permute(0, 3, 1, 2), stride=PATCH)
    expected = reference(model, vit, frames[0], tokens[0].flatten(1).T)
    torch.testing.assert_close(p_features(vit, frames[:1], frames[1:])[0], expected)
    pixels = torch.from_numpy(np.stack(frames))
    assert torch.equal(vit(pixels), plain.vision(pixels))  # an I-frame gets no LoRA


@pytest.mark.parametrize("reduction", [Reduction(kind="merge"), Reduction(kind="resize", resize_pixels=SIZE)])
def test_reducing_nothing_equals_dropping_nothing(clip, reduction):
    frames = tiny.changing_frames(3)
    ours, drop = (
        p_features(trained(clip[1], r).vision, frames[:2], frames[1:]) for r in (reduction, Reduction())
    )
    torch.testing.assert_close(ours, drop, atol=1e-6, rtol=0)


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(0, 8), st.booleans(), st.sampled_from([torch.float32, torch.float16]))
def test_merging_keeps_the_weighted_sum_even_with_ties_and_large_values(count, r, tied, dtype):
    generator = torch.Generator().manual_seed(count)
    start = x = (3000 * torch.randn(2, count + 2, 4, generator=generator)).to(dtype)
    merger = Merger(replace(tiny.VISION, reduction=Reduction(kind="merge", merge_tokens=r)))
    for _ in range(4):
        expected = x.shape[1] - min(r, (x.shape[1] - 2) // 2)
        x = merger.merge(x, (x * (not tied))[:, None])
        assert x.shape[1] == expected
    sizes = 1 if merger.attention_bias is None else merger.attention_bias[:, 0].mT.float().exp().round()
    assert torch.equal(x[:, :2], start[:, :2])
    atol = 40 if dtype == torch.float16 else 0.02
    torch.testing.assert_close((x.float() * sizes).sum(1), start.float().sum(1), atol=atol, rtol=0)


def test_defaults_are_the_papers_and_costs_follow_the_multiply_adds():
    for kind, expected in (("merge", {"merge_tokens": 40}), ("resize", {"resize_pixels": 96})):
        plain = read_blueprint("B/16").vision
        model = replace(plain, residual_widths=(768,), reduction=plain.choose_reduction({"reduction": kind}))
        assert model.reduction == Reduction(kind=kind, **expected)
        i_frame, p_frame = multiply_adds(model, model.patches, as_paper=False)
        assert model.p_tokens(model.patches) / model.patches == pytest.approx(p_frame / i_frame, rel=0.12)


@pytest.fixture(scope="module", params=REDUCED)
def reduced(request, export_once):
    model = trained(tiny.backbone("cached", text=False), REDUCED[request.param])
    precisions = ["fp16", "int8"]
    return Bundle(export_once(request.param, lambda path: tiny.export(model, path, precisions=precisions)))


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.999999), ("fp16", 0.999), ("int8", 0.98)])
def test_encoding_gives_the_modules_features(reduced, cached_bundle, precision, least):
    frames, vit = tiny.changing_frames(9), rebuild_vision(reduced)
    with Encoder(reduced.path, backend="cpu", precision=precision, threads=1) as encoder:
        found = encoder.encode_frames(frames)
    rows = np.flatnonzero(found.kinds == "P")
    expected = p_features(vit, [frames[row // 3 * 3] for row in rows], [frames[row] for row in rows])
    assert len(rows) == 6
    assert tiny.cosines(found.features[rows], expected).min() > least
    assert reduced.graph("p", precision).precision == precision
    assert encoder.fingerprint == Bundle(cached_bundle).manifest.fingerprint


def test_files_name_the_reduction_and_options_that_do_not_apply_are_not_ignored(reduced, cli, tmp_path):
    kind, common = (
        reduced.manifest.vision.reduction.kind,
        ["--bundle", reduced.path, "--threads", 1, "--end", 2],
    )
    assert cli("encode", SAMPLE_VIDEO, "-o", tmp_path / "plain", *common).code == 0
    assert (
        "keep has no effect"
        in cli("encode", SAMPLE_VIDEO, "-o", tmp_path / "keep", *common, "--keep", "center").err
    )
    plain, keep = (Features.load(tmp_path / name / f"{SAMPLE_VIDEO.name}.npz") for name in ("plain", "keep"))
    np.testing.assert_allclose(plain.features, keep.features, atol=1e-6)
    for features, warned in ((plain, False), (keep, True)):
        recorded = features.metadata["settings"]
        assert (recorded["reduction"], recorded["keep"], recorded["drop"]) == (kind, None, 0)
        assert any("keep has no effect" in line for line in features.metadata["warnings"]) == warned
    if kind == "resize":  # 9 patches and the class token, of 65 tokens
        assert plain.metadata["cost"] == pytest.approx((1 + 2 * 1.4 * 10 / 65) / 3)
    assert (
        cli("encode", SAMPLE_VIDEO, "-o", tmp_path / "adaptive", *common, "--schedule", "adaptive").code == 0
    )


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx-cu13")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_rtx_parses_the_graph(reduced, precision):
    from rvit_deploy.backends.tensorrt.bindings import load_tensorrt

    library = load_tensorrt()
    trt = library.module
    builder = trt.Builder(library.log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.log)
    assert parser.parse_from_file(str(reduced.verified(reduced.graph("p", precision).file)))
    shapes = [tuple(network.get_input(index).shape) for index in range(network.num_inputs)]
    assert shapes == [(-1, 64, 192), (-1, 64), (-1, 24)]
    assert tuple(network.get_output(0).shape) == (-1, 24)


def test_a_manifest_without_a_reduction_drops_and_one_with_a_wrong_one_is_refused(residual_bundle):
    content = json.loads((residual_bundle / MANIFEST).read_text())
    del content["vision"]["reduction"]
    assert Manifest.parse(content) == Bundle(residual_bundle).manifest
    for wrong in ({"kind": "resize"}, {"kind": "merge"}, {"merge_tokens": 3}, {"kind": "prune"}):
        content["vision"]["reduction"] = wrong
        with pytest.raises(ValueError, match=r"agree|cannot be"):
            Manifest.parse(content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--random-weights --reduction merge --p-encoder cached", "Use --p-encoder residual"),
        ("--random-weights --reduction merge --drop 0.5", "--drop has no use"),
        ("--random-weights --merge-tokens 3", "is for the reduction `merge`"),
        ("--random-weights --reduction merge --merge-tokens -1", "cannot be -1"),
        ("--random-weights --reduction resize --resize-pixels 30", "multiple of this model's patch size, 8"),
        ("--reduction resize", "needs a tokenizer that was trained for it"),
    ],
)
def test_export_refuses(cli, tmp_path, flags, message):
    folder = originals.open_clip_folder(tmp_path / "model")
    result = cli("export", "--backbone", folder, "-o", tmp_path / "bundle", *flags.split())
    assert result.code
    assert message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
