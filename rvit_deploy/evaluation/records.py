"""One row of a table or one JSON object, whose fields are checked as they are taken."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rvit_deploy.evaluation.lines import Line, TextFileError, tidy
from rvit_deploy.grounding import Span

# The names that a field goes by, most likely first.
VIDEO = ("video", "vid", "video_id", "video_name", "youtube_id", "file", "file_name", "video_path", "path")
SENTENCE = ("query", "sentence", "caption", "text", "description")

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
# What a spreadsheet makes of a long number, or of a YouTube id that begins with a dash.
_MANGLED_NAME = re.compile(r"\d(\.\d+)?E\+\d+|\d+\.0|\d{1,3}([,\s]\d{3}){2,}|#[A-Z/0]+[?!]")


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
