"""Splits that break what a rule promised: groups on both sides, and stretches out of order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from zarrloader.manifest.labels import read_classes, read_labels, scalar_slabs
from zarrloader.order.rowset import RowSet
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import listing, plural


def groups_on_both_sides(store: Store, fields: list[str], splits: Mapping[str, RowSet]) -> Iterator[str]:
    labels = read_labels(store, fields)
    present = {split: labels.sizes(members) > 0 for split, members in splits.items()}
    for (a, first), (b, second) in combinations(present.items(), 2):
        if len(leaks := np.flatnonzero(first & second)):
            names = listing(map(labels.name, leaks), 5)
            yield f"{plural(len(leaks), 'group')} of {'/'.join(fields)} leak between {a} and {b}: {names}."


def out_of_order(store: Store, group: list[str], stretches: Mapping[str, RowSet]) -> Iterator[str]:
    """``stretches`` are splits that should follow one another in each series."""
    series = read_classes(store, group)
    for (a, earlier), (b, later) in combinations(stretches.items(), 2):
        last_of_earlier = np.full(len(series), -1)
        for rows in earlier.slabs():
            np.maximum.at(last_of_earlier, series.codes[rows], rows)
        early = np.concatenate([rows[rows < last_of_earlier[series.codes[rows]]] for rows in later.slabs()])
        if len(early):
            same = f" of the same {'/'.join(group)}" if group else ""
            yield (
                f"{plural(len(early), 'row')} of {b} come before a row of {a}{same}: row {early[0]} before row "
                f"{last_of_earlier[series.codes[early[0]]]}, for one. Move them back, or split with --ordered again."
            )


def out_of_time(store: Store, time: Field, group: list[str], stretches: Mapping[str, RowSet]) -> Iterator[str]:
    series = read_classes(store, group)
    limits = np.iinfo(np.int64)
    first, last = ({name: np.full(len(series), end) for name in stretches} for end in (limits.max, limits.min))
    for rows, times in scalar_slabs(store, time):
        for name, members in stretches.items():
            own = members.mask(rows.start, rows.stop) & ~np.isnat(times)
            np.minimum.at(first[name], series.codes[rows][own], times[own].view(np.int64))
            np.maximum.at(last[name], series.codes[rows][own], times[own].view(np.int64))
    for a, b in combinations(stretches, 2):
        for code in np.flatnonzero(first[b] < last[a])[:1]:
            begins, ends = np.array([first[b][code], last[a][code]]).view(time.dtype)
            of_series = f" for the {'/'.join(group)} {series.name(code)}" if group else ""
            yield (
                f"{time.name} begins at {begins} in {b}{of_series}, before it ends at {ends} in {a}. --ordered goes by "
                f"rows, which are not in order of time. Use --group for each series, or --holdout '{time.name}>=DATE'."
            )
