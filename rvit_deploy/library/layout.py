"""The files of a library folder. docs/collections.md describes them."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rvit_deploy.errors import FeaturesError, OptionError
from rvit_deploy.features import Features, read_pieces
from rvit_deploy.grounding import OtherModelError
from rvit_deploy.library.catalog import CATALOG, Catalog
from rvit_deploy.library.content import ID_PATTERN
from rvit_deploy.library.vector_index import VectorIndex
from rvit_deploy.utils import FEATURES_SUFFIX, staged_file

MARKER, FEATURES, INDEX, LOCK = "rvit-library.json", "features", "index", ".lock"
# Where new features wait, so that the catalog never lists them with the details of older ones.
STAGED = f"{FEATURES}/.new"
FORMAT_VERSION = 1


@dataclass
class LibraryFolder:
    """A library's feature files, which are the source of truth, with its catalog and its index."""

    folder: Path

    def __post_init__(self) -> None:
        self.catalog, self.index = Catalog(self.folder), VectorIndex(self.folder / INDEX)

    def features_path(self, video_id: str, part: str = FEATURES) -> Path:
        return self.folder / part / f"{video_id}{FEATURES_SUFFIX}"

    def pieces(self, video_id: str) -> Iterator[Features]:
        return read_pieces(self.features_path(video_id))

    def stored_ids(self, part: str = FEATURES) -> set[str]:
        files = (self.folder / part).glob(f"*{FEATURES_SUFFIX}")
        return {path.stem for path in files if re.fullmatch(ID_PATTERN, path.stem)}


def is_library(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(path, MARKER))  # noqa: PTH113 (never raises)


def check_fit_for_library(folder: Path) -> None:
    """Refuse a folder that holds other things, since `index` deletes files in a library."""
    if is_library(folder) or not folder.is_dir():
        return
    ours = {CATALOG, FEATURES, INDEX} if LibraryFolder(folder).stored_ids() else set()
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if others := names - ours - {"lost+found"}:
        raise OptionError(f"{folder} is no library, and holds {min(others)}. Name a new or empty folder.")


def write_marker(folder: Path, fingerprint: str, model: str) -> None:
    with staged_file(folder / MARKER) as stream:
        marker = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "model": model}
        stream.write(json.dumps(marker, indent=2).encode())


def check_marker(folder: Path, fingerprint: str | None = None) -> None:
    """Raise unless the folder is a library that this release reads, of the model with this fingerprint."""
    if not is_library(folder):
        raise FeaturesError(f"{folder} is no library. Make one with: rvit-deploy index VIDEOS -o {folder}")
    try:
        marker = json.loads((folder / MARKER).read_bytes())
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
