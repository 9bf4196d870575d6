"""Wires the stages together: video, planning, the batcher and a backend."""

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias, Unpack

import numpy as np

from rvit_deploy.architecture import PEncoder
from rvit_deploy.arrays import Floats, Pixels
from rvit_deploy.backends import open_backend
from rvit_deploy.batcher import Batcher
from rvit_deploy.bundle import LABELS, TOKENIZER, Bundle, default_bundle
from rvit_deploy.cores import usable_cores
from rvit_deploy.errors import OptionError, RvitError
from rvit_deploy.features import Features, Query
from rvit_deploy.planning import Planner
from rvit_deploy.provenance import describe_source_file
from rvit_deploy.recording import Recording
from rvit_deploy.settings import FrameOptions, Settings, SourceOptions
from rvit_deploy.text.labels import Labels
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.validation import check_count
from rvit_deploy.video import Fit, Sample, Source, fit_picture, open_video, read_picture

logger = logging.getLogger(__name__)

# Called with the seconds of video that are encoded so far, and the header's guess of the total.
Progress: TypeAlias = Callable[[float, float | None], object]


@dataclass(frozen=True, kw_only=True)
class EncodeResult:
    """What became of one source of `Encoder.encode_many`: it has features or an error, never both."""

    source: Source
    features: Features | None = None
    error: RvitError | None = None


