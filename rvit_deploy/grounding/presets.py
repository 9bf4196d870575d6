"""The paper's grounding settings."""

import logging
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from rvit_deploy.bundle import Manifest
from rvit_deploy.options import Keep, SourceOptions
from rvit_deploy.utils import check_choice

logger = logging.getLogger(__name__)


PresetName: TypeAlias = Literal["charades", "activitynet", "mad", "default"]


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
                "The %s preset is for %g frames a second, not %g: its %d frames cover another time.",
                self.name,
                self.fps,
                min(others),
                self.window,
            )


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="charades", fps=3, keep="motion", window=15, rule="mean", level=1.0),
        Preset(name="activitynet", fps=1, keep="motion", window=15, rule="mean", level=0.95),
        Preset(name="mad", fps=5, keep="center", window=7, rule="range", level=0.7),
    )
}
RULES: tuple[PresetName, ...] = get_args(PresetName)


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
