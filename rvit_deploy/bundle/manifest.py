"""A bundle's `manifest.json`: what export wrote, and the runtime reads."""

import json
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from rvit_deploy.bundle.architecture import DropShare, PEncoder, ResizeFilter, TextConfig, VisionConfig
from rvit_deploy.options import Fit, ScheduleName

FORMAT_VERSION = 2
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class FileEntry:
    size_bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class GraphEntry:
    file: str
    weights: str
    precision: str  # its own: the fp16 graphs include any that had to stay in fp32


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a picture becomes the model's input. The graphs have `mean` and `std` in their weights."""

    resize: ResizeFilter
    fit: Fit = "crop"  # unless a call names another
    trained_fit: Fit | None = None  # the model's own, which a preset uses; None if that is `fit`
    mean: tuple[float, ...]  # of pixels scaled to 0..1
    std: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What a call gets if it does not choose."""

    schedule: ScheduleName = "fixed"
    cpu_precision: str = "fp32"
    restart_at_cuts: bool = False  # under `fixed`, a cut starts a new group


@dataclass(frozen=True, kw_only=True)
class QualityCalibration:
    """What the quality schedule knows of the model before it has seen a video."""

    scale: PositiveFloat  # the 1 - cosine of two frames, over the distance of their sketches
    precision_errors: dict[str, NonNegativeFloat]  # each lower precision's mean 1 - cosine to FP32


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that differs between models. Fields that format 1 lacks default to its behaviour."""

    format_version: PositiveInt
    source: str
    fingerprint: str
    random_weights: bool
    collapsed: bool
    p_encoder: PEncoder
    drop: DropShare
    kept_patches: int
    preprocessing: Preprocessing
    vision: VisionConfig
    text: TextConfig | None
    defaults: Defaults = field(default_factory=Defaults)
    quality: QualityCalibration | None = None
    graphs: dict[str, dict[str, GraphEntry]]  # by precision, then by role
    files: dict[Annotated[str, Field(pattern=r"^[^/\\]*$")], FileEntry]  # by a name within the folder

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def parse(cls, content: Any) -> "Manifest":
        """Build a manifest from parsed JSON, or raise a ValueError that names the field at fault."""
        manifest = from_json(content, cls)
        if manifest.kept_patches != manifest.vision.kept_patches(manifest.drop):
            raise ValueError("kept_patches does not follow from drop")
        if manifest.p_encoder != manifest.vision.p_encoder:
            raise ValueError("p_encoder does not agree with residual_widths")
        if manifest.vision.reduction.kind != "drop" and (manifest.drop or manifest.p_encoder != "residual"):
            raise ValueError("the reduction does not agree with drop and p_encoder")
        for precision, graphs in manifest.graphs.items():
            for graph in graphs.values():
                if unlisted := {graph.file, graph.weights} - manifest.files.keys():
                    raise ValueError(f"{min(unlisted)} has no checksum")
                if graph.precision not in (precision, "fp32"):
                    raise ValueError(f"{graph.file} cannot be {graph.precision!r} under {precision}")
            if len({graphs[role].precision for role in graphs.keys() & {"i_cached", "p"}}) > 1:
                raise ValueError("i_cached and p differ in precision")
        return manifest


def from_json(value: object, kind: type[T]) -> T:
    """Parsed JSON as the type `kind`, or a ValueError that names the field at fault."""
    try:
        return TypeAdapter(kind).validate_json(json.dumps(value, allow_nan=False), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        fault = "is missing" if first["type"] == "missing" else f"cannot be {first['input']!r:.60}"
        raise ValueError(f"{'.'.join(map(str, first['loc'])) or 'it'} {fault}: {first['msg']}") from None
