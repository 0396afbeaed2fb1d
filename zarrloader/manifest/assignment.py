"""Applies a manifest's rules, one after another, to find the split of every row. ``draft.py`` calls it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, distinct, spans
from zarrloader.errors import ManifestError
from zarrloader.manifest.ancestry import trace_splits
from zarrloader.manifest.conditions import matching
from zarrloader.manifest.group_draws import draw_groups, restore_groups
from zarrloader.manifest.hashed_keys import outcomes_of_keys
from zarrloader.manifest.labels import Labels, read_classes, read_labels
from zarrloader.manifest.model import ALL, MEMBERS_FILE, MOST_SPLITS, Rule, parse_range
from zarrloader.manifest.ordered_cuts import OrderedCuts, in_time_gap, require_source_order
from zarrloader.manifest.row_draws import RowDraw, integer_ratios
from zarrloader.manifest.strata import read_strata
from zarrloader.manifest.versions import Versions
from zarrloader.order.randomness import derive, permutation
from zarrloader.order.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import listing, plural, suggest

#: Each row has a code. Splits have the codes from 0 up, and these two are for rows that are in no split.
_UNPLACED = -2
_EXCLUDED = -1
_NO_OUTCOME = -1
#: Row numbers are listed this many at a time, which bounds the memory that a rule takes.
_SLAB_ROWS = 1 << 20


class _DrawChoices(NamedTuple):
    """The outcomes that a draw chooses between. Each has a split's name, that split's code, and a weight.

    With folds, each fold is an outcome, so the name train occurs several times.
    """

    names: list[str]
    codes: Array
    weights: list[int]
    seed: str


class _EarlierCounts(NamedTuple):
    """For ``ratios-2``: how many rows each outcome of a draw has from before an append."""

    #: For each split's code, the outcome that its rows count towards, or `_NO_OUTCOME`.
    outcome_of_code: Array
    #: The counts, as a table by class and outcome.
    rows: Array

    def add(self, classes: Array, codes: Array) -> None:
        outcomes = self.outcome_of_code[codes]
        ours = outcomes != _NO_OUTCOME
        np.add.at(self.rows, (classes[ours], outcomes[ours]), 1)


class Assignment:
    """The split of every row while rules are being applied.

    Many methods take ``pool`` and ``start``. The pool is a mask of the rows that the current rule may place, and its
    first entry stands for the row ``start``.
    """

    def __init__(self, store: Store, rows: int, splits: dict[str, RowSet], placed: int) -> None:
        """Begin with existing ``splits``, which cover the first ``placed`` of ``rows`` rows.

        Those in none are excluded.
        """
        self._newest = store
        #: The store with the field values that the current rule goes by. They may have been replaced since.
        self._store = store
        self._codes = np.full(rows, _UNPLACED, np.int16)
        self._codes[:placed] = _EXCLUDED
        self._names = list(splits)
        for code, members in enumerate(splits.values()):
            self._codes[: members.end][members.mask(0, members.end)] = code
        self._erased = store.erased[store.erased < rows]
        self._codes[self._erased] = _EXCLUDED

    def splits(self) -> dict[str, RowSet]:
        found = {name: RowSet.from_mask(self._codes == code) for code, name in enumerate(self._names)}
        return {name: members for name, members in found.items() if members.count}

    def _code(self, name: str | None) -> int:
        if name is None:
            return _EXCLUDED
        if name not in self._names:
            self._names.append(name)
        return self._names.index(name)

    def apply(self, rule: Rule, earlier: Sequence[Rule], strict: bool) -> None:
        """Apply one rule. ``earlier`` has the rules before it.

        ``strict`` is for a rule that a person has just written. It raises if the rule matches no row or leaves a split
        empty, which is acceptable only when a rule is repeated for appended rows.
        """
        assert rule.over is not None
        self._store = self._values_for(rule)
        start, stop = self._bounds(rule.over)
        codes = self._codes[start:stop]
        pool = self._pool(rule, start, stop, strict)
        if rule.kind == "to":
            codes[self._select(pool, rule, start, strict)] = self._code(rule.to)
        elif rule.holdout:
            self._hold_out(rule, pool, start, strict)
        elif rule.by:
            self._by_value(rule.by, pool, start)
        elif rule.ordered and pool.any():
            self._cut(rule, pool, start, strict)
        elif rule.key and pool.any():
            self._by_key(rule, pool, start, strict)
        elif pool.any():
            self._draw(rule, earlier, pool, start, strict)

    def selection(self, rule: Rule) -> Array:
        """The mask of all the rows that a move or an exclusion names."""
        self._store = self._values_for(rule)
        return self._select(self._pool(rule, 0, len(self._codes), strict=False), rule, 0, strict=False)

    def _values_for(self, rule: Rule) -> Store:
        """The store as it was when the rule's ``as_of`` was recorded, or else the newest store."""
        if rule.as_of is None:
            return self._newest
        known = self._newest.place_of(rule.as_of) is not None
        if not known or parse_range(rule.over or "")[1] > self._newest.as_of(rule.as_of).rows:
            raise ManifestError(f"as_of names no data of this repository that has the rows {rule.over}. Remove it.")
        return self._newest.as_of(rule.as_of)

    def _pool(self, rule: Rule, start: int, stop: int, strict: bool) -> Array:
        codes = self._codes[start:stop]
        if not rule.divided_splits:
            # Only a rule that names rows brings back an excluded one, and none brings back an erased one.
            pool = np.ones(len(codes), bool) if rule.kind == "to" else codes != _EXCLUDED
            pool[self._erased[(start <= self._erased) & (self._erased < stop)] - start] = False
            return pool
        if rule.divided_splits == [ALL] and ALL not in self._names:
            return codes >= 0
        pool = np.zeros(len(codes), bool)
        for name in rule.divided_splits:
            own = codes == (self._code(name) if name in self._names else len(self._names))
            if strict and not own.any():
                raise ManifestError(f"There is no split {name!r}. {suggest(name, self.splits())}")
            pool |= own
        return pool

    def _hold_out(self, rule: Rule, pool: Array, start: int, strict: bool) -> None:
        codes = self._codes[start : start + len(pool)]
        codes[pool] = self._code("train")
        pool_size = np.count_nonzero(pool)
        held_out = self._select(pool, rule, start, strict)
        codes[held_out] = self._code("test")
        if strict and np.count_nonzero(held_out) == pool_size:
            raise ManifestError(f"{listing(rule.conditions)} matches every row, so train would be empty.")

    def _bounds(self, text: str) -> tuple[int, int]:
        start, stop = parse_range(text)
        if stop > len(self._codes):
            raise ManifestError(f"The rows {text} are out of range: the last row is {len(self._codes) - 1}.")
        return start, stop

    def _select(self, pool: Array, rule: Rule, start: int, strict: bool) -> Array:
        """Narrow the pool, in place, to the rows that the rule names."""
        where, rows = rule.conditions, rule.rows
        if where:
            pool &= matching(self._store, where, start, start + len(pool), strict, bool(rule.periods))
        if rows:
            pool &= self._named(rows).mask(start, start + len(pool))
        if strict and not pool.any():
            raise ManifestError(
                f"{' and '.join(where or rows or ['The rule'])} matches no rows, so nothing was changed. "
                "See the fields with `zarrloader info`."
            )
        return pool

    def _named(self, rows: list[str]) -> RowSet:
        files = [item for item in rows if re.match(MEMBERS_FILE, item)]
        in_ranges = RowSet.from_ranges(self._bounds(item) for item in rows if item not in files)
        versions = Versions.of(self._store)
        return RowSet.union([in_ranges, *map(versions.rows_in, files)])

    def _by_value(self, name: str, pool: Array, start: int) -> None:
        """Make one split for each value of a field."""
        labels = read_labels(self._store, name)
        present = np.flatnonzero(_class_sizes(labels, pool, start))
        if len(present) > MOST_SPLITS:
            raise ManifestError(
                f"{name} has {len(present):,} values, and a manifest holds at most {MOST_SPLITS:,} splits. "
                f"To keep its values together, use --ratios with --group {name}."
            )
        targets = np.zeros(len(labels), np.int16)
        targets[present] = [self._code(self._split_for(labels.name(code))) for code in present]
        for rows in _pool_rows(pool, start):
            self._codes[rows] = targets[labels.codes[rows]]

    def _split_for(self, value: str) -> str:
        # Booleans become numbers when an append brings their first missing value.
        as_boolean = {"0": "False", "1": "True"}.get(value, value)
        return as_boolean if as_boolean in self._names else value or "(empty)"

    def _cut(self, rule: Rule, pool: Array, start: int, strict: bool) -> None:
        """Apply an ordered rule, which gives each split a range of consecutive rows of each series."""
        assert rule.ordered
        if strict:
            require_source_order(self._store, start, start + len(pool))
        series = read_classes(self._store, rule.group)
        sizes = _class_sizes(series, pool, start)
        continued = np.zeros(len(series), bool)
        if rule.algorithm == "ordered-2":
            continued = _class_sizes(series, self._codes[:start] >= 0, 0) > 0
        ratios = _ratios_of_stretches(rule)
        stretches = OrderedCuts(sizes, ratios, continued)
        # What follows a fold is in no split, and neither is a gap. A later draw may still take those rows.
        codes = np.array([*map(self._code, rule.ordered), _UNPLACED], np.int16)
        last = len(rule.ordered) - 1
        placed = []
        for rows in _pool_rows(pool, start):
            numbers, rows_to_end = stretches.place(series.codes[rows])
            self._codes[rows] = codes[numbers]
            if isinstance(rule.gap, int):
                self._codes[rows[(numbers < last) & (rows_to_end <= rule.gap)]] = _UNPLACED
            elif rule.gap:
                placed.append(numbers.astype(np.int16))
        if isinstance(rule.gap, str):
            rows, numbers = np.flatnonzero(pool) + start, np.concatenate(placed)
            times = self._store.dense(self._store.field(rule.time or ""), rows)
            self._codes[rows[(numbers < last) & in_time_gap(rule.gap, series.codes[rows], numbers, times)]] = _UNPLACED
        if strict and not continued.any():
            available = plural(sizes.max(), "row")
            available += f" in the longest {'/'.join(rule.group_fields)}" if rule.group else ""
            available += f", less a gap of {rule.gap}," if rule.gap else ""
            self._require_rows_in_each(rule.ordered, pool, start, available)

    def _by_key(self, rule: Rule, pool: Array, start: int, strict: bool) -> None:
        """Apply a keyed rule, which places each row by a hash of its key."""
        choices = self._choices_of(rule, start)
        keys = read_labels(self._store, rule.group_fields)
        present = np.flatnonzero(_class_sizes(keys, pool, start))
        homes = np.zeros(len(keys), np.int16)
        homes[present] = choices.codes[outcomes_of_keys(rule, keys.values[present], choices.names, choices.weights)]
        # If an edit has moved all the rows of a key, its appended rows follow them.
        lowest, highest = np.full(len(keys), MOST_SPLITS, np.int16), np.full(len(keys), -1, np.int16)
        for rows in _pool_rows(self._codes[:start] >= 0, 0):
            np.minimum.at(lowest, keys.codes[rows], self._codes[rows])
            np.maximum.at(highest, keys.codes[rows], self._codes[rows])
        homes = np.where(lowest == highest, lowest, homes)
        for rows in _pool_rows(pool, start):
            self._codes[rows] = homes[keys.codes[rows]]
        if strict:
            self._require_rows_in_each(choices.names, pool, start, plural(len(present), "key"))

    def _draw(self, rule: Rule, earlier: Sequence[Rule], pool: Array, start: int, strict: bool) -> None:
        """Apply a rule with ratios or folds that draws rows, groups or blocks at random."""
        choices = self._choices_of(rule, start)
        labels = read_strata(self._store, rule, np.concatenate([self._codes[:start] >= 0, pool]))
        sizes = _class_sizes(labels, pool, start)
        # Some combinations of several fields are always rare, and a split may lack those.
        if strict and isinstance(rule.stratify, str) and not rule.quantiles:
            _require_large_classes(rule.stratify, labels, sizes, len(choices.names))
        restores = rule.algorithm == "ratios-2" and rule.ratios is not None and start > 0
        placed = self._count_earlier_rows(rule, earlier, start, labels, choices) if restores else None
        if rule.group or rule.unit == "block":
            units = self._draw_groups(rule, pool, start, labels, choices, placed)
        else:
            draw = RowDraw(sizes, choices.weights, choices.seed, None if placed is None else placed.rows)
            for rows in _pool_rows(pool, start):
                self._codes[rows] = choices.codes[draw(labels.codes[rows])]
            units = int(sizes.sum())
        if strict:
            available = plural(units, "group" if rule.group else rule.unit or "row")
            if units < (rule.folds or len(set(choices.names))) and "group" in (rule.inherited or ()):
                raise ManifestError(
                    f"This split keeps each {listing(rule.group_fields)} whole, and {available} cannot fill its parts. "
                    "Use fewer, cut by time with ordered=True (--ordered), or draw rows with group=False (--no-group)."
                )
            if rule.folds and units < rule.folds:
                raise ManifestError(f"There are only {available} for {rule.folds} folds. Use fewer folds.")
            self._require_rows_in_each(choices.names, pool, start, available)

    def _choices_of(self, rule: Rule, start: int) -> _DrawChoices:
        # Splits are listed in the order in which they get their codes.
        for name in rule.ratios or ["train"]:
            self._code(name)
        if rule.ratios:
            # Sorted, so that a tool that reorders JSON keys cannot change the draw.
            names = sorted(rule.ratios)
            weights = integer_ratios([rule.ratios[name] for name in names])
        else:
            held_out = rule.held_out or "test"
            names = [held_out if fold == rule.fold else "train" for fold in range(rule.folds or 0)]
            weights = [1] * len(names)
        seed = derive("ratios-1", rule.seed or 0, start, rule.within or "")
        if rule.folds and rule.algorithm == "ratios-2" and start > 0:
            # Each fold's manifest is extended without knowing the others. A shared random order of the folds keeps
            # small appends from always going to the first one.
            names = [names[fold] for fold in permutation(derive(seed, "folds"), rule.folds)]
        return _DrawChoices(names, np.array([self._code(name) for name in names], np.int16), weights, seed)

    def _count_earlier_rows(
        self, rule: Rule, earlier: Sequence[Rule], start: int, labels: Labels, choices: _DrawChoices
    ) -> _EarlierCounts:
        ancestry = trace_splits(self._store, rule, earlier)
        outcome_of_code = np.full(len(self._names), _NO_OUTCOME)
        for code, name in enumerate(self._names):
            if ancestry and name in ancestry.origins:
                outcome_of_code[code] = choices.names.index(ancestry.origins[name])
        placed = _EarlierCounts(outcome_of_code, np.zeros((len(labels), len(choices.names)), np.int64))

        counted = self._codes[:start] >= 0
        for move in ancestry.moves if ancestry else ():
            counted &= ~self._select(counted.copy(), move, 0, strict=False)
        for rows in _pool_rows(counted, 0):
            placed.add(labels.codes[rows], self._codes[rows])
        return placed

    def _require_rows_in_each(self, names: list[str], pool: Array, start: int, available: str) -> None:
        drawn = self._codes[start : start + len(pool)]
        for name in dict.fromkeys(names):
            if not (pool & (drawn == self._code(name))).any():
                raise ManifestError(
                    f"The split {name!r} would be empty: there are only {available} to divide. "
                    "Give it a larger ratio, or use fewer splits."
                )

    def _draw_groups(
        self,
        rule: Rule,
        pool: Array,
        start: int,
        labels: Labels,
        choices: _DrawChoices,
        placed: _EarlierCounts | None,
    ) -> int:
        """Place whole groups, or whole chunks if the rule names none. Return how many there were to place."""
        grouping = read_labels(self._store, rule.group) if rule.group else None
        chunk_rows = self._store.catalogue.chunk_rows

        def group_of(rows: Array) -> Array:
            return rows // chunk_rows if grouping is None else grouping.codes[rows].astype(np.int64)

        group_count = len(self._codes) // chunk_rows + 1 if grouping is None else len(grouping)
        homes = np.full(group_count, _UNPLACED, np.int16)
        # Appended rows join the split where their group already is.
        for rows in _pool_rows(self._codes[:start] >= 0, 0):
            homes[group_of(rows)] = self._codes[rows]

        # A cell is the rows of one group in one class.
        counted = []
        for rows in _pool_rows(pool, start):
            their_homes = homes[group_of(rows)]
            is_homeless = their_homes == _UNPLACED
            homeless = rows[is_homeless]
            counted.append(np.unique(group_of(homeless) * len(labels) + labels.codes[homeless], return_counts=True))
            if placed is not None:
                placed.add(labels.codes[rows[~is_homeless]], their_homes[~is_homeless])
        cells, counts = _add_counts(counted)
        groups, classes = np.divmod(cells, len(labels))

        free = distinct(groups)
        if len(free):
            group_numbers = np.searchsorted(free, groups)
            if placed is None:
                class_numbers = np.searchsorted(distinct(classes), classes)
                outcomes = draw_groups(group_numbers, class_numbers, counts, choices.weights, choices.seed)
            else:
                outcomes = restore_groups(group_numbers, classes, counts, placed.rows, choices.weights, choices.seed)
            homes[free] = choices.codes[outcomes]
        for rows in _pool_rows(pool, start):
            self._codes[rows] = homes[group_of(rows)]
        return len(free)


