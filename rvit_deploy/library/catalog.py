"""A library's catalog: which videos it has features of, with their tags, times and places."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable
from pathlib import Path

from rvit_deploy.library.database import Database
from rvit_deploy.library.filters import EVERYTHING, Filter
from rvit_deploy.library.places import Places, absolute
from rvit_deploy.library.records import Entry, Record, derived_id, stem_of
from rvit_deploy.video import READER_VERSION

_AMONG = "IN (SELECT value FROM json_each(?))"
# The fields of an Entry that have a column. The others are in `details`.
_COLUMNS = ("key", "track", "digest", "recorded_utc", "shard", "indexed", "staged", "stamp", "path", "name")
_MOST_ROWS = (1 << 63) - 1


class Catalog:
    """Threads and processes may share it. Only the holder of the library's lock changes its entries."""

    def __init__(self, folder: Path, database: Database) -> None:
        self.database, self.places = database, Places(folder, database)
        self._run = database.run

    def entries(self, offset: int = 0, limit: int = -1, *, where: Filter = EVERYTHING) -> list[Entry]:
        """In the order of their paths, or with `where.names_only` of their names."""
        clause, values = self._clause(where)
        order = (
            f"ORDER BY {'name' if where.names_only else 'path'}, recorded_utc, stem, track LIMIT ? OFFSET ?"
        )
        return self._entries(f"{clause} {order}", *values, limit, min(offset, _MOST_ROWS))

    def count(self, where: Filter = EVERYTHING) -> int:
        clause, values = self._clause(where)
        return int(self._run(f"SELECT count(*) FROM videos WHERE {clause}", *values)[0][0])

    def shards(self, where: Filter = EVERYTHING) -> dict[int | None, list[int]]:
        """The keys of the entries, by the shard of the index that holds them. None has those in no shard."""
        clause, values = self._clause(where)
        query = f"SELECT indexed, shard, json_group_array(key) FROM videos WHERE {clause} GROUP BY 1, 2"
        found: dict[int | None, list[int]] = {}
        for indexed, shard, keys in self._run(query, *values):
            found.setdefault(shard if indexed else None, []).extend(json.loads(keys))
        return found

    def newer(self, key: int, where: Filter) -> list[Entry]:
        """Those that were put in after the entry with this key."""
        clause, values = self._clause(where)
        return self._entries(f"key > ? AND {clause}", key, *values)

    def by_id(self, video_id: str, video_stream: int | None = None) -> Entry | None:
        """Of several films under one id, that of `video_stream` or else the first."""
        tracks = self.tracks(video_id)
        return next((each for each in tracks if each.video_stream == video_stream), next(iter(tracks), None))

    def by_record(self, record: Record) -> Entry | None:
        return next((each for each in self.tracks(record.id) if each.track == record.track), None)

    def tracks(self, video_id: str) -> list[Entry]:
        return self._entries("stem = ? ORDER BY track", stem_of(video_id))

    def by_keys(self, keys: Collection[int]) -> list[Entry]:
        return self._entries(f"key {_AMONG}", json.dumps(list(keys)))

    def by_digest(self, digest: str | None) -> list[Entry]:
        return self._entries("digest = ?", digest)

    def by_path(self, path: Path) -> list[Entry]:
        """Those whose video, or whose imported feature file, has been seen at a path."""
        files = "(SELECT place FROM files WHERE path = ?1 OR relative = ?2)"
        clause = f"path = ?1 OR place IN {files} OR stem IN {files}"
        clause += f" OR stem IN (SELECT id FROM imports WHERE digest IN {files})"
        return self._entries(clause, bytes(absolute(path)), self.places.relative(path))

    def staged(self) -> list[Entry]:
        return self._entries("staged IS NOT NULL")

    def waiting(self, limit: int = -1) -> list[int]:
        """The keys of the entries that are not in the index, the latest first."""
        query = "SELECT key FROM videos WHERE indexed = 0 ORDER BY +key DESC LIMIT ?"
        return [key for (key,) in self._run(query, limit)]

    def replace(self, video_ids: Iterable[str], entries: Iterable[Entry] = ()) -> None:
        """Take some videos out, and put entries in, at once. The files of the former go to the trash."""
        entries, old = list(entries), [entry for video_id in video_ids for entry in self.tracks(video_id)]
        with self.database.transaction() as connection:
            for entry in old:
                connection.execute("DELETE FROM videos WHERE key = ?", [entry.key])
                connection.executemany("DELETE FROM tags WHERE pair = ? AND key = ?", _tags(entry, entry.key))
                connection.execute("INSERT INTO trash VALUES (?, ?, ?)", (entry.file, entry.key, entry.shard))
                if entry.added:
                    connection.execute("DELETE FROM files WHERE place = ?", [entry.place])
            for entry in entries:
                self._insert(connection, entry)
            for entry in old:
                _forget_files(connection, entry)

    def trash(self) -> list[tuple[str | None, int, int | None]]:
        """Each one's file, unless a newer entry has that name, with its key and its shard."""
        query = "SELECT file, key, shard FROM trash"
        return [
            (None if self._is_listed(file) else file, key, shard) for file, key, shard in self._run(query)
        ]

    def empty_trash(self) -> None:
        with self.database.transaction() as connection:
            connection.execute("DELETE FROM trash")

    def plan_sweep(self) -> None:
        self._run("INSERT INTO unswept VALUES (1)")

    def sweep(self) -> None:
        """SQLite overwrites a deleted row, but not the copies that it left when it moved between pages."""
        if self._run("SELECT 1 FROM unswept"):
            self._run("VACUUM")
            self._run("DELETE FROM unswept")

    def update(self, keys: Collection[int], **columns: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        self._run(
            f"UPDATE videos SET {changes} WHERE key {_AMONG}", *columns.values(), json.dumps(list(keys))
        )

    def vouch_for(self, entry: Entry) -> None:
        """Note that an earlier reader's features are as today's, so that no later run looks again."""
        statement = "UPDATE videos SET details = json_set(details, '$.reader_version', ?) WHERE key = ?"
        self._run(statement, READER_VERSION, entry.key)

    def imported_as(self, digest: str) -> Entry | None:
        """The entry that a feature file from outside the library has become."""
        return next(iter(self._entries("stem = (SELECT id FROM imports WHERE digest = ?)", digest)), None)

    def note_import(self, digest: str, video_id: str) -> None:
        self._run("REPLACE INTO imports VALUES (?, ?)", digest, video_id)

    def forget_strays(self) -> None:
        """Forget the files that have become no entry, such as those that failed."""
        self._run("DELETE FROM imports WHERE id NOT IN (SELECT stem FROM videos)")
        used = "SELECT place FROM videos WHERE place NOTNULL UNION SELECT stem FROM videos"
        self._run(f"DELETE FROM files WHERE place NOT IN ({used} UNION SELECT digest FROM imports)")

    def _is_listed(self, file: str) -> bool:
        stem, _, track = file.partition(".")
        return bool(self._run("SELECT 1 FROM videos WHERE stem = ? AND track = ?", stem, int(track or 0)))

    def _insert(self, connection: sqlite3.Connection, entry: Entry) -> None:
        details = dict(vars(entry))
        row = {name: details.pop(name) for name in _COLUMNS}
        row |= {"key": None, "path": _bytes(entry.path), "name": _bytes(entry.name)}
        row |= {"stem": stem_of(entry.id), "place": entry.place, "details": json.dumps(details)}
        statement = f"INSERT INTO videos ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        key = connection.execute(statement, list(row.values())).lastrowid
        connection.executemany("INSERT INTO tags VALUES (?, ?)", _tags(entry, key))
        if entry.sample and entry.place:
            self.places.insert(connection, Path(entry.path), entry.name, entry.place, entry.sample)

    def _clause(self, where: Filter) -> tuple[str, list[object]]:
        """Each part has an index, so a filter costs what it passes. Its texts are only ever values."""
        parts, values = ["1"], list[object]()
        if where.tags:
            pairs = [_pair(*each) for each in where.tags.items()]
            tagged = f"SELECT key FROM tags WHERE pair IN ({', '.join('?' * len(pairs))}) GROUP BY key"
            parts.append(f"key IN ({tagged} HAVING count(*) = {len(pairs)})")
            values += pairs
        if where.video_ids is not None:
            parts.append(f"stem {_AMONG}")
            values.append(json.dumps(list(map(stem_of, where.video_ids))))
        for test, time in ((">=", where.after), ("<", where.before)):
            if time:
                parts.append(f"recorded_utc {test} ?")
                values.append(time)
        if where.folder:
            found = []
            for column, prefix in self.places.prefixes(where.folder, where.names_only).items():
                inside = f"{column} >= ? AND {column} < ?"
                files = f"IN (SELECT place FROM files WHERE current AND {inside})"
                tests = [f"place {files}", f"stem {files}", *[inside] * (column != "relative")]
                found += [f"SELECT key FROM videos WHERE {test}" for test in tests]
                values += [prefix, prefix + b"\xff" * 4096] * len(tests)
            parts.append(f"key IN ({' UNION '.join(found)})")
        return " AND ".join(parts), values

    def _entries(self, clause: str, *values: object) -> list[Entry]:
        entries = []
        for details, *row in self._run(
            f"SELECT details, {', '.join(_COLUMNS)} FROM videos WHERE {clause}", *values
        ):
            fields = dict(zip(_COLUMNS, row, strict=True))
            fields |= {name: os.fsdecode(fields[name]) for name in ("path", "name")}
            entries.append(Entry(**fields, **json.loads(details)))
        return entries


def _forget_files(connection: sqlite3.Connection, entry: Entry) -> None:
    """Those of a removed entry that no other entry has."""
    places = [entry.place, entry.file]
    if not connection.execute("SELECT 1 FROM videos WHERE stem = ?", [stem_of(entry.id)]).fetchall():
        places += [
            row[0] for row in connection.execute("SELECT digest FROM imports WHERE id = ?", [entry.file])
        ]
        connection.execute("DELETE FROM imports WHERE id = ?", [entry.file])
    unused = "NOT EXISTS (SELECT 1 FROM videos WHERE place = ?1 OR (stem = ?1 AND place IS NOT '+' || ?1))"
    connection.executemany(f"DELETE FROM files WHERE place = ?1 AND {unused}", [[each] for each in places])


def _tags(entry: Entry, key: int | None) -> list[tuple[bytes, int | None]]:
    return [(_pair(*each), key) for each in entry.tags.items()]


def _pair(key: str, value: str) -> bytes:
    return bytes.fromhex(derived_id(key, value))


def _bytes(text: str) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeError:
        return text.encode(errors="backslashreplace")
