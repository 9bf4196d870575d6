"""Records from JSON: one on each line, a list of them, or an object of them by name."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rvit_deploy.evaluation.lines import Line, TextFileError
from rvit_deploy.evaluation.records import Record, field_key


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
