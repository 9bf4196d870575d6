"""The routes of `serve --library`. A client names a video by its id, never by a path."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.params import Depends as Dependency
from fastapi.responses import FileResponse

from rvit_deploy.library import Entry, Footage
from rvit_deploy.service import library_schemas as schemas
from rvit_deploy.service import limits
from rvit_deploy.service.access import LIBRARY, set_media_cookie
from rvit_deploy.service.library_tasks import LibraryTasks
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.schemas import MULTIPART, WORK_ERRORS, Responses, errors, refuse_ignored_options

SEARCH, PICTURE_SEARCH = f"{LIBRARY}/search", f"{LIBRARY}/search/image"
_VIDEO = f"{LIBRARY}/videos/{{video_id}}"
# Never guessed from a name: a video that is called x.html must not run as a page.
_VIDEO_TYPES = {
    **dict.fromkeys([".mp4", ".m4v"], "video/mp4"),
    **{".mov": "video/quicktime", ".webm": "video/webm", ".mkv": "video/x-matroska", ".ogv": "video/ogg"},
}
_MEDIA_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}
_Seconds = Annotated[float, Query(ge=0, le=1e9, description="As a player shows it.")]


def library_routes(
    tasks: LibraryTasks, queues: Mapping[str, Queue], *, key: bytes | None, keyed: Sequence[Dependency]
) -> APIRouter:
    router = APIRouter(dependencies=keyed, responses=errors(401, 403, 404, 422, 500))

    def find_footage(entry: Annotated[Entry, Depends(tasks.entry)]) -> Footage:
        return tasks.footage(entry)

    @router.post(SEARCH, responses=errors(*WORK_ERRORS))
    async def search_library(request: Request, body: schemas.LibrarySearch) -> schemas.Hits:
        """The library's moments that match a sentence, or one of its own frames."""
        return await queues["search"].run(request, partial(tasks.search, body))

    @router.post(
        PICTURE_SEARCH, dependencies=[Depends(refuse_ignored_options)], responses=errors(*WORK_ERRORS)
    )
    async def search_library_by_picture(
        request: Request, form: Annotated[schemas.PictureSearch, MULTIPART]
    ) -> schemas.Hits:
        """The library's moments that match a picture."""
        return await queues["picture"].run(request, partial(tasks.search_picture, form))

    @router.get(f"{LIBRARY}/videos")
    def list_videos(
        offset: Annotated[int, Query(ge=0, le=1 << 40)] = 0,
        limit: Annotated[int, Query(ge=1, le=limits.MAX_LISTED_VIDEOS)] = 100,
    ) -> schemas.Videos:
        """The library's videos, a page at a time."""
        return tasks.videos(offset, limit)

    @router.get(_VIDEO)
    def describe_video(entry: Annotated[Entry, Depends(tasks.entry)]) -> schemas.VideoDetails:
        """One video of the list."""
        return tasks.details(entry)

    @router.head(f"{_VIDEO}/file", include_in_schema=False)
    @router.get(
        f"{_VIDEO}/file", response_class=Response, responses=_content("video/*", "application/octet-stream")
    )
    def video_file(footage: Annotated[Footage, Depends(find_footage)]) -> Response:
        """The video's own file. It answers range requests."""
        kind = _VIDEO_TYPES.get(footage.path.suffix.lower(), "application/octet-stream")
        return FileResponse(footage.path, headers=_MEDIA_HEADERS, media_type=kind)

    @router.get(
        f"{_VIDEO}/thumbnail", response_class=Response, responses=_content("image/jpeg") | errors(429)
    )
    async def thumbnail(
        request: Request,
        footage: Annotated[Footage, Depends(find_footage)],
        time_seconds: _Seconds = 0,
        size: Annotated[
            int, Query(ge=16, le=limits.MAX_THUMBNAIL_SIDE, description="Its longer side.")
        ] = 480,
    ) -> Response:
        """The frame that shows at a time."""
        with queues["thumbnail"].place():
            jpeg = await queues["thumbnail"].run(
                request, partial(tasks.thumbnail, footage, time_seconds, size)
            )
        return Response(jpeg, headers=_MEDIA_HEADERS, media_type="image/jpeg")

    @router.get(f"{_VIDEO}/clip", response_class=Response, responses=_content("video/mp4") | errors(429))
    async def clip(
        request: Request,
        footage: Annotated[Footage, Depends(find_footage)],
        start_seconds: _Seconds,
        end_seconds: _Seconds,
    ) -> Response:
        """A short span as H.264 and AAC, for a browser that cannot play the file."""
        with queues["clip"].place():
            mp4 = await queues["clip"].run(request, partial(tasks.clip, footage, start_seconds, end_seconds))
        return Response(mp4, headers=_MEDIA_HEADERS, media_type="video/mp4")

    @router.post(f"{LIBRARY}/session", status_code=204)
    async def open_session(request: Request, response: Response) -> None:
        """Sets a cookie with which a page's pictures and players can read one video's routes for 12 hours."""
        if key:
            set_media_cookie(response, key, secure=request.url.scheme == "https")

    return router


def _content(*kinds: str) -> Responses:
    content: dict[str, Any] = {kind: {} for kind in kinds}
    return {200: {"content": content}}
