"""Turns a text file's bytes into numbered lines, for every reader of annotations, captions and labels."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rvit_deploy.errors import RvitError
from rvit_deploy.options import FilePath

# A byte that did not decode, or the mark of a binary file.
_NOT_TEXT = re.compile("[\udc80-\udcff\0]")
_REMEDY = "Save the file as UTF-8 text."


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
