"""The path that every way of encoding shares: decode, plan, batch, and record the settings."""

import hashlib
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rvit_deploy.backends import Backend, find_gpu, use_gpu, uses_gpu
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError, OptionError, VideoError
from rvit_deploy.features import Features
from rvit_deploy.options import SourceOptions
from rvit_deploy.runtime.batcher import Batcher
from rvit_deploy.runtime.queries import QueryMaker
from rvit_deploy.runtime.row_collector import RowCollector
from rvit_deploy.runtime.settings import Settings
from rvit_deploy.schedules import PlannedFrame, Setup, pass_cost
from rvit_deploy.utils import Pixels, logger
from rvit_deploy.video import (
    REMEDY,
    Sample,
    Source,
    UseGpu,
    VideoReader,
    describe_source_file,
    fit_picture,
    fit_pictures,
    is_url,
    source_name,
)

# Called with the seconds of video that are encoded so far, and the header's guess of the total.
Progress: TypeAlias = Callable[[float, float | None], object]

FRAMES = "<frames>"
DECODED_FRAME = "A decoded frame"
# On a CPU the model starts on this many frames, or cores would idle while a whole batch is decoded.
_FIRST_ROUND = 3
# On a CPU the model needs the cores too. Decoders beyond this, or half the cores, would only take memory.
_DECODERS_ON_A_CPU = 8


