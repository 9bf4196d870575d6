"""Compares the teacher's features with the tokenizer's and with two untrained baselines, by mean cosine."""

from dataclasses import dataclass

import numpy as np
import torch

from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.bundle import DEFAULT_DROP
from rvit_deploy.distillation.batches import Batches
from rvit_deploy.distillation.corpus import Clips
from rvit_deploy.distillation.recipe import Progress
from rvit_deploy.distillation.store import Store
from rvit_deploy.model.towers import ViT
from rvit_deploy.options import Keep
from rvit_deploy.schedules import Planner
from rvit_deploy.utils import Array, Floats

_MEASURED_CLIPS = 128


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    videos: list[str]
    p_frames: int
    residual: float
    repeat: float
    cached: float
    cached_drop: float

    def verdict(self) -> str:
        rivals = {"repeating the I-feature": self.repeat, "`cached`": self.cached}
        better = [name for name, cosine in rivals.items() if not self.residual > cosine]
        if not better:
            return "The tokenizer beat both repeating the I-feature and `cached`."
        return (
            f"The tokenizer LOST to {' and to '.join(better)}. "
            "Use --p-encoder cached, which needs no training, or train on much more video."
        )


@dataclass(frozen=True, kw_only=True)
class TrainingReport:
    training_videos: int
    training_clips: int
    steps: int
    untrained: float  # on training clips
    trained: float
    held_out: HeldOut | None
    unreadable: list[str]

    def describe(self) -> str:
        lines = [
            "Mean cosine of P-features to the full ViT's",
            f"On training videos ({self.training_clips} clips of {self.training_videos}), "
            f"after {self.steps} steps:",
            _row("untrained tokenizer", self.untrained),
            _row("trained tokenizer", self.trained),
        ]
        if not (found := self.held_out):
            return "\n".join([*lines, "No video was held out, so nothing shows that it works on others."])
        lines += [
            f"On held-out videos ({found.p_frames} P-frames of {len(found.videos)}), at encode's defaults:",
            _row("trained tokenizer", found.residual),
            _row("repeating the I-feature", found.repeat),
            _row(f"`cached`, --drop {found.cached_drop:g}", found.cached),
        ]
        return "\n".join([*lines, found.verdict()])


def _row(name: str, cosine: float) -> str:
    return f"  {name:26}{cosine:6.3f}"


@torch.inference_mode()
def training_cosine(student: ViT, batches: Batches) -> float:
    cosines = [
        (student.p_residual(frames.patches, frames.positions, frames.i_features) * frames.teacher).sum(1)
        for frames in batches.sample(_MEASURED_CLIPS)
    ]
    return float(torch.cat(cosines).mean())


def compare(
    student: ViT, teacher: ViT, drop: float, clips: Clips, store: Store, progress: Progress
) -> HeldOut:
    """Mean cosines on held-out clips. Each P-encoder keeps the patches that it would keep in `encode`."""
    config = student.config
    cached_drop = drop if config.reduction.kind == "drop" else DEFAULT_DROP
    cosines = []
    for index in range(len(clips)):
        progress("comparing", index, len(clips))
        clip = store.clip(*clips[index])
        keep: Keep = "change" if np.isnan(clip["motion"]).any() else "motion"
        full = clip["feature"]
        rivals = [
            _residual_features(student, clip, config.kept_patches(drop), keep),
            np.broadcast_to(full[0], full[1:].shape),
            _cached_features(teacher, clip, config.kept_patches(cached_drop)),
        ]
        cosines.append((np.stack(rivals) * full[1:]).sum(2))
    pooled = np.concatenate(cosines, axis=1)
    residual, repeat, cached = map(float, pooled.mean(1))
    return HeldOut(
        videos=[video.name for video in clips.videos],
        p_frames=pooled.shape[1],
        residual=residual,
        repeat=repeat,
        cached=cached,
        cached_drop=cached_drop,
    )


def _plan(clip: Array, planner: Planner) -> list[dict[str, Array]]:
    frames = enumerate(zip(clip["pixels"], clip["motion"], strict=True))
    return [planner.plan("P" if index else "I", *frame).inputs for index, frame in frames]


@torch.inference_mode()
def _residual_features(student: ViT, clip: Array, kept: int, keep: Keep) -> Floats:
    rows = _plan(clip, Planner(grid=student.config.grid, kept=kept, p_encoder="residual", keep=keep))[1:]
    inputs = [np.stack([row[name] for row in rows]) for name in ("patches", "positions")]
    inputs.append(np.stack([clip["feature"][0]] * len(rows)))
    features = student.p_residual(*(torch.from_numpy(x).to(student.device) for x in inputs))
    return features.cpu().numpy()


def _cached_features(teacher: ViT, clip: Array, kept: int) -> Floats:
    backend = EagerBackend(teacher, precision="fp32", batch_size=1)
    rows = _plan(clip, Planner(grid=teacher.config.grid, kept=kept, p_encoder="cached", keep="change"))
    features = [
        backend.submit("P" if index else "I", {name: [x] for name, x in row.items()}, [0]).result()
        for index, row in enumerate(rows)
    ]
    return np.concatenate(features[1:])