def _ratios_of_stretches(rule: Rule) -> list[float]:
    """Ordered folds cut one part more than there are folds, since the first part is only ever trained on."""
    if rule.ratios:
        return [rule.ratios[name] for name in rule.made_splits]
    assert rule.folds and rule.fold is not None
    return [parts for parts in (rule.fold + 1, 1, rule.folds - rule.fold - 1) if parts]


def _require_large_classes(field: str, labels: Labels, sizes: Array, splits: int) -> None:
    small = np.flatnonzero((sizes > 0) & (sizes < splits))
    if len(small):
        found = listing((f"{labels.name(code)!r} ({plural(sizes[code], 'row')})" for code in small), 5)
        raise ManifestError(
            f"Cannot stratify by {field}: {splits} splits need {splits} rows of each class, "
            f"and these are too small: {found}. Exclude them first, or leave out --stratify."
        )


def _add_counts(counted: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Merge several results of ``np.unique(..., return_counts=True)`` into one."""
    values, places = np.unique(np.concatenate([values for values, _ in counted]), return_inverse=True)
    totals = np.zeros(len(values), np.int64)
    np.add.at(totals, places, np.concatenate([counts for _, counts in counted]))
    return values, totals


def _pool_rows(pool: Array, start: int) -> Iterator[Array]:
    for low, high in spans(0, len(pool), _SLAB_ROWS):
        if len(rows := np.flatnonzero(pool[low:high])):
            yield rows + (start + low)


def _class_sizes(labels: Labels, pool: Array, start: int) -> Array:
    sizes = np.zeros(len(labels), np.int64)
    for rows in _pool_rows(pool, start):
        sizes += np.bincount(labels.codes[rows], minlength=len(labels))
    return sizes
