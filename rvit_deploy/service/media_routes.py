"""A library video's pictures and sound: its file, thumbnails, an HLS stream and clips."""

import hashlib
import io
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated, TypeAlias

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from rvit_deploy import __version__
from rvit_deploy.library import Entry, Footage, LibraryReader
from rvit_deploy.searching import span_at_cuts
from rvit_deploy.service.access import VIDEO
from rvit_deploy.service.jobs import Job
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.service.replies import in_pieces
from rvit_deploy.service.schemas import content, errors
from rvit_deploy.service.state import Service
from rvit_deploy.video import write_clip, write_segment, write_thumbnail

MAX_THUMBNAIL_SIDE, PREVIEW_SIDE, MAX_CLIP_SECONDS, SEGMENT_SECONDS = 1920, 960, 30, 4
# Never guessed from a name: a video that is called x.html must not run as a page.
_VIDEO_TYPES = {
    **dict.fromkeys([".mp4", ".m4v"], "video/mp4"),
    **{".mov": "video/quicktime", ".webm": "video/webm", ".mkv": "video/x-matroska", ".ogv": "video/ogg"},
}
_OTHER_TYPE, _PLAYLIST_TYPE = "application/octet-stream", "application/vnd.apple.mpegurl"
_Seconds = Annotated[float, Query(ge=0, le=1e9, description="As a player shows it.")]
_Side = Annotated[int, Query(ge=16, le=MAX_THUMBNAIL_SIDE, description="Its longer side.")]


