"""Encodes and times a video three ways: as chosen, with the full ViT, and with interpolation."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import VideoError
from rvit_deploy.features import Features
from rvit_deploy.grounding import Similarity, compare_pieces
from rvit_deploy.options import SCHEDULE_OPTIONS, EncoderOptions, RunOptions, SourceOptions, among
from rvit_deploy.runtime import Progress, Settings
from rvit_deploy.utils import SAMPLE_VIDEO, Array, Floats

# By precision: an I-feature with a lower cosine to the full ViT's means that the picture has changed.
_SAME_PICTURE = {"fp32": 0.9999, "fp16": 0.99, "int8": 0.9}


@dataclass(frozen=True)
class Run:
    """The results of one way of encoding a video. Features are not kept, so a large folder fits in memory."""

    cosines: Array  # of each row to the full ViT's
    cost: float
    seconds: float  # from file to features
    similarities: list[Similarity]  # one for each query


@dataclass(frozen=True, kw_only=True)
class Trial:
    video: str
    times_seconds: Array
    kinds: Array
    metadata: dict[str, Any]
    chosen: Run
    full: Run
    rival: Run


class Verifier:
    """Runs trials, with every timed graph loaded and warmed up. `cleanup` closes its encoders."""

    def __init__(self, cleanup: ExitStack, options: RunOptions, texts: list[str], images: list[Path]) -> None:
        arguments, self._options = among(EncoderOptions, options), among(SourceOptions, options)
        self._reference = self._encoder = encoder = cleanup.enter_context(Encoder(**arguments))
        settings = encoder.pipeline.settings(self._options)
        used = _warm_up(encoder, settings, 1 if settings.options["interleave"] else 0)
        _warm_up(encoder, settings, 0)
        graphs = encoder.pipeline.manifest.graphs
        self.reference_precision = next(
            each for each in ("fp32", "fp16", used["precision"]) if each in graphs
        )
        if self.reference_precision != used["precision"]:
            arguments |= {"backend": used["backend"], "precision": self.reference_precision}
            if used["backend"] != "tensorrt":
                arguments["engine_cache"] = None
            self._reference = cleanup.enter_context(Encoder(**arguments))
            _warm_up(self._reference, settings, 0)
        # Each encoder embeds the queries itself, in its own precision.
        self._queries = {
            each: each.encode_text(texts) + each.encode_image(images, fit=options.get("fit"))
            for each in dict.fromkeys((encoder, self._reference))
        }
        self.queries = [query.text for query in self._queries[encoder]]

    def try_video(self, source: str, progress: Progress | None = None) -> Trial:
        # The chosen settings go first, so that a cold disk can only count against them.
        chosen, chosen_seconds = _timed(self._encoder, source, self._options, progress)
        unscheduled = {name: value for name, value in self._options.items() if name not in SCHEDULE_OPTIONS}
        every_frame = among(SourceOptions, unscheduled | {"schedule": "fixed", "interleave": 0})
        full, full_seconds = _timed(self._reference, source, every_frame, progress)
        _check_unchanged(chosen, full, lambda: _timed(self._encoder, source, self._options, progress)[0])

        # Interpolation runs in the chosen precision, so that a full pass costs the same on both sides.
        if self._encoder is self._reference:
            dense, rival_seconds = full, full_seconds
        elif chosen.metadata["settings"]["interleave"] == 0:
            dense, rival_seconds = chosen, chosen_seconds
        else:
            dense, rival_seconds = _timed(self._encoder, source, every_frame, progress)
            _check_unchanged(dense, full)
        passes = passes_for(chosen.metadata["cost"], len(full))
        if passes < len(full):  # only for its time: sampling at a lower rate would miss the last frame
            fps = min(passes * (1 - 1e-9) / full.metadata["duration_seconds"], full.fps)
            _, rival_seconds = _timed(self._encoder, source, every_frame | {"fps": fps}, progress)
        rival = replace(dense, features=interpolate(dense.features, passes))

        def run(features: Features, encoder: Encoder, cost: float, seconds: float) -> Run:
            similarities = compare_pieces([features], self._queries[encoder])
            return Run(_cosines(features, full), cost, seconds, similarities)

        return Trial(
            video=full.source,
            times_seconds=full.times_seconds,
            kinds=chosen.kinds,
            metadata=chosen.metadata,
            chosen=run(chosen, self._encoder, chosen.metadata["cost"], chosen_seconds),
            full=run(full, self._reference, 1.0, full_seconds),
            rival=run(rival, self._encoder, passes / len(full), rival_seconds),
        )


def _cosines(features: Features, full: Features) -> Array:
    cosines: Array = np.einsum("td,td->t", features.features, full.features, dtype=np.float64)
    return cosines.clip(-1, 1)


def _same_pictures(features: Features, other: Features) -> bool:
    """Whether the rows that had a full pass in both readings agree."""
    if not np.array_equal(features.times_seconds, other.times_seconds):
        return False
    cosines = _cosines(features, other)[(features.kinds == "I") & (other.kinds == "I")]
    return bool(len(cosines) and cosines.min() >= _SAME_PICTURE[features.metadata["settings"]["precision"]])


def _check_unchanged(features: Features, full: Features, again: Callable[[], Features] | None = None) -> None:
    """`again` repeats the reading that gave `features`."""
    file = full.metadata.get("source_file")
    same = np.array_equal(features.times_seconds, full.times_seconds) and (
        features.metadata.get("source_file") == file
    )
    # A live URL, cut short by `end`, has the same times at every reading.
    if same and file is None and not _same_pictures(features, full):
        # Unless the schedule is fixed, a row's pass may be that of a key frame near the row's own picture.
        is_fixed = features.metadata["settings"]["schedule"] == "fixed"
        same = again is not None and not is_fixed and _same_pictures(features, again())
    if not same:
        raise VideoError(
            f"{full.source}: It changed between two readings, as a live stream or a growing file does. "
            "Verify a finished copy."
        )


def _warm_up(encoder: Encoder, settings: Settings, interleave: int) -> Any:
    """Encode two frames of the embedded clip, for the graphs and the decoder. Gives the settings used."""
    keep = settings.options["keep"] if "keep" in settings.given else None
    video = settings.video
    alike: dict[str, Any] = {"keep": keep, "decoder": video.decoder, "motion_reader": video.motion_reader}
    features = encoder.encode(SAMPLE_VIDEO, fps=2, end=1, interleave=interleave, **alike)
    return features.metadata["settings"]


def _timed(
    encoder: Encoder, source: str, options: SourceOptions, progress: Progress | None
) -> tuple[Features, float]:
    began = time.perf_counter()
    features = encoder.encode(source, progress=progress, **options)
    return features, time.perf_counter() - began


def passes_for(cost: float, frames: int) -> int:
    """The number of full passes that `cost` pays for, rounded up, and at least one for each end."""
    return min(frames, max(2, math.ceil(cost * frames - 1e-9)))


def interpolate(full_features: Floats, passes: int) -> Floats:
    """`[T, D]` unit rows, made from only `passes` evenly spaced rows, the first and last among them."""
    known = np.rint(np.linspace(0, len(full_features) - 1, passes)).astype(np.intp)
    unit = np.repeat(full_features[:1], len(full_features), axis=0)
    for before, after in pairwise(known):
        weight = np.linspace(0, 1, after - before + 1, dtype=np.float32)[:, None]
        rows = (1 - weight) * full_features[before] + weight * full_features[after]
        unit[before : after + 1] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return unit
