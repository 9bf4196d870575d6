"""The routes of `serve --library`. A client names a video by its id, never by a path."""

import io
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Annotated, TypeAlias

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse

from rvit_deploy import features
from rvit_deploy.errors import FeaturesError, RvitError
from rvit_deploy.grounding import Curve, find_preset
from rvit_deploy.library import Entry, Footage, LibraryReader, LibraryVideo
from rvit_deploy.service import schemas
from rvit_deploy.service.access import LIBRARY, set_media_cookie
from rvit_deploy.service.jobs import Job
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import FORM_CHECKS, Refusal
from rvit_deploy.service.schemas import MULTIPART, WORK_ERRORS, content, errors
from rvit_deploy.service.state import Service
from rvit_deploy.utils import logger
from rvit_deploy.video import suits_browsers, write_clip, write_thumbnail

MAX_LISTED_VIDEOS, MAX_THUMBNAIL_SIDE = 1000, 1920
CLIP_SIDE, MAX_CLIP_SECONDS = 960, 30
_SEARCH, _PICTURE_SEARCH = f"{LIBRARY}/search", f"{LIBRARY}/search/image"
_VIDEO = f"{LIBRARY}/videos/{{video_id}}"
# Never guessed from a name: a video that is called x.html must not run as a page.
_VIDEO_TYPES = {
    **dict.fromkeys([".mp4", ".m4v"], "video/mp4"),
    **{".mov": "video/quicktime", ".webm": "video/webm", ".mkv": "video/x-matroska", ".ogv": "video/ogg"},
}
_OTHER_TYPE = "application/octet-stream"
_MEDIA_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}
_Seconds = Annotated[float, Query(ge=0, le=1e9, description="As a player shows it.")]
_Side = Annotated[int, Query(ge=16, le=MAX_THUMBNAIL_SIDE, description="Its longer side.")]


def library_routes(service: Service, library: LibraryReader) -> APIRouter:
    router = APIRouter(responses=errors(401, 403, 404, 422, 500))
    searches = Queue("search", active=2, queued=62, paths=[_SEARCH])
    pictures = Queue("picture", active=2, queued=14, paths=[_PICTURE_SEARCH], max_body_mb=30, decodes=True)
    thumbnails = Queue("thumbnail", active=2, queued=126, decodes=True)
    clips = Queue("clip", active=2, queued=6, decodes=True)
    service.queues += [searches, pictures, thumbnails, clips]

    def find_entry(video_id: str) -> Entry:
        if entry := library.catalog.by_id(video_id):
            return entry
        raise Refusal(404, f"The library has no video with the id {video_id!r:.80}.")

    def find_footage(entry: Annotated[Entry, Depends(find_entry)]) -> Footage:
        if footage := library.footage_of(entry):
            return footage
        cause = "is gone or has changed" if entry.from_file else "was never in the library, only its features"
        raise Refusal(404, f"This video's file {cause}.", code="video_missing")

    FoundFootage: TypeAlias = Annotated[Footage, Depends(find_footage)]

    @router.post(_SEARCH, responses=errors(*WORK_ERRORS))
    @searches.runs
    def search_library(job: Job, body: schemas.LibrarySearch) -> schemas.Hits:
        """The library's moments that match a sentence, or one of its own frames."""
        if body.like:
            query = _frame(service, library, find_entry(body.like.video_id), body.like.time_seconds)
        else:
            (query,) = service.queries.from_texts([body.query or ""])
        return _search(service, library, job, query, body)

    @router.post(_PICTURE_SEARCH, dependencies=FORM_CHECKS, responses=errors(*WORK_ERRORS))
    @pictures.runs
    def search_library_by_picture(
        job: Job, form: Annotated[schemas.PictureSearch, MULTIPART]
    ) -> schemas.Hits:
        """The library's moments that match a picture."""
        (query,) = service.encoder.encode_image([job.open(form.file)])
        return _search(service, library, job, query, form)

    @router.get(f"{LIBRARY}/videos")
    def list_videos(
        offset: Annotated[int, Query(ge=0, le=1 << 40)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED_VIDEOS)] = 100,
    ) -> schemas.Videos:
        """The library's videos, a page at a time."""
        videos = [_describe(library, entry) for entry in library.catalog.entries(offset, limit)]
        return schemas.Videos(videos=videos, total=library.catalog.count())

    @router.get(_VIDEO)
    def describe_video(entry: Annotated[Entry, Depends(find_entry)]) -> schemas.VideoDetails:
        """One video of the list."""
        footage = library.footage_of(entry)
        needs_clips = footage is not None and not suits_browsers(footage.path, footage.video_stream)
        return schemas.VideoDetails(**asdict(_describe(library, entry)), needs_clips=needs_clips)

    @router.get(f"{_VIDEO}/file", response_class=Response, responses=content("video/*", _OTHER_TYPE))
    def video_file(footage: FoundFootage) -> Response:
        """The video's own file. It answers range requests."""
        kind = _VIDEO_TYPES.get(footage.path.suffix.lower(), _OTHER_TYPE)
        return FileResponse(footage.path, headers=_MEDIA_HEADERS, media_type=kind)

    @router.get(f"{_VIDEO}/thumbnail", response_class=Response, responses=content("image/jpeg") | errors(429))
    @thumbnails.runs
    def thumbnail(job: Job, footage: FoundFootage, time_seconds: _Seconds = 0, size: _Side = 480) -> Response:
        """The frame that shows at a time."""
        jpeg = _cut(write_thumbnail, job, footage, time_seconds, longest_side=size)
        return Response(jpeg, headers=_MEDIA_HEADERS, media_type="image/jpeg")

    @router.get(f"{_VIDEO}/clip", response_class=Response, responses=content("video/mp4") | errors(429))
    @clips.runs
    def clip(job: Job, footage: FoundFootage, start_seconds: _Seconds, end_seconds: _Seconds) -> Response:
        """A short span as H.264 and AAC, for a browser that cannot play the file."""
        if not 0 < end_seconds - start_seconds <= MAX_CLIP_SECONDS:
            limit = f"after start_seconds, by at most {MAX_CLIP_SECONDS} s"
            raise Refusal(422, f"end_seconds must come {limit}, not at {end_seconds:g}.", param="end_seconds")
        mp4 = _cut(write_clip, job, footage, start_seconds, end_seconds, preview_side=CLIP_SIDE)
        return Response(mp4, headers=_MEDIA_HEADERS, media_type="video/mp4")

    @router.post(f"{LIBRARY}/session", status_code=204)
    async def open_session(request: Request, response: Response) -> None:
        """Sets a cookie with which a page's pictures and players can read one video's routes for 12 hours."""
        if service.key:
            set_media_cookie(response, service.key, secure=request.url.scheme == "https")

    return router


