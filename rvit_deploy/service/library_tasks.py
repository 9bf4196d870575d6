"""The library calls behind the routes of `serve --library`. They block, and run in a thread pool."""

import io
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import PurePath
from typing import Any, BinaryIO, cast

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError, RvitError
from rvit_deploy.features import Query
from rvit_deploy.grounding import Curve, find_preset
from rvit_deploy.library import Entry, Footage, LibraryReader, LibraryVideo
from rvit_deploy.service import library_schemas as schemas
from rvit_deploy.service.limits import CLIP_SIDE, MAX_CLIP_SECONDS
from rvit_deploy.service.queues import Checkpoint
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.service.tasks import Tasks, Upload
from rvit_deploy.utils import logger
from rvit_deploy.video import suits_browsers, write_clip, write_thumbnail


class LibraryTasks:
    def __init__(self, library: LibraryReader, encoder: Encoder, tasks: Tasks) -> None:
        self._library, self._encoder, self._tasks = library, encoder, tasks
        self._bundle = encoder.pipeline.bundle

    def warm_up(self) -> None:
        """Load the index, which would otherwise take seconds of the first search."""
        try:
            for entry in self._library.catalog.entries(limit=1):
                self._library.matches([self._frame(entry, 0)], top=1)
        except RvitError as error:  # each search reports it too, until index has repaired the library
            logger.error("%s", error)

    def search(self, request: schemas.LibrarySearch, checkpoint: Checkpoint) -> schemas.Hits:
        def query() -> Query:
            if request.like is None:
                return self._tasks.queries([request.query or ""])[0]
            return self._frame(self.entry(request.like.video_id), request.like.time_seconds)

        return self._hits(query, request, checkpoint)

    def search_picture(self, form: schemas.PictureSearch, checkpoint: Checkpoint) -> schemas.Hits:
        upload = cast(BinaryIO, Upload(form.file, checkpoint))
        return self._hits(lambda: self._encoder.encode_image([upload])[0], form, checkpoint)

    def videos(self, offset: int, limit: int) -> schemas.Videos:
        catalog = self._library.catalog
        with self._tasks.answering_errors():
            videos = [
                schemas.Video(**_as_json(self._library.describe(each)))
                for each in catalog.entries(offset, limit)
            ]
            return schemas.Videos(videos=videos, total=catalog.count())

    def entry(self, video_id: str) -> Entry:
        with self._tasks.answering_errors():
            if entry := self._library.catalog.by_id(video_id):
                return entry
        raise Refusal(404, f"The library has no video with the id {video_id!r:.80}.")

    def details(self, entry: Entry) -> schemas.VideoDetails:
        with self._tasks.answering_errors():
            footage = self._library.footage_of(entry)
            needs_clips = footage is not None and not suits_browsers(footage.path, footage.video_stream)
            return schemas.VideoDetails(**_as_json(self._library.describe(entry)), needs_clips=needs_clips)

    def footage(self, entry: Entry) -> Footage:
        if footage := self._library.footage_of(entry):
            return footage
        cause = "is gone or has changed" if entry.from_file else "was never in the library, only its features"
        raise Refusal(404, f"This video's file {cause}.", code="video_missing")

    def thumbnail(self, footage: Footage, seconds: float, side: int, checkpoint: Checkpoint) -> bytes:
        seconds, file = max(seconds - footage.offset_seconds, 0), io.BytesIO()
        with self._tasks.answering_errors():
            write_thumbnail(
                footage.path,
                seconds,
                file,
                longest_side=side,
                video_stream=footage.video_stream,
                checkpoint=checkpoint,
            )
        return file.getvalue()

    def clip(self, footage: Footage, start: float, end: float, checkpoint: Checkpoint) -> bytes:
        if not 0 < end - start <= MAX_CLIP_SECONDS:
            limit = f"after start_seconds, by at most {MAX_CLIP_SECONDS} s"
            raise Refusal(422, f"end_seconds must come {limit}, not at {end:g}.", param="end_seconds")
        start, end = (max(each - footage.offset_seconds, 0) for each in (start, end))
        file, stream = io.BytesIO(), footage.video_stream
        with self._tasks.answering_errors():
            write_clip(
                footage.path,
                start,
                end,
                file,
                preview_side=CLIP_SIDE,
                video_stream=stream,
                checkpoint=checkpoint,
            )
        return file.getvalue()

    def _frame(self, entry: Entry, seconds: float) -> Query:
        name = _text(f"{PurePath(entry.name).name} at {seconds:g} s")
        return self._encoder.pipeline.queries.from_picture(name, self._library.row_at(entry, seconds))

    def _hits(
        self, make: Callable[[], Query], options: schemas.HitOptions, checkpoint: Checkpoint
    ) -> schemas.Hits:
        warnings = list(self._bundle.warnings)

        def unreadable(entry: Entry, error: FeaturesError) -> None:
            logger.error("%s", error)
            warnings.append(f"The features of the video {entry.id} are damaged, so it was not searched.")

        with self._tasks.answering_errors(), self._tasks.notices.collect(warnings):
            query, rule = make(), options.model_dump(include={"top", "preset", "min_confidence"})
            (matches,) = self._library.matches([query], unreadable=unreadable, checkpoint=checkpoint, **rule)
        videos = {match.entry.id: match for match in matches}
        curves = {key: Curve(match.similarity, find_preset(options.preset)) for key, match in videos.items()}
        places = {key: _as_json(self._library.describe(match.entry)) for key, match in videos.items()}
        hits = [
            schemas.Hit(
                **places[match.entry.id] | asdict(match.moment) | {"video": places[match.entry.id]["video"]},
                query=query.text,
                best_seconds=curves[match.entry.id].best_seconds(match.moment),
            )
            for match in matches
        ]
        drawn = {
            key: schemas.Curve(
                measure=each.measure,
                start_seconds=each.start_seconds,
                end_seconds=each.end_seconds,
                values=each.points(),
            )
            for key, each in curves.items()
            if options.curves
        }
        return schemas.Hits(moments=hits, warnings=warnings, curves=drawn)


def _as_json(video: LibraryVideo) -> dict[str, Any]:
    return asdict(video) | {"video": _text(video.video)}


def _text(name: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return os.fsencode(name).decode(errors="replace")
