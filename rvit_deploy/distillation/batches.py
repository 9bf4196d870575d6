"""Training batches. Each depends only on the seed and the step number, so a run can resume."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rvit_deploy.distillation.conditioning import with_noise
from rvit_deploy.distillation.corpus import Clips
from rvit_deploy.distillation.recipe import Recipe
from rvit_deploy.distillation.store import Store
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
    def __init__(self, clips: Clips, store: Store, recipe: Recipe, student: ViT, kept: int) -> None:
        self._clips, self._store, self._recipe, self._kept = clips, store, recipe, kept
        self._config, self._device = student.config, student.device
        self._per_pass = max(
            1, int(_TOKENS_PER_PASS[self._device.type] / (student.config.p_tokens(kept) + 2))
        )
        self.per_epoch = -(-len(clips) // recipe.batch_size)
        self._order: tuple[int, Indices] | None = None

    def at(self, step: int) -> Batch:
        recipe, (epoch, place) = self._recipe, divmod(step, self.per_epoch)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, self._generator(_ORDER, epoch).permutation(len(self._clips))
        chosen = self._order[1][place * recipe.batch_size :][: recipe.batch_size]
        generator, every = self._generator(_STEP, step), np.arange(1, recipe.train_interleave + 1)
        offsets = [
            every
            if recipe.sampling == "constant"
            else generator.choice(every, generator.choice(every), replace=False)
            for _ in chosen
        ]
        captions = self._captions(chosen, generator) if recipe.loss == "ce" else None
        passes = self._passes(chosen, offsets, generator, augment=recipe.recipe == "fast")
        return Batch(sum(map(len, offsets)), passes, captions)

    def sample(self, most_clips: int) -> Iterator[PFrames]:
        """A fixed evaluation sample: the same clips and patches at every call."""
        generator = self._generator(_MEASURING, 0)
        chosen = generator.permutation(len(self._clips))[:most_clips]
        every = np.arange(1, self._recipe.train_interleave + 1)
        return self._passes(chosen, [every] * len(chosen), generator, augment=False)

    def _generator(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([purpose, number, self._recipe.seed])

    def _captions(self, chosen: Indices, generator: np.random.Generator) -> Tensor:
        """The features of one random caption for each clip, without duplicates."""
        rows = [generator.choice(self._store.caption_features(self._clips[index][0])) for index in chosen]
        return torch.from_numpy(np.unique(rows, axis=0)).to(self._device)

    def _passes(
        self, chosen: Indices, offsets: Sequence[Indices], generator: np.random.Generator, *, augment: bool
    ) -> Iterator[PFrames]:
        def p_frames() -> Iterator[tuple[Array, ...]]:
            for index, in_clip in zip(chosen, offsets, strict=True):
                clip = self._store.clip(*self._clips[index])
                if augment and generator.random() < 0.5:
                    clip = clip[::-1]
                for offset in in_clip:
                    positions = np.sort(generator.permutation(self._config.patches)[: self._kept])
                    patches = to_patches(clip["pixels"][offset], self._config.grid)[positions]
                    features = clip["feature"][[0, offset]]
                    yield patches, positions, *(with_noise(features, generator) if augment else features)

        frames = p_frames()
        while rows := list(islice(frames, self._per_pass)):
            yield PFrames(
                *(torch.from_numpy(np.stack(part)).to(self._device) for part in zip(*rows, strict=True))
            )
