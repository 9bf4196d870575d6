"""Wires the stages together: video, planning, the batcher and a backend."""

import os
from collections.abc import Iterable, Iterator
from typing import Self, Unpack

import numpy as np

from rvit_deploy.backends import open_backend
from rvit_deploy.bundle import Bundle, PEncoder
from rvit_deploy.errors import OptionError
from rvit_deploy.features import Features, Query
from rvit_deploy.live import PushStream, Stream
from rvit_deploy.options import (
    BackendOptions,
    FilePath,
    Fit,
    FrameOptions,
    SourceOptions,
    StreamOptions,
    validated,
)
from rvit_deploy.runtime import EncodeResult, Pipeline, Progress, Settings, encode_in_order
from rvit_deploy.utils import Pixels, check_threads, logger
from rvit_deploy.video import Source, fit_picture, is_camera, read_picture, source_name


class Encoder:
    """Encodes videos and queries with one bundle. Threads may share it, and then share batches too.

    Args:
        bundle: The folder that export wrote. By default `RVIT_BUNDLE`, or the only one in `engines/`.
        **options: `backend`, `precision`, `threads`, `batch_size`, `device`, `cuda_driver`, `engine_cache`.

    Raises:
        OptionError: An argument is not valid.
        BundleError: The bundle is missing, damaged or from a later release.
        BackendError: The backend cannot start. Any method raises it if the backend fails later.
    """

    def __init__(self, bundle: FilePath | None = None, **options: Unpack[BackendOptions]) -> None:
        options = validated(BackendOptions, options)
        threads = options["threads"] = check_threads(options.get("threads"))
        opened = Bundle(bundle)
        self._manifest = opened.manifest
        # For this package's upper layers. It is not public.
        self.pipeline = Pipeline(opened, open_backend(opened, **options), threads, options.get("device") or 0)
        for warning in opened.warnings:
            logger.warning(warning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the graphs and the worker thread. Calls that are still under way fail."""
        self.pipeline.batcher.close()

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
        """Encode one video.

        Args:
            source: A path, a URL or a binary file object. A camera needs `end`.
            progress: Called with the seconds that are encoded so far, and the expected total or None.
            **options: `fps`, `schedule`, `fit`, `start` and the other flags of `rvit-deploy encode`.

        Returns:
            One row for each sampled frame. Damage that was survived is in `metadata["warnings"]`.

        Raises:
            OptionError: An option is unknown or not valid.
            VideoError: The video cannot be read.
        """
        if progress is not None and not callable(progress):
            raise OptionError(f"progress cannot be {progress!r}. Give a function of (seconds, total).")
        return self._encode(source, self.pipeline.settings(options), progress)

    def encode_many(
        self, sources: Iterable[Source], **options: Unpack[SourceOptions]
    ) -> Iterator[EncodeResult]:
        """Encode several videos at a time, in shared batches.

        Args:
            sources: Each as for `encode`. It may be lazy.
            **options: As for `encode`.

        Returns:
            A result for each source, in order, with its features or its error. No failure stops the rest.

        Raises:
            OptionError: An option is unknown or not valid.
        """
        _check_several("encode_many", sources)
        settings = self.pipeline.settings(options)
        return encode_in_order(
            lambda source, progress: self._encode(source, settings, progress),
            sources,
            self.pipeline.decoding_threads,
        )

    def encode_frames(self, frames: Iterable[Pixels], **options: Unpack[FrameOptions]) -> Features:
        """Encode frames that the caller has decoded and sampled.

        Args:
            frames: `[H, W, 3]` RGB uint8 arrays, `1 / fps` seconds apart.
            **options: As for `encode`, less those of decoding.

        Returns:
            One row for each frame.

        Raises:
            OptionError: There are no frames, or a frame or an option is not valid.
        """
        _check_several("encode_frames", frames)
        return self.pipeline.encode_frames(frames, self.pipeline.settings(options, FrameOptions))

    def stream(self, source: Source, **options: Unpack[StreamOptions]) -> Stream:
        """Encode a source piece by piece, as its frames arrive.

        Args:
            source: As for `encode`.
            **options: Those of `encode`, and `live`, `max_delay_seconds` and `timeout_seconds`. A source that
                is not live gives exactly the rows of `encode`.

        Returns:
            An iterator of Features, which `Features.concatenate` joins. It is a context manager too.

        Raises:
            OptionError: An option is unknown or not valid.
            VideoError: While iterating, if the source cannot be read.
        """
        return Stream(self.pipeline, source, self.pipeline.settings(options, StreamOptions), options)

    def open_stream(self, *, max_delay_seconds: float = 0, **options: Unpack[FrameOptions]) -> PushStream:
        """Open a stream for a caller that decodes for itself, and pushes frames one at a time.

        Args:
            max_delay_seconds: How long a frame may wait for a batch. Above 0, its row comes from a later
                `push`, or from `flush`.
            **options: As for `encode_frames`.

        Returns:
            A context manager with `push`, `flush` and `close`.

        Raises:
            OptionError: An option is unknown or not valid.
        """
        settings = self.pipeline.settings(options, FrameOptions)
        return PushStream(self.pipeline, settings, max_delay_seconds)

    def encode_text(self, texts: str | Iterable[str]) -> list[Query]:
        """Turn text into queries.

        Args:
            texts: Sentences or, with a classifier backbone, its labels. One string counts as a list of one.

        Returns:
            One query for each text.

        Raises:
            OptionError: A text is empty or no known label, or the model cannot read text.
        """
        texts = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
        return self.pipeline.queries.from_texts(texts) if texts else []

    def encode_image(self, images: Iterable[Source | Pixels], *, fit: Fit | None = None) -> list[Query]:
        """Turn pictures into queries.

        Args:
            images: Picture files, or `[H, W, 3]` RGB uint8 arrays.
            fit: `crop`, `pad` or `stretch`. By default, the bundle's.

        Returns:
            One query for each picture.

        Raises:
            OptionError: An array or `fit` is not valid.
            VideoError: A file cannot be read.
        """
        _check_several("encode_image", images)
        size, usual = self._manifest.vision.image_size, self._manifest.preprocessing
        fit = usual.fit if fit is None else fit
        names, rows = [], []
        for image in images:
            if isinstance(image, np.ndarray):
                rows.append({"pixels": fit_picture(image, size=size, fit=fit, resize=usual.resize)})
            else:
                rows.append({"pixels": read_picture(image, size=size, fit=fit, resize=usual.resize)})
            names.append(source_name(image) if isinstance(image, str | os.PathLike) else "<picture>")
        return list(map(self.pipeline.queries.from_picture, names, self.pipeline.batcher.run("I", rows)))

    def _encode(self, source: Source, settings: Settings, progress: Progress | None) -> Features:
        if not is_camera(source):
            return self.pipeline.encode_video(source, settings, progress)
        start, end = settings.video.start, settings.video.end
        if end is None:
            raise OptionError(f"{source_name(source)} is live, so it has no end. Give end, or use stream.")
        parts = []
        with Stream(self.pipeline, source, settings, {}) as stream:
            for part in stream:
                parts.append(part)
                if progress:
                    progress(part.end_seconds - start, end - start)
        return Features.concatenate(parts)


def _check_several(call: str, items: object) -> None:
    if (
        isinstance(items, str | bytes | os.PathLike)
        or hasattr(items, "read")
        or not isinstance(items, Iterable)
        or (isinstance(items, np.ndarray) and items.dtype == np.uint8 and items.ndim == 3)
    ):
        raise OptionError(f"{call} takes several items, not one {type(items).__name__}. Put it in a list.")
