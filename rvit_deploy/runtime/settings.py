"""A call's options, settled against a bundle's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rvit_deploy.bundle import Manifest
from rvit_deploy.errors import OptionError, mention
from rvit_deploy.options import SCHEDULE_OPTIONS, ScheduleName, SourceOptions, validated, with_defaults
from rvit_deploy.video import VideoOptions


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`options` has every option, and `given` the names of those that the caller chose."""

    options: SourceOptions
    given: frozenset[str]
    video: VideoOptions
    restart_at_cuts: bool  # under `fixed`, unless a call names it, which asks for the paper's

    @classmethod
    def resolve(cls, keywords: Mapping[str, object], allowed: type, manifest: Manifest) -> "Settings":
        given: dict[str, Any] = validated(allowed, keywords)
        schedule = _choose_schedule(given, manifest.defaults.schedule)
        is_fixed = schedule == "fixed"
        keep = "motion" if is_fixed and manifest.p_encoder == "residual" else "change"
        usual = {"schedule": schedule, "keep": keep, "fit": manifest.preprocessing.fit}
        options = with_defaults(SourceOptions, usual | given, schedule)
        of_video: dict[str, Any] = {
            name: value for name, value in options.items() if name in VideoOptions.__dataclass_fields__
        }
        return cls(
            options=options,
            given=frozenset(given),
            video=VideoOptions(**of_video, resize=manifest.preprocessing.resize),
            restart_at_cuts=is_fixed
            and manifest.defaults.restart_at_cuts
            and not given.keys() & {"schedule", "interleave"},
        )

    @property
    def needs_motion(self) -> bool:
        return self.options["keep"] == "motion" and self.options["interleave"] != 0

    @property
    def by_quality(self) -> bool:
        return self.options["schedule"] in SCHEDULE_OPTIONS["quality"]

    def record(self) -> dict[str, Any]:
        """For a feature file's metadata."""
        return {**self.options, "restart_at_cuts": self.restart_at_cuts or None}


def _choose_schedule(given: Mapping[str, Any], usual: ScheduleName) -> ScheduleName:
    """The schedule that is named, or else the bundle's, unless the other options are for another."""
    owners = {name: next(iter(SCHEDULE_OPTIONS[name])) for name in SCHEDULE_OPTIONS if name in given}
    candidates: list[ScheduleName] = [given["schedule"]] if "schedule" in given else [usual, *owners.values()]
    schedule = max(candidates, key=lambda each: sum(each in SCHEDULE_OPTIONS[name] for name in owners))
    for name, owner in owners.items():
        if schedule not in SCHEDULE_OPTIONS[name]:
            other = (
                "schedule" if "schedule" in given else next(each for each in owners if owners[each] != owner)
            )
            cause = f"{mention(name)} is for the {owner} schedule, and does not go with {mention(other)}"
            raise OptionError(f"{cause} {given[other]}.", "Leave one out.")
    return schedule
