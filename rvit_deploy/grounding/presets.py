"""The paper's grounding settings, and the choice between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rvit_deploy.planning import Keep


@dataclass(frozen=True, kw_only=True)
class Preset:
    name: str
    fps: float
    keep: Keep
    window: int  # in frames
    # The threshold is `level` times the mean score, or lies at `level` of the way from lowest to highest.
    rule: Literal["mean", "range"]
    level: float


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="charades", fps=3, keep="motion", window=15, rule="mean", level=1.0),
        Preset(name="activitynet", fps=1, keep="motion", window=15, rule="mean", level=0.95),
        Preset(name="mad", fps=5, keep="center", window=7, rule="range", level=0.7),
    )
}

# In a long video about half of all frames are above the mean, so that rule's moments are far too long.
LONG_VIDEO_SECONDS = 600


def choose_preset(durations_seconds: Iterable[float]) -> Preset:
    """One preset for all the videos of a search, since differently smoothed scores do not compare."""
    return PRESETS["mad" if max(durations_seconds, default=0) > LONG_VIDEO_SECONDS else "charades"]