def media_routes(service: Service, library: LibraryReader, find_entry: Callable[..., Entry]) -> APIRouter:
    router = APIRouter(prefix=VIDEO, default_response_class=Response, responses=errors(429))
    thumbnails = Queue("thumbnail", active=2, queued=126, decodes=True)
    clips = Queue("clip", active=2, queued=30, decodes=True)
    most_seconds = service.limits["max_work_seconds"]
    full_clips = Queue("full-clip", active=1, queued=7, max_seconds=most_seconds, decodes=True)
    service.queues += [thumbnails, clips, full_clips]
    FoundEntry: TypeAlias = Annotated[Entry, Depends(find_entry)]

    def find_footage(entry: FoundEntry) -> Footage:
        if footage := library.footage_of(entry):
            return footage
        cause = "is gone or has changed" if entry.from_file else "was never in the library, only its features"
        raise Refusal(404, f"This video's file {cause}.", code="video_missing")

    FoundFootage: TypeAlias = Annotated[Footage, Depends(find_footage)]

    def check_cache(request: Request, entry: FoundEntry, footage: FoundFootage) -> dict[str, str]:
        """A browser must ask each time, since the library may be locked, or the id given to another video."""
        version = repr((entry.key, entry.digest, footage, __version__))
        tag = f'"{hashlib.sha256(version.encode()).hexdigest()[:32]}"'
        headers = {"Cache-Control": "private, no-cache", "ETag": tag, "X-Content-Type-Options": "nosniff"}
        if tag in request.headers.get("if-none-match", ""):
            raise HTTPException(304, headers=headers)
        return headers

    Headers: TypeAlias = Annotated[dict[str, str], Depends(check_cache)]

    @router.get("/file", responses=content("video/*", _OTHER_TYPE))
    def video_file(footage: FoundFootage, headers: Headers) -> Response:
        """The video's own file. It answers range requests."""
        kind = _VIDEO_TYPES.get(footage.path.suffix.lower(), _OTHER_TYPE)
        return FileResponse(footage.path, headers=headers, media_type=kind)

    @router.get("/thumbnail", responses=content("image/jpeg"))
    @thumbnails.runs
    def thumbnail(
        job: Job, footage: FoundFootage, headers: Headers, time_seconds: _Seconds = 0, size: _Side = 480
    ) -> Response:
        """The frame that shows at a time."""
        jpeg = _cut(write_thumbnail, job, footage, time_seconds, longest_side=size)
        return Response(jpeg, headers=headers, media_type="image/jpeg")

    @router.get("/playlist.m3u8", responses=content(_PLAYLIST_TYPE))
    def playlist(entry: FoundEntry, headers: Headers) -> Response:
        """The video as HLS, from its first picture. Each segment is converted when it is asked for."""
        stream = "" if entry.video_stream is None else f"&video_stream={entry.video_stream}"
        lines = ["#EXTM3U", "#EXT-X-VERSION:3", f"#EXT-X-TARGETDURATION:{SEGMENT_SECONDS + 1}"]
        lines += ["#EXT-X-PLAYLIST-TYPE:VOD", "#EXT-X-INDEPENDENT-SEGMENTS"]
        for number in range(_count_segments(entry)):
            start, end = _segment_span(entry, number)
            lines += [f"#EXTINF:{end - start:.6f},", f"segment.ts?number={number}{stream}"]
        return Response("\n".join([*lines, "#EXT-X-ENDLIST", ""]), headers=headers, media_type=_PLAYLIST_TYPE)

    @router.get("/segment.ts", responses=content("video/mp2t"))
    @clips.runs
    def segment(
        job: Job, entry: FoundEntry, footage: FoundFootage, headers: Headers, number: int
    ) -> Response:
        """One segment of the playlist, as H.264 and AAC."""
        if not 0 <= number < (count := _count_segments(entry)):
            raise Refusal(404, f"The playlist's segments are 0 to {count - 1}.", param="number")
        span = (seconds + footage.offset_seconds for seconds in _segment_span(entry, number))
        data = _cut(write_segment, job, footage, *span, longest_side=PREVIEW_SIDE)
        return Response(data, headers=headers, media_type="video/mp2t")

    @router.get("/clip", responses=content("video/mp4"))
    @clips.runs
    def clip(
        job: Job, footage: FoundFootage, headers: Headers, start_seconds: _Seconds, end_seconds: _Seconds
    ) -> Response:
        """A short span, small and quickly made, as H.264 and AAC."""
        _check_span(start_seconds, end_seconds, MAX_CLIP_SECONDS)
        mp4 = _cut(write_clip, job, footage, start_seconds, end_seconds, preview_side=PREVIEW_SIDE)
        return Response(mp4, headers=headers, media_type="video/mp4")

    @router.get("/full-clip", responses=content("video/mp4"))
    @full_clips.runs
    def full_clip(
        job: Job,
        entry: FoundEntry,
        footage: FoundFootage,
        headers: Headers,
        start_seconds: _Seconds,
        end_seconds: _Seconds,
    ) -> Response:
        """A moment of any length at full size, as `search --clips` cuts it."""
        end_seconds = min(end_seconds, entry.end_seconds)
        _check_span(start_seconds, end_seconds)
        with ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            span = span_at_cuts(footage, start_seconds, end_seconds)
            write_clip(
                footage.path, *span, file, video_stream=footage.video_stream, checkpoint=job.checkpoint
            )
            headers["Content-Length"] = str(file.seek(0, os.SEEK_END))
            cleanup.pop_all()
        return StreamingResponse(in_pieces(file), headers=headers, media_type="video/mp4")

    return router


def _count_segments(entry: Entry) -> int:
    """A rest of under a second joins the segment before it."""
    return max(1, int(entry.end_seconds - entry.offset_seconds - 1) // SEGMENT_SECONDS + 1)


def _segment_span(entry: Entry, number: int) -> tuple[float, float]:
    start, is_last = number * SEGMENT_SECONDS, number + 1 == _count_segments(entry)
    return start, entry.end_seconds - entry.offset_seconds if is_last else start + SEGMENT_SECONDS


def _check_span(start: float, end: float, most_seconds: float = 1e9) -> None:
    if not 0 < end - start <= most_seconds:
        limit = f", by at most {most_seconds} s" if end > start else ""
        raise Refusal(
            422, f"end_seconds must come after start_seconds{limit}, not at {end:g}.", param="end_seconds"
        )


def _cut(write: Callable[..., object], job: Job, footage: Footage, *seconds: float, **options: int) -> bytes:
    """What a writer of `video` writes for times as a player shows them."""
    times, file = [max(each - footage.offset_seconds, 0) for each in seconds], io.BytesIO()
    write(footage.path, *times, file, video_stream=footage.video_stream, checkpoint=job.checkpoint, **options)
    return file.getvalue()
