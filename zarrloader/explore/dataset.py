"""Builds the xarray dataset of a store. Each field is a lazy dense variable, which our own reader reads and checks."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from zarrloader.arrays import TEXT, Array, DType, spans
from zarrloader.explore.time_index import TimeIndex
from zarrloader.manifest.split_view import SplitView
from zarrloader.store.description import Static
from zarrloader.store.large_rows import row_in_chunks
from zarrloader.store.schema import PROVENANCE, SAMPLE, Field, sample_bytes
from zarrloader.store.store import Store

#: With chunks of this size, Dask's overhead does not matter, and several tasks still fit in memory.
_DASK_CHUNK_BYTES = 64 << 20
_PART_BYTES = 16 << 20
#: The attributes that we add to the dataset. A source's attribute of the same name gets the prefix ``source_``.
_OURS = ("manifest", "manifest_id")


def _indices(key: Any, length: int) -> Array:
    if isinstance(key, slice):
        return np.arange(*key.indices(length))
    return np.atleast_1d(key) % length


class _LazyRows(BackendArray):
    """An array whose first axis runs over rows, and that is read when it is indexed.

    If only some of the store's rows are shown, ``rows`` has the row number for each position.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, rows: Array | None) -> None:
        self.shape = shape
        self.dtype = dtype
        self._rows = rows

    def __getitem__(self, key: Any) -> Array:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._outer)

    def _outer(self, key: tuple[Any, ...]) -> Array:
        """Read the values for a key with one number, slice or vector of indices for each axis."""
        picks = [_indices(part, length) for part, length in zip(key, self.shape)]
        rows = picks[0] if self._rows is None else self._rows[picks[0]]
        others: list[Array | None] = []
        for pick, length in zip(picks[1:], self.shape[1:]):
            others.append(None if np.array_equal(pick, np.arange(length)) else pick)
        # An axis that was indexed by a single number is dropped.
        shape = [len(pick) for pick, part in zip(picks, key) if isinstance(part, slice) or np.ndim(part)]
        return self._read(rows, others).reshape(shape)

    def _read(self, rows: Array, others: list[Array | None]) -> Array:
        """Read some rows. ``others`` has the indices to keep on each further axis, or None to keep all of an axis."""
        raise NotImplementedError


class _LazyField(_LazyRows):
    def __init__(self, store: Store, field: Field, rows: Array | None) -> None:
        is_ragged = field.layout == "ragged"  # then each sample is an object
        dtype = TEXT if field.kind == "category" or is_ragged else field.dtype
        shape = () if is_ragged else field.shape
        super().__init__((store.rows if rows is None else len(rows), *shape), dtype, rows)
        self._store, self._field = store, field

    def _read(self, rows: Array, others: list[Array | None]) -> Array:
        store, field = self._store, self._field
        if all(pick is None for pick in others):
            return store.decode(field, store.dense(field, rows))
        if store.specs(field)[0].tile:
            picks = [np.arange(length) if pick is None else pick for pick, length in zip(others, field.shape)]
            return _from_tiles(store, field, rows, picks)
        if len(others) == 1:
            return store.dense(field, rows, others[0])
        shape = [n if pick is None else len(pick) for pick, n in zip(others, field.shape)]
        out = np.empty((len(rows), *shape), field.dtype)
        for low, high in spans(0, len(rows), store.slab_rows(field)):  # a slab at a time, to bound the memory
            values = store.dense(field, rows[low:high])
            for axis, pick in enumerate(others, 1):
                values = values if pick is None else values.take(pick, axis)
            out[low:high] = values
        return out


def _from_tiles(store: Store, field: Field, rows: Array, picks: list[Array]) -> Array:
    """Read the values at ``picks`` in some rows of a tiled field, from only the tiles that hold them."""
    out = np.empty((len(rows), *map(len, picks)), field.dtype)
    if not out.size:
        return out
    tile = store.specs(field)[0].tile
    groups = [_neighbours(pick, edge) for pick, edge in zip(picks, tile)]
    for row, sample in zip(rows.tolist(), out):
        stored = row_in_chunks(store, field, row)
        assert stored is not None
        for group in product(*groups):
            box = tuple(slice(int(pick[places[0]]), int(pick[places[-1]]) + 1) for pick, places in zip(picks, group))
            wanted = [pick[places] - part.start for pick, places, part in zip(picks, group, box)]
            for place, values in stored.parts(box, _PART_BYTES):
                inside = [slice(*np.searchsorted(each, [part.start, part.stop])) for each, part in zip(wanted, place)]
                for axis, (each, some, part) in enumerate(zip(wanted, inside, place)):
                    values = values.take(each[some] - part.start, axis)
                sample[np.ix_(*(places[some] for places, some in zip(group, inside)))] = values
    return out


