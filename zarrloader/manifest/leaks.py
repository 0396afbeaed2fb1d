"""Finds splits that break a rule's promise: a group that is in two splits, or ordered splits that overlap.

Each function yields a sentence for each problem. ``audit.py`` reports those, and ``held_out.py`` refuses to commit
them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from zarrloader.arrays import spans
from zarrloader.manifest.labels import read_classes, read_labels
from zarrloader.order.rowset import RowSet
from zarrloader.store.row_times import StoredTimes
from zarrloader.store.store import Store
from zarrloader.text import listing, plural

_SLAB_ROWS = 1 << 20


def groups_on_both_sides(store: Store, fields: list[str], splits: Mapping[str, RowSet]) -> Iterator[str]:
    labels = read_labels(store, fields)
    present = {split: labels.sizes(members) > 0 for split, members in splits.items()}
    for (a, first), (b, second) in combinations(present.items(), 2):
        if len(leaks := np.flatnonzero(first & second)):
            names = listing(map(labels.name, leaks), 5)
            yield f"{plural(len(leaks), 'group')} of {'/'.join(fields)} leak between {a} and {b}: {names}."


def out_of_order(store: Store, group: list[str], stretches: Mapping[str, RowSet]) -> Iterator[str]:
    """Check by row number that the splits in ``stretches`` follow one another within each series."""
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


def out_of_time(
    store: Store, time: StoredTimes, group: list[str], stretches: Mapping[str, RowSet], has_gap: bool = False
) -> Iterator[str]:
    """Check by time that the splits in ``stretches`` follow one another within each series.

    With ``has_gap``, some rows after each split were left out. That gap separates the splits only if each split's last
    row also has its latest time.
    """
    series = read_classes(store, group)
    limits = np.iinfo(np.int64)
    first, last, final = (
        {name: np.full(len(series), end) for name in stretches} for end in (limits.max, limits.min, limits.min)
    )
    for start, stop in spans(0, store.rows, _SLAB_ROWS):
        times = time.read(start, stop)
        for name, members in stretches.items():
            own = members.mask(start, stop) & ~np.isnat(times)
            codes, ticks = series.codes[start:stop][own], times[own].view(np.int64)
            np.minimum.at(first[name], codes, ticks)
            np.maximum.at(last[name], codes, ticks)
            final[name][codes] = ticks

    def problem(code: int, how: str) -> str:
        of_series = f" for the {'/'.join(group)} {series.name(code)}" if group else ""
        by_time = f"--holdout '{time.name}>=DATE'"
        if time.field is None:
            how, by_time = "The files' times go back", "ingest them as a field, and use --holdout 'FIELD>=DATE'"
        return (
            f"{how}{of_series}. --ordered goes by rows, which are not in order of time. Use --group for each series, "
            f"or {by_time}."
        )

    for a, b in combinations(stretches, 2):
        for code in np.flatnonzero(first[b] < last[a])[:1]:
            begins, ends = np.array([first[b][code], last[a][code]]).view(times.dtype)
            yield problem(code, f"{time.name} begins at {begins} in {b}, before it ends at {ends} in {a}")
    for name in list(stretches)[:-1] if has_gap else ():
        for code in np.flatnonzero(final[name] < last[name])[:1]:
            yield problem(code, f"The gap does not follow the latest {time.name} of {name}")
