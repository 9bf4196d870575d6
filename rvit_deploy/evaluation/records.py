"""Reads text files as records: rows of a table or JSON objects, whose fields pydantic checks when taken."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile, product
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError

from rvit_deploy.errors import RvitError
from rvit_deploy.options import FilePath
from rvit_deploy.utils import logger

Value = TypeVar("Value")

SEPARATORS = "\t;|,"
TITLE_LINES = 10  # a spreadsheet may have a title above its header
# The names that a field goes by, most likely first.
VIDEO = ("video", "vid", "video_id", "video_name", "youtube_id", "file", "file_name", "video_path", "path")
# A byte that did not decode, or the mark of a binary file.
_NOT_TEXT = re.compile("[\udc80-\udcff\0]")
# What a spreadsheet makes of a long number, or of a YouTube id that begins with a dash.
_MANGLED_NAME = re.compile(r"\d(\.\d+)?E\+\d+|\d+\.0|\d{1,3}([,\s]\d{3}){2,}|#[A-Z/0]+[?!]")


class TextFileError(RvitError):
    """A file of annotations, predictions, captions or labels that cannot be read."""


@dataclass(frozen=True, slots=True)
class Line:
    path: FilePath
    number: int
    text: str = ""  # with its line end
    within: str = ""  # which record, in a file that is one JSON value

    @property
    def where(self) -> str:
        return self.within or f"line {self.number}"

    def __str__(self) -> str:
        return f"{self.path}, {self.where}"

    def error(self, cause: str) -> TextFileError:
        return TextFileError(f"{self}: {cause}")


def warn_of(lines: Sequence[Line], cause: str) -> None:
    """One warning for all the lines that share a fault, if there are any."""
    if lines:
        logger.warning("%s: %s Records like it: %d.", lines[0], cause, len(lines))


def tidy(text: str) -> str:
    """Normalise text to NFC, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


@lru_cache(maxsize=1024)
def field_key(name: str) -> str:
    """`Video ID`, `video_id` and `videoid` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text.strip()


def _identifier(value: Any) -> Any:
    """JSON may hold one as a number."""
    if isinstance(value, str) and _MANGLED_NAME.fullmatch(value.strip()):
        raise ValueError("a spreadsheet has changed this name. Keep that column as text")
    return str(int(value)) if type(value) in (int, float) and value % 1 == 0 else value


Text = Annotated[str, AfterValidator(_filled), AfterValidator(tidy)]
TEXT = TypeAdapter[str](Text)
NAME = TypeAdapter[str](Annotated[str, BeforeValidator(_identifier), AfterValidator(_filled)])


@dataclass(frozen=True, slots=True)
class Record:
    line: Line
    fields: dict[str, Any]  # by field_key
    key: str | None = None  # its name, in a file that is one JSON object of records

    def find(self, *names: str) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if field_key(name) in self.fields), None)

    def take(self, kind: TypeAdapter[Value], *names: str) -> Value:
        if (name := self.find(*names)) is None:
            raise self.line.error(f"The field {names[0]!r} is missing.")
        try:
            return kind.validate_python(self.fields[field_key(name)])
        except ValidationError as error:
            fault = error.errors()[0]
            raise self.line.error(f"{name} cannot hold {fault['input']!r:.60}. {fault['msg']}.") from None


def read_lines(path: FilePath) -> list[Line]:
    """The lines from the first that is not blank, which tells the format."""
    try:
        with Path(path).open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])  # UTF-8, 16 or 32, by the byte-order mark
            texts = io.TextIOWrapper(file, encoding, errors="surrogateescape").readlines()
    except (OSError, UnicodeError) as error:
        raise TextFileError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    # Files that were joined end to end have a byte-order mark at each joint.
    lines = [Line(path, number, text.removeprefix("\ufeff")) for number, text in enumerate(texts, 1)]
    for line in lines:
        if bad := _NOT_TEXT.search(line.text):
            raise line.error(f"The byte {ord(bad[0]) & 0xFF:#04x} is not UTF-8 text. Save the file as UTF-8.")
    if lines := list(dropwhile(lambda line: not line.text.strip(), lines)):
        return lines
    raise TextFileError(f"{path} is empty.")


def read_records(lines: list[Line], *columns: Sequence[str]) -> Iterator[Record] | None:
    """JSON's objects, or the rows under a header with a name from each of `columns`. None if neither."""
    if is_json(lines[0]):
        return json_records(lines)
    for (at, line), separator in product(enumerate(lines[:TITLE_LINES]), SEPARATORS):
        header = [field_key(cell) for cell in split_cells(line, separator)]
        found = [set(header) & set(map(field_key, names)) for names in columns]
        if len(header) > 1 and all(found) and len(wanted := set().union(*found)) >= len(columns):
            if twice := [name for name in wanted if header.count(name) > 1]:
                raise line.error(f"The column {min(twice)!r} is there twice. Rename one.")
            return _rows(lines[at + 1 :], header, separator)
    return None


def split_cells(line: Line, separator: str) -> list[str]:
    return next(csv.reader([line.text[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))


def _rows(lines: list[Line], header: list[str], separator: str) -> Iterator[Record]:
    width = max(at for at, name in enumerate(header, 1) if name)
    texts = (line.text for line in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    while reader.line_num < len(lines):
        line = lines[reader.line_num]
        try:
            cells = [cell.strip() for cell in next(reader)]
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


def is_json(line: Line) -> bool:
    return line.text.lstrip().startswith(("{", "["))


def parse_json(lines: list[Line]) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):  # the parser would keep the last, and say nothing
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise lines[0].error(f"{name!r} is there twice. Merge the two, or remove one.")
        return found

    try:
        return json.loads("".join(line.text for line in lines).rstrip(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        line = lines[getattr(error, "lineno", 1) - 1]
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise line.error(f"This is not valid JSON ({cause}).") from None


def json_records(lines: list[Line]) -> Iterator[Record]:
    """A record of a list or an object is known by its number or its name, and any other by its line."""
    try:
        content = parse_json(lines)
    except TextFileError:
        filled = [line for line in lines if line.text.strip()]
        if not all(line.text.lstrip().startswith("{") for line in filled[:2]):
            raise
        return (_record(line, parse_json([line])) for line in filled)
    if isinstance(content, list):
        return (_record(lines[0], value, f"record {number}") for number, value in enumerate(content, 1))
    if isinstance(content, dict) and 2 * sum(type(each) is dict for each in content.values()) >= len(content):
        return (_record(lines[0], value, repr(key), key) for key, value in content.items())
    return iter([_record(lines[0], content)])


def _record(line: Line, value: Any, within: str = "", key: str | None = None) -> Record:
    line = Line(line.path, line.number, within=within)
    if not isinstance(value, dict):
        raise line.error(f"A record must be a JSON object, not {value!r:.60}.")
    return Record(line, {field_key(name): item for name, item in value.items()}, key)
