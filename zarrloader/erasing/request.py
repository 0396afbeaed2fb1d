"""``EraseRequest``, which checks the arguments of an erase and finds the rows that they name."""

from __future__ import annotations

import json
import numbers
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import RowError, UsageError
from zarrloader.manifest.conditions import matching
from zarrloader.manifest.model import parse_range
from zarrloader.manifest.moving import RowsOption, row_ranges
from zarrloader.manifest.parsing import condition_list
from zarrloader.store.erasure import digest_of
from zarrloader.store.store import Store
from zarrloader.text import listing, plural


@dataclass(frozen=True)
class EraseRequest:
    """An erase of the rows that meet all the conditions and lie in one of the ranges."""

    conditions: list[str]
    #: None stands for all rows.
    ranges: list[tuple[int, int]] | None

    @classmethod
    def of(cls, where: str | Iterable[str] | None, rows: RowsOption | int | None, total: int) -> EraseRequest:
        conditions = condition_list(where) or []
        if not conditions and rows is None:
            raise UsageError('Name the rows to erase, as in where="patient=17" (--where) or rows=[10, 11] (--rows).')
        if rows is None:
            return cls(conditions, None)
        listed = [rows] if isinstance(rows, int | numbers.Integral) else rows
        ranges = [parse_range(text) for text in row_ranges(listed, total)]
        if (last := max((stop for _, stop in ranges), default=0) - 1) >= total:
            raise RowError(f"Row {last} is out of range: the repository has the rows 0 to {total - 1}.")
        return cls(conditions, ranges)

    @property
    def purpose(self) -> str:
        return digest_of(json.dumps(["erase", self.conditions, self.ranges]))

    @property
    def digests(self) -> list[str]:
        """The digests that the catalogue keeps of the conditions.

        Each value of a list gets its own, because a user's list of people to erase grows over time.
        """
        return [_digest(single) for condition in self.conditions for single in _singles(condition)]

    def rows_left(self, store: Store) -> Array:
        """The rows to erase that are not erased yet. A value that matches no row is an error, unless it was erased."""
        known = set(store.catalogue.erasure.conditions)
        chosen = matching(store, self.conditions, 0, store.rows, strict=False)
        for condition in self.conditions:
            singles = _singles(condition)
            if new := [single for single in singles if _digest(single) not in known]:
                name = condition.partition("=")[0]
                rest = f"{name}={','.join(single.partition('=')[2] for single in new)}"
                # Over no rows, so this only checks the names.
                matching(store, [condition if new == singles else rest], 0, 0, strict=True)
        if self.ranges is not None:
            in_ranges = np.zeros(store.rows, bool)
            for start, stop in self.ranges:
                in_ranges[start:stop] = True
            chosen &= in_ranges
        chosen[store.erased] = False
        rows = np.flatnonzero(chosen)
        if not len(rows) and not known.issuperset(self.digests):
            raise UsageError(
                f"No row of {store.storage.url} meets {listing(self.conditions)}, so nothing was erased. "
                "Check the value, or give the rows' numbers."
            )
        if len(rows) and len(rows) + len(store.erased) == store.rows:
            raise UsageError(
                f"That would erase all {plural(len(rows), 'row')} of {store.storage.url}, so nothing was erased. "
                "If that is meant, delete the repository."
            )
        return rows


def _singles(condition: str) -> list[str]:
    """Split a condition such as ``a=1,2`` into ``a=1`` and ``a=2``."""
    name, sign, values = condition.replace("==", "=", 1).partition("=")
    if not sign or name.endswith(("<", ">", "!")):
        return [condition]
    return [f"{name}={value}" for value in values.split(",")]


def _digest(condition: str) -> str:
    return digest_of("=".join(part.strip() for part in condition.split("=", 1)))
