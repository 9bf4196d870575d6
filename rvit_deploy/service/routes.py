"""The routes that encode an uploaded video, or texts."""

import base64
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from fastapi.responses import StreamingResponse

from rvit_deploy.errors import VideoError
from rvit_deploy.features import Features
from rvit_deploy.grounding import check_min_confidence, ground, preset_options
from rvit_deploy.options import SourceOptions
from rvit_deploy.runtime import Progress
from rvit_deploy.service import metrics, schemas
from rvit_deploy.service.jobs import Job
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import FORM_CHECKS, Refusal
from rvit_deploy.service.replies import JSON, WRITERS, accepted_type
from rvit_deploy.service.schemas import MULTIPART, WORK_ERRORS, content, errors
from rvit_deploy.service.state import Service
from rvit_deploy.video import VideoOptions

_EMBED, _SEARCH, _TEXTS = "/v1/videos/embeddings", "/v1/videos/search", "/v1/embeddings"


def model_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=errors(*WORK_ERRORS), tags=["model"])
    manifest, videos = service.bundle.manifest, service.videos
    videos.paths += [_EMBED, _SEARCH]
    texts = Queue("text", active=4, queued=60, paths=[_TEXTS])
    service.queues.append(texts)

    @router.post(
        _EMBED,
        dependencies=FORM_CHECKS,
        response_model=schemas.VideoEmbeddings,
        responses=content(*(kind for kind in WRITERS if kind != JSON)) | errors(406),
    )
    @videos.runs
    def embed_video(
        job: Job, form: Annotated[schemas.VideoForm, MULTIPART], kind: Annotated[str, Depends(accepted_type)]
    ) -> Response:
        """One feature for each sampled frame, as JSON or, by `Accept`, as an .npz file."""
        features = _encode(service, job, form, form.options())
        return StreamingResponse(WRITERS[kind](features), media_type=kind, headers={"Vary": "Accept"})

    @router.post(_SEARCH, dependencies=FORM_CHECKS)
    @videos.runs
    def search_video(job: Job, form: Annotated[schemas.SearchForm, MULTIPART]) -> schemas.Moments:
        """The moments of the video that match the query."""
        options = preset_options(form.preset, manifest, form.options())
        (query,) = service.queries.from_texts([form.query])
        if form.min_confidence is not None:  # before the long work
            check_min_confidence(form.min_confidence, [query])
        about_query = job.warnings.copy()
        features = _encode(service, job, form, options)
        job.warnings[:] = features.metadata["warnings"] + about_query  # in place of what encoding logged
        found = ground(features, query, **form.rule())
        moments = [schemas.Moment(query=form.query, **asdict(moment)) for moment in found]
        return schemas.Moments(moments=moments, warnings=job.warnings)

    @router.post(_TEXTS)
    @texts.runs
    def embed_texts(job: Job, body: schemas.TextRequest) -> schemas.TextEmbeddings:
        """Texts as unit vectors in the space of the video features, in the form of OpenAI's API."""
        inputs = [body.input] if isinstance(body.input, str) else body.input
        size = manifest.vision.feature_size
        if body.dimensions not in (None, size):
            raise Refusal(422, f"dimensions must be {size}, this model's own.", param="dimensions")
        vectors = service.queries.vectors(inputs)
        # A classifier's labels are looked up, and have no tokens.
        tokens = sum(map(service.queries.tokenizer.count_tokens, inputs)) if manifest.text else 0
        if body.encoding_format == "base64":
            rows: list[Any] = [base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors]
        else:
            rows = [each.tolist() for each in vectors]
        return schemas.TextEmbeddings(
            data=[schemas.Embedding(index=index, embedding=row) for index, row in enumerate(rows)],
            model=service.model_name,
            usage=schemas.Usage(prompt_tokens=tokens, total_tokens=tokens),
            fingerprint=service.encoder.fingerprint,
            warnings=service.bundle.warnings + job.warnings,
        )

    return router


@contextmanager
def within_limits(
    service: Service, job: Job, name: str, options: Mapping[str, Any], advice: str
) -> Iterator[Progress]:
    """Gives the `progress` with which to encode an upload."""
    fps, most = options.get("fps", VideoOptions().fps), service.limits["max_frames"]

    def progress(seconds: float, expected_seconds: float | None) -> None:
        job.checkpoint()
        # The header's duration allows an early refusal. The running count covers a wrong header.
        if round(max(seconds, expected_seconds or 0) * fps) > most:
            cause = f"At {fps:g} fps it gives over {most:,} frames, the limit."
            raise Refusal(422, f"{name}: {cause} {advice}", code="too_much_work")

    try:
        yield progress
    except VideoError:
        job.checkpoint()  # a cancellation during a read reaches us as a VideoError
        raise


def _encode(service: Service, job: Job, form: schemas.VideoForm, options: SourceOptions) -> Features:
    upload = job.open(form.file)
    with within_limits(service, job, upload.name, options, service.videos.advice) as progress:
        features = service.encoder.encode(upload, progress=progress, **options)
    for kind, count in Counter(features.kinds.tolist()).items():
        metrics.frames.labels(kind).inc(count)
    metrics.video_seconds.inc(features.metadata["duration_seconds"])
    return replace(features, metadata=features.metadata | {"model": service.model_name})