class Pipeline:
    """One bundle on one backend. It closes itself once neither its Encoder nor any stream refers to it."""

    def __init__(self, bundle: Bundle, backend: Backend, threads: int, device: int = 0) -> None:
        self.bundle, self._backend, self._device = bundle, backend, device
        self.manifest, self.threads = bundle.manifest, threads
        self._on_gpu = uses_gpu(backend.name)
        most = threads if self._on_gpu else max(_DECODERS_ON_A_CPU, threads // 2)
        self.decoding_threads = min(threads, most)
        self.batcher = Batcher(backend, in_order=self.manifest.p_encoder == "cached", gathers=self._on_gpu)
        weakref.finalize(self, self.batcher.stop)
        self.queries = QueryMaker(bundle, self.batcher)
        self._reduction = self.manifest.vision.reduction
        self._drops = self._reduction.kind == "drop"  # or else a P-frame is sent whole
        self._warm = False
        self._said: dict[str, object] = {}

    def settings(self, options: Mapping[str, object], allowed: type = SourceOptions) -> Settings:
        return Settings.resolve(options, allowed, self.manifest)

    def recipe(self, settings: Settings) -> dict[str, Any]:
        """The requested settings and the graphs' checksum. Resuming compares it with an output's."""
        recipe = self.metadata("", settings, [])["settings"]
        del recipe["backend"]  # backends agree to rounding, so a run may be resumed on another machine
        if settings.by_quality:
            del recipe["keep"]  # a file gets no P pass
        # The fingerprint covers the backbone alone, and two residual tokenizers may share it.
        graphs = self.manifest.graphs[recipe["precision"]]
        names = {
            name for role in graphs.keys() - {"text"} for name in (graphs[role].file, graphs[role].weights)
        }
        checksums = sorted(self.manifest.files[name].sha256 for name in names)
        recipe |= {"model": hashlib.sha256("".join(checksums).encode()).hexdigest()}
        return dict(json.loads(json.dumps(recipe)))  # as it is read back

    def warm_up(self, settings: Settings, *, live: bool = False) -> None:
        """Have a GPU backend load every image graph now, if no later call on this encoder may load one.

        NVDEC's calls could break its capture, and a live source would lose frames meanwhile.
        """
        if (live or settings.video.decoder == "nvdec") and self._on_gpu and not self._warm:
            side = self.manifest.vision.image_size
            blank = {"pixels": np.zeros((side, side, 3), np.uint8)}
            with self.batcher.lane() as lane:
                rows = [lane.put(PlannedFrame("I", blank, starts_group=each)) for each in (False, True)]
            for row in rows:
                row.result()
            self._warm = True

    def encode_video(self, source: Source, settings: Settings, progress: Progress | None) -> Features:
        """Decode and plan in this thread, while the batcher's thread runs the graphs."""
        self.batcher.check_open()
        self.warm_up(settings)
        source_file = describe_source_file(source)  # first, so that a growing file counts as changed
        recipe = self.recipe(settings)
        with self.open_video(source, settings) as video:
            if is_url(source) and video.expected_seconds is None:
                logger.warning(
                    "%s states no duration. If it is live, this never ends: stream it as live.",
                    video.name,
                )
            settings, warnings = self.settle_keep(
                settings, why_no_motion(video.has_motion, video.codec, settings)
            )
            first_round = None if self._on_gpu else _FIRST_ROUND
            with self.row_collector(settings, first_round=first_round) as rows:

                def report() -> None:
                    if progress:
                        progress(rows.ready / settings.video.fps, video.expected_seconds)

                for sample in video:
                    rows.add(sample)
                    report()
                rows.finish(report)
        log_warnings(video.name, video.warnings)
        metadata = self.metadata(video.name, settings, warnings + video.warnings)
        metadata |= {"source_file": source_file, "video": video.details}
        if source_file:
            metadata["recipe"] = recipe
        return rows.take(metadata, end_seconds=video.end_seconds)

    def encode_frames(self, frames: Iterable[Pixels], settings: Settings) -> Features:
        settings, warnings = self.settle_keep(settings, DECODED_FRAME)
        size = self.manifest.vision.image_size
        fitted = fit_pictures(frames, settings.video, size=size, threads=self.decoding_threads)
        with self.row_collector(settings) as rows, closing(fitted):
            for index, pixels in enumerate(fitted):
                rows.add(Sample(index / settings.video.fps, pixels, None))
            rows.finish()
        if not rows.ready:
            raise OptionError("encode_frames was given no frames.")
        end_seconds = rows.ready / settings.video.fps
        return rows.take(self.metadata(FRAMES, settings, warnings), end_seconds=end_seconds)

    def open_video(self, source: Source, settings: Settings) -> VideoReader:
        vision = self.manifest.vision
        grid = vision.grid if settings.needs_motion and self._drops else None
        return VideoReader(
            source,
            settings.video,
            size=vision.image_size,
            motion_grid=grid,
            threads=self.decoding_threads,
            use_gpu=self.gpu_for(settings, source_name(source)),
            defers=settings.by_quality,
        )

    def gpu_for(self, settings: Settings, name: str) -> UseGpu | None:
        """For NVDEC, the context that the backends use on this encoder's device."""
        if settings.video.decoder != "nvdec":
            return None
        try:
            return partial(use_gpu, find_gpu(self._device))
        except BackendError as error:
            raise VideoError(f"{name}: NVDEC needs an NVIDIA GPU. {error} {REMEDY}") from None

    def fit(self, frame: Pixels, settings: Settings) -> Pixels:
        size, video = self.manifest.vision.image_size, settings.video
        return fit_picture(frame, size=size, fit=video.fit, resize=video.resize, region=video.region)

    @contextmanager
    def row_collector(
        self,
        settings: Settings,
        *,
        lasting: bool = False,
        first_round: int | None = None,
        live: bool = False,
        on_row: Callable[[], object] | None = None,
    ) -> Iterator[RowCollector]:
        """A collector for one video. Leaving the block cancels unfinished rows; ready ones remain."""
        vision = self.manifest.vision
        setup = Setup(
            bundle=self.bundle,
            options=settings.options,
            restart_at_cuts=settings.restart_at_cuts,
            precision=self._backend.precision,
            live=live,
        )
        p_cost = pass_cost("P", kept=vision.p_tokens(self.manifest.kept_patches), patches=vision.patches)
        with self.batcher.lane(lasting=lasting, first_round=first_round) as lane:
            rows = RowCollector(setup, lane, p_cost=p_cost, on_row=on_row)
            try:
                yield rows
            finally:
                rows.cancel()

    def settle_keep(self, settings: Settings, without_motion: str | None) -> tuple[Settings, list[str]]:
        """Replace `motion` by `change`, with a warning, if `without_motion` names a cause for it."""
        if not self._drops and "keep" in settings.given:
            warning = f"This bundle's `{self._reduction.kind}` reads every patch, so keep has no effect."
        elif self._drops and without_motion is not None and settings.needs_motion:
            warning = f"{without_motion} gives no motion vectors, so patches are kept by `change`."
        else:
            return settings, []
        mine = object()
        if self._said.setdefault(warning, mine) is mine:  # atomic, so that only one thread says it
            logger.warning(warning)
        return replace(settings, options=settings.options | {"keep": "change"}), [warning]

    def metadata(self, source: str, settings: Settings, warnings: list[str]) -> dict[str, Any]:
        model: dict[str, Any] = {"p_encoder": self.manifest.p_encoder, "drop": self.manifest.drop}
        model["reduction"] = self._reduction.kind
        if not self._drops:
            numbers = {name: value for name, value in vars(self._reduction).items() if name != "kind"}
            model |= numbers | {"keep": None}
        backend = {"backend": self._backend.name, "precision": self._backend.precision}
        return {
            "fingerprint": self.manifest.fingerprint,
            "model": self.manifest.source,
            "source": source,
            "settings": settings.record() | model | backend,
            "warnings": self.bundle.warnings + warnings,
        }


def why_no_motion(has_motion: bool, codec: str, settings: Settings) -> str | None:
    if has_motion:
        return None
    return "nvdec" if settings.video.decoder == "nvdec" else f"The {codec} codec"


def log_warnings(name: str, warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning if name in warning else f"{name}: {warning}")
