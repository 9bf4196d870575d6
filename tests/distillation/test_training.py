import math
import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import open_clip
import pytest
import torch

from rvit_deploy import Encoder
from rvit_deploy.bundle import Reduction
from rvit_deploy.distillation import batches, conditioning, corpus, run, store
from rvit_deploy.distillation.conditioning import NOISE, Muon, Whitening
from rvit_deploy.distillation.recipe import make_recipe
from rvit_deploy.distillation.report import HeldOut
from rvit_deploy.distillation.trainer import caption_cross_entropy, squared_error, train
from rvit_deploy.model import distilled
from rvit_deploy.model.load import load_backbone
from tests import tiny
from tests.model import originals

pytestmark = pytest.mark.slow

# The program, saving after every step, and killed within its second epoch.
DIES = """
import signal
from rvit_deploy.cli import main
from rvit_deploy.distillation import batches, trainer

at, trainer._SAVE_SECONDS = batches.Batches.at, -1
batches.Batches.at = lambda self, step: signal.raise_signal(signal.SIGKILL) if step == 4 else at(self, step)
main()
"""


def read(path):
    return torch.load(path, weights_only=True)


def stop_at(monkeypatch, step, stop):
    at = batches.Batches.at
    monkeypatch.setattr(batches.Batches, "at", lambda self, now: stop() if now == step else at(self, now))


def test_the_losses_match_a_hand_computation():
    teacher, student, captions = torch.tensor([[1.0, 0]]), torch.tensor([[0.6, 0.8]]), torch.eye(2)
    # At a scale of ln 3, the teacher's logits are (ln 3, 0), so its softmax is (3/4, 1/4).
    first = 3**0.6 / (3**0.6 + 3**0.8)
    expected = -0.75 * math.log(first) - 0.25 * math.log(1 - first)
    assert caption_cross_entropy(student, teacher, captions, math.log(3)).item() == pytest.approx(expected)
    assert squared_error(student, teacher).item() == pytest.approx(0.4**2 + 0.8**2)


def test_the_first_ce_loss_is_that_of_open_clips_features_and_temperature(distill, model, videos, tmp_path):
    clip, folder = model
    names = {"a": "a cat", "b": "a dog", "c": "a cat", "d": "rain", "e": "a red car"}
    lines = "".join(f'{{"video": "{name}", "caption": "{text}"}}\n' for name, text in names.items())
    (tmp_path / "c.jsonl").write_text(lines)
    flags = "--recipe paper --loss ce --drop 0 --hold-out 0 --clips-per-video 1 --batch-size 5 --epochs 1"
    result = distill(*flags.split(), "--captions", tmp_path / "c.jsonl")

    plain = load_backbone(folder)
    student = distilled.with_tokenizer(plain, Reduction())
    texts = clip.encode_text(open_clip.tokenize(sorted(set(names.values()))), normalize=True)
    losses = []
    for name in names:
        options = store.VideoOptions(fps=1, end=3.5, fit="pad")
        with store.VideoReader(
            videos / f"{name}.mp4", options, size=64, motion_grid=None, threads=1
        ) as video:
            pixels = np.stack([sample.pixels for sample in video])
        full = clip.encode_image(originals.normalised(torch.from_numpy(pixels)), normalize=True)
        patches = torch.from_numpy(np.stack([batches.to_patches(frame, 8) for frame in pixels[1:]]))
        ours = student.vision.p_residual(patches, torch.arange(64).expand(3, -1), full[:1].expand(3, -1))
        ours, wanted = (clip.logit_scale.exp() * features @ texts.T for features in (ours, full[1:]))
        losses.append(torch.nn.functional.cross_entropy(ours, wanted.softmax(1)))
    assert float(result.err.split("loss ")[-1].rstrip(".\n")) == pytest.approx(np.mean(losses), abs=1e-4)
    assert "No video was held out" in result.out


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "merge"}, {"reduction": "resize", "lora_rank": 2}], ids=str
)
@pytest.mark.parametrize("name", ["fast", "paper"])
def test_it_learns_and_only_the_tokenizer_and_lora_change(
    model, videos, tmp_path, monkeypatch, options, name
):
    teacher, seen = load_backbone(model[1]), {}

    def watched(student, *rest):
        before = {name: tensor.clone() for name, tensor in student.vision.state_dict().items()}
        train(student, *rest)
        seen.update(
            {name: torch.equal(before[name], now) for name, now in student.vision.state_dict().items()}
        )

    monkeypatch.setattr(run, "train", watched)
    monkeypatch.setattr(conditioning, "NOISE", 0.05)  # a seeded model's features lie close together
    recipe = make_recipe(recipe=name, batch_size=4, epochs=6, learning_rate=0.03, hold_out=0, **options)
    report = run.distill([str(videos)], model[1], tmp_path / "t.pt", recipe, backend="cpu", threads=1)

    assert 1 - report.trained < 0.9 * (1 - report.untrained)
    changed = {"residual_tokenizer.0.weight", "residual_tokenizer.0.bias"}
    changed |= {"resizer.lora.0.weight", "resizer.lora.1.weight"} if "lora_rank" in options else set()
    assert (
        {name for name, same in seen.items() if not same}
        == changed
        == set(read(tmp_path / "t.pt")["state_dict"])
    )
    assert [path.name for path in tmp_path.iterdir()] == ["t.pt"]
    loaded = load_backbone(model[1], checkpoint=tmp_path / "t.pt")
    assert loaded.fingerprint == teacher.fingerprint
    assert loaded.vision.config.reduction == teacher.vision.config.choose_reduction(options)


