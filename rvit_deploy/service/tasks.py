"""The library calls behind each route. They block, and run in a queue's thread pool."""

import base64
import io
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, BinaryIO, cast

from fastapi import UploadFile

from rvit_deploy.bundle import LABELS
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, OptionError, RvitError, VideoError, spelled
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import check_min_confidence, ground, preset_options
from rvit_deploy.options import SourceOptions
from rvit_deploy.runtime import QueryMaker
from rvit_deploy.service import schemas
from rvit_deploy.service.queues import Checkpoint, Metrics
from rvit_deploy.service.refusals import Refusal, server_failed
from rvit_deploy.service.self_check import self_check
from rvit_deploy.utils import logger
from rvit_deploy.video import VideoOptions


class Tasks:
    """The routes' work on one encoder. `on_failure` is called, from any thread, if the self-check fails."""

    def __init__(self, encoder: Encoder, *, max_frames: int, on_failure: Callable[[Exception], None]) -> None:
        self._encoder, self._bundle = encoder, encoder.pipeline.bundle
        self._max_frames, self._on_failure = max_frames, on_failure
        self._model = without_folders(self._bundle.manifest.source)
        self.metrics, self.notices = Metrics(), Notices()
        self.ready = False

    def check(self) -> None:
        try:
            self_check(self._encoder, self._bundle)
        except Exception as error:  # whatever it is, the server must stop, and not stay unready for ever
            self.ready = False
            self._on_failure(error)
        else:
            self.ready = True

    def embed_video(self, form: schemas.VideoForm, checkpoint: Checkpoint) -> Features:
        with self.answering_errors():
            return self._encode(form, form.options(), checkpoint)

    def search_video(self, form: schemas.SearchForm, checkpoint: Checkpoint) -> schemas.Moments:
        warnings = list[str]()
        with self.answering_errors():
            options = preset_options(form.preset, self._bundle.manifest, form.options())
            with self.notices.collect(warnings):
                (query,) = self.queries([form.query])
            if form.min_confidence is not None:  # before the long work
                check_min_confidence(form.min_confidence, [query])
            features = self._encode(form, options, checkpoint)
            with self.notices.collect(warnings):
                moments = ground(
                    features, query, preset=form.preset, top=form.top, min_confidence=form.min_confidence
                )
        return schemas.Moments(
            moments=[schemas.Moment(query=form.query, **asdict(moment)) for moment in moments],
            warnings=features.metadata["warnings"] + warnings,
        )

    def embed_texts(self, request: schemas.TextRequest) -> schemas.TextEmbeddings:
        texts = [request.input] if isinstance(request.input, str) else request.input
        warnings, size = list(self._bundle.warnings), self._bundle.manifest.vision.feature_size
        if request.dimensions not in (None, size):
            raise Refusal(422, f"dimensions must be {size}, this model's own.", param="dimensions")
        with self.answering_errors(), self.notices.collect(warnings):
            vectors = self._query_maker().vectors(texts)
            # A classifier's labels are looked up, and have no tokens.
            tokens = sum(
                self._query_maker().tokenizer.count_tokens(text)
                for text in texts
                if self._bundle.manifest.text
            )
        if request.encoding_format == "base64":
            rows: list[Any] = [base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors]
        else:
            rows = [each.tolist() for each in vectors]
        return schemas.TextEmbeddings(
            data=[schemas.Embedding(index=index, embedding=row) for index, row in enumerate(rows)],
            model=self._model,
            usage=schemas.Usage(prompt_tokens=tokens, total_tokens=tokens),
            fingerprint=self._encoder.fingerprint,
            warnings=warnings,
        )

    def queries(self, texts: list[str]) -> list[Query]:
        return self._query_maker().from_texts(texts)

    def _query_maker(self) -> QueryMaker:
        if not self._bundle.manifest.text and LABELS not in self._bundle.manifest.files:
            raise Refusal(422, f"{self._model} has no text tower and no labels, so it embeds videos only.")
        return self._encoder.pipeline.queries

    def _encode(self, form: schemas.VideoForm, options: SourceOptions, checkpoint: Checkpoint) -> Features:
        upload, fps = Upload(form.file, checkpoint), options.get("fps", VideoOptions().fps)

        def progress(seconds: float, expected_seconds: float | None) -> None:
            checkpoint()
            # The header's duration allows an early refusal. The running count covers a wrong header.
            if round(max(seconds, expected_seconds or 0) * fps) > self._max_frames:
                raise Refusal(
                    422,
                    f"{upload.name}: At {fps:g} fps it gives over {self._max_frames:,} frames, the limit. "
                    "Lower fps, or use start and end.",
                    code="too_much_work",
                )

        try:
            features = self._encoder.encode(cast(BinaryIO, upload), progress=progress, **options)
        except VideoError:
            checkpoint()  # a cancellation during a read reaches us as a VideoError
            raise
        for kind, count in Counter(features.kinds.tolist()).items():
            self.metrics.frames.labels(kind).inc(count)
        self.metrics.video_seconds.inc(features.metadata["duration_seconds"])
        return replace(features, metadata=features.metadata | {"model": self._model})

    @contextmanager
    def answering_errors(self) -> Iterator[None]:
        try:
            yield
        except VideoError as error:
            raise Refusal(422, _for_client(error), code="unreadable_video", param="file") from None
        except OptionError as error:
            raise Refusal(422, _for_client(error)) from None
        except RvitError as error:  # its message may hold server paths
            logger.error("%s", error)
            if not isinstance(error, FeaturesError):  # which is the library's fault
                self.check()  # a GPU that has faulted stays so until the process ends
            raise server_failed() from None


def _for_client(error: RvitError) -> str:
    """Word an error in terms of form fields. A remedy that needs any other option is left out."""
    if error.option not in (None, *schemas.SearchForm.model_fields):
        return spelled(error.cause)
    return error.worded(lambda option, value: f"{option} {value}".strip())


def without_folders(source: str) -> str:
    """A bundle's source without the local folders of its path. `B/32` and hub ids stay whole."""
    if re.fullmatch(r"\w[^/\\]*/\w[^/\\]*", source):
        return source
    return re.split(r"[/\\]", re.sub(r"[/\\]+(?=,|$)", "", source))[-1]


_MAX_NAME_CHARACTERS = 255


class Upload(io.RawIOBase):
    """Checks for cancellation at each read: at a low fps, the decoder may run long between two frames."""

    def __init__(self, upload: UploadFile, checkpoint: Checkpoint) -> None:
        self._file, self._checkpoint = upload.file, checkpoint
        name = re.split(r"[/\\]", upload.filename or "")[-1]
        self.name = "".join(filter(str.isprintable, name))[-_MAX_NAME_CHARACTERS:] or "upload"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._checkpoint()
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


class Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._mine = threading.local()

    @contextmanager
    def installed(self) -> Iterator[None]:
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    @contextmanager
    def collect(self, into: list[str]) -> Iterator[None]:
        """Append to `into` the warnings that this thread logs inside the block."""
        self._mine.found = into
        try:
            yield
        finally:
            self._mine.found = None

    def emit(self, record: logging.LogRecord) -> None:
        found = getattr(self._mine, "found", None)
        if found is not None and record.getMessage() not in found:
            found.append(record.getMessage())
