"""A training run's settings, and the type of its progress callback."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, get_args

from rvit_deploy.bundle import ReductionOptions
from rvit_deploy.errors import OptionError
from rvit_deploy.options import Fit
from rvit_deploy.utils import check_choice, check_count
from rvit_deploy.video import VideoOptions

RecipeName: TypeAlias = Literal["fast", "paper"]
Loss: TypeAlias = Literal["mse", "ce"]
Sampling: TypeAlias = Literal["constant", "random"]
# What each recipe takes for the settings that are not given.
RECIPES: dict[RecipeName, dict[str, Any]] = {
    "fast": {"train_interleave": 1, "batch_size": 32, "learning_rate": 0.02},
    "paper": {"train_interleave": 3, "batch_size": 512, "learning_rate": 5e-4},
}
LOSSES: tuple[Loss, ...] = get_args(Loss)
SAMPLINGS: tuple[Sampling, ...] = get_args(Sampling)
# Progress callback: the name of the current phase, its finished steps and its total steps.
Progress: TypeAlias = Callable[[str, int, int], object]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Hyperparameters. A clip is an I-frame and `train_interleave` P-frames; `batch_size` counts clips."""

    recipe: RecipeName
    loss: Loss = "mse"
    reduction: ReductionOptions = field(default_factory=ReductionOptions)
    drop: float | None = None
    fps: float = 1.0
    fit: Fit | None = None  # by default, the backbone's
    train_interleave: int
    sampling: Sampling = "constant"
    clips_per_video: int | None = None
    hold_out: int | None = None
    epochs: int = 5
    batch_size: int
    learning_rate: float
    seed: int = 0

    @classmethod
    def named(cls, recipe: RecipeName = "fast", **settings: Any) -> Self:
        """A setting that is None takes its default."""
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(recipe=recipe, **(RECIPES[recipe] | given))

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, LOSSES)
        check_choice("sampling", self.sampling, SAMPLINGS)
        VideoOptions(fps=self.fps, fit="crop" if self.fit is None else self.fit)
        check_count("train_interleave", self.train_interleave)
        check_count("epochs", self.epochs)
        check_count("seed", self.seed, minimum=0)
        # A softmax over one caption is always 1, and teaches nothing.
        check_count("batch_size", self.batch_size, minimum=2 if self.loss == "ce" else 1)
        if self.clips_per_video is not None:
            check_count("clips_per_video", self.clips_per_video)
        if self.hold_out is not None:
            check_count("hold_out", self.hold_out, minimum=0)
        if not 0 < self.learning_rate <= 1:
            raise OptionError(
                f"--learning-rate cannot be {self.learning_rate!r}. Give a number above 0 and up to 1, "
                f"such as {RECIPES[self.recipe]['learning_rate']:g}."
            )
