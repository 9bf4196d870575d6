"""The results of encoding, and the file that a video's features are kept in."""

import copy
import io
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rvit_deploy.errors import FeaturesError, OptionError, RvitError
from rvit_deploy.features.calibration import Calibration
from rvit_deploy.features.formats import read_columns, read_record, write_columns
from rvit_deploy.options import as_recorded
from rvit_deploy.utils import ARRAY_SUFFIX, VIDEO_SUFFIXES, Array, Floats

# Rows that lie more than this many sampling steps apart have a gap between them.
GAP_STEPS = 1.5
# 2 MB at 512 dimensions, so a piece is still in the processor's cache when it is checked and compared.
PIECE_ROWS = 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class Query:
    """A sentence, label or picture as a unit vector. NumPy takes a Query wherever it takes an array.

    Attributes:
        vector: The model's own embedding, `[D]` float32.
        fingerprint: Names the model. It must equal that of the features that are searched.
        text: The sentence or label, or the picture's file name.
        calibration: What gives moments their confidence. None from a bundle of format 1.
    """

    vector: Floats
    fingerprint: str
    text: str = ""
    calibration: Calibration | None = field(default=None, repr=False)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.vector, dtype, copy=copy)


@dataclass(frozen=True, kw_only=True, eq=False)
class Features:
    """A video's embeddings, one row for each sampled frame. The attributes are the keys of the `.npz` file.

    Attributes:
        features: `[T, D]` float32 rows of unit length.
        times_seconds: `[T]`, rising, counted from the first decoded frame.
        kinds: `[T]`: `I` for a full pass, `P` for a partial one, `S` for a row filled in with no pass.
        metadata: The model's fingerprint, the source, the settings and any warnings.

    Raises:
        FeaturesError: The arrays do not agree, or a row is not of unit length.
    """

    features: Floats
    times_seconds: NDArray[np.float64]
    kinds: NDArray[np.str_]
    metadata: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            for name, dtype in (("features", np.float32), ("times_seconds", np.float64), ("kinds", np.str_)):
                object.__setattr__(self, name, np.asarray(getattr(self, name), dtype))
        except (TypeError, ValueError) as error:
            raise FeaturesError(f"{name} has the wrong type: {error}") from error
        shapes = self.features.shape, self.times_seconds.shape, self.kinds.shape
        if self.features.ndim != 2 or not self.features.size or {shapes[1], shapes[2]} != {shapes[0][:1]}:
            raise FeaturesError(
                f"features, times_seconds and kinds must be [T, D], [T] and [T], not {shapes}."
            )
        if not (np.isfinite(self.times_seconds).all() and (np.diff(self.times_seconds) > 0).all()):
            raise FeaturesError("times_seconds must rise.")
        if not (abs(np.einsum("td,td->t", self.features, self.features) - 1) < 0.01).all():
            raise FeaturesError("Every row of features must be finite and of unit length.")
        try:
            valid = (
                isinstance(self.fingerprint, str) and 0 < self.fps < np.inf and np.isfinite(self.end_seconds)
            )
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            valid = False
        if not valid:
            raise FeaturesError("metadata must hold a fingerprint, and settings with a positive fps.")

    def __len__(self) -> int:
        return len(self.features)

    @property
    def fingerprint(self) -> str:
        fingerprint: str = self.metadata["fingerprint"]
        return fingerprint

    @property
    def source(self) -> str:
        return str(self.metadata.get("source", ""))

    @property
    def fps(self) -> float:
        fps: float = self.metadata["settings"]["fps"]
        return fps

    @property
    def end_seconds(self) -> float:
        """Where the encoded span ends, on the clock of `times_seconds`."""
        if "duration_seconds" in self.metadata:
            return float(self.times_seconds[0] + self.metadata["duration_seconds"])
        return float(self.times_seconds[-1] + 1 / self.fps)

    @classmethod
    def concatenate(cls, parts: Iterable["Features"]) -> "Features":
        """Join the parts or segments of one video, or of one run of a live stream, in order of time.

        Raises:
            FeaturesError: Their times overlap, or they differ in source, model or settings.
        """
        parts = [] if isinstance(parts, Features) else list(parts)
        if not parts or not all(isinstance(part, Features) for part in parts):
            raise OptionError(
                "concatenate takes a list of one or more Features. Use Features.load on a file."
            )
        parts.sort(key=lambda part: float(part.times_seconds[0]))
        for earlier, later in pairwise(parts):
            _check_joinable(earlier, later)
        return cls(
            features=np.concatenate([part.features for part in parts]),
            times_seconds=np.concatenate([part.times_seconds for part in parts]),
            kinds=np.concatenate([part.kinds for part in parts]),
            metadata=_joined_metadata(parts),
        )

    def named(self, name: str) -> "Features":
        """The same rows under another `source`, which moments give as their `video`. They record no path."""
        if not isinstance(name, str) or not name:
            raise OptionError(f"The name cannot be {name!r}. Give a text that is not empty.")
        metadata: dict[str, Any] = copy.deepcopy(self.metadata) | {"source": name, "source_file": None}
        if self.source and "warnings" in metadata:
            metadata["warnings"] = [
                each.replace(f"{self.source}:", f"{name}:") for each in metadata["warnings"]
            ]
        return replace(self, metadata=metadata)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write a `.parquet` file under that suffix, and otherwise an `.npz` file, whole or not at all.

        A binary file object gets the bytes of an `.npz` file, and stays open.

        Raises:
            OptionError: The suffix is `.npy` or a video's.
            OutputError: The file cannot be written.
        """
        if not isinstance(path, str | os.PathLike):
            write_columns(vars(self), _binary(path, "write"))
            return
        suffix = Path(path).suffix.lower()
        if suffix == ARRAY_SUFFIX:
            raise OptionError(f"{path} would hold no times or fingerprint. Save as .npz, or use np.save.")
        if suffix in VIDEO_SUFFIXES:
            raise OptionError(f"{path} is the name of a video. Save its features as {path}.npz.")
        write_features(self, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | BinaryIO) -> Self:
        """Read an `.npz` or `.parquet` file that `save` or `encode` wrote, by path or from a file object.

        Raises:
            FeaturesError: It is missing, damaged or from a later release.
        """
        if not isinstance(path, str | os.PathLike):
            path = io.BytesIO(_binary(path, "read").read())  # a download need not seek
        (whole,) = read_pieces(path, rows=None)
        return cls(**vars(whole))


def _binary(file: BinaryIO, method: str) -> BinaryIO:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise OptionError(
            f"Features cannot use a {type(file).__name__}. Give a path or a binary file object."
        )
    return file


def write_features(features: Features, path: Path) -> None:
    """As `Features.save`, and as a plain array too."""
    write_columns(vars(features), path)


def read_pieces(
    file: str | os.PathLike[str] | BinaryIO, *, rows: int | None = PIECE_ROWS
) -> Iterator[Features]:
    """A file's rows, `rows` at a time, each piece with the whole file's metadata.

    Damage may raise only after the last piece.
    """
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "the file object")
    try:
        with Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
            latest = -np.inf
            for columns in read_columns(stream, rows):
                piece = Features(**columns)
                if piece.times_seconds[0] <= latest:
                    raise FeaturesError("times_seconds must rise.")
                latest = piece.times_seconds[-1]
                yield piece
            if latest == -np.inf:
                raise ValueError("it has no rows")
    except FeaturesError as error:
        raise FeaturesError(f"Cannot read {path}: {error}") from error
    except RvitError:  # a missing extra
        raise
    except Exception as error:  # zipfile, its codecs, NumPy's header parser and Arrow each have their own
        if isinstance(error, OSError) and error.strerror:
            raise FeaturesError(f"Cannot read {path}: {error.strerror}.") from error
        cause = " ".join(str(error).split())
        raise FeaturesError(
            f"Cannot read {path}: it is damaged or no feature file ({cause}). Encode the video again."
        ) from error


def read_metadata(path: Path) -> dict[str, Any]:
    """That of a file of any format, which is read to its end so that its checksums are compared."""
    return read_record(path) if path.suffix == ARRAY_SUFFIX else deque(read_pieces(path), 1)[0].metadata


def _identity(part: Features) -> dict[str, Any]:
    """What parts must share. One video may have been encoded in spans, so `start` and `end` are free."""
    settings = as_recorded(part.metadata["settings"])
    del settings["start"], settings["end"]
    if settings["schedule"] == "adaptive":  # a file gets no P pass
        del settings["keep"]
    return {
        "model fingerprint": part.fingerprint,
        "feature size": part.features.shape[1],
        **settings,
        "source": part.source,
        "start_utc": part.metadata.get("start_utc"),
    }


def _check_joinable(earlier: Features, later: Features) -> None:
    ours, theirs = _identity(earlier), _identity(later)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise FeaturesError(
                f"Cannot join features whose {name} differs ({ours.get(name)} and {theirs.get(name)}). "
                "Join only the parts of one run; search takes several Features as they are."
            )
    if later.times_seconds[0] <= earlier.times_seconds[-1]:
        raise FeaturesError(
            f"Cannot join features whose times overlap: one lasts until {earlier.times_seconds[-1]:g} s, "
            f"and another begins at {later.times_seconds[0]:g} s. Give each part once."
        )


def _joined_metadata(parts: list[Features]) -> dict[str, Any]:
    """The last part knows most about the video. Warnings and live counts are gathered from all."""
    first, last = parts[0], parts[-1]
    metadata = copy.deepcopy(last.metadata)
    if len(parts) > 1:
        metadata.pop("recipe", None)  # no one call made these rows
    metadata["duration_seconds"] = last.end_seconds - float(first.times_seconds[0])
    warnings = (warning for part in parts for warning in part.metadata.get("warnings", ()))
    metadata["warnings"] = list(dict.fromkeys(warnings))
    if "start" in first.metadata["settings"]:
        metadata["settings"]["start"] = first.metadata["settings"]["start"]
    if all("cost" in part.metadata for part in parts):
        costs = [part.metadata["cost"] for part in parts]
        metadata["cost"] = float(np.average(costs, weights=[len(part) for part in parts]))
    if "live" in metadata:
        counts: Counter[str] = Counter()
        for part in parts:
            counts.update(part.metadata.get("live", {}))
        metadata["live"] = dict(counts)
    return metadata