class Encoder:
    """Encodes videos and queries with one bundle. Threads may share it, and then share batches too."""

    def __init__(
        self,
        bundle: str | os.PathLike[str] | None = None,
        *,
        backend: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        batch_size: int | None = None,
        device: int | None = None,
        cuda_driver: str | None = None,
        engine_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        self._threads = usable_cores() if threads is None else check_count("threads", threads)
        batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._bundle = Bundle(default_bundle() if bundle is None else bundle)
        self._manifest = self._bundle.manifest
        self._backend = open_backend(
            self._bundle,
            backend,
            precision=precision,
            batch_size=batch_size,
            threads=self._threads,
            device=device,
            cuda_driver=cuda_driver,
            engine_cache=engine_cache,
        )
        self._batcher = Batcher(self._backend, in_order=self._manifest.p_encoder == "cached")
        self._close = weakref.finalize(self, self._batcher.close)
        self._said: dict[str, object] = {}
        for warning in self._bundle.warnings:
            logger.warning(warning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the graphs and the worker thread. Calls that are still under way fail."""
        self._close()

    @property
    def fingerprint(self) -> str:
        """Names the embedding space. Features and queries compare only within one."""
        return self._manifest.fingerprint

    @property
    def p_encoder(self) -> PEncoder:
        return self._manifest.p_encoder

    def encode(
        self, source: Source, *, progress: Progress | None = None, **options: Unpack[SourceOptions]
    ) -> Features:
        """Encode a video, given as a path, a URL or a binary file object."""
        return self._encode(
            source, Settings.resolve(options, SourceOptions, self._manifest.p_encoder), progress
        )

    def encode_many(
        self, sources: Iterable[Source], **options: Unpack[SourceOptions]
    ) -> Iterator[EncodeResult]:
        """Encode a few videos at a time, in shared batches. Results come in order; no failure stops it."""
        if isinstance(sources, str | os.PathLike):
            raise OptionError(f"encode_many takes several sources, not {sources!r}. Put it in a list.")
        return self._encode_many(sources, Settings.resolve(options, SourceOptions, self._manifest.p_encoder))

    def encode_frames(self, frames: Iterable[Pixels], **options: Unpack[FrameOptions]) -> Features:
        """Encode `[H, W, 3]` RGB uint8 frames that the caller has sampled at `fps`."""
        settings = Settings.resolve(options, FrameOptions, self._manifest.p_encoder)
        settings, warnings = self._without_motion(settings, "A decoded frame")
        video, size = settings.video, self._manifest.vision.image_size
        samples = (
            Sample(index / video.fps, fit_picture(frame, size=size, fit=video.fit, region=video.region), None)
            for index, frame in enumerate(frames)
        )
        recording = self._record(samples, settings, lambda rows: None)
        if not recording.added:
            raise OptionError("encode_frames was given no frames.")
        return recording.features(self._metadata("<frames>", recording.added / video.fps, settings, warnings))

    def encode_text(self, texts: str | Iterable[str]) -> list[Query]:
        """One query for each sentence or, with a classifier backbone, for each label."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        for text in texts:
            if not isinstance(text, str):
                raise OptionError(f"A text query must be a string, not {type(text).__name__}.")
            if not text.strip():
                raise OptionError("The query is empty. Describe what to look for.")
        if self._manifest.text:
            vectors = self._batcher.run(
                "text", [{"token_ids": self._tokenizer.token_ids(text)} for text in texts]
            )
        elif LABELS in self._manifest.files:
            vectors = [self._labels.vector(text) for text in texts]
        else:
            raise OptionError(
                f"{self._manifest.source} has no text tower and no labels. Search it with --image."
            )
        return self._queries(texts, vectors)

    def encode_image(self, images: Iterable[Source | Pixels], *, fit: Fit = "crop") -> list[Query]:
        """One query for each picture, given as a file or as an `[H, W, 3]` RGB uint8 array."""
        if isinstance(images, str | os.PathLike):
            raise OptionError(f"encode_image takes several pictures, not {images!r}. Put it in a list.")
        size = self._manifest.vision.image_size
        names, rows = [], []
        for image in images:
            if isinstance(image, np.ndarray):
                rows.append({"pixels": fit_picture(image, size=size, fit=fit)})
            else:
                rows.append({"pixels": read_picture(image, size=size, fit=fit)})
            names.append(os.fspath(image) if isinstance(image, str | os.PathLike) else "<picture>")
        return self._queries(names, self._batcher.run("I", rows))

    @cached_property
    def _tokenizer(self) -> SentenceTokenizer:
        assert self._manifest.text
        return SentenceTokenizer(self._bundle.verified(TOKENIZER), self._manifest.text.context_length)

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self._bundle.verified(LABELS))

    def _queries(self, texts: list[str], vectors: list[Floats]) -> list[Query]:
        pairs = zip(texts, vectors, strict=True)
        return [Query(vector=vector, fingerprint=self.fingerprint, text=text) for text, vector in pairs]

    def _encode(self, source: Source, settings: Settings, progress: Progress | None) -> Features:
        vision = self._manifest.vision
        grid = vision.grid if settings.needs_motion else None
        warnings: list[str] = []
        source_file = describe_source_file(
            source
        )  # first, so that a file that is still growing counts as changed
        with open_video(
            source, settings.video, size=vision.image_size, motion_grid=grid, threads=self._threads
        ) as video:
            if not video.has_motion:
                cause = "nvdec" if settings.video.decoder == "nvdec" else f"The {video.codec} codec"
                settings, warnings = self._without_motion(settings, cause)

            def report(rows: int) -> None:
                if progress:
                    progress(rows / settings.video.fps, video.expected_seconds)

            recording = self._record(video, settings, report)
        for warning in video.warnings:
            logger.warning(warning if video.name in warning else f"{video.name}: {warning}")
        duration = video.end_seconds - settings.video.start
        metadata = self._metadata(video.name, duration, settings, warnings + video.warnings)
        return recording.features(metadata | {"source_file": source_file, "video": video.details})

    def _encode_many(self, sources: Iterable[Source], settings: Settings) -> Iterator[EncodeResult]:
        abandoned = threading.Event()

        def stop_if_abandoned(*_: object) -> None:
            if abandoned.is_set():
                raise CancelledError

        def attempt(source: Source) -> EncodeResult:
            try:
                return EncodeResult(source=source, features=self._encode(source, settings, stop_if_abandoned))
            except RvitError as error:
                return EncodeResult(source=source, error=error)

        decoders = min(max(self._threads, 2), 8)
        running: deque[Future[EncodeResult]] = deque()
        pool = ThreadPoolExecutor(decoders, thread_name_prefix="rvit-decode")
        try:
            for source in sources:
                running.append(pool.submit(attempt, source))
                if len(running) == 2 * decoders:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)

    def _record(
        self, samples: Iterable[Sample], settings: Settings, report: Callable[[int], None]
    ) -> Recording:
        """Decode and plan in this thread, while the batcher's thread runs the graphs."""
        manifest = self._manifest
        planner = Planner(
            grid=manifest.vision.grid,
            kept=manifest.kept_patches,
            p_encoder=manifest.p_encoder,
            interleave=settings.interleave,
            keep=settings.keep,
        )
        with self._batcher.lane() as lane:
            recording = Recording(planner, lane)
            try:
                for sample in samples:
                    recording.add(sample)
                    report(recording.finished)
                self._batcher.flush()
                while recording.finished < recording.added:
                    recording.wait_for_row()
                    report(recording.finished)
            finally:
                recording.cancel()
        return recording

    def _without_motion(self, settings: Settings, cause: str) -> tuple[Settings, list[str]]:
        if not settings.needs_motion:
            return settings, []
        warning, mine = f"{cause} gives no motion vectors, so patches are kept by `change`.", object()
        if self._said.setdefault(warning, mine) is mine:  # atomic, so that only one thread says it
            logger.warning(warning)
        return replace(settings, keep="change"), [warning]

    def _metadata(
        self, source: str, duration: float, settings: Settings, warnings: list[str]
    ) -> dict[str, Any]:
        model = {"p_encoder": self._manifest.p_encoder, "drop": self._manifest.drop}
        backend = {"backend": self._backend.name, "precision": self._backend.precision}
        return {
            "fingerprint": self.fingerprint,
            "model": self._manifest.source,
            "source": source,
            "duration_seconds": duration,
            "settings": settings.record() | model | backend,
            "warnings": self._bundle.warnings + warnings,
        }