def _neighbours(pick: Array, edge: int) -> list[Array]:
    """Group the positions in ``pick`` so that each group's indices rise, and lie in adjacent tiles of this edge."""
    order = np.argsort(pick, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(pick[order] // edge) > 1) + 1)


class _LazyStatic(BackendArray):
    def __init__(self, store: Store, static: Static) -> None:
        self.shape, self.dtype = static.shape, static.dtype
        self._store, self._name = store, static.name

    def __getitem__(self, key: Any) -> Array:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._basic)

    def _basic(self, key: tuple[Any, ...]) -> Array:
        return np.array(self._store.static(self._name)[key], self.dtype)


class _LazySplit(_LazyRows):
    """The name of each row's split, or None for a row that is in no split."""

    def __init__(self, store: Store, splits: dict[str, SplitView], rows: Array | None) -> None:
        super().__init__((store.rows if rows is None else len(rows),), TEXT, rows)
        self._splits = splits

    def _read(self, rows: Array, others: list[Array | None]) -> Array:
        out = np.full(len(rows), None, TEXT)
        for name, split in self._splits.items():
            out[split.members.contains(rows)] = name
        return out


def _variable_name(field: Field, store: Store) -> str:
    """A field's name in the dataset. The manifest's splits take the name ``split``, so such a field gets a prefix."""
    name = field.name
    if name == "split":
        while name in store.fields or name in store.statics:
            name = f"source_{name}"
    return name


def _row_bytes(store: Store, field: Field) -> int:
    return int(store.row_bytes(field)) if field.layout == "ragged" else sample_bytes(field.shape, field.dtype)


def build_dataset(store: Store, splits: dict[str, SplitView], shown: SplitView | None) -> xr.Dataset:
    """Build a dataset of the rows of ``shown``, or of all rows that are not erased.

    Each row's split is a coordinate.
    """
    rows = None if shown is None else shown.members.rows()
    if rows is None and len(store.erased):
        rows = np.delete(np.arange(store.rows), store.erased)
    chunk_rows = store.catalogue.chunk_rows
    row_bytes = max(_row_bytes(store, field) for field in store.fields.values())
    chunks = {SAMPLE: max(1, _DASK_CHUNK_BYTES // (row_bytes * chunk_rows)) * chunk_rows}

    def variable(dims: tuple[str, ...], array: _LazyRows, attributes: dict[str, Any] | None = None) -> xr.Variable:
        return xr.Variable(dims, indexing.LazilyIndexedArray(array), attributes, {"preferred_chunks": chunks})

    coords: dict[str, Any] = {SAMPLE: pd.RangeIndex(store.rows) if rows is None else rows}
    coords["split"] = variable((SAMPLE,), _LazySplit(store, splits, rows))
    variables: dict[str, Any] = {}
    for field in store.fields.values():
        dims = (SAMPLE,) if field.layout == "ragged" else store.dimensions(field)
        is_coordinate = field.name in (*PROVENANCE, "split") or store.is_coordinate(field) or _is_the_time(field)
        values = variable(dims, _LazyField(store, field, rows), store.attributes(field.name))
        (coords if is_coordinate else variables)[_variable_name(field, store)] = values
        if (features := store.features(field.name)) is not None:
            coords[dims[1]] = features
    for name, static in store.statics.items():
        array = indexing.LazilyIndexedArray(_LazyStatic(store, static))
        values = xr.Variable(static.axes, array, store.attributes(name))
        (coords if static.is_coordinate else variables)[name] = values
    manifest = next(iter(splits.values())).manifest
    attributes = {f"source_{key}" if key in _OURS else key: value for key, value in store.attributes().items()}
    dataset = xr.Dataset(variables, coords, attributes | dict(zip(_OURS, (manifest.ref, manifest.id))))
    dataset = _with_shared_coordinates(dataset, store)
    # Only times that the sources called coordinates get an index, and a table's times get none. An index is read
    # at once, and xarray cannot stack a dimension that has two.
    for field in store.fields.values():
        if store.is_coordinate(field) and _may_be_times(field):
            dataset = dataset.set_xindex(_variable_name(field, store), TimeIndex)
    return dataset


def _with_shared_coordinates(dataset: xr.Dataset, store: Store) -> xr.Dataset:
    """Let a coordinate label its axis if all the rows agree on it.

    If each file was one sample, a coordinate such as lat is stored as a field. If every row has the same values, the
    store also has them as a static variable, which then replaces the field.
    """
    for field in store.fields.values():
        if field.axes == (field.name,) and store.is_coordinate(field) and field.name not in store.catalogue.added:
            dim = store.dimensions(field)[1]
            if dim in store.statics:
                dataset = dataset.drop_vars(field.name).rename({dim: field.name})
    return dataset


def _is_the_time(field: Field) -> bool:
    return field.name == "time" and field.kind == "time" and not field.shape


def _may_be_times(field: Field) -> bool:
    """Whether a field can be a time index. A simulation's time is plain numbers, and pandas cannot index float16."""
    are_numbers = field.kind == "number" and field.dtype.kind in "iuf" and field.dtype != np.float16
    return not field.shape and (field.kind == "time" or (are_numbers and field.name == "time"))
