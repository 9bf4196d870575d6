"""A library's SQLite catalog: which videos it has features of, and where their files were last seen."""

import json
import os
import sqlite3
import stat
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rvit_deploy.errors import FeaturesError, OutputError
from rvit_deploy.library.content import Content, read_content, sample_of, stamp_of

CATALOG = "catalog.sqlite"
# Paths are bytes, since a file's name need not be UTF-8.
_TABLES = """
CREATE TABLE IF NOT EXISTS videos (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, digest TEXT, name BLOB, details TEXT,
    indexed INTEGER DEFAULT 0
);
CREATE TABLE IF NOT EXISTS files (path BLOB UNIQUE, relative BLOB, digest TEXT, sample TEXT, stamp TEXT);
CREATE TABLE IF NOT EXISTS imports (digest TEXT PRIMARY KEY, id TEXT);
CREATE INDEX IF NOT EXISTS videos_by_digest ON videos (digest);
CREATE INDEX IF NOT EXISTS videos_by_indexed ON videos (indexed);
CREATE INDEX IF NOT EXISTS files_by_digest ON files (digest);
"""
_AMONG_KEYS = "WHERE key IN (SELECT value FROM json_each(?))"
_WAIT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One feature file of the library.

    Attributes:
        key: Names it in the vector index. No key is used twice.
        id: The digest of its video or, if it is not of one whole video file, of the imported feature file.
        digest: That of its video file, if one has been seen.
        name: Where its video was last seen, or the source that its features name.
        start_seconds, end_seconds: The encoded span, as a player shows it.
        offset_seconds: What a player shows at the first decoded frame.
        from_file: Whether a video file was encoded, and not a camera or a URL.
    """

    key: int
    id: str
    digest: str | None
    name: str
    fps: float
    start_seconds: float
    end_seconds: float
    offset_seconds: float
    start_utc: str | None
    video_stream: int | None
    from_file: bool
    recipe: dict[str, Any] | None


class Catalog:
    """Each call is one transaction on a connection of its own, so threads and processes may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def create(self) -> None:
        with self._transaction("rwc") as database:
            database.executescript(f"BEGIN; {_TABLES} COMMIT;")

    def entries(self, offset: int = 0, limit: int = -1) -> list[Entry]:
        return self._entries("ORDER BY name, key LIMIT ? OFFSET ?", limit, offset)

    def count(self) -> int:
        return int(self._run("SELECT count(*) FROM videos")[0][0])

    def by_id(self, video_id: str) -> Entry | None:
        return next(iter(self._entries("WHERE id = ?", video_id)), None)

    def by_keys(self, keys: Collection[int]) -> list[Entry]:
        return self._entries(_AMONG_KEYS, json.dumps(list(keys)))

    def with_index(self, indexed: bool) -> list[Entry]:
        return self._entries("WHERE indexed = ?", indexed)

    def add(self, video_id: str, digest: str | None, name: str, details: dict[str, Any]) -> int:
        """Returns the entry's key. One that is there already stays as it is."""
        values = video_id, digest, os.fsencode(name), json.dumps(details)
        self._run("INSERT OR IGNORE INTO videos (id, digest, name, details) VALUES (?, ?, ?, ?)", *values)
        return self._entries("WHERE id = ?", video_id)[0].key

    def remove(self, video_id: str) -> None:
        self._run("DELETE FROM videos WHERE id = ?", video_id)

    def mark(self, keys: Collection[int], *, indexed: bool) -> None:
        self._run(f"UPDATE videos SET indexed = ? {_AMONG_KEYS}", indexed, json.dumps(list(keys)))

    def imported_as(self, digest: str) -> Entry | None:
        """The entry that a feature file from outside the library has become."""
        return next(iter(self._entries("WHERE id = (SELECT id FROM imports WHERE digest = ?)", digest)), None)

    def note_import(self, digest: str, video_id: str) -> None:
        self._run("REPLACE INTO imports VALUES (?, ?)", digest, video_id)

    def identify(self, path: Path) -> Content:
        """A file's content, which is read only if the file is new or has changed. Its place is recorded."""
        path = Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path.absolute()
        relative, stamp = bytes(path), stamp_of(path)
        with suppress(ValueError):  # on another of Windows' drives
            relative = os.fsencode(os.path.relpath(path.parent.resolve() / path.name, self._folder.resolve()))
        query = "SELECT relative, digest, sample FROM files WHERE path = ? AND stamp = ?"
        known = self._run(query, bytes(path), stamp)
        content = Content(known[0][1], known[0][2], stamp) if known else read_content(path, stamp)
        if not known or known[0][0] != relative:
            with self._transaction() as database:
                values = bytes(path), relative, content.digest, content.sample, stamp
                database.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", values)
                database.execute("UPDATE videos SET name = ? WHERE digest = ?", (bytes(path), content.digest))
        return content

    def locate(self, digest: str | None, *, or_unreadable: bool = False) -> Path | None:
        """A file that has this content now: where one was seen, or where it went along with the library."""
        places = self._run("SELECT path, relative, sample FROM files WHERE digest = ? ORDER BY rowid", digest)
        for absolute, relative, sample in places:
            beside = os.path.normpath(self._folder.resolve() / os.fsdecode(relative))
            for path in map(Path, (os.fsdecode(absolute), beside)):
                try:
                    if stat.S_ISREG(path.stat().st_mode) and sample_of(path) == sample:
                        return path
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    if or_unreadable:
                        return path
        return None

    def _entries(self, clause: str, *values: object) -> list[Entry]:
        rows = self._run(f"SELECT key, id, digest, name, details FROM videos {clause}", *values)
        return [
            Entry(key=key, id=video_id, digest=digest, name=os.fsdecode(name), **json.loads(details))
            for key, video_id, digest, name, details in rows
        ]

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._transaction() as database:
            return database.execute(statement, values).fetchall()

    @contextmanager
    def _transaction(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        path = self._folder / CATALOG
        try:
            address = f"{path.absolute().as_uri()}?mode={mode}"
            with closing(sqlite3.connect(address, _WAIT_SECONDS, uri=True)) as database, database:
                yield database
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY):
                raise OutputError(f"Cannot write {path}: {error}.") from error
            raise FeaturesError(
                f"Cannot use {path}: {error}. If it is damaged, delete it. Running index builds it again."
            ) from error
