"""A training run's settings."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from rvit_deploy.bundle import ReductionOptions, check_reduction
from rvit_deploy.options import MAX_FPS, Fit, Option, validated, with_defaults
from rvit_deploy.utils import check_count

# What each recipe takes for the settings that are not given.
_RECIPES = {
    "fast": {"train_interleave": 1, "batch_size": 32, "learning_rate": 0.02},
    "paper": {"train_interleave": 3, "batch_size": 512, "learning_rate": 5e-4},
}


def _by_recipe(setting: str, meaning: str) -> Option:
    fast, paper = (each[setting] for each in _RECIPES.values())
    return Option(f"{meaning} By default {fast:g}, or {paper:g} under paper.")


class Recipe(ReductionOptions):
    """Hyperparameters. A clip is an I-frame and its P-frames."""

    lora_rank: Annotated[NonNegativeInt | None, Option("Under resize: a LoRA on the patch embedding.")]
    recipe: Annotated[Literal["fast", "paper"], Option("Ours, or the paper's.", "fast")]
    loss: Annotated[Literal["mse", "ce"], Option("On features, or on a softmax over captions.", "mse")]
    fps: Annotated[float, Field(gt=0, le=MAX_FPS), Option("Frames to sample each second.", 1.0)]
    fit: Annotated[Fit | None, Option("How a picture becomes a square. By default the model's.")]
    train_interleave: Annotated[PositiveInt, _by_recipe("train_interleave", "P-frames in a training clip.")]
    sampling: Annotated[
        Literal["constant", "random"], Option("All of a clip's P-frames, or a random number.", "constant")
    ]
    clips_per_video: Annotated[PositiveInt | None, Option("Use only each video's first clips.")]
    hold_out: Annotated[NonNegativeInt | None, Option("Videos to compare on. By default a fifth, up to 100.")]
    epochs: Annotated[PositiveInt, Option("Passes over the clips.", 5)]
    batch_size: Annotated[PositiveInt, _by_recipe("batch_size", "Clips in one step.")]
    learning_rate: Annotated[float, Field(gt=0, le=1), _by_recipe("learning_rate", "The size of a step.")]
    seed: Annotated[NonNegativeInt, Option("Of the first weights, the split and the batches.", 0)]


def make_recipe(**settings: Any) -> Recipe:
    """Every setting, validated. One that is None takes its default."""
    given = validated(Recipe, settings)
    recipe = with_defaults(Recipe, {**_RECIPES[given.get("recipe", "fast")], **given})
    check_reduction(recipe)
    if recipe["loss"] == "ce":  # a softmax over one caption is always 1, and teaches nothing
        check_count("batch_size", recipe["batch_size"], minimum=2)
    return recipe
