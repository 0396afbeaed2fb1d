"""A table's cells for each file or sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.header import column_names
from zarrloader.ingestion.labels.matching import Matcher
from zarrloader.ingestion.labels.table import KeyedTable, Line
from zarrloader.text import listing, plural

_NO_LINE = Line(0, [])


@dataclass(frozen=True)
class JoinedLabels:
    origin: str
    #: The field whose values the table names, so that there is a cell for each row; None for a cell for each file.
    key_field: str | None
    columns: Mapping[str, list[str]]
    notices: tuple[str, ...]


def join_labels(table: KeyedTable, matcher: Matcher, key_field: str | None) -> JoinedLabels:
    items, noun = matcher.items, matcher.noun
    found = _match_lines(table, matcher)
    names = column_names(table, list(found.values()))
    lines = [found.get(number, _NO_LINE) for number in range(len(items))]
    if missing := [item for item, line in zip(items, lines) if not any(map(line.cell, names))]:
        raise SourceError(
            f"{table.origin} has no label for {plural(len(missing), noun)}: {listing(missing, 5)}. "
            f"Add the missing rows, or leave those {noun}s out."
        )
    columns = {name: [line.cell(column) for line in lines] for column, name in names.items()}
    notices = []
    for name, cells in columns.items():
        if empty := [item for item, cell in zip(items, cells) if not cell]:
            notices.append(f"{table.origin} has no {name} for {listing(empty, 3)}; that is kept as missing.")
    return JoinedLabels(table.origin, key_field, columns, tuple(notices))


def _match_lines(table: KeyedTable, matcher: Matcher) -> dict[int, Line]:
    """The line of each item that the table names."""
    found: dict[int, Line] = {}
    for line in table.lines:
        key = line.cell(table.key_column)
        numbers = list(dict.fromkeys(matcher.match(key))) if key else []
        if len(numbers) > 1:
            named = listing((matcher.items[number] for number in numbers), 3)
            raise SourceError(
                f"{table.origin}, line {line.number}: {key!r} names several {matcher.noun}s: {named}. "
                "Make the names unique, for files by adding their folders."
            )
        if numbers and (earlier := found.setdefault(numbers[0], line)) is not line:
            raise SourceError(
                f"{table.origin}: {key!r} is repeated, on lines {earlier.number} and {line.number}. Remove one."
            )
    return found
