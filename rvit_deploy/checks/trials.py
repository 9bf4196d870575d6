"""Encodes and times a video three ways: as chosen, with the full ViT, and with interpolation."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import VideoError
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import Similarity, compare_pieces
from rvit_deploy.options import SCHEDULE_OPTIONS, EncoderOptions, SourceOptions, among
from rvit_deploy.runtime import Progress, Settings
from rvit_deploy.utils import SAMPLE_VIDEO, Array, Floats, check_count

# By precision: an I-feature with a lower cosine to the full ViT's means that the picture has changed.
_SAME_PICTURE = {"fp32": 0.9999, "fp16": 0.99, "int8": 0.9}
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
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
    """Runs trials. `reference` may be `encoder`. Each embeds the queries itself, in its own precision."""

    def __init__(
        self,
        encoder: Encoder,
        reference: Encoder,
        options: SourceOptions,
        *,
        reference_precision: str,
        texts: Sequence[str],
        images: Sequence[Path],
    ) -> None:
        self._encoder, self._reference, self._options = encoder, reference, options
        self.reference_precision = reference_precision
        self._queries: dict[Encoder, list[Query]] = {
            each: each.encode_text(texts) + each.encode_image(images, fit=options.get("fit"))
            for each in dict.fromkeys((encoder, reference))
        }
        self.queries = [query.text for query in self._queries[encoder]]

    def try_video(self, source: str, progress: Progress | None = None) -> Trial:
        # The chosen settings go first, so that a cold disk can only count against them.
        chosen, chosen_seconds = _timed(self._encoder, source, self._options, progress)
        unscheduled = {name: value for name, value in self._options.items() if name not in SCHEDULE_OPTIONS}
        every_frame = among(SourceOptions, unscheduled | {"schedule": "fixed", "interleave": 0})
        full, full_seconds = _timed(self._reference, source, every_frame, progress)
        _check_unchanged(chosen, full)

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
            sparse: SourceOptions = {
                "fps": min(passes * (1 - 1e-9) / full.metadata["duration_seconds"], full.fps)
            }
            _, rival_seconds = _timed(self._encoder, source, every_frame | sparse, progress)
        rival = replace(dense, features=interpolate(dense.features, passes))

        def run(features: Features, encoder: Encoder, cost: float, seconds: float) -> Run:
            return Run(
                cosines=_cosines(features, full),
                cost=cost,
                seconds=seconds,
                similarities=compare_pieces([features], self._queries[encoder]),
            )

        return Trial(
            video=full.source,
            times_seconds=full.times_seconds,
            kinds=chosen.kinds,
            metadata=chosen.metadata,
            chosen=run(chosen, self._encoder, chosen.metadata["cost"], chosen_seconds),
            full=run(full, self._reference, 1.0, full_seconds),
            rival=run(rival, self._encoder, passes / len(full), rival_seconds),
        )


@contextmanager
def open_verifier(
    arguments: EncoderOptions, options: SourceOptions, *, texts: Sequence[str], images: Sequence[Path]
) -> Iterator[Verifier]:
    """A Verifier with every timed graph loaded and warmed up. `arguments` are those of Encoder."""
    with ExitStack() as cleanup:
        reference = encoder = cleanup.enter_context(Encoder(**arguments))
        settings = encoder.pipeline.settings(options)
        used = _warm_up(encoder, settings, 0 if settings.options["interleave"] == 0 else 1).metadata[
            "settings"
        ]
        _warm_up(encoder, settings, 0)
        graphs = encoder.pipeline.manifest.graphs
        precision = next(each for each in ("fp32", "fp16", used["precision"]) if each in graphs)
        if precision != used["precision"]:
            same_backend: EncoderOptions = {"backend": used["backend"], "precision": precision}
            if used["backend"] != "tensorrt":
                same_backend["engine_cache"] = None
            reference = cleanup.enter_context(Encoder(**arguments | same_backend))
            _warm_up(reference, settings, 0)
        yield Verifier(encoder, reference, options, reference_precision=precision, texts=texts, images=images)


def _cosines(features: Features, full: Features) -> Array:
    cosines: Array = np.einsum("td,td->t", features.features, full.features, dtype=np.float64)
    return cosines.clip(-1, 1)


def _check_unchanged(features: Features, full: Features) -> None:
    file = full.metadata.get("source_file")
    same = np.array_equal(features.times_seconds, full.times_seconds) and (
        features.metadata.get("source_file") == file
    )
    if same and file is None:  # a live URL, cut short by `end`, has the same times at every reading
        least = _SAME_PICTURE[features.metadata["settings"]["precision"]]
        same = _cosines(features, full)[features.kinds == "I"].min() >= least
    if not same:
        raise VideoError(
            f"{full.source}: It changed between two readings, as a live stream or a growing file does. "
            "Verify a finished copy."
        )


def _warm_up(encoder: Encoder, settings: Settings, interleave: int) -> Features:
    """Encode two frames of the embedded clip, which warms up both the graphs and the decoder."""
    video = settings.video
    return encoder.encode(
        SAMPLE_VIDEO,
        fps=2,
        end=1,
        interleave=interleave,
        keep=settings.options["keep"] if "keep" in settings.given else None,
        decoder=video.decoder,
        motion_reader=video.motion_reader,
    )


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
    frames = len(full_features)
    passes = min(check_count("passes", passes), frames)
    known = np.rint(np.linspace(0, frames - 1, passes)).astype(np.intp)
    place = np.interp(np.arange(frames), known, np.arange(passes))
    before, after = known[np.floor(place).astype(np.intp)], known[np.ceil(place).astype(np.intp)]
    share = (place % 1).astype(np.float32)[:, None]
    unit: Floats = np.empty(full_features.shape, np.result_type(full_features, share))
    for start in range(0, frames, _ROWS_AT_ONCE):  # so that a long video's features are copied only once
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = (1 - share[part]) * full_features[before[part]] + share[part] * full_features[after[part]]
        unit[part] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return unit
