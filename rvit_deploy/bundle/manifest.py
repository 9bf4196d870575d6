"""A bundle's `manifest.json`: what export wrote, and the runtime reads."""

import json
import sys
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from rvit_deploy.bundle.architecture import (
    Fit,
    PEncoder,
    ResizeFilter,
    ScheduleName,
    TextConfig,
    VisionConfig,
)

FORMAT_VERSION = 2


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

    scale: float  # the 1 - cosine of two frames, over the distance of their sketches
    precision_errors: dict[str, float]  # each lower precision's mean 1 - cosine to FP32


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that differs between models. Fields that format 1 lacks default to its behaviour."""

    format_version: int
    source: str
    fingerprint: str
    random_weights: bool
    collapsed: bool
    p_encoder: PEncoder
    drop: float
    kept_patches: int
    preprocessing: Preprocessing
    vision: VisionConfig
    text: TextConfig | None
    defaults: Defaults = field(default_factory=Defaults)
    quality: QualityCalibration | None = None
    graphs: dict[str, dict[str, GraphEntry]]  # by precision, then by role
    files: dict[str, FileEntry]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def parse(cls, content: Any) -> "Manifest":
        """Build a manifest from parsed JSON, or raise a ValueError that names the field at fault."""
        manifest = cast(Manifest, convert(content, cls, "manifest"))
        if not 0 <= manifest.drop < 1:
            raise ValueError(f"drop cannot be {manifest.drop}")
        if manifest.kept_patches != manifest.vision.kept_patches(manifest.drop):
            raise ValueError("kept_patches does not follow from drop")
        if (manifest.p_encoder == "residual") != bool(manifest.vision.residual_widths):
            raise ValueError("p_encoder does not agree with residual_widths")
        if manifest.vision.reduction.kind != "drop" and (manifest.drop or manifest.p_encoder != "residual"):
            raise ValueError("the reduction does not agree with drop and p_encoder")
        if (quality := manifest.quality) and (
            quality.scale <= 0 or min(quality.precision_errors.values(), default=0) < 0
        ):
            raise ValueError("quality has a number that is too small")
        for name in manifest.files:
            if "/" in name or "\\" in name:
                raise ValueError(f"{name!r} is not a file name")
        for precision, graphs in manifest.graphs.items():
            for graph in graphs.values():
                if unlisted := {graph.file, graph.weights} - manifest.files.keys():
                    raise ValueError(f"{min(unlisted)} has no checksum")
                if graph.precision not in (precision, "fp32"):
                    raise ValueError(
                        f"{graph.file} cannot be {graph.precision!r} among the {precision} graphs"
                    )
            if (
                "i_cached" in graphs
                and "p" in graphs
                and graphs["i_cached"].precision != graphs["p"].precision
            ):
                raise ValueError("i_cached and p differ in precision")
        return manifest


def _at_default(field: Field[Any], content: dict[str, Any]) -> bool:
    """An earlier release did not write the fields that have a default. Only a default number may be 0."""
    if field.name not in content:
        return field.default is not MISSING or field.default_factory is not MISSING
    return type(content[field.name]) is type(field.default) and content[field.name] == field.default


def convert(value: Any, kind: Any, where: str) -> Any:
    """Parsed JSON as the type `kind`, or a ValueError that names the field at fault."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else convert(value, arguments[0], where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        given = [f for f in fields(kind) if not _at_default(f, value)]
        return kind(**{f.name: convert(value.get(f.name), hints[f.name], f.name) for f in given})
    if origin is dict and isinstance(value, dict):
        return {key: convert(item, arguments[1], key) for key, item in value.items()}
    if origin is tuple and isinstance(value, list):
        return tuple(convert(item, arguments[0], where) for item in value)
    if origin is Literal and any(type(value) is type(each) and value == each for each in arguments):
        return value
    if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return float(value)
    if kind is not float and type(value) is kind and (kind is not int or value > 0):
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} cannot be {value!r:.60}")
