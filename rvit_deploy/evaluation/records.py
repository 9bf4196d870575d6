"""Reads text files as records: rows of a table or JSON objects, whose fields are checked when taken."""

import csv
import io
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rvit_deploy.errors import RvitError
from rvit_deploy.grounding import Span
from rvit_deploy.options import FilePath

# A byte that did not decode, or the mark of a binary file.
_NOT_TEXT = re.compile("[\udc80-\udcff\0]")
_REMEDY = "Save the file as UTF-8 text."
# The names that a field goes by, most likely first.
VIDEO = ("video", "vid", "video_id", "video_name", "youtube_id", "file", "file_name", "video_path", "path")
SENTENCE = ("query", "sentence", "caption", "text", "description")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
# What a spreadsheet makes of a long number, or of a YouTube id that begins with a dash.
_MANGLED_NAME = re.compile(r"\d(\.\d+)?E\+\d+|\d+\.0|\d{1,3}([,\s]\d{3}){2,}|#[A-Z/0]+[?!]")
SEPARATORS = "\t;|,"
TITLE_LINES = 10  # a spreadsheet may have a title above its header


class TextFileError(RvitError):
    """A file of annotations, predictions, captions or labels that cannot be read."""


@dataclass(frozen=True, slots=True)
class Line:
    path: Path
    number: int
    text: str = ""  # with its line end
    within: str = ""  # which record, in a file that is one JSON value

    @property
    def where(self) -> str:
        return self.within or f"line {self.number}"

    @property
    def place(self) -> str:
        return f"{self.path}, {self.where}"

    def error(self, cause: str) -> TextFileError:
        return TextFileError(f"{self.place}: {cause}")


def read_lines(path: FilePath) -> tuple[Line, Iterator[Line]]:
    """The first line that is not blank, which tells the format, and all the lines from that one on."""
    lines = _decode(Path(path))
    for line in lines:
        if line.text.strip():
            return line, chain([line], lines)
    raise TextFileError(f"{path} is empty.")


def tidy(text: str) -> str:
    """Normalise text to NFC, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _decode(path: Path) -> Iterator[Line]:
    number = 0
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])  # UTF-8, 16 or 32, by the byte-order mark
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                for number, content in enumerate(text, 1):
                    # Files that were joined end to end have a byte-order mark at each joint.
                    line = Line(path, number, content.removeprefix("\ufeff"))
                    if bad := _NOT_TEXT.search(content):
                        raise line.error(f"The byte {ord(bad[0]) & 0xFF:#04x} is not UTF-8 text. {_REMEDY}")
                    yield line
    except UnicodeError as error:
        raise Line(path, number + 1).error(f"The text is damaged from here on. {_REMEDY}") from error
    except OSError as error:
        raise TextFileError(f"Cannot read {path}: {error.strerror}.") from error


@lru_cache(maxsize=1024)
def field_key(name: str) -> str:
    """`Video ID`, `video_id` and `videoid` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


@dataclass(frozen=True, slots=True)
class Record:
    line: Line
    fields: dict[str, Any]  # by field_key
    key: str | None = None  # its name, in a file that is one JSON object of records

    def error(self, cause: str) -> TextFileError:
        return self.line.error(cause)

    def find(self, *names: str) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if field_key(name) in self.fields), None)

    def value(self, *names: str) -> Any:
        if (name := self.find(*names)) is None:
            raise self.error(f"The field {names[0]!r} is missing.")
        return self.fields[field_key(name)]

    def items(self, *names: str) -> list[Any]:
        value = self.value(*names)
        if not isinstance(value, list):
            raise self.error(f"{self.find(*names)} must be a list, not {value!r:.60}.")
        return value

    def name(self, *names: str) -> str:
        """An identifier, which JSON may hold as a number."""
        value = self.value(*names)
        if type(value) is int or (type(value) is float and value.is_integer()):
            return str(int(value))
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"{self.find(*names)} must be a name or a whole number, not {value!r:.60}.")
        if _MANGLED_NAME.fullmatch(name := value.strip()):
            raise self.error(f"A spreadsheet has changed the name {name!r}. Keep that column as text.")
        return name

    def text(self, *names: str) -> str:
        return self.as_text(self.value(*names), self.find(*names) or "")

    def as_text(self, value: Any, what: str) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"The {what} must be some text, not {value!r:.60}.")
        return tidy(value)

    def as_number(self, value: Any) -> float:
        if _NUMBER.fullmatch(str(value)) and math.isfinite(number := float(str(value))):
            return number
        raise self.error(f"{value!r:.60} is not a number. Write it as in 24.3.")

    def as_span(self, value: Any, lengths: Sequence[int] = (2,)) -> Span:
        if not isinstance(value, list) or len(value) not in lengths:
            raise self.error(f"A window must be [start, end] in seconds, not {value!r:.60}.")
        return self.as_number(value[0]), self.as_number(value[1])


