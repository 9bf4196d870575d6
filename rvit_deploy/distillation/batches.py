"""Training batches. Each depends only on the seed and the step number, so a run can resume."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rvit_deploy.distillation.conditioning import with_noise
from rvit_deploy.distillation.recipe import Recipe
from rvit_deploy.distillation.store import Video
from rvit_deploy.model.towers import ViT
from rvit_deploy.schedules import to_patches
from rvit_deploy.utils import Array, Indices

# Tokens in one forward pass, which bounds activation memory. Gradients accumulate over a batch's passes.
_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 4096}
_ORDER, _STEP, _MEASURING = 1, 2, 3  # each has its own stream of random numbers


class PFrames(NamedTuple):
    patches: Tensor
    positions: Tensor
    i_features: Tensor
    teacher: Tensor


class Batch(NamedTuple):
    p_frames: int
    passes: Iterator[PFrames]  # read from the disk as they are needed
    captions: Tensor | None


class Batches:
    def __init__(self, videos: Sequence[Video], recipe: Recipe, student: ViT, kept: int) -> None:
        self.clips = [(video, index) for video in videos for index in range(video.clips)]
        self.per_epoch = -(-len(self.clips) // recipe["batch_size"])
        self.steps = self.per_epoch * recipe["epochs"]
        self._recipe, self._student, self._kept = recipe, student, kept
        self._offsets = np.arange(1, recipe["train_interleave"] + 1)  # of a clip's P-frames
        self._order = lru_cache(1)(lambda epoch: self._generator(_ORDER, epoch).permutation(len(self.clips)))

    def at(self, step: int) -> Batch:
        epoch, place = divmod(step, self.per_epoch)
        size, generator = self._recipe["batch_size"], self._generator(_STEP, step)
        chosen = self._order(epoch)[place * size :][:size]
        offsets = [self._offsets] * len(chosen)
        if self._recipe["sampling"] == "random":
            offsets = [generator.choice(every, generator.choice(every), replace=False) for every in offsets]
        captions = self._captions(chosen, generator) if self._recipe["loss"] == "ce" else None
        passes = self._passes(chosen, offsets, generator, augment=self._recipe["recipe"] == "fast")
        return Batch(sum(map(len, offsets)), passes, captions)

    def sample(self, most_clips: int) -> Iterator[PFrames]:
        """A fixed evaluation sample: the same clips and patches at every call."""
        generator = self._generator(_MEASURING, 0)
        chosen = generator.permutation(len(self.clips))[:most_clips]
        return self._passes(chosen, [self._offsets] * len(chosen), generator, augment=False)

    def _generator(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([purpose, number, self._recipe["seed"]])

    def _captions(self, chosen: Indices, generator: np.random.Generator) -> Tensor:
        """The features of one random caption for each clip, without duplicates."""
        rows = [generator.choice(self.clips[index][0].caption_features()) for index in chosen]
        return torch.from_numpy(np.unique(rows, axis=0)).to(self._student.device)

    def _passes(
        self, chosen: Indices, offsets: Sequence[Indices], generator: np.random.Generator, *, augment: bool
    ) -> Iterator[PFrames]:
        config, device = self._student.config, self._student.device

        def p_frames() -> Iterator[tuple[Array, ...]]:
            for index, in_clip in zip(chosen, offsets, strict=True):
                clip = Video.clip(*self.clips[index])
                if augment and generator.random() < 0.5:
                    clip = clip[::-1]
                for offset in in_clip:
                    positions = np.sort(generator.permutation(config.patches)[: self._kept])
                    patches = to_patches(clip["pixels"][offset], config.grid)[positions]
                    features = clip["feature"][[0, offset]]
                    yield patches, positions, *(with_noise(features, generator) if augment else features)

        frames = p_frames()
        per_pass = max(1, int(_TOKENS_PER_PASS[device.type] / (config.p_tokens(self._kept) + 2)))
        while rows := list(islice(frames, per_pass)):
            yield PFrames(*(torch.from_numpy(np.stack(part)).to(device) for part in zip(*rows, strict=True)))
