"""The options of the calls that encode."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, Literal, TypedDict, cast

from rvit_deploy.bundle.architecture import Fit, ScheduleName
from rvit_deploy.bundle.manifest import Manifest
from rvit_deploy.errors import OptionError
from rvit_deploy.schedules.fixed import SCHEDULES
from rvit_deploy.schedules.keep import KEEP_STRATEGIES, Keep
from rvit_deploy.utils.validation import check_choice, check_count
from rvit_deploy.video.options import VideoOptions

DEFAULT_INTERLEAVE = 2
DEFAULT_BUDGET = 0.5
DEFAULT_QUALITY = 0.98
# The option that each schedule takes.
_TAKES: dict[ScheduleName, str] = {"fixed": "interleave", "adaptive": "budget", "quality": "quality"}
_OPTIONAL = {"keep", *_TAKES.values()}  # None means that it was not given
_LONGEST_WAIT_SECONDS = 3600
_ENCODER_ARGUMENTS = {
    "bundle",
    "backend",
    "precision",
    "threads",
    "batch_size",
    "device",
    "cuda_driver",
    "engine_cache",
}


class FrameOptions(TypedDict, total=False):
    """For frames, whoever decodes them."""

    fps: float
    schedule: ScheduleName
    interleave: int | None
    budget: float | None
    quality: float | None
    keep: Keep | None
    fit: Fit | None
    region: tuple[int, int, int, int] | None


class SourceOptions(FrameOptions, total=False):
    """For a video that we decode."""

    start: float
    end: float | None
    video_stream: int | None
    strict: bool
    motion_reader: Literal["pyav", "mvextractor"]
    decoder: Literal["software", "nvdec"]


def check_seconds(
    name: str, value: object, *, least: float = 0, most: float = _LONGEST_WAIT_SECONDS
) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not least <= float(value) <= most:
        raise OptionError(f"{name} cannot be {value!r}. Give seconds, from {least:g} to {most:g}.")
    return float(value)


def _check_share(name: str, value: object, meaning: str) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) <= 1:
        raise OptionError(f"{name} cannot be {value!r}. Give {meaning}, above 0 and up to 1.")
    return float(value)


def _choose_schedule(given: Mapping[str, Any], usual: ScheduleName) -> ScheduleName:
    """The schedule that is named, or that the other options imply, or else the bundle's."""
    named = {name for name, value in given.items() if value is not None}
    implied = "quality" if "quality" in named else "fixed" if named & {"interleave", "keep"} else usual
    schedule: ScheduleName = given.get("schedule", implied)
    check_choice("schedule", schedule, SCHEDULES)
    for other, option in _TAKES.items():
        if other != schedule and option in named:
            cause = f"{option} is for the {other} schedule."
            if "schedule" in given or _TAKES[schedule] in named:
                raise OptionError(cause, f"The {schedule} one takes {{option}}.", option=_TAKES[schedule])
            raise OptionError(cause, "Add {option}.", option="schedule", value=other)
    if schedule == "quality" and "keep" in named:
        raise OptionError(
            "The quality schedule chooses its own patches.", "Leave {option} out.", option="keep"
        )
    return schedule


def split_options(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], SourceOptions]:
    """Sort keywords that are named as flags into Encoder's arguments and the options of `encode`."""
    given = {name: value for name, value in keywords.items() if value is not None}
    options = {name: given.pop(name) for name in SourceOptions.__annotations__ if name in given}
    if unknown := given.keys() - _ENCODER_ARGUMENTS:
        raise OptionError(f"Unknown option {min(unknown)!r}.", option=min(unknown))
    return given, cast(SourceOptions, options)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options that have been checked, with their defaults filled in."""

    schedule: ScheduleName
    interleave: int | None  # under `fixed`
    budget: float | None  # under `adaptive`
    quality: float | None  # under `quality`
    keep: Keep
    video: VideoOptions
    keep_given: bool = False
    restart_at_cuts: bool = False  # under `fixed`, unless a call names it, which asks for the paper's

    @classmethod
    def resolve(cls, options: FrameOptions, allowed: type, manifest: Manifest) -> "Settings":
        given: dict[str, Any] = dict(options)
        if unknown := set(given) - set(allowed.__annotations__):
            raise OptionError(
                f"Unknown option {min(unknown)!r}. Choose from: {', '.join(allowed.__annotations__)}."
            )
        schedule = _choose_schedule(given, manifest.defaults.schedule)
        given = {name: value for name, value in given.items() if name not in _OPTIONAL or value is not None}
        follows_paper = manifest.p_encoder == "residual" and schedule != "quality"
        keep: Keep = given.get("keep", "motion" if follows_paper else "change")
        check_choice("keep", keep, KEEP_STRATEGIES)
        interleave = budget = quality = None
        if schedule == "fixed":
            interleave = check_count("interleave", given.get("interleave", DEFAULT_INTERLEAVE), minimum=0)
        elif schedule == "adaptive":
            budget = _check_share("budget", given.get("budget", DEFAULT_BUDGET), "a share of a full pass")
        else:
            quality = _check_share("quality", given.get("quality", DEFAULT_QUALITY), "a mean cosine")
            if manifest.quality is None:
                raise OptionError(
                    "The quality schedule needs a calibration that this bundle is too old to have.",
                    "Export the model again: its features will still compare with the old ones.",
                )
        given["resize"] = manifest.preprocessing.resize
        if given.get("fit") is None:
            given["fit"] = manifest.preprocessing.fit
        return cls(
            schedule=schedule,
            interleave=interleave,
            budget=budget,
            quality=quality,
            keep=keep,
            keep_given=given.get("keep") is not None,
            restart_at_cuts=schedule == "fixed"
            and manifest.defaults.restart_at_cuts
            and not given.keys() & {"schedule", "interleave"},
            video=VideoOptions(**{f.name: given[f.name] for f in fields(VideoOptions) if f.name in given}),
        )

    @property
    def needs_motion(self) -> bool:
        return self.keep == "motion" and self.interleave != 0

    def record(self) -> dict[str, Any]:
        record = asdict(self)
        del record["keep_given"]
        for name in ("quality", "restart_at_cuts"):
            if not record[name]:  # so that the recipes in earlier releases' outputs still match
                del record[name]
        video: dict[str, Any] = record.pop("video")
        del video["resize"], video["stills"]
        return record | video
