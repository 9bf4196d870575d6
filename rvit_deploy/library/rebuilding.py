"""Builds a catalog from the feature files: after its loss, and to migrate a library of format 1."""

import os
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rvit_deploy.errors import FeaturesError, VideoError
from rvit_deploy.features import read_pieces
from rvit_deploy.library.catalog import Catalog
from rvit_deploy.library.database import Database
from rvit_deploy.library.layout import LibraryFolder, check_marker, is_library
from rvit_deploy.library.records import entry_of, public_name, record_in
from rvit_deploy.utils import logger


def build_catalog(library: LibraryFolder, path: Path) -> Catalog:
    """At `path`. Nothing of the library changes."""
    catalog, old = Catalog(library.folder, Database(path, durable=False)), library.catalog.database
    catalog.database.create()
    if old.version == 0 and old.run("SELECT 1 FROM sqlite_master WHERE name = 'files'"):
        with catalog.database.transaction() as connection:  # only format 1's catalog knows where videos moved
            for file, relative, *more in old.run("SELECT path, relative, digest, sample, stamp FROM files"):
                video = Path(os.fsdecode(file))
                catalog.places.insert(connection, video, video.name, *more)
                connection.execute("UPDATE files SET relative = ? WHERE path = ?", (relative, file))
            connection.executemany("INSERT INTO imports VALUES (?, ?)", old.run("SELECT * FROM imports"))
        names = dict(old.run("SELECT id, name FROM videos WHERE digest NOTNULL"))
    else:
        names = {}
    for file in sorted(library.stored_files()):
        try:
            enter(library, catalog, file, os.fsdecode(names.get(file, b"")))
        except FeaturesError as error:
            logger.warning("%s", error)
    catalog.forget_strays()  # format 1 kept the paths of pruned videos
    catalog.plan_sweep()
    return catalog


def enter(library: LibraryFolder, catalog: Catalog, file: str, last_seen: str = "") -> None:
    """List one of the library's feature files, which has no entry."""
    path = library.features_path(file)
    first = last = next(read_pieces(path, rows=1))
    if is_library(library.folder) and first.fingerprint != check_marker(library.folder)["fingerprint"]:
        raise FeaturesError(f"{path} holds the features of another model than the library's.")
    if "duration_seconds" not in first.metadata:
        (last,) = deque(read_pieces(path), 1)
    entry = entry_of(record_in(first, file), first, last)
    if entry.from_file and not entry.sample and not entry.added:
        if last_seen:
            entry = replace(entry, path=last_seen, name=public_name(last_seen))
        elif entry.digest and not catalog.places.locate(entry.digest):
            with suppress(VideoError):
                catalog.places.identify(Path(entry.path))
    elif entry.imported:
        with suppress(VideoError):
            catalog.note_import(catalog.places.identify(Path(entry.imported)).digest, entry.file)
    catalog.replace([], [entry])
