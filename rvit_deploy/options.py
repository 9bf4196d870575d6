"""Every option, declared once. Keywords, flags and the service's form fields come from here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, TypeVar, cast, get_type_hints

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.utils import check

Fit: TypeAlias = Literal["crop", "pad", "stretch"]
Keep: TypeAlias = Literal["motion", "change", "center", "uniform", "random"]
ScheduleName: TypeAlias = Literal["quality", "fixed", "adaptive"]  # each is a module of `schedules`
MotionReader: TypeAlias = Literal["pyav", "mvextractor"]
DecoderKind: TypeAlias = Literal["software", "nvdec"]
FilePath: TypeAlias = str | os.PathLike[str]
Region: TypeAlias = tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt]
_Share: TypeAlias = Annotated[float, Field(gt=0, le=1)]
Options = TypeVar("Options", bound=Mapping[str, object])

MAX_FPS = 1000


@dataclass(frozen=True, eq=False)
class Option:
    """What the front ends know of an option, besides its name and its type.

    Attributes:
        meaning: For `--help` and OpenAPI.
        default: What it is if it is not given. With None, the bundle or the machine decides.
        schedules: If only some schedules take it: those, each with its default. Naming it selects the first.
        served: Whether an HTTP client may set it. Nothing that selects the server's resources is.
    """

    meaning: str
    default: object = None
    schedules: Mapping[ScheduleName, object] = field(default_factory=dict)
    served: bool = True


class BackendOptions(TypedDict, total=False):
    """What runs the model."""

    backend: Annotated[str, Option("One that is named runs or fails.", "auto")]
    precision: Annotated[str | None, Option("By default fp16 on a GPU, and the bundle's choice on a CPU.")]
    device: Annotated[NonNegativeInt | None, Option("Which GPU. By default the first.")]
    cuda_driver: Annotated[str | None, Option("By default cuda-bindings.")]
    engine_cache: Annotated[FilePath | None, Option("A folder for TensorRT's plans, if not the bundle.")]
    threads: Annotated[PositiveInt | None, Option("By default the cores that the process may use.")]
    batch_size: Annotated[PositiveInt | None, Option("The most frames in one batch.")]


class EncoderOptions(BackendOptions, total=False):
    """The arguments of `Encoder`."""

    bundle: Annotated[FilePath | None, Option("By default $RVIT_BUNDLE, or the only one in engines/.")]


class FrameOptions(TypedDict, total=False):
    """For frames, whoever decodes them."""

    fps: Annotated[float, Field(gt=0, le=MAX_FPS), Option("Frames to sample each second.", 3.0)]
    schedule: Annotated[ScheduleName, Option("Which frames get a pass. By default the bundle's.")]
    quality: Annotated[
        _Share | None,
        Option("The mean cosine to the full model.", schedules={"quality": 0.98, "adaptive": 0.98}),
    ]
    budget: Annotated[
        _Share | None,
        Option(
            "The most mean cost, as a share of a full pass.", schedules={"quality": None, "adaptive": 0.5}
        ),
    ]
    interleave: Annotated[
        NonNegativeInt | None,
        Option("P-frames after each I-frame; 0 is the plain ViT.", schedules={"fixed": 2}),
    ]
    keep: Annotated[
        Keep | None,
        Option(
            "A P-frame's patches: by default motion for residual, else change.",
            schedules={"fixed": None, "adaptive": None},
        ),
    ]
    fit: Annotated[Fit | None, Option("How a picture becomes a square. By default the bundle's.")]
    region: Annotated[Region | None, Option("Use only these displayed pixels.")]


class SourceOptions(FrameOptions, total=False):
    """For a video that we decode."""

    start: Annotated[NonNegativeFloat, Option("Seconds from the first frame.", 0.0)]
    end: Annotated[PositiveFloat | None, Option("Seconds from the first frame.")]
    video_stream: Annotated[NonNegativeInt | None, Option("Which video stream, counted from 0.")]
    strict: Annotated[bool, Option("Fail on a damaged video, and do not decode on.", False)]
    motion_reader: Annotated[MotionReader, Option("What reads motion vectors.", "pyav", served=False)]
    decoder: Annotated[DecoderKind, Option("nvdec decodes on the GPU.", "software", served=False)]


class LiveOptions(TypedDict, total=False):
    """For a source whose frames are encoded as they arrive."""

    live: Annotated[
        bool | None, Option("Reconnect, and drop frames if behind. By default for RTSP and RTMP.")
    ]
    max_delay_seconds: Annotated[
        float, Field(ge=0, le=3600), Option("How long a frame may wait for a batch.", 0.5)
    ]
    timeout_seconds: Annotated[
        float, Field(ge=0.1, le=3600), Option("How long a camera may send nothing.", 10.0)
    ]


class StreamOptions(SourceOptions, LiveOptions):
    """For `Encoder.stream`."""


class RunOptions(EncoderOptions, SourceOptions):
    """For a call that opens an Encoder of its own."""


class LiveRunOptions(RunOptions, LiveOptions):
    """For such a call that takes cameras too."""


@cache
def declared(kind: type) -> dict[str, tuple[Any, Option]]:
    """The type and the declaration of each option of one of the classes above."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (hint, hint.__metadata__[-1]) for name, hint in hints.items()}


def validated(kind: type[Options], given: Mapping[str, object]) -> Options:
    """The options as plain Python values. One that is None counts as not given.

    Raises:
        OptionError: An option is unknown or not valid.
    """
    known = declared(kind)
    if unknown := given.keys() - known:
        name = min(unknown)
        raise OptionError(f"Unknown option '{mention(name)}'.", f"Choose from: {', '.join(known)}.")
    values = {name: check(name, value, known[name][0]) for name, value in given.items() if value is not None}
    return cast(Options, values)


def among(kind: type[Options], given: Mapping[str, object]) -> Options:
    """Those of the options that belong to one class, validated."""
    return validated(kind, {name: value for name, value in given.items() if name in declared(kind)})


def with_defaults(
    kind: type[Options], given: Mapping[str, object], schedule: ScheduleName | None = None
) -> Options:
    """Every option of one class. One that the schedule does not take is None."""
    usual = {
        name: option.schedules.get(schedule, option.default) if schedule else option.default
        for name, (_, option) in declared(kind).items()
    }
    return cast(Options, usual | dict(among(kind, given)))


def as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A feature file's settings or recipe. An option that is newer than the file had its default."""
    return {**with_defaults(SourceOptions, {}, settings.get("schedule")), **settings}


SCHEDULE_OPTIONS = {
    name: each.schedules for name, (_, each) in declared(FrameOptions).items() if each.schedules
}
