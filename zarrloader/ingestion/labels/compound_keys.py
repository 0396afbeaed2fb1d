"""Keys of several columns, such as file and barcode, and keys that several samples share, such as a patient."""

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
#: Each combination of this many pairings may be tried, at a pass over the samples.
_MOST_COLUMN_MATCHES = 12


class _ColumnMatch(NamedTuple):
    """A column that holds values of a facet."""

    column: int
    component: KeyComponent
    #: Whether the column is called what the field is.
    by_name: bool
    #: Of the facet's values, the share that the column holds.
    share: float


class _CompoundMatcher(Matcher):
    """Its items are the combinations of the facets' values that occur."""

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
    keyed: KeyedTable
    #: How many of its columns are called what their fields are.
    by_name: int
    #: For each file or sample, its line's place in the grid; None unless each has exactly one.
    places: tuple[int, ...] | None

    @property
    def is_near(self) -> bool:
        keyed = self.keyed
        is_a_part = self.by_name == len(keyed.key_columns) and 0 < keyed.matched == len(keyed.named)
        return is_a_part or 2 * keyed.matched >= len(keyed.matcher.items)


def compound_key(table: LabelTable, components: Sequence[KeyComponent], noun: str) -> KeyedTable | None:
    """The fewest columns that give each file or sample one line, or else those that come nearest."""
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
    # It is the key of a part of a table, or joining by it will name the lines that are missing or repeated.
    return max(near, key=lambda keyed: keyed.matched / len(keyed.matcher.items), default=None)


def _column_matches(grid: CellGrid, components: Sequence[KeyComponent]) -> list[_ColumnMatch]:
    """The likeliest first."""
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
    named = {match for match in matches if match.by_name}
    for chosen in combinations(matches, size):
        if len({each.column for each in chosen}) < size or len({each.component for each in chosen}) < size:
            continue
        # Numbers from 0 up are in any table. So samples share a line only where its header says by which fields.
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
            # A column of classes names class folders too, but again and again, and 1 only seems to name 001.Auk.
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
