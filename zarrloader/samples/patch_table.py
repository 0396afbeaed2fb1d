"""Reads the table of ``Patches(at=...)``, in which each line describes one patch.

A line names a row, gives the patch's origin, and may have further values, such as a label, that go into the batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import LABEL_NAMES
from zarrloader.order.rowset import RowSet
from zarrloader.samples.patch_axes import PatchAxes
from zarrloader.store.schema import CODES, ROW, Field, kind_of
from zarrloader.store.store import Store
from zarrloader.text import listing, plural

_RATE = "sample_rate"


@dataclass(frozen=True, eq=False)
class ListedColumn:
    """A column of the table that goes into batches, with a value for each chosen line."""

    field: Field
    values: Array
    #: For a column of text, the texts that the values are codes of. They come from the whole table, so every split has
    #: the same codes.
    categories: tuple[str, ...] = ()


class ListedPatches:
    """The lines of the table whose rows are ``allowed``, in the table's order."""

    def __init__(self, table: pd.DataFrame, store: Store, axes: PatchAxes, allowed: RowSet) -> None:
        self._table, self._store, self._axes = table, store, axes
        origin_columns = [self._origin_column(column) for column in range(len(axes.size))]
        others = [name for name in table.columns if name not in origin_columns]
        keys = self._key_columns(others)
        every_row = self._by_number() if keys == [ROW] else self._by_fields(keys)
        self.lines = np.flatnonzero(allowed.contains(every_row))
        self.rows = every_row[self.lines]
        self.origins = np.stack([self._origins(*each) for each in enumerate(origin_columns)], axis=1)
        #: Names that begin with an underscore are the loader's own.
        wanted = [name for name in others if name not in keys and not str(name).startswith("_")]
        self.columns: Mapping[str, ListedColumn] = {str(name): self._column(name) for name in wanted}

    def _line(self, number: int) -> str:
        """The beginning of an error message about one line."""
        return (
            f"In the table given as at, the line with the index {self._table.index[number : number + 1].tolist()[0]!r}"
        )

    # Rows

    def _key_columns(self, names: list[Any]) -> list[str]:
        """The columns that say which row a line is for."""
        if ROW in names:
            return [ROW]
        scalars = [field.name for field in self._store.fields.values() if not field.shape]
        shared = [name for name in names if name in scalars]
        # An event's label may well differ from its recording's. Any other column that the store has must agree.
        if keys := [name for name in shared if name.lower() not in LABEL_NAMES] or shared:
            return keys
        raise UsageError(
            f"The table given as at does not say which row each patch is in: its columns are "
            f"{listing(self._table.columns)}. Give it the "
            f"column {ROW}, or name a column after a field that identifies a row: {listing(scalars)}."
        )

    def _by_number(self) -> Array:
        numbers = pd.to_numeric(self._table[ROW], errors="coerce").to_numpy(float, na_value=np.nan)
        if len(wrong := np.flatnonzero(~((numbers >= 0) & (numbers < self._store.rows) & (numbers % 1 == 0)))):
            raise UsageError(
                f"{self._line(wrong[0])} has {ROW}={self._table[ROW].iloc[wrong[0]]}, and the rows are 0 to "
                f"{self._store.rows - 1:,}. Mend or drop that line."
            )
        return numbers.astype(np.int64)

    def _by_fields(self, keys: list[str]) -> Array:
        """The row of each line, found by joining the columns ``keys`` to the fields of the same names."""
        store = self._store
        rows = np.setdiff1d(np.arange(store.rows), store.erased)
        stored = {name: store.decode(store.field(name), store.dense(store.field(name), rows)) for name in keys}
        given = pd.DataFrame({name: _like(stored[name], self._table[name]) for name in keys})
        found = given.reset_index(drop=True).reset_index(names="_line")
        found = found.merge(pd.DataFrame(stored | {ROW: rows}).dropna(), "left", keys)

        def key_of(line: int) -> str:
            return " and ".join(f"{name}={self._table[name].iloc[line]}" for name in keys)

        if len(twice := found[found["_line"].duplicated(keep=False)]):
            line = twice["_line"].iloc[0]
            raise UsageError(
                f"{self._line(line)} has {key_of(line)}, as the rows {listing(twice[ROW].astype(int)[:2])} both do. "
                f"Give the table a further column that tells them apart, or the column {ROW}."
            )
        if len(unknown := np.flatnonzero(found[ROW].isna())):
            raise UsageError(
                f"{self._line(unknown[0])} has {key_of(unknown[0])}, which no row has. In all, "
                f"{plural(len(unknown), 'line')} of {len(given):,} match none. The rows have "
                f"{keys[0]}={listing(dict.fromkeys(stored[keys[0]][:100]), 3)}. Spell them alike, or drop those "
                "lines. If a column is not meant to identify a row, rename it."
            )
        return found[ROW].to_numpy(np.int64)

    # Origins

    def _origin_column(self, column: int) -> str | None:
        """The name of the table's column with the origins along one axis.

        It may be missing if the origin cannot vary.
        """
        names = dict.fromkeys([self._axes.title(column), f"axis{self._axes.numbers[column]}"])
        found = next((name for name in names if name in self._table.columns), None)
        if found is None and column in self._axes.moving:
            raise UsageError(
                f"at needs the origins along each axis of the patch, and has no column {next(iter(names))!r}: its "
                f"columns are {listing(self._table.columns)}. Rename the one that has them."
            )
        return found

    def _origins(self, column: int, name: str | None) -> Array:
        if name is None:
            return np.zeros(len(self.rows), np.int64)
        given, sizes = self._table[name].iloc[self.lines], self._axes.sizes(self.rows)[:, column]
        origins = self._positions(name, given)
        if len(missing := np.flatnonzero(given.isna())):
            raise UsageError(f"{self._line(self.lines[missing[0]])} has no value in {name}. Fill in or drop that line.")
        if len(outside := np.flatnonzero(~((origins >= 0) & (origins < sizes)))):
            first = outside[0]
            raise UsageError(
                f"{self._line(self.lines[first])} has the origin {name}={given.iloc[first]}, which lies outside row "
                f"{self.rows[first]:,}: that has {sizes[first]:,} entries along {name}. In all, that is so for "
                f"{plural(len(outside), 'line')} of {len(origins):,}. Mend or drop those lines."
            )
        return origins.astype(np.int64)

    def _positions(self, name: str, given: pd.Series) -> Array:
        """The origins as numbers of entries. They are floats, so that NaN can stand for a missing one."""
        candidates = (f"{self._axes.largest.stored.name}_{_RATE}", _RATE)
        rate = next((self._store.fields[each] for each in candidates if each in self._store.fields), None)
        if given.dtype.kind == "m":
            if rate is None or rate.shape or rate.kind != "number":
                raise UsageError(
                    f"The column {name} of at has durations, and the repository has no field {_RATE} to count them "
                    "by. Give whole numbers of entries, or store that field with add_fields."
                )
            seconds = (given / pd.Timedelta(1, "s")).to_numpy(float, na_value=np.nan)
            return np.rint(seconds * self._store.dense(rate, self.rows))
        numbers = given.to_numpy(float, na_value=np.nan) if given.dtype.kind in "iuf" else None
        # Seconds often happen to be whole, so beside a rate only integers are sure to count entries.
        if numbers is None or (given.dtype.kind == "f" and (rate or (numbers % 1 > 0).any())):
            raise UsageError(
                f"The column {name} of at has {given.dtype} values, and an origin is an integer or a Timedelta. For "
                f'seconds, give pd.to_timedelta(table[{name!r}], unit="s"). For positions, use .astype(int).'
            )
        return numbers

    # Other columns

    def _column(self, name: Any) -> ListedColumn:
        given = self._table[name]
        if isinstance(given.dtype, pd.DatetimeTZDtype):
            given = given.dt.tz_convert(None)
        if isinstance(given.dtype, pd.CategoricalDtype) and given.dtype.categories.inferred_type != "string":
            given = pd.Series(given.to_numpy())
        given = given.infer_objects()
        if given.dtype.kind in "biufcmM":
            # A column that can hold missing values has a type of pandas.
            plain = getattr(given.dtype, "numpy_dtype", given.dtype)
            values = given.to_numpy(float, na_value=np.nan) if plain.kind in "biu" and given.hasnans else None
            values = given.to_numpy(plain) if values is None else values
            return ListedColumn(Field(str(name), (), values.dtype, kind=kind_of(values.dtype)), values[self.lines])
        if not all(isinstance(value, str) for value in given.dropna()):
            raise UsageError(f"The column {name!r} of at is neither numbers, times nor text. Convert or drop it.")
        texts = given.astype("category").cat
        field = Field(str(name), (), CODES, kind="category")
        return ListedColumn(field, texts.codes.to_numpy(np.int64)[self.lines], tuple(texts.categories))


def _like(stored: Array, given: pd.Series) -> Any:
    """Convert a column to the type of the stored values. A table from a file may have 7 where the store has "7"."""
    if stored.dtype.kind == "O":
        return given.convert_dtypes().astype(str).to_numpy(object)
    if stored.dtype.kind == "M":
        return pd.to_datetime(given, errors="coerce", utc=True).dt.tz_convert(None).to_numpy()
    return given.to_numpy() if stored.dtype.kind == "m" else pd.to_numeric(given, errors="coerce").to_numpy()