def split_cells(text: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([text.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def find_table(
    lines: Iterator[Line], *columns: Sequence[str]
) -> tuple[Iterator[Record] | None, Iterator[Line]]:
    """The rows under a header that has a name from each of `columns`; or None, and the lines again."""
    top = list(islice(lines, TITLE_LINES))
    for at, line in enumerate(top):
        for separator in SEPARATORS:
            header = [field_key(cell) for cell in split_cells(line.text, separator)]
            found = [set(header) & set(map(field_key, names)) for names in columns]
            wanted = set().union(*found)
            if len(header) > 1 and all(found) and len(wanted) >= len(columns):
                if twice := [name for name in wanted if header.count(name) > 1]:
                    raise line.error(f"The column {min(twice)!r} is there twice. Rename one.")
                return _rows(line, header, separator, chain(top[at + 1 :], lines)), iter(())
    return None, chain(top, lines)


def _rows(heading: Line, header: list[str], separator: str, lines: Iterator[Line]) -> Iterator[Record]:
    width = max(at for at, name in enumerate(header, 1) if name)
    reader = csv.reader(
        (line.text for line in lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    while True:
        line = Line(heading.path, heading.number + reader.line_num + 1)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise line.error(
                f"This row's quotes do not pair up ({error}). Put a cell in quotes, and double those in it."
            ) from None
        if not any(cells) or all(field_key(cell) == name for cell, name in zip(cells, header, strict=False)):
            continue  # the header comes again where files were joined
        if len(cells) < width or any(cells[width:]):
            raise line.error(
                f"The header has {width} columns, and this row has {len(cells)}. "
                f"Separate cells by {separator!r}, and put quotes around one that holds it."
            )
        yield Record(line, dict(zip(header[:width], cells, strict=False)))


def is_json(first: Line) -> bool:
    return first.text.lstrip().startswith(("{", "["))


def json_records(first: Line, lines: Iterator[Line]) -> Iterator[Record]:
    """A record of a list or an object is known by its number or its name, and any other by its line."""
    held = list(lines)
    try:
        content = _parse(first, "".join(line.text for line in held))
    except TextFileError:
        begin_as_records = [line.text.lstrip().startswith("{") for line in held if line.text.strip()]
        if not all(begin_as_records) and not _is_whole(first):
            raise
        return (_record(line, _parse(line, line.text)) for line in held if line.text.strip())
    if isinstance(content, list):
        return (_record(first, value, f"record {number}") for number, value in enumerate(content, 1))
    if isinstance(content, dict) and 2 * sum(isinstance(each, dict) for each in content.values()) >= len(
        content
    ):
        return (_record(first, value, repr(key), key) for key, value in content.items())
    return iter([_record(first, content)])


def _is_whole(line: Line) -> bool:
    with suppress(TextFileError):
        return isinstance(_parse(line, line.text), dict)
    return False


def _parse(first: Line, text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):  # the parser would keep the last, and say nothing
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise first.error(f"{name!r} is there twice. Merge the two, or remove one.")
        return found

    try:
        return json.loads(text.rstrip(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        line = Line(first.path, first.number + error.lineno - 1)
        raise line.error(f"This is not valid JSON ({error.msg}: column {error.colno}).") from None
    except (ValueError, RecursionError) as error:
        raise first.error(f"This JSON cannot be read ({error}).") from None


def _record(line: Line, value: Any, within: str = "", key: str | None = None) -> Record:
    line = Line(line.path, line.number, within=within)
    if not isinstance(value, dict):
        raise line.error(f"A record must be a JSON object, not {value!r:.60}.")
    return Record(line, {field_key(name): item for name, item in value.items()}, key)
