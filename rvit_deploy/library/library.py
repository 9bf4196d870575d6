"""`Library`: a folder of features with an index, which knows its videos by their ids or their content."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

from rvit_deploy.batch import Outcome, Paths
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, mention
from rvit_deploy.features import Features, Query
from rvit_deploy.grounding import PresetName, Ranked
from rvit_deploy.library import layout
from rvit_deploy.library.adding import Addition, given_or_opened
from rvit_deploy.library.filters import Filter, Ids, Time, checked_id, checked_ids, checked_tags, utc_of
from rvit_deploy.library.indexing import IndexRun
from rvit_deploy.library.reader import Hit, LibraryReader, LibraryVideo
from rvit_deploy.library.writer import LibraryWriter
from rvit_deploy.options import FilePath, RunOptions, SourceOptions, among, validated
from rvit_deploy.runtime import Progress
from rvit_deploy.video import Source


class Library:
    """A searchable collection of videos. Threads may share it, and processes its folder.

    Searches go on during a change, and writers wait their turn. Changing it needs the `index` extra.

    Args:
        folder: Where the library lies, or where `add` or `index` is to make it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._reader = LibraryReader(Path(folder).absolute())
        self._writer = LibraryWriter(self._reader.folder)

    def add(
        self,
        source: Source | Features,
        *,
        video_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        recorded_utc: Time | None = None,
        encoder: Encoder | None = None,
        progress: Progress | None = None,
        **options: Unpack[RunOptions],
    ) -> str:
        """Add one video, in place of any that has its id. Its file need not stay, and it is never pruned.

        Args:
            source: A path, a URL, a binary file object, or Features. Equal content is encoded only once.
            video_id: Any text. By default, a checksum of the content and the tags.
            tags: Texts by texts, for filters.
            recorded_utc: ISO 8601, or a datetime with a time zone. By default its camera's clock, else its
                container's creation time, else its file's modification time.
            encoder: One that is already open. Without it, one is opened for this call.
            progress: As for `Encoder.encode`.
            **options: The arguments of `Encoder`, and the options of `Encoder.encode`.

        Returns:
            The video's id.

        Raises:
            OptionError: An argument is not valid, or the folder holds other things than a library.
            VideoError: The video cannot be read. One that had its id stays.
            FeaturesError: The library is of another model, or is damaged.
            OutputError: No file can be written.
            BundleError, BackendError: As from `Encoder`.
        """
        given, video_id = validated(RunOptions, options), None if video_id is None else checked_id(video_id)
        time = utc_of("recorded_utc", recorded_utc)
        addition = Addition(self._writer, video_id, checked_tags(tags), time, progress)
        if isinstance(source, Features):
            if name := min(among(SourceOptions, given), default=None):
                raise OptionError(f"{mention(name)} is for videos, and Features are already encoded.")
            return addition.of_features(source)
        with given_or_opened(encoder, given) as opened:
            return addition.of_video(source, opened, given)

    def remove(self, video_ids: Ids) -> list[str]:
        """Delete videos from the library, with their features, vectors, tags and paths. Their own files stay.

        Args:
            video_ids: One id, or several. One that the library does not have is passed over.

        Returns:
            The ids that were removed.

        Raises:
            FeaturesError: The folder is no library, or is damaged.
            OutputError: It cannot be written.
        """
        return [entry.id for entry in self._writer.remove(checked_ids(video_ids))]

    def index(
        self,
        videos: Paths = (),
        *,
        tags: Mapping[str, str] | None = None,
        encoder: Encoder | None = None,
        prune: bool = False,
        overwrite: bool = False,
        **options: Unpack[RunOptions],
    ) -> list[Outcome]:
        """Add what is new in some folders, note where each video now is, and repair what is damaged.

        Args:
            videos: A video, a feature file, a folder of either, or several of these.
            tags: Given to each of them, beside the tags that it has.
            encoder: As for `add`.
            prune: Delete the features of the videos that are surely gone.
            overwrite: Also encode the videos that the library has.
            **options: As for `add`. The library remembers `fps`, `fit` and the schedule of its first video.

        Returns:
            For each file: its `name`, its `output` in the library, a `state` of `encoded`, `imported`,
            `skipped` or `failed`, and the `reason`. A failure is also logged, and the run continues.

        Raises:
            OptionError: An option is not valid, or the folder holds other things than a library.
            VideoError: A folder holds no video, or cannot be listed.
            FeaturesError: The library is of another model, or is damaged.
            OutputError: No file can be written.
            BundleError, BackendError: As from `Encoder`.
        """
        folder = self._reader.folder
        return IndexRun(videos, folder, options, overwrite, prune, checked_tags(tags), encoder).complete()

    def search(
        self,
        query: Query,
        *,
        top: int = 5,
        offset: int = 0,
        tags: Mapping[str, str] | None = None,
        video_ids: Ids | None = None,
        folder: FilePath | None = None,
        after: Time | None = None,
        before: Time | None = None,
        preset: PresetName | None = None,
        min_confidence: float | None = None,
        exact: bool = False,
    ) -> list[Hit]:
        """Find the moments that match a query. Filters apply before the ranking.

        Args:
            query: From `Encoder.encode_text` or `encode_image`.
            top: The most moments to return.
            offset: How many of the best to leave out, for a later page.
            tags: Only the videos that have all of these.
            video_ids: Only these videos.
            folder: Only the videos below this path, or below this folder within one that was indexed.
            after, before: Only the videos that were recorded at `after` or later, and earlier than `before`.
            preset: `charades`, `activitynet` or `mad`: the paper's rule for that data set, ranked by `score`.
            min_confidence: Drop the moments whose confidence is lower.
            exact: Read every feature, and not only those of the videos that the index proposes.

        Returns:
            The moments, best first.

        Raises:
            OptionError: An argument is not valid.
            FeaturesError: The folder is no library, is damaged, or is of another model than the query.
        """
        where = Filter.of(tags=tags, video_ids=video_ids, folder=folder, after=after, before=before)
        rule = Ranked(top=top, preset=preset, min_confidence=min_confidence)
        (matches,) = self._reader.matches([query], **rule, offset=offset, where=where, exact=exact)
        return [self._reader.hit(match, where) for match in matches]

    def videos(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        folder: FilePath | None = None,
        after: Time | None = None,
        before: Time | None = None,
    ) -> list[LibraryVideo]:
        """List the videos that pass the filters of `search`, in the order of their paths.

        Raises:
            OptionError: A filter is not valid.
            FeaturesError: The folder is no library, or is damaged.
        """
        where = Filter.of(tags=tags, folder=folder, after=after, before=before)
        layout.check_marker(self._reader.folder)
        return [self._reader.describe(entry, where) for entry in self._reader.catalog.entries(where=where)]
