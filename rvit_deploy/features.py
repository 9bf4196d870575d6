"""The results of encoding, and the file that a video's features are kept in."""

import json
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rvit_deploy.arrays import Array, Floats
from rvit_deploy.errors import FeaturesError
from rvit_deploy.output import staged_file

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Query:
    """A sentence, label or picture as a unit vector. NumPy takes a Query wherever it takes an array."""

    vector: Floats
    fingerprint: str
    text: str = ""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.vector, dtype, copy=copy)


@dataclass(frozen=True, kw_only=True, eq=False)
class Features:
    """One row for each sampled frame. The attributes are the keys of the `.npz` file."""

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
        except (AttributeError, KeyError, TypeError, ZeroDivisionError):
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

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            metadata = json.dumps(self.metadata | {"format_version": FORMAT_VERSION})
        except (TypeError, ValueError) as error:
            raise FeaturesError(f"Cannot write {path}: its metadata is not JSON ({error}).") from error
        with staged_file(Path(path)) as stream:
            np.savez(
                stream,
                features=self.features,
                times_seconds=self.times_seconds,
                kinds=self.kinds,
                metadata=metadata,
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Features":
        try:
            with Path(path).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                metadata = json.loads(str(file["metadata"]))
                if metadata["format_version"] > FORMAT_VERSION:
                    raise FeaturesError(
                        f"It has format version {metadata['format_version']}, and this release reads up to "
                        f"{FORMAT_VERSION}. Upgrade rvit-deploy."
                    )
                arrays = {key: file[key] for key in ("features", "times_seconds", "kinds")}
            return cls(**arrays, metadata=metadata)
        except FeaturesError as error:
            raise FeaturesError(f"Cannot read {path}: {error}") from error
        except OSError as error:
            raise FeaturesError(f"Cannot read {path}: {error.strerror or error}.") from error
        except (
            EOFError,
            KeyError,
            RuntimeError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise FeaturesError(
                f"Cannot read {path}: it is damaged or no feature file ({error}). Encode the video again."
            ) from error
