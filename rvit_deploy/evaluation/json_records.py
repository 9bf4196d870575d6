"""Records from JSON: one on each line, a list of them, or an object of them by name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rvit_deploy.evaluation.lines import Line
from rvit_deploy.evaluation.records import Record, field_key

_CONTAINER = re.compile(r'\s*(\[|\{\s*"(\\.|[^"\\])*"\s*:\s*\{)')
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def is_json(first: Line) -> bool:
    return first.text.lstrip().startswith(("{", "["))


def json_records(first: Line, lines: Iterator[Line]) -> Iterator[Record]:
    if not _is_whole_record(first.text):
        held = list(lines)
        text = "".join(line.text for line in held)
        if _CONTAINER.match(text):
            yield from _contained(first, text)
            return
        lines = iter(held)
    for line in lines:
        if line.text.strip():
            yield _record(line, _parse(line, line.text.rstrip()))


def _is_whole_record(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and not (_CONTAINER.match(text) and _holds_records(value))


def _holds_records(value: dict[str, Any]) -> bool:
    return 2 * sum(isinstance(item, dict) for item in value.values()) >= len(value)


def _parse(first: Line, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = Line(first.path, first.number + error.lineno - 1)
        near = text[max(error.pos - 20, 0) : error.pos + 20].strip()
        raise line.error(f"This is not valid JSON ({error.msg}: column {error.colno}, {near!r}).") from None
    except (ValueError, RecursionError) as error:
        raise first.error(f"This JSON cannot be read ({error}).") from None


def _contained(first: Line, text: str) -> Iterator[Record]:
    container = _parse(first, text.rstrip())
    values = _values_with_lines(first, text)
    if isinstance(container, list):
        yield from (_record(line, value) for line, value in values)
        return
    seen = set()
    for (line, key), (_, value) in zip(values, values, strict=True):
        if key in seen:  # a JSON parser would keep the last, and say nothing
            raise line.error(f"{key!r} is there twice. Merge the two, or remove one.")
        seen.add(key)
        yield _record(line, value, key)


def _values_with_lines(first: Line, text: str) -> Iterator[tuple[Line, Any]]:
    """The items of a valid JSON list, or an object's keys and values in turn."""
    decoder = json.JSONDecoder()
    number, counted, end = first.number, 0, len(text) - len(text.lstrip()) + 1
    while (between := _BETWEEN_VALUES.match(text, end)) and text[start := between.end()] not in "]}":
        number, counted = number + text.count("\n", counted, start), start
        value, end = decoder.raw_decode(text, start)
        yield Line(first.path, number), value


def _record(line: Line, value: Any, key: str | None = None) -> Record:
    if not isinstance(value, dict):
        raise Record(line, {}, key).error(f"A record must be a JSON object, not {value!r:.60}.")
    return Record(Line(line.path, line.number), {field_key(name): item for name, item in value.items()}, key)
