"""The paper's grounding: smooth the scores, set a threshold, and take the runs that reach it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from rvit_deploy.bundle import Manifest
from rvit_deploy.grounding.similarity import Scores, moving_average
from rvit_deploy.options import Keep, SourceOptions
from rvit_deploy.utils import Array, Indices, check_choice, logger

PresetName: TypeAlias = Literal["charades", "activitynet", "mad", "default"]
RULES: tuple[PresetName, ...] = get_args(PresetName)
# Equal pictures give cosines that differ by about this much, which must not split a run.
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Preset:
    name: str
    fps: float
    keep: Keep
    window: int  # in frames
    # The threshold is `level` times the mean score, or lies at `level` of the way from lowest to highest.
    rule: Literal["mean", "range"]
    level: float

    def warn_of_rates(self, rates: set[float]) -> None:
        if others := rates - {self.fps}:
            logger.warning(
                f"The {self.name} preset is for {self.fps:g} frames a second, not {min(others):g}: "
                f"its {self.window} frames cover another time."
            )


PRESETS = {
    "charades": Preset(name="charades", fps=3, keep="motion", window=15, rule="mean", level=1.0),
    "activitynet": Preset(name="activitynet", fps=1, keep="motion", window=15, rule="mean", level=0.95),
    "mad": Preset(name="mad", fps=5, keep="center", window=7, rule="range", level=0.7),
}


def find_preset(name: str | None) -> Preset | None:
    """None stands for the default rule."""
    if name is not None:
        check_choice("preset", name, RULES)
    return PRESETS.get(name or "default")


def preset_options(name: str | None, manifest: Manifest, given: SourceOptions) -> SourceOptions:
    """How a search encodes a video: as `given` says, and otherwise as a named preset does."""
    if (preset := find_preset(name)) is None:
        return given
    usual: SourceOptions = {"fps": preset.fps, "fit": manifest.preprocessing.trained_fit}
    by_quality = given.keys() & {"quality", "budget"} or given.get("schedule", "fixed") != "fixed"
    if manifest.p_encoder == "residual" and not by_quality:
        usual |= {"schedule": "fixed", "keep": preset.keep}
    return usual | given


def smooth(scores: Array, window: int, breaks: Indices) -> Scores:
    """As in the paper, a video that is no longer than the window is left as it is."""
    return scores.astype(np.float64) if len(scores) <= window else moving_average(scores, window // 2, breaks)


def threshold(scores: Scores, preset: Preset) -> float:
    if preset.rule == "range":
        return float(scores.min() + preset.level * np.ptp(scores))
    # A share of a negative mean can lie above every score.
    return float(min(preset.level * scores.mean(), scores.max()))


def runs(scores: Scores, preset: Preset, breaks: Indices) -> tuple[Indices, Indices, Scores]:
    """The first row, last row and highest score of each run that reaches the threshold. Gaps end runs."""
    above = scores >= threshold(scores, preset) - _ROUNDING
    joined = above[:-1] & above[1:]
    joined[breaks - 1] = False
    first = np.flatnonzero(above & ~np.append(False, joined))
    last = np.flatnonzero(above & ~np.append(joined, False))
    # What lies between two runs is lower than both, so it does not affect the maximum.
    return first, last, np.maximum.reduceat(scores, first)