def test_folding_the_whitening_into_the_layer_changes_no_token():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(500, 8, generator=generator) * torch.logspace(-1, 1, 8) + 3
    whitening, layer = Whitening(features), torch.nn.Linear(8, 5)
    noisy = features + NOISE / 8**0.5 * torch.randn(500, 8, generator=generator)
    torch.testing.assert_close(8 * whitening(noisy).T.cov(), torch.eye(8), atol=0.2, rtol=0)
    tokens = layer(whitening(features))
    whitening.fold_into(layer)
    torch.testing.assert_close(layer(features), tokens, atol=1e-4, rtol=0)


def test_muon_steps_as_torchs_does():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.zeros(16, 24, requires_grad=True) for _ in range(2))
    optimizers = Muon(ours, 0.02), torch.optim.Muon([theirs], lr=0.02, weight_decay=0)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(16, 24, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.97
    assert (ours.norm() / theirs.norm()).item() == pytest.approx(1, abs=0.2)


def test_a_killed_run_resumes_to_the_same_bits_with_no_teacher(distill, captions, tmp_path, monkeypatch):
    flags = ["--loss", "ce", "--captions", captions, "--sampling", "random"]
    whole = distill(*flags, output="whole.pt")
    killed = distill(
        *flags, call=lambda *words: subprocess.run([sys.executable, "-c", DIES, *map(str, words)])
    )
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "out.pt").exists()

    monkeypatch.setattr(store.Store, "_encode", lambda *_: pytest.fail("the teacher ran again"))
    resumed = distill(*flags)
    assert "Resuming at step 4 of 6" in resumed.err
    assert resumed.err.splitlines()[-1] == whole.err.splitlines()[-1]  # the last epoch's loss
    assert (tmp_path / "out.pt").read_bytes() == (tmp_path / "whole.pt").read_bytes()
    assert not (tmp_path / "out.pt.work").exists()


def test_another_run_does_not_resume(distill, videos, tmp_path, monkeypatch):
    source = shutil.copytree(videos, tmp_path / "videos")
    with monkeypatch.context() as patch:
        stop_at(patch, 4, lambda: signal.raise_signal(signal.SIGINT))
        assert distill("--hold-out", 0, source=source).code == 1
    for flags, message in ((["--seed", 1], "seed 0, not 1"), (["--drop", 0.5], "drop 0.85, not 0.5")):
        result = distill("--hold-out", 0, *flags, source=source)
        assert (result.code, message in result.err) == (2, True)
    shutil.copy(source / "a.mp4", source / "b.mp4")
    assert "other videos" in distill("--hold-out", 0, source=source).err
    (tmp_path / "out.pt.work" / "out.pt.state").write_bytes(b"PK")
    assert "is damaged" in distill("--hold-out", 0, source=source).err
    result = distill("--restart", "--hold-out", 0, source=source)
    assert (result.code, "Resuming" in result.err) == (0, False)


