"""Records from CSV and similar tables. The separator is detected from the expected header."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from rvit_deploy.evaluation.lines import Line
from rvit_deploy.evaluation.records import Record, field_key

SEPARATORS = "\t;|,"
TITLE_LINES = 10  # a spreadsheet may have a title above its header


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
