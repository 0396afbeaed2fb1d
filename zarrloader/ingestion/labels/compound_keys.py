"""Finds keys of several columns, such as file and barcode, and keys that several samples share, such as a patient.

``keys`` turns to this when no single column names each file or sample once. Columns are first matched with the
``KeyComponent`` objects whose values they hold, and then combinations of those matches are tried, the smallest first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.matching import Matcher
from zarrloader.ingestion.labels.samples import KeyComponent
from zarrloader.ingestion.labels.table import KeyedTable, LabelTable
from zarrloader.tables.grid import CellGrid
from zarrloader.text import listing

_MOST_KEY_COLUMNS = 4
#: Only this many matches are combined, because trying a combination takes a pass over the samples.
_MOST_COLUMN_MATCHES = 12


class _ColumnMatch(NamedTuple):
    """A column that holds values of one possible component of a key."""

    column: int
    component: KeyComponent
    #: Whether the column has the name of the component's field.
    by_name: bool
    #: The share of the component's distinct values that occur in the column.
    share: float


class _CompoundMatcher(Matcher):
    """Matches several cells at once. Its items are the combinations of the components' values that occur."""

    def __init__(self, components: Sequence[KeyComponent], noun: str) -> None:
        self._components, self.noun = components, noun
        self._numbers: dict[tuple[int | None, ...], int] = {}
        combined = zip(*(component.codes.tolist() for component in components))
        self._item_of = [self._numbers.setdefault(codes, len(self._numbers)) for codes in combined]
        values = [component.matcher.items for component in components]
        self.items = [" + ".join(str(each[code or 0]) for each, code in zip(values, codes)) for codes in self._numbers]

    @property
    def tells_all_apart(self) -> bool:
        return len(self.items) == len(self._item_of)

    def item_of_each(self) -> Sequence[int]:
        return self._item_of

    def match(self, *key: str) -> list[int]:
        number = self._numbers.get(tuple(map(KeyComponent.code_of, self._components, key)))
        return [] if number is None else [number]


class _KeyAttempt(NamedTuple):
    """The result of trying one combination of columns as the key."""

    keyed: KeyedTable
    #: How many of the columns have the names of their fields.
    by_name: int
    #: For each file or sample, the position of its line in the grid. None unless each has exactly one line.
    places: tuple[int, ...] | None

    @property
    def is_near(self) -> bool:
        """Whether the columns are probably the key of an incomplete table."""
        keyed = self.keyed
        is_a_part = self.by_name == len(keyed.key_columns) and 0 < keyed.matched == len(keyed.named)
        return is_a_part or 2 * keyed.matched >= len(keyed.matcher.items)


def compound_key(table: LabelTable, components: Sequence[KeyComponent], noun: str) -> KeyedTable | None:
    """Find the fewest columns that give each file or sample one line, or else the columns that come nearest to that."""
    for grids in table.grids():
        if keyed := table.one_of(filter(None, (_key_of(grid, components, noun) for grid in grids))):
            return keyed
    return None


def _key_of(grid: CellGrid, components: Sequence[KeyComponent], noun: str) -> KeyedTable | None:
    matches = _column_matches(grid, components)
    near = []
    for size in range(1, _MOST_KEY_COLUMNS + 1):
        attempts = list(_attempts(grid, matches, size, noun))
        if exact := [attempt for attempt in attempts if attempt.places]:
            return _the_one(exact).keyed
        near += [attempt.keyed for attempt in attempts if attempt.is_near]
    # No key is exact. The nearest may be the key of a partial table. If not, the join will name the faulty lines.
    return max(near, key=lambda keyed: keyed.matched / len(keyed.matcher.items), default=None)


def _column_matches(grid: CellGrid, components: Sequence[KeyComponent]) -> list[_ColumnMatch]:
    """Match each column with the components whose values it holds. The likeliest matches come first."""
    found = []
    for column in range(grid.width):
        cells = {line.cell(column) for line in grid.lines}
        titles = grid.titles(column)
        namesakes = [
            component for component in components if component.is_field and component.name.casefold() in titles
        ]
        for candidates, least in ((namesakes, 0), (components, 1 / 2)):
            shares = {
                component: len(component.matcher.named_by(cells)) / len(component.matcher.items)
                for component in candidates
            }
            if fitting := [component for component, share in shares.items() if share and share >= least]:
                found += [
                    _ColumnMatch(column, component, component in namesakes, shares[component]) for component in fitting
                ]
                break
    found.sort(key=lambda each: (each.by_name, each.share, len(each.component.matcher.items)), reverse=True)
    return found[:_MOST_COLUMN_MATCHES]


def _attempts(grid: CellGrid, matches: list[_ColumnMatch], size: int, noun: str) -> Iterator[_KeyAttempt]:
    """Try each combination of ``size`` matches that could be a key."""
    named = {match for match in matches if match.by_name}
    for chosen in combinations(matches, size):
        if len({each.column for each in chosen}) < size or len({each.component for each in chosen}) < size:
            continue
        # Any table has small numbers. So several samples may share a line only if the header names the key's fields.
        may_share = bool(named) and named == {each for each in chosen if each.component.is_field}
        enough_values = math.prod(len(each.component.matcher.items) for each in chosen) >= len(
            chosen[0].component.codes
        )
        is_a_folder = size == 1 and chosen[0].component.is_of_named_folders
        if not (may_share or is_a_folder or (enough_values and size > 1)):
            continue
        in_order = sorted(chosen, key=lambda each: each.column)
        matcher = _CompoundMatcher([each.component for each in in_order], noun)
        if may_share or is_a_folder or matcher.tells_all_apart:
            attempt = _attempt(grid, in_order, matcher)
            # A column of classes matches class folders too, but on many lines each. And 1 matches 001.Auk only by
            # chance.
            keyed = attempt.keyed
            is_chance = is_a_folder and keyed.by_numbers and not all(str(name).isdigit() for name in matcher.items)
            if not is_a_folder or (keyed.matched == len(keyed.named) and not is_chance):
                yield attempt


def _attempt(grid: CellGrid, chosen: list[_ColumnMatch], matcher: _CompoundMatcher) -> _KeyAttempt:
    columns = tuple(match.column for match in chosen)
    found = [(item, place) for place, line in enumerate(grid.lines) for item in matcher.match(*map(line.cell, columns))]
    place_of = dict(found)
    keyed = KeyedTable(grid, columns, matcher, len(place_of), fields=tuple(match.component.name for match in chosen))
    exact = keyed.complete and len(found) == len(place_of)
    places = tuple(place_of[item] for item in matcher.item_of_each()) if exact else None
    return _KeyAttempt(keyed, sum(match.by_name for match in chosen), places)


def _the_one(exact: list[_KeyAttempt]) -> _KeyAttempt:
    """Choose among exact keys by the columns' names. Raise ``SourceError`` if the best ones give different labels."""
    most = max(attempt.by_name for attempt in exact)
    first, *others = [attempt for attempt in exact if attempt.by_name == most]
    for other in others:
        if other.places != first.places:
            ways = [_describe(attempt.keyed) for attempt in (first, other)]
            raise SourceError(
                f"{first.keyed.grid.origin} can be joined in two ways, which give different labels: {ways[0]}; or "
                f"{ways[1]}. Call the key's columns what their fields are called, or name each file by its path."
            )
    return first


def _describe(keyed: KeyedTable) -> str:
    return listing(f"column {column + 1} as {name}" for column, name in zip(keyed.key_columns, keyed.fields))
