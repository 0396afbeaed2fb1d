"""Carries the splits of each source repository's manifest ``default`` over to the rows' new positions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import spans
from zarrloader.ingestion.repositories.stream import StoreRange
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import ALL, Rule, parse_range
from zarrloader.manifest.versions import DEFAULT, Versions
from zarrloader.order.randomness import derive
from zarrloader.order.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import listing

#: The most rows in one ``StoreRange``. A task expands a range into an array of row numbers, which this limits.
_STRETCH_ROWS = 1 << 20


class KeptSplits:
    """Decides the order of the joined rows, and gives the rules that put them in their old splits.

    With ``together``, the rows of each split are consecutive, so that a shuffle can stay within the split. Otherwise
    the stores' rows simply follow one another.
    """

    def __init__(self, stores: Sequence[Store], together: bool, base: Store | None) -> None:
        self._stores, self._together, self._base = stores, together, base
        self._manifests = [CommittedManifest.resolve(store, DEFAULT) for store in stores]
        #: For each store, the rows of each split. The key None has the rows that are in no split.
        self._members = [
            _with_excluded(manifest.all_members(), store) for manifest, store in zip(self._manifests, stores)
        ]
        self._names = sorted(
            dict.fromkeys(name for each in self._members for name in each), key=lambda name: name is None
        )
        self.fingerprint = derive(together, *(each.document.sha256 or "" for each in self._manifests))

    @property
    def notices(self) -> list[str]:
        lines = []
        if self._base is None and ALL in self._names and len(set(self._names) - {None}) > 1:
            lines.append(f"Some of the rows had not been divided, so they are in the split {ALL}.")
        if self._base is not None and self._names != [ALL]:
            lines.append(f"In {DEFAULT}, the new rows keep the splits that they had, whatever its rules say.")
            if others := sorted(Versions(self._base.storage).list().keys() - {DEFAULT}):
                lines.append(
                    f"The rules of {listing(others, 4)} place the new rows afresh, so they may train on rows that "
                    f"{DEFAULT} holds out or excludes. Make them again with `zarrloader split`."
                )
        for store in self._stores:
            if others := sorted(Versions(store.storage).list().keys() - {DEFAULT}):
                lines.append(f"Of {store.storage.url}, only {DEFAULT} is kept, and not {listing(others)}.")
        return lines

    def runs(self) -> list[list[StoreRange]]:
        """The rows in their new order, divided into runs. A shuffle keeps each row within its run."""
        if not self._together:
            return [[StoreRange(number, 0, store.rows) for number, store in enumerate(self._stores)]]
        return [
            [
                StoreRange(number, start, part.count, part)
                for number, members in enumerate(self._members)
                if name in members
                for start, stop in spans(0, members[name].end, _STRETCH_ROWS)
                if (part := RowSet.from_mask(members[name].mask(start, stop))).count
            ]
            for name in self._names
        ]

    def rules(self, versions: Versions) -> list[Rule]:
        """The rules for the manifest ``default``. Appended rows that had no splits are left to its existing rules."""
        inherited = [] if self._base else self._for_later_appends()
        places = self._new_members()
        if len(self._names) == 1 or self._base:
            places.pop(ALL, None)
            inherited = inherited if places else []
        return [*inherited, *(Rule(rows=versions.put_rows(rows), to=name) for name, rows in places.items())]

    def _for_later_appends(self) -> list[Rule]:
        """The rules by which the first store that has splits would have placed new rows."""
        document = next(
            (each for each in self._manifests if list(each.split_rows) != [ALL]), self._manifests[0]
        ).document
        reaching = (
            rule for rule in document.rules if not rule.rows and parse_range(rule.over or "")[1] == document.data.rows
        )
        filled_in = ("over", "algorithm", "as_of")
        return [
            Rule(**{key: value for key, value in rule.plain().items() if key not in filled_in}) for rule in reaching
        ]

    def _new_members(self) -> dict[str | None, RowSet]:
        first = self._base.rows if self._base else 0
        found = {}
        for name in self._names:
            if self._together:
                count = sum(members[name].count for members in self._members if name in members)
                found[name] = RowSet.from_ranges([(first, first + count)])
                first += count
            else:
                masks = [
                    members[name].mask(0, store.rows) if name in members else np.zeros(store.rows, bool)
                    for members, store in zip(self._members, self._stores)
                ]
                found[name] = RowSet.from_mask(np.concatenate([np.zeros(first, bool), *masks]))
        return found


def _with_excluded(members: dict[str, RowSet], store: Store) -> dict[str | None, RowSet]:
    excluded = RowSet.from_mask(~RowSet.union(members.values()).mask(0, store.rows))
    found: dict[str | None, RowSet] = {name: rows for name, rows in members.items()}
    return found | {None: excluded} if excluded.count else found
