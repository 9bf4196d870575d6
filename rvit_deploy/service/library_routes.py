"""The routes of `serve --library`. A client names a video by its id, and learns no path of the server."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeAlias
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from rvit_deploy import features
from rvit_deploy.errors import FeaturesError, RvitError
from rvit_deploy.grounding import Curve, find_preset
from rvit_deploy.library import EVERYTHING, Entry, Filter, Library, LibraryReader, LibraryVideo, check_marker
from rvit_deploy.service import schemas
from rvit_deploy.service.access import LIBRARY, VIDEO, set_media_cookie
from rvit_deploy.service.jobs import Job
from rvit_deploy.service.media_routes import media_routes
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import FORM_CHECKS, URL_CHECKS, Refusal
from rvit_deploy.service.routes import within_limits
from rvit_deploy.service.schemas import MULTIPART, WORK_ERRORS, errors
from rvit_deploy.service.state import Service
from rvit_deploy.utils import logger
from rvit_deploy.video import is_url, suits_browsers

MAX_CHOICES = 1000
_SEARCH, _PICTURE_SEARCH = f"{LIBRARY}/search", f"{LIBRARY}/search/image"
_Tab = Annotated[
    str | None, Query(pattern="^[0-9]{1,32}$", description="The page's own, for a brief cookie.")
]


async def _read_id(video_id: Annotated[str, Path(description="Any text, percent-encoded.")]) -> str:
    """The gate leaves it encoded, so that a slash in it is not one of the route's."""
    with suppress(UnicodeError):
        if video_id:
            return unquote(video_id, errors="strict")
    raise Refusal(404, f"An id is a text in UTF-8 that is not empty, and not {video_id!r:.80}.")


_VideoId = Annotated[str, Depends(_read_id)]


def library_routes(service: Service, library: LibraryReader) -> APIRouter:
    router = APIRouter(responses=errors(401, 403, 404, 422, 500), tags=["library"])
    searches = Queue("search", active=2, queued=62, paths=[_SEARCH])
    pictures = Queue("picture", active=2, queued=14, paths=[_PICTURE_SEARCH], max_body_mb=30, decodes=True)
    service.queues += [searches, pictures]

    def find_entry(video_id: _VideoId, video_stream: schemas.Stream = None) -> Entry:
        return _entry(library, video_id, video_stream)

    FoundEntry: TypeAlias = Annotated[Entry, Depends(find_entry)]

    @router.post(_SEARCH, responses=errors(*WORK_ERRORS))
    @searches.runs
    def search_library(job: Job, body: schemas.LibrarySearch) -> schemas.Hits:
        """The library's moments that match a sentence, or one of its own frames."""
        if body.like:
            query = _frame(service, library, body.like)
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

    @router.get(f"{LIBRARY}/videos", dependencies=URL_CHECKS)
    def list_videos(asked: Annotated[schemas.Listing, Query()]) -> schemas.Videos:
        """The videos that pass the filters, a page at a time."""
        where = _where(library, asked)
        entries = library.catalog.entries(asked.offset, asked.limit, where=where)
        videos = [_describe(library, entry, where) for entry in entries]
        return schemas.Videos(videos=videos, total=library.catalog.count(where))

    @router.get(f"{LIBRARY}/filters")
    def list_filters() -> schemas.Choices:
        """The folders and the tags that the videos have."""
        folders, tags = set[str](), defaultdict[str, set[str]](set)
        for entry, names in _with_names(library):
            for name in names:
                if not is_url(name):
                    folders.update(map(str, PurePosixPath(_as_utf8(name)).parents[:-1]))
            for key, value in entry.tags.items():
                tags[_as_utf8(key)].add(_as_utf8(value))
        values = {key: sorted(tags[key])[:MAX_CHOICES] for key in sorted(tags)[:MAX_CHOICES]}
        return schemas.Choices(folders=sorted(folders)[:MAX_CHOICES], tags=values)

    @router.post(f"{LIBRARY}/session", status_code=204)
    async def open_session(request: Request, response: Response, tab: _Tab = None) -> None:
        """Sets a cookie with which a page's pictures and players can read one video's routes for 12 hours."""
        if service.key:
            set_media_cookie(response, service.key, secure=request.url.scheme == "https", tab=tab)

    router.include_router(media_routes(service, library, find_entry))  # first: an id takes any rest of a path

    @router.get(VIDEO)
    def describe_video(entry: FoundEntry) -> schemas.VideoDetails:
        """One video of the list."""
        footage = library.footage_of(entry)
        needs_clips = footage is not None and not suits_browsers(footage.path, footage.video_stream)
        video = asdict(_describe(library, entry))
        return schemas.VideoDetails(**video, needs_clips=needs_clips, offset_seconds=entry.offset_seconds)

    if service.writable:
        _add_changes(router, service, library)
    else:
        router.add_api_route(VIDEO, _refuse_change, methods=["PUT", "DELETE"], include_in_schema=False)
    return router


