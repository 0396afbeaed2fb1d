"""Apply rules, in order, to an assignment of rows to splits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import Array, distinct, spans
from zarrloader.errors import ManifestError
from zarrloader.manifest.conditions import matching
from zarrloader.manifest.labels import Labels, read_labels
from zarrloader.manifest.model import MOST_SPLITS, Rule, parse_range
from zarrloader.sampling.groups import draw_groups
from zarrloader.sampling.keys import derive
from zarrloader.sampling.quotas import RowDraw, whole_weights
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import listing, plural, suggest

_UNPLACED, _EXCLUDED = -2, -1
_SLAB = 1 << 20


class Assignment:
    """The split of every row while rules are applied."""

    def __init__(self, store: Store, rows: int, splits: dict[str, RowSet], placed: int) -> None:
        """Start from ``splits``, which account for the first ``placed`` of ``rows`` rows."""
        self._store = store
        self._codes = np.full(rows, _UNPLACED, np.int16)
        self._codes[:placed] = _EXCLUDED
        self._names = list(splits)
        for code, members in enumerate(splits.values()):
            self._codes[: members.end][members.mask(0, members.end)] = code

    def splits(self) -> dict[str, RowSet]:
        found = {name: RowSet.from_mask(self._codes == code) for code, name in enumerate(self._names)}
        return {name: members for name, members in found.items() if members.count}

    def _code(self, name: str | None) -> int:
        if name is None:
            return _EXCLUDED
        if name not in self._names:
            self._names.append(name)
        return self._names.index(name)

    def apply(self, rule: Rule, strict: bool) -> None:
        """``strict`` is for a rule that a person has just written: it must have its intended effect."""
        assert rule.over is not None
        start, stop = self._bounds(rule.over)
        codes = self._codes[start:stop]
        if rule.within is not None:
            pool = codes == (self._names.index(rule.within) if rule.within in self._names else len(self._names))
            if strict and not pool.any():
                raise ManifestError(f"There is no split {rule.within!r}. {suggest(rule.within, self.splits())}")
        else:
            # Only a rule that names rows brings back an excluded one.
            pool = np.ones(len(codes), bool) if rule.kind == "to" else codes != _EXCLUDED
        if rule.kind == "to":
            codes[self._select(pool, rule.where, rule.rows, start, strict)] = self._code(rule.to)
        elif rule.holdout:
            codes[pool] = self._code("train")
            size = np.count_nonzero(pool)
            codes[self._select(pool, rule.holdout, None, start, strict)] = self._code("test")
            if strict and np.count_nonzero(pool) == size:
                raise ManifestError(f"{listing(rule.holdout)} matches every row, so train would be empty.")
        elif rule.by:
            self._by_value(rule.by, pool, start)
        elif pool.any():
            self._draw(rule, pool, start, strict)

    def _bounds(self, text: str) -> tuple[int, int]:
        start, stop = parse_range(text)
        if stop > len(self._codes):
            raise ManifestError(f"The rows {text} are out of range: the last row is {len(self._codes) - 1}.")
        return start, stop

    def _select(self, pool: Array, where: list[str] | None, rows: list[str] | None, start: int, strict: bool) -> Array:
        if where:
            pool &= matching(self._store, where, start, start + len(pool), strict)
        if rows:
            pool &= RowSet.from_ranges(map(self._bounds, rows)).mask(start, start + len(pool))
        if strict and not pool.any():
            raise ManifestError(
                f"{' and '.join(where or rows or ['The rule'])} matches no rows, so nothing was changed. "
                "See the fields with `zarrloader info`."
            )
        return pool

    def _by_value(self, name: str, pool: Array, start: int) -> None:
        labels = read_labels(self._store, name)
        present = np.flatnonzero(_sizes(labels, pool, start))
        if len(present) > MOST_SPLITS:
            raise ManifestError(
                f"{name} has {len(present):,} values, and a manifest holds at most {MOST_SPLITS:,} splits. "
                f"To keep its values together, use --ratios with --group {name}."
            )
        targets = np.zeros(len(labels), np.int16)
        targets[present] = [self._code(labels.name(code) or "(empty)") for code in present]
        for rows in _portions(pool, start):
            self._codes[rows] = targets[labels.codes[rows]]

    def _draw(self, rule: Rule, pool: Array, start: int, strict: bool) -> None:
        if rule.ratios:
            for name in rule.ratios:
                self._code(name)
            # Sorted, so that a tool that reorders JSON keys cannot change the draw.
            names = sorted(rule.ratios)
            weights = whole_weights([rule.ratios[name] for name in names])
        else:
            self._code("train")
            names = [(rule.held_out or "test") if i == rule.fold else "train" for i in range(rule.folds or 0)]
            weights = [1] * len(names)
        targets = np.array([self._code(name) for name in names], np.int16)
        seed = derive("ratios-1", rule.seed or 0, start, rule.within or "")
        if rule.stratify:
            labels = read_labels(self._store, rule.stratify)
        else:
            labels = Labels(np.broadcast_to(np.uint8(0), len(self._codes)), np.zeros(1))
        sizes = _sizes(labels, pool, start)
        small = np.flatnonzero((sizes > 0) & (sizes < len(names)))
        if strict and rule.stratify and len(small):
            found = listing((f"{labels.name(c)!r} ({plural(sizes[c], 'row')})" for c in small), 5)
            raise ManifestError(
                f"Cannot stratify by {rule.stratify}: {len(names)} splits need {len(names)} rows of each class, "
                f"and these are too small: {found}. Exclude them first, or leave out --stratify."
            )
        if rule.group or rule.unit == "block":
            units = self._draw_groups(rule, pool, start, labels, weights, seed, targets)
        else:
            draw = RowDraw(sizes, weights, seed)
            for rows in _portions(pool, start):
                self._codes[rows] = targets[draw(labels.codes[rows])]
            units = int(sizes.sum())
        drawn = self._codes[start : start + len(pool)]
        counted = plural(units, "group" if rule.group else rule.unit or "row")
        if strict and rule.folds and units < rule.folds:
            raise ManifestError(f"There are only {counted} for {rule.folds} folds. Use fewer folds.")
        for name in dict.fromkeys(names) if strict else ():
            if not (pool & (drawn == self._code(name))).any():
                raise ManifestError(
                    f"The split {name!r} would be empty: there are only {counted} to divide. "
                    "Give it a larger ratio, or use fewer splits."
                )

    def _draw_groups(
        self, rule: Rule, pool: Array, start: int, labels: Labels, weights: list[int], seed: str, targets: Array
    ) -> int:
        """Return how many groups there were to place."""
        known = read_labels(self._store, rule.group) if rule.group else None
        step = self._store.catalogue.chunk_rows

        def group_of(rows: Array) -> Array:
            return rows // step if known is None else known.codes[rows].astype(np.int64)

        homes = np.full(len(self._codes) // step + 1 if known is None else len(known), _UNPLACED, np.int16)
        # Appended rows join the split where their group already is.
        for rows in _portions(self._codes[:start] >= 0, 0):
            homes[group_of(rows)] = self._codes[rows]
        parts = []
        for rows in _portions(pool, start):
            rows = rows[homes[group_of(rows)] == _UNPLACED]
            parts.append(np.unique(group_of(rows) * len(labels) + labels.codes[rows], return_counts=True))
        cells, inverse = np.unique(np.concatenate([part[0] for part in parts]), return_inverse=True)
        counts = np.zeros(len(cells), np.int64)
        np.add.at(counts, inverse, np.concatenate([part[1] for part in parts]))
        groups, classes = np.divmod(cells, len(labels))
        free = distinct(groups)
        if len(free):
            numbered = np.searchsorted(free, groups), np.searchsorted(distinct(classes), classes)
            homes[free] = targets[draw_groups(*numbered, counts, weights, seed)]
        for rows in _portions(pool, start):
            self._codes[rows] = homes[group_of(rows)]
        return len(free)


def _portions(pool: Array, start: int) -> Iterator[Array]:
    for low, high in spans(0, len(pool), _SLAB):
        if len(rows := np.flatnonzero(pool[low:high])):
            yield rows + (start + low)


def _sizes(labels: Labels, pool: Array, start: int) -> Array:
    sizes = np.zeros(len(labels), np.int64)
    for rows in _portions(pool, start):
        sizes += np.bincount(labels.codes[rows], minlength=len(labels))
    return sizes
