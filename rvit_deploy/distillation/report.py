"""Compares the teacher's features with the tokenizer's and with two untrained baselines, by mean cosine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from tqdm import tqdm

from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.bundle import DEFAULT_DROP
from rvit_deploy.distillation.batches import Batches
from rvit_deploy.distillation.store import Video
from rvit_deploy.model.towers import ViT
from rvit_deploy.options import Keep
from rvit_deploy.schedules import Planner
from rvit_deploy.utils import Array, Floats

_MEASURED_CLIPS = 128


@dataclass(frozen=True)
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


def compare(student: ViT, teacher: ViT, drop: float, videos: Sequence[Video]) -> HeldOut:
    """Mean cosines on held-out videos. Each P-encoder keeps the patches that it would keep in `encode`."""
    cached_drop = drop if student.config.reduction.kind == "drop" else DEFAULT_DROP
    clips = [(video, index) for video in videos for index in range(video.clips)]
    cosines = []
    for video, index in tqdm(clips, "comparing", leave=False, disable=None):
        clip = video.clip(index)
        full = clip["feature"]
        rivals = [
            _p_features(student, clip, drop, "change" if np.isnan(clip["motion"]).any() else "motion"),
            np.broadcast_to(full[0], full[1:].shape),
            _p_features(teacher, clip, cached_drop, "change"),
        ]
        cosines.append((np.stack(rivals) * full[1:]).sum(2))
    pooled = np.concatenate(cosines, axis=1)
    residual, repeat, cached = map(float, pooled.mean(1))
    return HeldOut([video.name for video in videos], pooled.shape[1], residual, repeat, cached, cached_drop)


def _p_features(vit: ViT, clip: Array, drop: float, keep: Keep) -> Floats:
    """Encode a clip as one group, with the tower's own P-encoder."""
    config = vit.config
    planner = Planner(grid=config.grid, kept=config.kept_patches(drop), p_encoder=config.p_encoder, keep=keep)
    backend, features = EagerBackend(vit, precision="fp32", batch_size=1), []
    for index, frame in enumerate(clip):
        kind: Literal["I", "P"] = "P" if index else "I"
        inputs = planner.plan(kind, frame["pixels"], frame["motion"]).inputs
        features.append(backend.submit(kind, {name: [row] for name, row in inputs.items()}, [0]).result())
    return np.concatenate(features[1:])
