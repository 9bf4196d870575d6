"""The training loop, and the checkpoints from which a killed run resumes."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from rvit_deploy.distillation import trainer as losses
from rvit_deploy.distillation.batches import Batch, Batches
from rvit_deploy.distillation.conditioning import Muon, Whitening
from rvit_deploy.distillation.recipe import Progress, Recipe
from rvit_deploy.errors import ExportError, OptionError, RvitError
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.model.distilled import TRAINED, check_intact, save_content, trained_weights
from rvit_deploy.model.tensors import read_content
from rvit_deploy.utils import logger

_SAVE_SECONDS = 30
_FEW_STEPS = 100
_WHITENED_CLIPS = 4096
_ADAM_SHARE = 0.1  # of Muon's rate
_RESTART = "pass --restart to begin again."


def read_state(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        check_intact(path)
        state = read_content(path)
    except ExportError as error:
        raise RvitError(f"{error}\nRestore it, or {_RESTART}") from error
    if not isinstance(state, dict) or set(state) != {"run", "step", "epoch_loss", "weights", "optimizer"}:
        raise RvitError(f"{path} is not a state that this release saves. Move it away, or {_RESTART}")
    return state


def check_same_run(state: Mapping[str, Any] | None, run: Mapping[str, Any], path: Path) -> None:
    for name, value in run.items():
        if state and (before := state["run"].get(name)) != value:
            difference = (
                "other videos or captions, or they have changed"
                if name == "videos"
                else f"{name.replace('_', '-')} {before}, not {value}"
            )
            raise OptionError(
                f"The unfinished run in {path.parent} had {difference}. Repeat its command, or {_RESTART}"
            )


class Trainer:
    """Trains only the tokenizer and LoRA of `student`. `run` has the settings that a resume must match."""

    def __init__(
        self, student: Backbone, batches: Batches, recipe: Recipe, state_path: Path, run: Mapping[str, Any]
    ) -> None:
        self._student, self._batches, self._recipe = student, batches, recipe
        self._state_path, self._run = state_path, dict(run)
        named = student.vision.named_parameters()
        trained = [weight.requires_grad_() for name, weight in named if name.startswith(TRAINED)]
        self._whitening: Whitening | None = None
        self._optimizers: list[torch.optim.Optimizer]
        if recipe.recipe == "paper":
            self._optimizers = [torch.optim.AdamW(trained, lr=recipe.learning_rate, weight_decay=0)]
        else:
            self._whitening = Whitening.of(
                torch.cat([each.i_features for each in batches.sample(_WHITENED_CLIPS)])
            )
            self._optimizers = [
                Muon(trained[0], recipe.learning_rate),
                torch.optim.AdamW(trained[1:], lr=_ADAM_SHARE * recipe.learning_rate, weight_decay=0),
            ]
        self._step, self._epoch_loss = 0, 0.0
        self.steps = batches.per_epoch * recipe.epochs

    def resume(self, state: Mapping[str, Any]) -> None:
        self._student.vision.load_state_dict(state["weights"], strict=False)
        for optimizer, saved in zip(self._optimizers, state["optimizer"], strict=True):
            optimizer.load_state_dict(saved)
        self._step, self._epoch_loss = state["step"], state["epoch_loss"]
        logger.info("Resuming at step %d of %d.", self._step, self.steps)

    def train(self, progress: Progress) -> None:
        if self.steps < _FEW_STEPS:
            logger.warning(
                "Training has only %d steps. Give more videos or --epochs, or a lower --batch-size.",
                self.steps,
            )
        saved, per_epoch = time.monotonic(), self._batches.per_epoch
        while self._step < self.steps:
            progress("training", self._step, self.steps)
            self._epoch_loss += self._learn(self._batches.at(self._step)) / per_epoch
            self._step += 1
            epoch, place = divmod(self._step, per_epoch)
            if not place:
                logger.info("Epoch %d of %d: loss %.4f.", epoch, self._recipe.epochs, self._epoch_loss)
                self._epoch_loss = 0.0
            if not place or time.monotonic() - saved > _SAVE_SECONDS:
                self._save()
                saved = time.monotonic()
        if self._whitening:
            self._whitening.fold_into(cast(nn.Linear, self._student.vision.residual_tokenizer[0]))

    def _learn(self, batch: Batch) -> float:
        self._student.vision.zero_grad()
        total = 0.0
        for frames in batch.passes:
            i_features = self._whitening(frames.i_features) if self._whitening else frames.i_features
            features = self._student.vision.p_residual(frames.patches, frames.positions, i_features)
            if batch.captions is None:
                each = losses.squared_error(features, frames.teacher)
            else:
                scale = self._student.logit_scale
                each = losses.caption_cross_entropy(features, frames.teacher, batch.captions, scale)
            share = each.sum() / batch.p_frames
            torch.autograd.backward(share)
            total += share.item()
        if not math.isfinite(total):
            raise RvitError(
                f"The loss is {total} at step {self._step + 1}. Lower --learning-rate, and {_RESTART}"
            )
        for optimizer in self._optimizers:
            if self._whitening:  # the rate falls in a line to zero
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - self._step / self.steps)
            optimizer.step()
        return total

    def _save(self) -> None:
        state = {
            "run": self._run,
            "step": self._step,
            "epoch_loss": self._epoch_loss,
            "weights": trained_weights(self._student.vision),
            "optimizer": [optimizer.state_dict() for optimizer in self._optimizers],
        }
        save_content(self._state_path, state)


def squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    return (student - teacher).square().sum(1)


def caption_cross_entropy(student: Tensor, teacher: Tensor, captions: Tensor, logit_scale: float) -> Tensor:
    """Cross-entropy between the teacher's and the student's softmax over `captions`."""
    wanted = (logit_scale * teacher @ captions.T).softmax(1)
    return -(wanted * (logit_scale * student @ captions.T).log_softmax(1)).sum(1)
