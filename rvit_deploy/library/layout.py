"""The files of a library folder. docs/collections.md describes them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rvit_deploy.errors import FeaturesError, OptionError
from rvit_deploy.features import PIECE_ROWS, Features, read_pieces
from rvit_deploy.grounding import OtherModelError
from rvit_deploy.library.catalog import Catalog
from rvit_deploy.library.database import CATALOG, Database
from rvit_deploy.library.records import DIGEST, Entry
from rvit_deploy.library.vector_index import VectorIndex
from rvit_deploy.utils import FEATURES_SUFFIX, staged_file

MARKER, FEATURES, INDEX = "rvit-library.json", "features", "index"
LOCK, RUN_LOCK = ".lock", ".run.lock"  # held for one change, and for a run of `index`
# Where new features wait, so that the catalog never lists them with the details of older ones.
STAGED = f"{FEATURES}/.new"
FORMAT_VERSION = 2


@dataclass
class LibraryFolder:
    """A library's feature files, which are the source of truth, with its catalog and its index."""

    folder: Path

    def __post_init__(self) -> None:
        self._catalog = Catalog(self.folder, Database(self.folder / CATALOG))
        self.index = VectorIndex(self.folder / INDEX)

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    def features_path(self, file: str, part: str = FEATURES) -> Path:
        return self.folder / part / f"{file}{FEATURES_SUFFIX}"

    def open_features(self, entry: Entry) -> BinaryIO:
        path = self.features_path(entry.file)
        try:
            with suppress(FileNotFoundError):
                if entry.staged:
                    return self.features_path(entry.staged, STAGED).open("rb")
            return path.open("rb")
        except OSError as error:
            raise FeaturesError(f"Cannot read {path}: {error.strerror}.") from error

    def pieces(self, entry: Entry, rows: int | None = PIECE_ROWS) -> Iterator[Features]:
        with self.open_features(entry) as stream:
            yield from read_pieces(stream, rows=rows)

    def stored_files(self, part: str = FEATURES) -> set[str]:
        files = (self.folder / part).glob(f"*{FEATURES_SUFFIX}")
        return {path.stem for path in files if re.fullmatch(rf"({DIGEST}){{1,2}}(\.\d+)?", path.stem)}


def is_library(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(path, MARKER))  # noqa: PTH113 (never raises)


def check_fit_for_library(folder: Path) -> None:
    """Refuse a folder that holds other things, since `index` deletes files in a library."""
    if is_library(folder) or not folder.is_dir():
        return
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    begun = (folder / LOCK).exists() or LibraryFolder(folder).stored_files()
    ours = {CATALOG, f"{CATALOG}-journal", FEATURES, INDEX, MARKER} if begun else set()
    if others := names - ours - {"lost+found"}:
        raise OptionError(f"{folder} is no library, and holds {min(others)}. Name a new or empty folder.")


def write_marker(folder: Path, marker: dict[str, Any]) -> None:
    with staged_file(folder / MARKER) as stream:
        stream.write(json.dumps(marker | {"format_version": FORMAT_VERSION}, indent=2).encode())


def check_marker(folder: Path, fingerprint: str | None = None) -> dict[str, Any]:
    """Raise unless the folder is a library that this release reads, of the model with this fingerprint."""
    if not is_library(folder):
        raise FeaturesError(f"{folder} is no library. Make one with: rvit-deploy index VIDEOS -o {folder}")
    try:
        marker: dict[str, Any] = json.loads((folder / MARKER).read_bytes())
        later = marker["format_version"] > FORMAT_VERSION
        its_own, model = marker["fingerprint"], marker["model"]
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise FeaturesError(
            f"Cannot read {folder / MARKER} ({error!r}). Delete it, and run index again."
        ) from error
    if later:
        raise FeaturesError(f"{folder} is a library of a later release. Upgrade rvit-deploy.")
    if fingerprint not in (None, its_own):
        raise OtherModelError(
            f"{folder} holds the features of another model ({model}, {its_own}) than this one "
            f"({fingerprint}). Use the bundle that made it, or another library."
        )
    return marker
