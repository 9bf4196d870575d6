"""The benchmark baseline: the ViT in plain eager PyTorch, as a user would run it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rvit_deploy.backends.protocol import Inputs, Step
from rvit_deploy.model.towers import ViT
from rvit_deploy.utils import Floats


class EagerBackend:
    """Runs `vit` on the device and in the precision that it is in, one batch at a time."""

    name = "eager"

    def __init__(self, vit: ViT, *, precision: str, batch_size: int) -> None:
        self.precision, self.batch_size = precision, batch_size
        self._vit, self._device = vit, vit.device
        self._cached = not vit.config.residual_widths
        self._pool: list[Tensor] = []

    def submit(self, step: Step, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        try:
            return self._run(step, inputs, slots)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    def _run(self, step: Step, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        with torch.inference_mode():
            batch = {name: torch.from_numpy(np.stack(rows)).to(self._device) for name, rows in inputs.items()}
            if not slots:
                features = self._full_pass(batch["pixels"])
            elif step == "I":
                features = self._i_step(batch["pixels"], slots)
            else:
                features = self._p_step(**batch, slots=torch.tensor(slots, device=self._device))
            done: Future[Floats] = Future()
            done.set_result(features.cpu().numpy())
        return done

    def release(self, slot: int) -> None:
        """The next I step overwrites the slot."""

    def close(self) -> None:
        self._pool.clear()

    def _full_pass(self, pixels: Tensor) -> Tensor:
        return cast(Tensor, self._vit(pixels))

    def _i_step(self, pixels: Tensor, slots: Sequence[int]) -> Tensor:
        features, *state = self._vit.i_cached(pixels) if self._cached else 2 * [self._vit(pixels)]
        self._pool = self._pool or [part.new_empty(0, *part.shape[1:]) for part in state]
        for index, part in enumerate(state):
            # Only up to the highest slot that is used, since one may be 25 MB.
            if (missing := max(slots) + 1 - len(self._pool[index])) > 0:
                self._pool[index] = torch.cat([self._pool[index], part.new_empty(missing, *part.shape[1:])])
        places = torch.tensor(slots, device=self._device)
        for pool, part in zip(self._pool, state, strict=True):
            pool[places] = part
        return features

    def _p_step(self, patches: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        state = [pool[slots] for pool in self._pool]
        if not self._cached:
            return self._vit.p_residual(patches, positions, *state)
        features, *rows = self._vit.p_cached(patches, positions, *state)
        prefix = self._vit.config.prefix_tokens
        tokens = torch.nn.functional.pad(positions + prefix, (prefix, 0))
        for pool, new in zip(self._pool, rows, strict=True):
            pool[slots[:, None], :, tokens] = new.transpose(1, 2)
        return features
