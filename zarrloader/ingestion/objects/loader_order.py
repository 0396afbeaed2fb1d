"""Catches a common mistake with ``add_fields``: values that are in a shuffled loader's order, and name no rows.

Such values would be stored by position, and so in the wrong rows. Loaders record their recent passes, and this module
checks three things against those: whether a loader yields while the data is being read, whether the data is cut into a
loader's batches, and whether the values themselves depend on the rows in a loader's order.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.ingestion.objects import dependence
from zarrloader.loader.sampler import PassRows, recent_passes
from zarrloader.store.schema import PROVENANCE, ROW
from zarrloader.store.store import Store
from zarrloader.writing.stream import Slab

#: The check of values looks at this many of the first entries, at this many loaders, and at this many fields.
_ENTRIES, _MOST_LOADERS, _MOST_FIELDS = 1024, 4, 8
_MOST_READ_BYTES = 64 << 20


class LoaderOrderCheck:
    """Create this before the data is first touched, so that it can tell which loaders yield batches from then on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._yielded_before = {each: each.yielded for each in recent_passes(store.storage.url)}
        self._harmless: set[PassRows] = set()
        self._numbers: list[Array] = []
        self._points: dict[str, list[Array]] = {}

    def yields_every_row(self) -> bool:
        """Whether a loader has yielded since this was created. Raises unless it gives all rows in the store's order."""
        for each in recent_passes(self._store.storage.url):
            if each.yielded > self._yielded_before.get(each, 0) and each not in self._harmless:
                if not self._is_in_store_order(each):
                    raise self._refusal("The data comes from", each)
                self._harmless.add(each)
        return bool(self._harmless)

    def require_order(self, numbers: Array) -> None:
        """Raise unless the loaders that have yielded since then gave these rows, either one alone or all in turn."""
        orders, passes = [], []
        for each in reversed(recent_passes(self._store.storage.url)):
            if each.yielded > (before := self._yielded_before.get(each, 0)):
                skipped = each.steps.edge(before) - each.steps.edge(0)
                orders.append(_first_rows(each, skipped + len(numbers))[skipped:])
                passes.append(each)
        if passes and not any(
            np.array_equal(one[: len(numbers)], numbers) for one in (*orders, np.concatenate(orders))
        ):
            raise self._refusal("The argument rows has another order than the data, which comes from", passes[-1])

    def _is_in_store_order(self, recent: PassRows) -> bool:
        if recent.order.shuffle or recent.order.names:
            return False
        rows = np.concatenate(list(recent.rows()))
        return np.array_equal(rows, np.delete(np.arange(self._store.rows), self._store.erased))

    def check_batch_count(self, count: int, first_batch_rows: int) -> None:
        """Raise if batches that were collected before the call seem to come from a loader with another order.

        The suspect is the latest pass that had as many batches, and a first batch of the same size.
        """
        for each in self._yielded_before if count > 1 and not self._harmless else ():
            if each.yielded == count and each.steps.edge(1) - each.steps.edge(0) == first_batch_rows:
                if not self._is_in_store_order(each) and not self._go_with_their_rows():
                    raise self._refusal("The data is cut into the batches of", each)
                return

    def _go_with_their_rows(self) -> bool:
        """Whether the values depend on the rows that they are going to.

        If so, the batch count was a coincidence, as when a script cuts its own arrays into batches of the size that it
        trained with.
        """
        return (
            bool(self._numbers) and self._dependent_field(np.concatenate(self._numbers), None, self._kept()) is not None
        )

    def _kept(self) -> dict[str, Array]:
        return {name: np.concatenate(parts) for name, parts in self._points.items()}

    def keep(self, numbers: Array, slab: Slab) -> None:
        """Keep the first few entries for ``check_values``."""
        wanted = _ENTRIES - sum(map(len, self._numbers))
        if wanted > 0 and self._yielded_before:
            self._numbers.append(numbers[:wanted].copy())
            for name in list(slab)[:_MOST_FIELDS]:
                self._points.setdefault(name, []).append(dependence.as_points(slab[name][:wanted]))

    def check_values(self) -> None:
        """Raise if values that were joined before the call seem to have been computed in a loader's order.

        Only the values can show that. From outside, a script that trains on a shuffled loader and then adds values in
        the store's order looks just the same. But predictions depend on the rows that they were made from, and on any
        other rows only by chance.
        """
        if not self._numbers:
            return
        numbers, given = np.concatenate(self._numbers), self._kept()
        for recent in self._latest_of_each_loader():
            theirs = _first_rows(recent, len(numbers))
            entries = np.flatnonzero((theirs != numbers[: len(theirs)]) & (theirs < self._store.rows))
            if name := self._dependent_field(
                theirs[entries], numbers[entries], {n: p[entries] for n, p in given.items()}
            ):
                raise self._refusal(f"The values of {name} go with the rows in the order of", recent)

    def _latest_of_each_loader(self) -> list[PassRows]:
        latest: dict[int, PassRows] = {}
        for each in self._yielded_before:
            if each.yielded == each.steps.count and not each.order.names:
                latest.setdefault(id(each.order), each)
        return list(latest.values())[:_MOST_LOADERS]

    def _dependent_field(self, theirs: Array, ours: Array | None, given: dict[str, Array]) -> str | None:
        """The name of a given field whose values depend on the stored rows ``theirs``, and not on the rows ``ours``."""
        store = self._store
        for field in [field for field in store.fields.values() if field.name not in PROVENANCE][:_MOST_FIELDS]:
            count = min(len(theirs), int(_MOST_READ_BYTES / store.row_bytes(field)))
            if count <= dependence.BEYOND_CHANCE:
                continue

            def distances_of(rows: Array) -> Array:
                return dependence.distances(dependence.as_points(store.take(field, rows[:count])))  # noqa: B023

            stored = distances_of(theirs)
            for name, points in given.items():
                values = dependence.distances(points[:count])
                strength = dependence.strength(values, stored)
                if strength <= dependence.BEYOND_CHANCE:
                    continue
                # Values that merely drift along a sorted store depend just as much on the neighbouring rows, and prove
                # nothing.
                rivals = [np.roll(stored, (1, 1), (0, 1)), *([] if ours is None else [distances_of(ours)])]
                if strength > dependence.BEYOND_CHANCE + 2 * max(dependence.strength(values, each) for each in rivals):
                    return name
        return None

    def _refusal(self, finding: str, recent: PassRows) -> UsageError:
        kind = "a shuffled loader" if recent.order.shuffle else "a loader"
        return UsageError(
            f"{finding} {kind} of {recent.order.title}, so it would land on other rows. Make the loader with "
            f'return_rows=True, and give each batch\'s "{ROW}" with its values. If the entries are for all rows and '
            "in the store's order, pass rows=slice(None)."
        )


def _first_rows(recent: PassRows, count: int) -> Array:
    parts: Iterator[Array] = recent.rows()
    rows = np.zeros(0, np.int64)
    while len(rows) < count and (part := next(parts, None)) is not None:
        rows = np.concatenate([rows, part[: count - len(rows)]])
    return rows
