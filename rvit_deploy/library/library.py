"""`Library`: a folder of features with an index, which knows its videos by their content."""

import os
from pathlib import Path
from typing import Unpack

from rvit_deploy.batch import Outcome, Paths
from rvit_deploy.features import Query
from rvit_deploy.grounding import PresetName, Ranked
from rvit_deploy.library import layout
from rvit_deploy.library.indexing import IndexRun
from rvit_deploy.library.reader import Hit, LibraryReader, LibraryVideo
from rvit_deploy.options import RunOptions


class Library:
    """A searchable collection of videos. Threads may share it, and search while any process updates it.

    Args:
        folder: Where the library lies, or where `index` is to make it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._reader = LibraryReader(Path(folder).absolute())

    def index(
        self,
        videos: Paths = (),
        *,
        prune: bool = False,
        overwrite: bool = False,
        **options: Unpack[RunOptions],
    ) -> list[Outcome]:
        """Add what is new, and note where each video now is. It needs the `index` extra.

        Args:
            videos: A video, a feature file, a folder of either, or several of these.
            prune: Delete the features of the videos that are gone.
            overwrite: Also encode the videos that the library has.
            **options: The arguments of `Encoder`, such as `bundle`, and the options of `Encoder.encode`.

        Returns:
            For each file: its `name`, its `output` in the library, a `state` of `encoded`, `imported`,
            `skipped` or `failed`, and the `reason`. A failure is also logged, and the run continues.

        Raises:
            OptionError: An option is not valid, or the folder holds other things than a library.
            VideoError: A folder holds no video, or cannot be listed.
            FeaturesError: The library is of another model, or is damaged.
            OutputError: No file can be written, or another update is under way.
            BundleError, BackendError: As from `Encoder`.
        """
        return IndexRun(videos, self._reader.folder, options, overwrite, prune).complete()

    def search(
        self,
        query: Query,
        *,
        top: int = 5,
        preset: PresetName | None = None,
        min_confidence: float | None = None,
        exact: bool = False,
    ) -> list[Hit]:
        """Find the moments that match a query.

        Args:
            query: From `Encoder.encode_text` or `encode_image`.
            top: The most moments to return.
            preset: `charades`, `activitynet` or `mad`: the paper's rule for that data set, ranked by `score`.
            min_confidence: Drop the moments whose confidence is lower.
            exact: Read every feature, and not only those of the videos that the index proposes.

        Returns:
            The moments, best first.

        Raises:
            OptionError: An argument is not valid.
            FeaturesError: The folder is no library, is damaged, or is of another model than the query.
        """
        rule = Ranked(top=top, preset=preset, min_confidence=min_confidence)
        (matches,) = self._reader.matches([query], **rule, exact=exact)
        return list(map(self._reader.hit, matches))

    def videos(self) -> list[LibraryVideo]:
        """List the videos, in the order of their paths.

        Raises:
            FeaturesError: The folder is no library, or is damaged.
        """
        layout.check_marker(self._reader.folder)
        return list(map(self._reader.describe, self._reader.catalog.entries()))
