"""A store and a manifest as lazy xarray variables."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from zarrloader.arrays import TEXT, Array, DType, spans
from zarrloader.manifest.manifest import Manifest
from zarrloader.store.schema import PROVENANCE, SAMPLE, Field, dimensions, sample_bytes
from zarrloader.store.store import Store

_DASK_CHUNK_BYTES = 64 << 20


class _Lazy(BackendArray):
    """``rows`` maps positions to the store's rows, if only some are shown."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, rows: Array | None) -> None:
        self.shape, self.dtype, self._rows = shape, dtype, rows

    def __getitem__(self, key: Any) -> Array:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._outer)

    def _outer(self, key: tuple[Any, ...]) -> Array:
        picks = [
            np.arange(*k.indices(n)) if isinstance(k, slice) else np.atleast_1d(k) % n for k, n in zip(key, self.shape)
        ]
        others = [None if np.array_equal(pick, np.arange(n)) else pick for pick, n in zip(picks[1:], self.shape[1:])]
        values = self._read(picks[0] if self._rows is None else self._rows[picks[0]], others)
        return values.reshape([len(pick) for pick, k in zip(picks, key) if isinstance(k, slice) or np.ndim(k)])

    def _read(self, rows: Array, others: list[Array | None]) -> Array:
        raise NotImplementedError


class _FieldArray(_Lazy):
    def __init__(self, store: Store, field: Field, rows: Array | None) -> None:
        dtype = TEXT if field.kind == "category" else field.dtype
        super().__init__((store.rows if rows is None else len(rows), *field.shape), dtype, rows)
        self._store, self._field = store, field

    def _read(self, rows: Array, others: list[Array | None]) -> Array:
        store, field = self._store, self._field
        if all(pick is None for pick in others):
            return store.decode(field, store.dense(field, rows))
        if len(others) == 1:
            return store.dense(field, rows, others[0])
        shape = [n if pick is None else len(pick) for pick, n in zip(others, field.shape)]
        out = np.empty((len(rows), *shape), field.dtype)
        for low, high in spans(0, len(rows), store.slab_rows(field)):  # one pixel of every image stays small
            values = store.dense(field, rows[low:high])
            for axis, pick in enumerate(others, 1):
                values = values if pick is None else values.take(pick, axis)
            out[low:high] = values
        return out


class _SplitArray(_Lazy):
    def __init__(self, manifest: Manifest, rows: Array | None) -> None:
        super().__init__((manifest._store.rows if rows is None else len(rows),), TEXT, rows)
        self._manifest = manifest

    def _read(self, rows: Array, others: list[Array | None]) -> Array:
        out = np.full(len(rows), None, TEXT)
        for name, members in self._manifest._all_members().items():
            out[members.contains(rows)] = name
        return out


def build_dataset(manifest: Manifest, split: str | None) -> xr.Dataset:
    store = manifest._store
    rows = None if split is None else manifest.rows(split)
    step = store.catalogue.chunk_rows
    row_bytes = max(sample_bytes(field.shape, field.dtype) for field in store.fields.values())
    chunks = {SAMPLE: max(1, _DASK_CHUNK_BYTES // (row_bytes * step)) * step}

    def variable(dims: tuple[str, ...], array: _Lazy) -> xr.Variable:
        return xr.Variable(dims, indexing.LazilyIndexedArray(array), encoding={"preferred_chunks": chunks})

    coords: dict[str, Any] = {SAMPLE: pd.RangeIndex(store.rows) if rows is None else rows}
    coords["split"] = variable((SAMPLE,), _SplitArray(manifest, rows))
    variables: dict[str, Any] = {}
    for field in store.fields.values():
        name, dims = field.name, dimensions(field)
        # The manifest's split takes the name. What the sources declared stays beside it.
        while name == "split" or (name != field.name and name in store.fields):
            name = f"source_{name}"
        home = coords if field.name in (*PROVENANCE, "split") else variables
        home[name] = variable(dims, _FieldArray(store, field, rows))
        if (features := store.features(field.name)) is not None:
            coords[dims[1]] = features
    return xr.Dataset(variables, coords, {"manifest": manifest._document.ref})
