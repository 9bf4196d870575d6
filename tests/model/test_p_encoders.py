"""Both P-encoders against references that are written on open_clip's modules, and share no code with ours."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from rvit_deploy import Encoder
from rvit_deploy.model.load import load_backbone
from tests import tiny
from tests.model import originals
from tests.model.originals import PATCH, SIZE, assert_same, normalised, pictures

GRID = SIZE // PATCH
PATCHES = GRID**2
KEPT = 10  # 15% of 64


def all_tokens(visual, frame):
    """The class token and every patch, each with its position embedding."""
    patches = visual.conv1(normalised(frame[None]))[0].flatten(1).T
    return torch.cat([visual.class_embedding[None], patches]) + visual.positional_embedding


def reference_residual(model, tokenizer, i_frame, p_frame, positions):
    visual = model.visual
    token = tokenizer(model.encode_image(normalised(i_frame[None]), normalize=True))
    tokens = all_tokens(visual, p_frame)
    x = visual.ln_pre(torch.cat([tokens[:1], token, tokens[1 + positions]]))
    return visual.ln_post(visual.transformer(x[None])[0, 0]) @ visual.proj


class ReferenceCached:
    """Keeps what each layer's attention last saw of every token, from which its keys and values follow."""

    def __init__(self, model):
        self.visual = model.visual
        self.seen = torch.full((len(self.visual.transformer.resblocks), PATCHES + 1, originals.WIDTH), np.nan)

    def encode(self, frame, positions):
        rows = torch.cat([torch.tensor([0]), 1 + positions])
        x = self.visual.ln_pre(all_tokens(self.visual, frame)[rows])
        for block, seen in zip(self.visual.transformer.resblocks, self.seen, strict=True):
            seen[rows] = block.ln_1(x)
            query, key, value = (
                functional.linear(tokens, weight, bias)
                .unflatten(1, (block.attn.num_heads, -1))
                .transpose(0, 1)
                for tokens, weight, bias in zip(
                    (seen[rows], seen, seen),
                    block.attn.state_dict()["in_proj_weight"].chunk(3),
                    block.attn.state_dict()["in_proj_bias"].chunk(3),
                    strict=True,
                )
            )
            weights = (query @ key.mT / key.shape[2] ** 0.5).softmax(2)
            x = x + block.attn.out_proj((weights @ value).transpose(0, 1).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        return self.visual.ln_post(x[0]) @ self.visual.proj


def cut(frame):
    """The frame's patches, row by row."""
    return torch.stack([patch.flatten() for row in frame.split(PATCH) for patch in row.split(PATCH, 1)])


def most_changed(patches, known):
    return (patches.int() - known.int()).abs().sum(1).argsort(descending=True, stable=True)[:KEPT]


def load_authors_file(folder, depth):
    model, tokenizer = originals.open_clip_model(), originals.residual_tokenizer(depth)
    file = originals.save_as_authors(folder / "epoch_5.pt", model, tokenizer)
    name = originals.open_clip_folder(folder)
    return SimpleNamespace(
        model=model,
        tokenizer=tokenizer,
        residual=load_backbone(name, checkpoint=file),
        cached=load_backbone(name, checkpoint=file, p_encoder="cached"),
    )


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    return load_authors_file(tmp_path_factory.mktemp("authors"), depth=2)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_residual_equals_the_reference(tmp_path, depth):
    authors = load_authors_file(tmp_path, depth)
    vit, (i_frame, p_frame) = authors.residual.vision, pictures()
    positions = torch.tensor([63, 0, 9, 30, 31])
    ours = vit.p_residual(cut(p_frame)[positions][None], positions[None], vit(i_frame[None]))
    assert_same(ours[0], reference_residual(authors.model, authors.tokenizer, i_frame, p_frame, positions))


def test_residual_equals_the_reference_through_a_bundle(authors, export_once):
    bundle = originals.export(export_once, "authors", authors.residual)
    frames, expected = pictures(7), []
    for index, frame in enumerate(frames):
        i_frame = frames[index - index % 3]
        positions = most_changed(cut(frame), cut(i_frame))
        expected.append(
            reference_residual(authors.model, authors.tokenizer, i_frame, frame, positions)
            if index % 3
            else authors.model.encode_image(normalised(frame[None]))[0]
        )
    with Encoder(bundle, backend="cpu", precision="fp32", threads=1) as encoder:
        assert encoder.p_encoder == "residual"
        features = encoder.encode_frames(frames.numpy(), keep="change")
        queries = encoder.encode_text(originals.SENTENCES)
    assert "".join(features.kinds) == "IPPIPPI"
    assert_same(features.features, torch.stack(expected))
    ids = open_clip.tokenize(originals.SENTENCES)
    assert_same([query.vector for query in queries], authors.model.encode_text(ids))


def test_cached_equals_the_full_vit_with_every_patch_kept_or_no_change(authors):
    vit, frames = authors.cached.vision, pictures()
    full = authors.model.encode_image(normalised(frames))
    _, *cache = vit.i_cached(frames[:1])
    every, few = torch.randperm(PATCHES), torch.tensor([3, 40])
    assert_same(vit.p_cached(cut(frames[1])[every][None], every[None], *cache)[0], full[1:])
    assert_same(vit.p_cached(cut(frames[0])[few][None], few[None], *cache)[0], full[:1])


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, PATCHES - 1), min_size=1, unique=True), min_size=2, max_size=4))
def test_cached_equals_the_reference_whichever_patches_are_kept(authors, choices):
    vit, reference = authors.cached.vision, ReferenceCached(authors.model)
    i_frame, *p_frames = pictures(1 + len(choices))
    ours, *cache = vit.i_cached(i_frame[None])
    assert_same(ours[0], reference.encode(i_frame, torch.arange(PATCHES)))
    for frame, positions in zip(p_frames, map(torch.tensor, choices), strict=True):
        ours, *rows = vit.p_cached(cut(frame)[positions][None], positions[None], *cache)
        assert_same(ours[0], reference.encode(frame, positions))
        for old, new in zip(cache, rows, strict=True):
            old[:, :, [0, *(1 + positions).tolist()]] = new


@pytest.mark.parametrize("interleave", [2, 6])
def test_cached_equals_the_reference_through_a_bundle(authors, export_once, interleave):
    backbone = replace(authors.cached, text=None, blueprint=replace(authors.cached.blueprint, text=None))
    bundle = originals.export(export_once, "authors-cached", backbone)
    frames, reference, expected = pictures(8), ReferenceCached(authors.model), []
    known = cut(frames[0])
    for index, frame in enumerate(frames):
        positions = most_changed(cut(frame), known) if index % (interleave + 1) else torch.arange(PATCHES)
        known[positions] = cut(frame)[positions]
        expected.append(reference.encode(frame, positions))
    with Encoder(bundle, backend="cpu", precision="fp32", threads=1) as encoder:
        features = encoder.encode_frames(frames.numpy(), interleave=interleave).features
    assert_same(features, torch.stack(expected))
    # The frames change enough that neither a full pass nor a repeated feature would have matched.
    assert tiny.cosines(features[2], authors.model.encode_image(normalised(frames[2:3]))) < 0.9999
    assert tiny.cosines(features[2], features[1]) < 0.9999
