"""A table's cells for each file or sample."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.header import column_names, empty_columns, header_of
from zarrloader.ingestion.labels.matching import AnyExtensionMatcher
from zarrloader.ingestion.labels.table import KeyedTable
from zarrloader.tables.grid import Line
from zarrloader.text import listing, plural


@dataclass(frozen=True)
class JoinedLabels:
    origin: str
    #: The fields whose values the table names, so that there is a cell for each row; None for a cell for each file.
    key_field: str | None
    columns: Mapping[str, list[str]]
    notices: tuple[str, ...]
    #: For each column that has empty cells, what to say unless they mean no tags.
    gaps: Mapping[str, str]
    #: The columns that make no field, because all their cells are empty.
    empty: tuple[str, ...]


def join_labels(table: KeyedTable, key_field: str | None, has_tags: bool, stored: Collection[str]) -> JoinedLabels:
    """``stored`` are the fields of the store that is appended to, whose columns count even where they are empty.

    In an append, and with ``has_tags``, a line may be empty but for its key.
    """
    origin, items, noun = table.grid.origin, table.matcher.items, table.matcher.noun
    found = match_lines(table)
    used = list(found.values())
    header = header_of(table, used)
    names = column_names(table, header, used)
    kept = {name for name in empty_columns(header, used) if name in stored}
    names = dict(sorted((names | {i: name for i, name in enumerate(header) if name in kept}).items()))
    may_be_empty = bool(names) and (has_tags or bool(stored))
    labelled = {item for item, line in found.items() if may_be_empty or any(map(line.cell, names))}
    if missing := [name for item, name in enumerate(items) if item not in labelled]:
        only_empty = len(found) == len(items) and names
        or_tags = " If an empty cell means no tags, pass --dtype COLUMN=multihot." if only_empty else ""
        raise SourceError(
            f"{origin} has no label for {plural(len(missing), noun)}: {listing(missing, 5)}. "
            f"Add the missing rows, or leave those {noun}s out.{or_tags}"
        )
    gaps = {}
    for column, name in names.items():
        if empty := [items[item] for item in range(len(items)) if not found[item].cell(column)]:
            gaps[name] = f"{origin} has no {name} for {listing(empty, 3)}; that is kept as missing."
    lines = [found[item] for item in table.matcher.item_of_each()]
    columns = {name: [line.cell(column) for line in lines] for column, name in names.items()}
    notices = []
    if unused := [name for name in empty_columns(header, used) if name not in kept]:
        notices.append(f"{origin} has no values for these {noun}s in {listing(unused)}, which makes no field.")
    if isinstance(table.matcher, AnyExtensionMatcher):
        notices.append(f"Extensions in {origin} are ignored, so that {table.key(found[0])[0]} names {items[0]}.")
    return JoinedLabels(origin, key_field, columns, tuple(notices), gaps, tuple(unused))


def match_lines(table: KeyedTable) -> dict[int, Line]:
    """The line of each item that the table names."""
    origin, matcher = table.grid.origin, table.matcher
    found: dict[int, Line] = {}
    for line in table.grid.lines:
        key = table.key(line)
        numbers = list(dict.fromkeys(matcher.match(*key))) if all(key) else []
        if len(numbers) > 1:
            named = listing((matcher.items[number] for number in numbers), 3)
            raise SourceError(
                f"{origin}, line {line.place}: {key[0]!r} names several {matcher.noun}s: {named}. "
                "Make the names unique, or add a column with their folders or files."
            )
        if numbers and (earlier := found.setdefault(numbers[0], line)) is not line:
            raise SourceError(
                f"{origin}: {' + '.join(key)!r} is repeated, on lines {earlier.place} and {line.place}. Remove one."
            )
    return found