def _add_changes(router: APIRouter, service: Service, library: LibraryReader) -> None:
    writer, removals = Library(library.folder), Queue("removal", active=1, queued=63)
    service.queues.append(removals)
    service.videos.paths.append(VIDEO)

    @router.put(VIDEO, dependencies=FORM_CHECKS, responses=errors(*WORK_ERRORS))
    @service.videos.runs
    def add_video(
        job: Job, video_id: _VideoId, form: Annotated[schemas.Addition, MULTIPART]
    ) -> schemas.Added:
        """Adds a video's features, in place of any with this id. The file itself is not kept."""
        upload = job.open(form.file)
        options = check_marker(library.folder).get("options", {})
        about = {name: value for name, value in form if name != "file"}
        with within_limits(service, job, upload.name, options, "Split it.") as progress:
            writer.add(upload, video_id=video_id, encoder=service.encoder, progress=progress, **about)
        # Content that the library already had was not encoded, so its warnings were not logged.
        with suppress(FeaturesError):
            for entry in library.catalog.tracks(video_id):
                job.warnings += next(library.pieces(entry, 1)).metadata.get("warnings", [])
        return schemas.Added(video_id=video_id, warnings=list(dict.fromkeys(job.warnings)))

    @router.delete(VIDEO, responses=errors(429))
    @removals.runs
    def remove_video(job: Job, video_id: _VideoId) -> schemas.Removed:
        """Deletes all that the library has of a video. A file that was indexed stays where it is."""
        if not writer.remove(video_id):
            raise _unknown(video_id)
        return schemas.Removed(removed=[video_id])


async def _refuse_change() -> None:
    raise Refusal(403, "This library is read-only. Start the server with --writable.", code="read_only")


def load_index(service: Service, library: LibraryReader) -> None:
    """It would otherwise take seconds of the first search."""
    try:
        for entry in library.catalog.entries(limit=1):
            query = service.encoder.pipeline.queries.from_picture("", library.row_at(entry, 0))
            library.matches([query], top=1)
    except RvitError as error:  # each search reports it too, until index has repaired the library
        logger.error("%s", error)


def _search(
    service: Service, library: LibraryReader, job: Job, query: features.Query, options: schemas.HitOptions
) -> schemas.Hits:
    def unreadable(entry: Entry, error: FeaturesError) -> None:
        logger.error("%s", error)
        job.warnings.append(f"The features of {_as_utf8(entry.name)} are damaged, so it was not searched.")

    where = _where(library, options)
    rule: dict[str, Any] = options.rule() | {"offset": options.offset, "where": where}
    (matches,) = library.matches([query], unreadable=unreadable, checkpoint=job.checkpoint, **rule)
    by_key = {match.entry.key: match for match in matches}
    videos = {key: _describe(library, match.entry, where) for key, match in by_key.items()}
    curves = {key: Curve(match.similarity, find_preset(options.preset)) for key, match in by_key.items()}
    hits = []
    for match in matches:
        video = videos[match.entry.key]
        fields = asdict(video) | asdict(replace(match.moment, video=video.video))
        best_seconds = curves[match.entry.key].best_seconds(match.moment)
        hits.append(schemas.Hit(**fields, query=query.text, best_seconds=best_seconds))
    drawn = {
        _curve_name(videos[key]): schemas.Curve.of(each) for key, each in curves.items() if options.curves
    }
    return schemas.Hits(moments=hits, warnings=service.bundle.warnings + job.warnings, curves=drawn)


def _curve_name(video: LibraryVideo) -> str:
    return f"{video.video_id}#{video.video_stream}" if video.video_stream else video.video_id


def _where(library: LibraryReader, asked: schemas.Filters) -> Filter:
    given = {name: getattr(asked, name) for name in ("tags", "video_ids", "folder", "after", "before")}
    where = Filter.of(**given, names_only=True)
    if not asked.name:
        return where
    sought = _folded(asked.name)
    named = _with_names(library, where)
    ids = [entry.id for entry, names in named if any(sought in _folded(name) for name in names)]
    return replace(where, video_ids=ids)


def _with_names(library: LibraryReader, where: Filter = EVERYTHING) -> Iterator[tuple[Entry, set[str]]]:
    """Indexed files of equal content are one video, which has the name of each."""
    copies = library.catalog.places.names()
    for entry in library.catalog.entries(where=where):
        yield entry, {entry.name, *copies.get(entry.place, ())}


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _entry(library: LibraryReader, video_id: str, video_stream: int | None) -> Entry:
    entry = library.catalog.by_id(video_id, video_stream)
    if entry and (entry.video_stream == video_stream or not video_stream):
        return entry
    raise _unknown(video_id)


def _unknown(video_id: str) -> Refusal:
    return Refusal(404, f"The library has no video with the id {video_id!r:.80}.")


def _frame(service: Service, library: LibraryReader, frame: schemas.Frame) -> features.Query:
    entry = _entry(library, frame.video_id, frame.video_stream)
    try:
        row = library.row_at(entry, frame.time_seconds)
    except FeaturesError:
        if library.catalog.by_keys([entry.key]):
            raise
        return _frame(service, library, frame)  # it has just been removed or replaced
    name = _as_utf8(f"{PurePosixPath(entry.name).name} at {frame.time_seconds:g} s")
    return service.encoder.pipeline.queries.from_picture(name, row)


def _describe(library: LibraryReader, entry: Entry, where: Filter = EVERYTHING) -> LibraryVideo:
    video = library.describe(entry, where)
    name, tags = _as_utf8(video.name), {_as_utf8(key): _as_utf8(value) for key, value in video.tags.items()}
    return replace(video, video_id=_as_utf8(video.video_id), video=name, name=name, tags=tags)


def _as_utf8(text: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)
