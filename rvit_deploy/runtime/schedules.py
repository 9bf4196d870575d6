"""Makes the schedule that the settings ask for."""

import math
from collections.abc import Callable

from rvit_deploy.bundle.manifest import Manifest
from rvit_deploy.errors import OptionError
from rvit_deploy.runtime.settings import Settings
from rvit_deploy.schedules.adaptive import LOOK_AHEAD_FRAMES, AdaptiveSchedule
from rvit_deploy.schedules.anchors import Passes
from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.schedules.fixed import FixedSchedule, Schedule
from rvit_deploy.schedules.live_quality import LiveQualitySchedule
from rvit_deploy.schedules.planner import Planner
from rvit_deploy.schedules.quality import QualitySchedule


def schedule_maker(
    manifest: Manifest, settings: Settings, precision: str, live_delay_seconds: float | None
) -> Callable[[Passes], Schedule]:
    """A function that makes a schedule, for a video's start and for after each gap.

    Raises:
        OptionError: This bundle, or this precision, cannot give what the settings ask for.
    """
    reduction, fps = manifest.vision.reduction, settings.video.fps

    def planner() -> Planner:
        return Planner(
            grid=manifest.vision.grid,
            kept=manifest.kept_patches,
            p_encoder=manifest.p_encoder,
            keep=settings.keep if reduction.kind == "drop" else "uniform",  # which then keeps all, in order
        )

    if (interleave := settings.interleave) is not None:
        restarts = settings.restart_at_cuts
        return lambda _: FixedSchedule(planner(), interleave, CutFinder(fps) if restarts else None)

    if (budget := settings.budget) is not None:
        if reduction.kind != "drop":  # it plans by what the kept patches cover
            raise OptionError(
                f"The adaptive schedule is for bundles that drop patches, not for {reduction}.",
                "Use {option}.",
                option="schedule",
                value="fixed",
            )
        look_ahead = LOOK_AHEAD_FRAMES
        if live_delay_seconds is not None:  # the frames that arrive before the delay is up
            look_ahead = max(0, math.ceil(live_delay_seconds * fps) - 1)
        return lambda _: AdaptiveSchedule(planner(), fps=fps, budget=budget, look_ahead=look_ahead)

    assert settings.quality
    assert manifest.quality
    loss = manifest.quality.precision_errors.get(precision, 0.0)
    if settings.quality > (most := round(1 - loss, 6)):
        raise OptionError(
            f"quality cannot be {settings.quality:g} in {precision}, which reaches {most:g} at most.",
            "Ask for less, or use {option}.",
            option="precision",
            value="fp32",
        )
    allowed = max(1 - settings.quality - loss, 0.0)
    target = {"fps": fps, "allowed_error": allowed, "scale": manifest.quality.scale}
    if live_delay_seconds is None:
        return lambda passes: QualitySchedule(passes, **target)
    cached = manifest.p_encoder == "cached"
    return lambda passes: LiveQualitySchedule(passes, planner() if cached else None, **target)
