"""The training loop, and the checkpoints from which a killed run resumes."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from tqdm import tqdm

from rvit_deploy.distillation.batches import Batch, Batches
from rvit_deploy.distillation.conditioning import Muon, Whitening
from rvit_deploy.distillation.recipe import Recipe
from rvit_deploy.errors import ExportError, OptionError, RvitError, mention
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.model.distilled import TRAINED, check_intact, save_content, trained_weights
from rvit_deploy.model.tensors import read_content
from rvit_deploy.utils import logger

_SAVE_SECONDS = 30
_FEW_STEPS = 100
_WHITENED_CLIPS = 4096
_ADAM_SHARE = 0.1  # of Muon's rate
_RESTART = f"pass {mention('restart')} to begin again."
DIVERGED = f"Lower {mention('learning_rate')}, and {_RESTART}"
_OTHER_VIDEOS = "other videos or captions, or they have changed"


def read_state(path: Path) -> dict[str, Any]:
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
            had = _OTHER_VIDEOS if name == "videos" else f"{mention(name)} {before}, not {value}"
            raise OptionError(f"The unfinished run in {path.parent} had {had}. Repeat it, or {_RESTART}")


def train(student: Backbone, batches: Batches, recipe: Recipe, state: dict[str, Any], path: Path) -> None:
    """Train the tokenizer and LoRA of `student`, from `state` on, and save that to `path` as it advances."""
    vision, rate, steps = student.vision, recipe["learning_rate"], batches.steps
    trained = [each.requires_grad_() for name, each in vision.named_parameters() if name.startswith(TRAINED)]
    whitening = None
    optimizers: list[Optimizer] = [AdamW(trained, lr=rate, weight_decay=0)]
    if recipe["recipe"] == "fast":
        whitening = Whitening(torch.cat([frames.i_features for frames in batches.sample(_WHITENED_CLIPS)]))
        optimizers = [Muon(trained[0], rate), AdamW(trained[1:], lr=_ADAM_SHARE * rate, weight_decay=0)]
    if first := state["step"]:
        vision.load_state_dict(state["weights"], strict=False)
        for optimizer, saved in zip(optimizers, state["optimizer"], strict=True):
            optimizer.load_state_dict(saved)
        logger.info("Resuming at step %d of %d.", first, steps)
    if steps < _FEW_STEPS:
        logger.warning("Training has only %d steps. Give more videos or epochs, or smaller batches.", steps)

    last_save = time.monotonic()
    for step in tqdm(range(first, steps), "training", steps, initial=first, leave=False, disable=None):
        loss = _backpropagate(student, batches.at(step), whitening)
        if not math.isfinite(loss):
            raise RvitError(f"The loss is {loss} at step {step + 1}.", DIVERGED)
        for optimizer in optimizers:
            if whitening:  # the rate falls in a line to zero
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - step / steps)
            optimizer.step()
        state["step"] = step + 1
        state["epoch_loss"] += loss / batches.per_epoch
        epoch, place = divmod(step + 1, batches.per_epoch)
        if not place:
            logger.info("Epoch %d of %d: loss %.4f.", epoch, recipe["epochs"], state["epoch_loss"])
            state["epoch_loss"] = 0.0
        if not place or time.monotonic() - last_save > _SAVE_SECONDS:
            moments = [optimizer.state_dict() for optimizer in optimizers]
            save_content(path, state | {"weights": trained_weights(vision), "optimizer": moments})
            last_save = time.monotonic()
    if whitening:
        whitening.fold_into(cast(nn.Linear, vision.residual_tokenizer[0]))


def _backpropagate(student: Backbone, batch: Batch, whitening: Whitening | None) -> float:
    """Set the gradients, and return the mean loss."""
    student.vision.zero_grad()
    total = 0.0
    for frames in batch.passes:
        i_features = whitening(frames.i_features) if whitening else frames.i_features
        features = student.vision.p_residual(frames.patches, frames.positions, i_features)
        if batch.captions is None:
            losses = squared_error(features, frames.teacher)
        else:
            losses = caption_cross_entropy(features, frames.teacher, batch.captions, student.logit_scale)
        share = losses.sum() / batch.p_frames
        torch.autograd.backward(share)
        total += share.item()
    return total


def squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    return (student - teacher).square().sum(1)


def caption_cross_entropy(student: Tensor, teacher: Tensor, captions: Tensor, logit_scale: float) -> Tensor:
    """Cross-entropy between the teacher's and the student's softmax over `captions`."""
    wanted = (logit_scale * teacher @ captions.T).softmax(1)
    return -(wanted * (logit_scale * student @ captions.T).log_softmax(1)).sum(1)
