"""Exports to ``.h5ad``, in the layout of anndata 0.8 and later.

We write the file ourselves, because anndata would need all the rows in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.results.export import anndata_places
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.formats.hdf5 import STRING, new_file, new_group, write_dataset
from zarrloader.results.export.selection import ExportedRows, as_iso
from zarrloader.store.schema import Field
from zarrloader.writing.row_hashes import is_missing

_VERSIONS = {"array": "0.2.0", "string-array": "0.2.0", "categorical": "0.2.0", "dataframe": "0.2.0"}
_INDEX = "_index"


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    store, places = selection.store, anndata_places.places_of(selection)
    with new_file(file) as root:
        _encoded(root, "anndata")
        if places.x:
            _write_field(root, "X", selection, places.x)
        obs = _new_frame(root, "obs", places.index_name or _INDEX, [field.name for field in places.obs])
        names = map(anndata_places.as_names, selection.values(places.names))
        _write_array(obs, places.index_name or _INDEX, (selection.count,), TEXT, names)
        for field in places.obs:
            _write_field(obs, field.name, selection, field)
        _write_genes(root, anndata_places.genes_of(store, places.x))
        for name, fields in (("layers", places.layers), ("obsm", places.obsm)):
            group = _new_group(root, name, "dict")
            for field in fields:
                _write_field(group, field.name, selection, field)
        if places.raw:
            raw = _new_group(root, "raw", "raw")
            _write_field(raw, "X", selection, places.raw)
            _write_genes(raw, anndata_places.genes_of(store, places.raw))
            _new_group(raw, "varm", "dict")
        uns = _new_group(root, "uns", "dict")
        for name, texts in anndata_places.column_names(store, places).items():
            _write_array(uns, name, texts.shape, TEXT, [texts])
        for name in ("obsp", "varm", "varp"):
            _new_group(root, name, "dict")


def _encoded(node: Any, encoding: str) -> Any:
    node.attrs.update({"encoding-type": encoding, "encoding-version": _VERSIONS.get(encoding, "0.1.0")})
    return node


def _new_group(parent: Any, name: str, encoding: str) -> Any:
    # A group may have an attribute of over 64 KB, such as a long list of columns, only if it tracks its order.
    return _encoded(new_group(parent, name, track_order=encoding == "dataframe"), encoding)


def _new_frame(parent: Any, name: str, index: str, columns: Sequence[str]) -> Any:
    frame = _new_group(parent, name, "dataframe")
    frame.attrs.update({_INDEX: index, "column-order": np.array(columns, STRING)})
    return frame


def _write_array(group: Any, name: str, shape: tuple[int, ...], dtype: DType, portions: Iterable[Array]) -> None:
    _encoded(write_dataset(group, name, shape, dtype, portions), "string-array" if dtype == TEXT else "array")


def _write_genes(parent: Any, genes: anndata_places.Genes) -> None:
    var = _new_frame(parent, "var", _INDEX, list(genes.columns))
    for name, values in {_INDEX: genes.names, **genes.columns}.items():
        values = as_iso(values, "ns") if values.dtype.kind in "mM" else values
        if values.dtype == TEXT:
            _write_texts(var, name, len(values), partial(list, [values]))
        else:
            _write_array(var, name, values.shape, values.dtype, [values])


def _write_field(group: Any, name: str, selection: ExportedRows, field: Field) -> None:
    count = selection.count
    if field.layout == "sparse":
        _write_matrix(_new_group(group, name, "csr_matrix"), selection, field)
    elif field.kind == "category":
        column, (texts, new_codes) = _new_group(group, name, "categorical"), selection.categories(field)
        column.attrs["ordered"] = False
        _write_array(column, "categories", texts.shape, TEXT, [texts])
        codes = (new_codes[rows.to_dense()] for rows in selection.rows_of(field))
        _write_array(column, "codes", (count,), new_codes.dtype, codes)
    elif field.kind == "text":
        _write_texts(group, name, count, lambda: selection.values(field))
    elif field.kind == "time":  # the format has no type for times
        unit = selection.time_unit(field)
        _write_texts(group, name, count, lambda: (as_iso(times, unit) for times in selection.values(field)))
    else:
        _write_array(group, name, (count, *field.shape), field.dtype, selection.values(field))


def _write_texts(group: Any, name: str, count: int, portions: Callable[[], Iterable[Array]]) -> None:
    if not any(is_missing(texts).any() for texts in portions()):
        return _write_array(group, name, (count,), TEXT, portions())
    column = _new_group(group, name, "nullable-string-array")
    _write_array(column, "values", (count,), TEXT, (np.where(is_missing(texts), "", texts) for texts in portions()))
    _write_array(column, "mask", (count,), np.dtype(bool), map(is_missing, portions()))


def _write_matrix(group: Any, selection: ExportedRows, field: Field) -> None:
    nonzeros, start = selection.nonzeros(field), 0
    group.attrs["shape"] = (selection.count, *field.shape)
    index_dtype = np.dtype(np.int32 if nonzeros < 2**31 else np.int64)  # SciPy wants one type for both arrays
    write_dataset(group, "indptr", (selection.count + 1,), index_dtype, selection.indptr(field))
    data = group.create_dataset("data", (nonzeros,), np.float32 if field.dtype == np.float16 else field.dtype)
    indices = group.create_dataset("indices", (nonzeros,), index_dtype)
    for matrix in (rows.native() for rows in selection.rows_of(field)):
        stop = start + len(matrix.data)
        data[start:stop], indices[start:stop], start = matrix.data, matrix.indices, stop


FORMAT = ExportFormat(anndata_places.obstacle, _write)
