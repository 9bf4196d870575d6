"""The SQLite file of a library's catalog."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rvit_deploy.errors import FeaturesError, OutputError

CATALOG = "catalog.sqlite"
VERSION = 2
# Paths and names are bytes, since a file's name need not be UTF-8. Ids and tags are found by their hashes.
# `trash` lists what a removal has yet to delete, and `unswept` has a row until the catalog is rewritten.
_TABLES = f"""
CREATE TABLE videos (
    key INTEGER PRIMARY KEY AUTOINCREMENT, stem TEXT, track INTEGER, digest TEXT, place TEXT,
    recorded_utc TEXT, shard INTEGER, indexed INTEGER, staged TEXT, stamp TEXT, path BLOB, name BLOB,
    details TEXT, UNIQUE (stem, track)
);
CREATE TABLE tags (pair BLOB, key INTEGER, PRIMARY KEY (pair, key)) WITHOUT ROWID;
CREATE TABLE files (
    path BLOB, relative BLOB, name BLOB, mount BLOB, place TEXT, sample TEXT, stamp TEXT, current INTEGER,
    UNIQUE (path, place)
);
CREATE TABLE imports (digest TEXT PRIMARY KEY, id TEXT);
CREATE TABLE trash (file TEXT, key INTEGER, shard INTEGER);
CREATE TABLE unswept (flag INTEGER);
CREATE INDEX videos_by_digest ON videos (digest);
CREATE INDEX videos_by_place ON videos (place);
CREATE INDEX videos_by_time ON videos (recorded_utc);
CREATE INDEX videos_by_shard ON videos (indexed, shard);
CREATE INDEX videos_by_path ON videos (path);
CREATE INDEX videos_by_name ON videos (name);
CREATE INDEX videos_staged ON videos (staged) WHERE staged IS NOT NULL;
CREATE INDEX files_by_place ON files (place);
CREATE INDEX files_by_relative ON files (relative);
CREATE INDEX files_by_name ON files (name);
CREATE INDEX imports_by_id ON imports (id);
PRAGMA user_version = {VERSION};
"""
_WAIT_SECONDS = 600
_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class Database:
    """Each call has a connection of its own, so threads and processes may share it.

    One that is not `durable` is being built, and is thrown away after a crash.
    """

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        self.path, self._durable = path, durable

    @property
    def version(self) -> int | None:
        """None if there is no catalog. Library format 1 gives 0."""
        return self.run("PRAGMA user_version")[0][0] if self.path.exists() else None

    def create(self) -> None:
        with self._connection("rwc") as connection:
            connection.executescript(f"BEGIN; {_TABLES} COMMIT;")

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._connection() as connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _connection(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        try:
            address = f"{self.path.absolute().as_uri()}?mode={mode}"
            with closing(sqlite3.connect(address, _WAIT_SECONDS, isolation_level=None, uri=True)) as opened:
                opened.execute("PRAGMA secure_delete = ON")
                if not self._durable:
                    opened.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
                yield opened
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CANNOT_WRITE:
                raise OutputError(
                    f"Cannot write {self.path}: {error}.", "Nothing that was finished is lost."
                ) from error
            raise FeaturesError(
                f"Cannot use {self.path}: {error}.",
                "If it is damaged, delete it. Running index builds it again.",
            ) from error