def test_the_seed_counts_and_the_size_of_a_pass_does_not(distill, tmp_path, monkeypatch):
    def weights(*flags):
        assert distill("--hold-out", 0, "--work-folder", tmp_path / "work", *flags).code == 0
        return read(tmp_path / "out.pt")["state_dict"]["residual_tokenizer.0.weight"]

    first = weights()
    monkeypatch.setattr(store.Store, "_encode", lambda *_: pytest.fail("a named work folder is kept"))
    assert (weights("--seed", 1) - first).abs().max() > 0.01
    monkeypatch.setitem(batches._TOKENS_PER_PASS, "cpu", 25)
    torch.testing.assert_close(weights(), first, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("sampling", "counts"), [("constant", {5}), ("random", {1, 2, 3, 4, 5})])
def test_an_epoch_sees_each_clip_once_with_its_share_of_p_frames(videos, tmp_path, sampling, counts):
    teacher = tiny.backbone("cached", text=False)
    settings = {"train_interleave": 5, "fps": 3, "batch_size": 3, "hold_out": 0, "fit": "crop"}
    recipe = make_recipe(recipe="paper", sampling=sampling, **settings)
    found = corpus.find_videos([str(videos)], recipe)
    training, *_ = corpus.gather(found, None, store.Store(tmp_path, teacher, 1), recipe)
    source = batches.Batches(training, recipe, teacher.vision, 10)
    passes = [frames for step in range(source.per_epoch) for frames in source.at(step).passes]
    by_clip = Counter(tuple(row.tolist()) for frames in passes for row in frames.i_features)
    assert (len(by_clip), set(by_clip.values())) == (5 * (27 // 6), counts)


def test_the_comparison_is_what_encode_gives(distill, cli, model, tmp_path):
    result = distill("--drop", 0.75)
    reported = read(tmp_path / "out.pt")["report"]["held_out"]
    flags = [
        "--precision",
        "fp32",
        "--allow-collapse",
        "--no-build",
        "--threads",
        1,
        "-o",
        tmp_path / "bundle",
    ]
    exported = cli("export", "--backbone", model[1], "--checkpoint", tmp_path / "out.pt", *flags)
    assert "16 of 64 patches kept" in exported.out
    with Encoder(tmp_path / "bundle", backend="cpu", threads=1) as encoder:
        (video,) = reported["videos"]
        ours, full = (encoder.encode(video, interleave=n).features.reshape(9, 3, -1) for n in (2, 0))
    assert reported["residual"] == pytest.approx(tiny.cosines(ours, full)[:, 1:].mean(), abs=1e-5)
    assert reported["repeat"] == pytest.approx(tiny.cosines(full[:, :1], full[:, 1:]).mean(), abs=1e-5)
    assert result.out.endswith(HeldOut(**reported).verdict() + "\n")


def test_the_cached_rival_is_what_encode_gives(videos, cached_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "load_backbone", lambda *_, **__: tiny.backbone("cached", text=False))
    recipe = make_recipe(epochs=1)
    held_out = run.distill(
        [str(videos)], "tiny", tmp_path / "t.pt", recipe, backend="cpu", threads=1
    ).held_out
    with Encoder(cached_bundle, backend="cpu", threads=1) as encoder:
        ours, full = (
            encoder.encode(*held_out.videos, interleave=n).features.reshape(9, 3, -1) for n in (2, 0)
        )
    assert held_out.cached == pytest.approx(tiny.cosines(ours, full)[:, 1:].mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("cosine", "verdict"),
    [
        (0.95, "beat both"),
        (0.85, "LOST to `cached`."),
        (0.5, "LOST to repeating the I-feature and to `cached`."),
        (math.nan, "LOST to repeating"),
    ],
)
def test_the_verdict(cosine, verdict):
    found = HeldOut(videos=[], p_frames=1, residual=cosine, repeat=0.8, cached=0.9, cached_drop=0.85)
    assert verdict in found.verdict()