def load_index(service: Service, library: LibraryReader) -> None:
    """It would otherwise take seconds of the first search."""
    try:
        for entry in library.catalog.entries(limit=1):
            library.matches([_frame(service, library, entry, 0)], top=1)
    except RvitError as error:  # each search reports it too, until index has repaired the library
        logger.error("%s", error)


def _search(
    service: Service, library: LibraryReader, job: Job, query: features.Query, options: schemas.HitOptions
) -> schemas.Hits:
    def unreadable(entry: Entry, error: FeaturesError) -> None:
        logger.error("%s", error)
        job.warnings.append(f"The features of the video {entry.id} are damaged, so it was not searched.")

    (matches,) = library.matches([query], unreadable=unreadable, checkpoint=job.checkpoint, **options.rule())
    by_id = {match.entry.id: match for match in matches}
    videos = {key: _describe(library, match.entry) for key, match in by_id.items()}
    curves = {key: Curve(match.similarity, find_preset(options.preset)) for key, match in by_id.items()}
    hits = []
    for match in matches:
        video = videos[match.entry.id]
        fields = asdict(video) | asdict(replace(match.moment, video=video.video))
        best_seconds = curves[video.video_id].best_seconds(match.moment)
        hits.append(schemas.Hit(**fields, query=query.text, best_seconds=best_seconds))
    drawn = {key: schemas.Curve.of(curve) for key, curve in curves.items() if options.curves}
    return schemas.Hits(moments=hits, warnings=service.bundle.warnings + job.warnings, curves=drawn)


def _frame(service: Service, library: LibraryReader, entry: Entry, seconds: float) -> features.Query:
    name = _as_utf8(f"{PurePath(entry.name).name} at {seconds:g} s")
    return service.encoder.pipeline.queries.from_picture(name, library.row_at(entry, seconds))


def _cut(write: Callable[..., object], job: Job, footage: Footage, *seconds: float, **options: int) -> bytes:
    """What `write_thumbnail` or `write_clip` writes for times as a player shows them."""
    times, file = [max(each - footage.offset_seconds, 0) for each in seconds], io.BytesIO()
    write(footage.path, *times, file, video_stream=footage.video_stream, checkpoint=job.checkpoint, **options)
    return file.getvalue()


def _describe(library: LibraryReader, entry: Entry) -> LibraryVideo:
    video = library.describe(entry)
    return replace(video, video=_as_utf8(video.video))


def _as_utf8(name: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return os.fsencode(name).decode(errors="replace")
