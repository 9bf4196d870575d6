"""Where a library's videos lie on this machine, and whether one that is not there is surely gone."""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rvit_deploy.batch import Content, holds_videos, read_content, sample_of, stamp_of
from rvit_deploy.library.database import Database
from rvit_deploy.library.records import Entry


class Places:
    """The catalog's `files`. A file is listed under its digest, or under the `place` of an added video."""

    def __init__(self, folder: Path, database: Database) -> None:
        self._folder, self._database = folder, database

    def identify(self, path: Path, name: str = "") -> Content:
        """A file's content, which is read only if the file is new or has changed. Its place is recorded."""
        path, stamp = absolute(path), stamp_of(path)
        query = "SELECT place, sample, relative, name FROM files WHERE path = ? AND stamp = ?"
        known = next(iter(self._database.run(query, bytes(path), stamp)), None)
        content = Content(known[0], known[1], stamp) if known else read_content(path, stamp)
        if known and "/" not in name:  # a file that is named itself keeps the folder that it was found in
            name = os.fsdecode(known[3])
        if not known or known[2:] != (self.relative(path), os.fsencode(name)):
            name = name or path.name
            with self._database.transaction() as connection:
                connection.execute("DELETE FROM files WHERE path = ? AND place NOT LIKE '+%'", [bytes(path)])
                self.insert(connection, path, name, content.digest, content.sample, stamp)
        return content

    def insert(
        self, connection: sqlite3.Connection, path: Path, name: str, place: str, sample: str, stamp: str = ""
    ) -> None:
        mount = next((each for each in Path(os.path.realpath(path)).parents if os.path.ismount(each)), path)
        values = bytes(path), self.relative(path), os.fsencode(name), bytes(mount), place, sample, stamp
        connection.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, 1)", values)

    def relative(self, path: Path) -> bytes:
        """From the library, which may move along with its videos."""
        with suppress(ValueError):  # on another of Windows' drives
            real = Path(os.path.realpath(path.parent), path.name)
            return os.fsencode(os.path.relpath(real, os.path.realpath(self._folder)))
        return bytes(path)

    def prefixes(self, folder: str, names_only: bool) -> dict[str, bytes]:
        """By column, what the files in a folder begin with."""
        found = {"name": os.fsencode("".join(f"{part}/" for part in Path(folder).parts))}
        if not names_only:
            found["path"] = os.path.join(bytes(absolute(Path(folder))), b"")  # noqa: PTH118
            if (relative := self.relative(Path(os.path.realpath(folder)))).strip(b"./\\"):
                found["relative"] = os.path.join(relative, b"")  # noqa: PTH118
            if not found["name"] or folder.startswith("./"):  # within the working folder
                del found["name"]
        return found

    def locate(self, place: str | None, within: dict[str, bytes] | None = None) -> tuple[Path, str] | None:
        """The path and name of a file that has this content now. One `within` some prefixes is preferred."""
        rows = self._rows(place)
        for row in sorted(rows, key=lambda row: not _is_within(row, within or {})):
            if path := self._found(row):
                return path, os.fsdecode(row["name"])
        return None

    def names(self) -> dict[str | None, set[str]]:
        """By place, the name of each file that is there."""
        found: dict[str | None, set[str]] = {}
        for place, name in self._database.run("SELECT place, name FROM files WHERE current"):
            found.setdefault(place, set()).add(os.fsdecode(name))
        return found

    def copy_outside(self, place: str | None, prefixes: dict[str, bytes]) -> Path | None:
        """Where else this content lies, or last lay."""
        rows = [row for row in self._rows(place) if not _is_within(row, prefixes)]
        paths = (self._found(row) or (row["current"] and Path(os.fsdecode(row["path"]))) for row in rows)
        return next(filter(None, paths), None)

    def refresh(self, entry: Entry) -> bool:
        """Note which of a video's files are there now, for filters. Returns whether any is."""
        there = False
        for place in {entry.place, entry.file} - {None}:
            rows = self._rows(place)
            paths = [self._found(row) for row in rows]
            if not any(paths):
                continue
            there = True
            for row, path in zip(rows, paths, strict=True):
                if bool(path) != row["current"]:
                    self._database.run("UPDATE files SET current = ? WHERE rowid = ?", bool(path), row["id"])
            now = next((bytes(path), row["name"]) for row, path in zip(rows, paths, strict=True) if path)
            if place == entry.place and now != (os.fsencode(entry.path), os.fsencode(entry.name)):
                self._database.run("UPDATE videos SET path = ?, name = ? WHERE key = ?", *now, entry.key)
        return there

    def surely_gone(self, entries: list[Entry]) -> Iterator[Entry]:
        """Of videos with no file, those whose files were deleted or replaced, and not just unreachable."""
        in_use = cache(holds_videos)

        def is_gone(path: Path) -> bool:
            try:
                return stat.S_ISREG(path.stat().st_mode) and bool(sample_of(path))
            except FileNotFoundError:
                return not path.is_symlink() and in_use(path.parent)
            except OSError:
                return False

        for entry in entries:
            rows = [row for row in self._rows(entry.place) + self._rows(entry.file) if row["current"]]
            last = Path(entry.path if entry.from_file else entry.imported or "")
            proofs = [
                os.path.ismount(row["mount"]) and is_gone(Path(os.fsdecode(row["path"]))) for row in rows
            ]
            if all(proofs or [last.is_absolute() and is_gone(last)]):
                yield entry

    def _rows(self, place: str | None) -> list[dict[str, Any]]:
        columns = "rowid", "path", "relative", "name", "mount", "sample", "current"
        query = f"SELECT {', '.join(columns)} FROM files WHERE place = ? ORDER BY rowid"
        return [dict(zip(("id", *columns[1:]), row, strict=True)) for row in self._database.run(query, place)]

    def _paths(self, row: dict[str, Any]) -> list[Path]:
        """Where a file was seen, and where it would have gone along with the library."""
        beside = os.path.normpath(Path(os.path.realpath(self._folder), os.fsdecode(row["relative"])))
        return list(dict.fromkeys([Path(os.fsdecode(row["path"])), Path(beside)]))

    def _found(self, row: dict[str, Any]) -> Path | None:
        for path in self._paths(row):
            with suppress(OSError):
                if stat.S_ISREG(path.stat().st_mode) and sample_of(path) == row["sample"]:
                    return path
        return None


def _is_within(row: dict[str, Any], prefixes: dict[str, bytes]) -> bool:
    return any(row[column].startswith(prefix) for column, prefix in prefixes.items())


def absolute(path: Path) -> Path:
    """Links are followed only where `..` makes that necessary."""
    return Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path.absolute()
