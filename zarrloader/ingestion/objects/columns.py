"""Turns one field's values into a ``GivenColumn``, be they an array, a sparse matrix, a series or a list."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, common_shape, text_array
from zarrloader.casting import Cast
from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.large_arrays import has_large_samples, is_plain_array, streamed_sample
from zarrloader.ingestion.objects.python_values import (
    BESIDE_NAN,
    FLOAT,
    as_arrays,
    as_numpy,
    as_one_array,
    is_a,
    is_an_array,
    is_missing,
)
from zarrloader.media import content_for_field, content_of_column
from zarrloader.rows import Ragged, Rows, Streamed, as_rows, concatenate
from zarrloader.sources.protocol import MOST_AXES
from zarrloader.sources.sparse import MOST_LENGTH, canonical, compressed_problem, index_problem
from zarrloader.sources.values import as_field_dtype, as_field_values, why_unusable
from zarrloader.text import format_shape
from zarrloader.writing.specs import FieldSpec, TextAs


class GivenColumn(NamedTuple):
    """One field of one batch that a program has given: its spec, its number of rows, and a way to read them."""

    spec: FieldSpec
    rows: int
    #: A function that gives the rows from ``start`` to ``stop``. An array on a disk is read only when this is called.
    read: Callable[[int, int], Rows]
    #: Whether each row was given as an array of its own, in which case later rows may have other sizes.
    may_vary: bool = False
    #: For such rows, a mask of those that were missing and have been filled with NaN.
    gaps: Array | None = None
    #: Whether the column only came along with another, as a DataArray's coordinate does. An append may ignore it.
    is_optional: bool = False

    @property
    def mean_values(self) -> float:
        return self.spec.mean_values if self.spec.is_ragged else math.prod(self.spec.shape)

    def with_spec(self, **changes: Any) -> GivenColumn:
        return self._replace(spec=replace(self.spec, **changes))


def column_of(name: str, values: Any) -> GivenColumn:
    if is_a(values, "pandas", "DataFrame"):
        return _from_frame(name, values)
    if is_a(values, "pandas", "Series", "Index") or is_a(values, "pandas.api.extensions", "ExtensionArray"):
        return _from_series(name, sys.modules["pandas"].Series(values))
    if is_a(values, "pyarrow", "Array", "ChunkedArray"):
        return arrow_columns(sys.modules["pyarrow"].table({name: values}))[0]
    if is_a(values, "scipy.sparse", "sparray", "spmatrix"):
        return _from_sparse(name, values)
    if is_a(values, "torch", "Tensor") and "sparse" in str(values.layout):
        return _from_sparse_tensor(name, values.detach().cpu())
    if is_a(values, "polars", "Series"):
        # Polars' to_numpy rounds integers if some are missing, and its to_list drops nanoseconds.
        has_gaps = values.null_count() and not is_a(values.dtype, "polars", "Datetime", "Duration")
        return column_of(name, values.to_list() if has_gaps else values.to_numpy())
    if isinstance(values, list | tuple | range):
        return _from_objects(name, values)
    if not len(getattr(values, "shape", ())):
        raise SourceError(
            f"{name} is a single {type(values).__name__}. Give every field one entry for each row, "
            "as an array or a list. Single samples go into batches first."
        )
    if any(length != length for length in values.shape):
        raise SourceError(f"The shape of {name} is not known. For a Dask array, call compute_chunk_sizes() first.")
    if isinstance(values, np.ndarray) and values.dtype == TEXT and not np.ma.isMaskedArray(values):
        return _from_objects(name, values.tolist())
    return _from_array(name, values)


def arrow_columns(table: Any) -> list[GivenColumn]:
    """The columns of a ``pyarrow.Table``. They get the same types as they would from a Parquet file."""
    from zarrloader.tables import arrow_columns  # it imports pyarrow

    def column(name: str, array: Any) -> GivenColumn:
        found = arrow_columns.survey(array)
        if found.refusal:
            raise SourceError(f"Cannot take {name}: {found.refusal}.")
        spec = FieldSpec(name, found.shape, found.dtype)
        if elements := found.elements:
            spec = replace(
                spec, mean_values=elements.mean_values, content=found.content and content_for_field(name, found.content)
            )
        if found.categories is not None:
            spec = replace(spec, text_as=TextAs.CATEGORY, categories=found.categories)
        may_vary = bool(found.lengths) or found.is_ragged
        return GivenColumn(
            spec, len(array), lambda start, stop: as_rows(arrow_columns.convert(array[start:stop], found)), may_vary
        )

    return [column(name, array) for name, array in arrow_columns.leaves(table)]


def side_by_side(name: str, columns: Sequence[GivenColumn]) -> GivenColumn:
    """Join columns of numbers into one 2-D field. The columns' names become its features."""
    for column in columns:
        if column.spec.shape or column.spec.dtype.kind not in "biufc":
            raise SourceError(f"The column {column.spec.name} of {name} holds no plain numbers. Give it as a field.")
    dtype = np.result_type(*{column.spec.dtype for column in columns})
    cast = Cast(advice=f" exactly, which the columns of {name} share. Give it as a field of its own.")

    def read(start: int, stop: int) -> Rows:
        parts = [cast.apply(each.read(start, stop).to_dense(), dtype, f"In {each.spec.name}") for each in columns]
        return as_rows(np.ascontiguousarray(np.array(parts).T))

    features = tuple(column.spec.name for column in columns)
    return GivenColumn(FieldSpec(name, (len(columns),), dtype, features=features), columns[0].rows, read)


def _from_frame(name: str, frame: Any) -> GivenColumn:
    if not len(frame.columns):
        raise SourceError(f"{name} has no columns. Leave it out.")
    return side_by_side(name, [column_of(str(title), series) for title, series in frame.items()])


def _from_series(name: str, series: Any) -> GivenColumn:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        are_bins = isinstance(dtype.categories, pandas.IntervalIndex)
        values = column_of(name, dtype.categories.map(str) if are_bins else dtype.categories)
        if values.spec.dtype == TEXT:
            categories = values.read(0, values.rows).to_dense().tolist()
            texts, codes = text_array([*categories, None]), series.cat.codes.to_numpy()
            spec = FieldSpec(name, (), TEXT, TextAs.CATEGORY, tuple(categories))
            return GivenColumn(spec, len(codes), lambda start, stop: as_rows(texts[codes[start:stop]]))
        return column_of(name, np.asarray(series) if not series.hasnans else series.tolist())
    if isinstance(dtype, pandas.ArrowDtype):
        return column_of(name, sys.modules["pyarrow"].array(series))
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return column_of(name, series.dt.tz_convert(None).to_numpy())
    if isinstance(dtype, pandas.PeriodDtype):
        return column_of(name, series.dt.to_timestamp())
    if isinstance(dtype, pandas.SparseDtype):
        return column_of(name, series.sparse.to_dense())
    if hasattr(dtype, "numpy_dtype"):  # numbers with a mask
        filled = series.to_numpy(dtype.numpy_dtype, na_value=0)
        return column_of(name, np.ma.array(filled, mask=series.isna().to_numpy()))
    return column_of(name, series.to_numpy())


def _from_sparse(name: str, matrix: Any) -> GivenColumn:
    if len(matrix.shape) != 2:
        raise SourceError(f"{name} is a sparse array of {format_shape(matrix.shape)}. Give it two axes.")
    by_row = _checked_sparse(name, matrix).tocsr()
    return _sparse_column(name, by_row, by_row.nnz / max(1, matrix.shape[0]))


def _from_sparse_tensor(name: str, tensor: Any) -> GivenColumn:
    from scipy.sparse import coo_array

    if tensor.ndim != 2 or tensor.dense_dim():
        raise SourceError(f"{name} is a sparse tensor of {format_shape(tensor.shape)}. Give it two sparse axes.")
    # torch does not check a tensor's indices, and coalescing would move an entry that is out of range to another row.
    if str(tensor.layout).endswith("csr"):
        parts = tensor.col_indices().numpy(), tensor.crow_indices().numpy()
        _require_sound(name, compressed_problem(*parts, len(tensor.values()), *tensor.shape))
    tensor = tensor.to_sparse_coo()
    for places, length in zip(tensor._indices().numpy(), tensor.shape):  # noqa: SLF001
        _require_sound(name, index_problem(places, length))
    tensor = tensor.coalesce()
    entries = as_numpy(tensor.values()), tuple(tensor.indices().numpy())
    return _from_sparse(name, coo_array(entries, tuple(tensor.shape)))


def _checked_sparse(name: str, matrix: Any) -> Any:
    """Check a matrix's indices.

    SciPy does not, and writes outside its memory when it converts a matrix with bad ones.
    """
    if matrix.format in ("csr", "csc", "bsr"):
        blocks = [length // step for length, step in zip(matrix.shape, getattr(matrix, "blocksize", (1, 1)))]
        count, width = blocks[::-1] if matrix.format == "csc" else blocks
        _require_sound(name, compressed_problem(matrix.indices, matrix.indptr, len(matrix.data), count, width))
    elif matrix.format == "coo":
        _require_sound(name, index_problem(matrix.row, matrix.shape[0]) or index_problem(matrix.col, matrix.shape[1]))
    return matrix


def _require_sound(name: str, problem: str | None) -> None:
    if problem:
        raise SourceError(
            f"{name} is no valid sparse matrix: {problem}. Build it again, with indices that count from 0."
        )


def _sparse_column(name: str, matrix: Any, nonzeros: float) -> GivenColumn:
    rows, width = matrix.shape
    if width > MOST_LENGTH:
        raise SourceError(f"{name} has {width:,} columns, and a sparse field at most {MOST_LENGTH:,}. Use fewer.")

    def read(start: int, stop: int) -> Rows:
        part = _checked_sparse(name, matrix[start:stop]).tocsr()
        return canonical(part.data, part.indices, part.indptr, width)

    return GivenColumn(_checked(FieldSpec(name, (width,), matrix.dtype, source_nonzeros=nonzeros)), rows, read)


def _from_array(name: str, array: Any) -> GivenColumn:
    """Take anything that has a shape and can be sliced, including tensors and the arrays of h5py, Zarr and Dask."""
    if has_large_samples(array, 0):
        return _from_streamed(name, [streamed_sample(array, row) for row in range(array.shape[0])])
    first = array[:1]
    if is_a(first, "scipy.sparse", "sparray", "spmatrix"):
        return _sparse_column(name, array, first.nnz)
    example = as_numpy(first)
    if example.dtype == TEXT and example.ndim == 1:
        return _from_objects(name, as_numpy(array[:]).tolist())
    dtype = TEXT if example.dtype.kind == "T" else as_field_dtype(example.dtype)
    has_gaps = np.ma.is_masked(array) or is_a(array, "netCDF4", "Variable")
    if has_gaps and dtype.kind in "biu":
        dtype = FLOAT

    def read(start: int, stop: int) -> Rows:
        part = as_numpy(array[start:stop])
        values = np.asarray(np.ma.getdata(part))
        if not np.ma.is_masked(part):
            return as_rows(
                BESIDE_NAN.apply(values, dtype, f"In {name}")
                if has_gaps and dtype != TEXT
                else as_field_values(values, dtype)
            )
        filled = np.where(part.mask, np.zeros((), values.dtype), values)
        values = as_field_values(filled, dtype) if dtype == TEXT else BESIDE_NAN.apply(filled, dtype, f"In {name}")
        values[part.mask] = None
        return as_rows(values)

    return GivenColumn(_checked(FieldSpec(name, example.shape[1:], dtype)), int(array.shape[0]), read)


def _from_streamed(name: str, samples: list[Streamed]) -> GivenColumn:
    shape = common_shape(sample.shape for sample in samples)
    spec = FieldSpec(name, shape, samples[0].dtype)
    if spec.is_ragged:
        spec = replace(spec, mean_values=sum(math.prod(sample.shape) for sample in samples) / len(samples))
    rows = [sample.in_layout(spec.is_ragged) for sample in samples]
    return GivenColumn(_checked(spec), len(rows), lambda start, stop: concatenate(rows[start:stop]))


def _can_be_streamed(values: Sequence[Any]) -> bool:
    """Whether a list has arrays that all have the same dtype and number of axes, and of which some are large."""
    if not any(has_large_samples(value, None) for value in values) or not all(map(is_plain_array, values)):
        return False
    return len({(as_field_dtype(value.dtype), len(value.shape)) for value in values}) == 1


def _checked(spec: FieldSpec) -> FieldSpec:
    if reason := why_unusable(spec.dtype):
        raise SourceError(f"Cannot take {spec.name}: {reason}. Convert it to plain numbers.")
    if 0 in spec.shape or len(spec.shape) > MOST_AXES or (spec.dtype == TEXT and spec.shape):
        raise SourceError(
            f"A sample of {spec.name} is {format_shape(spec.shape)} {spec.dtype}. "
            f"It must be one text, or numbers with up to {MOST_AXES} axes."
        )
    return spec


def _from_objects(name: str, values: Sequence[Any]) -> GivenColumn:
    """Take a list of Python objects.

    Objects are never stored as such, so all must be of one kind that we can convert.
    """
    kinds = set(map(type, values))
    if all(map(is_an_array, kinds)) and _can_be_streamed(values):
        return _from_streamed(name, [streamed_sample(value, None) for value in values])._replace(may_vary=True)
    is_one_number_type = len(kinds) == 1 and issubclass(next(iter(kinds)), float | bool | np.number | np.bool_)
    if is_one_number_type:
        return _from_array(name, np.array(values))
    missing = np.zeros(len(values), bool) if kinds <= {str, int} else np.fromiter(map(is_missing, values), bool)
    given = [value for value, absent in zip(values, missing.tolist()) if not absent]
    if not given and any(issubclass(kind, float | np.floating) for kind in kinds):
        return _from_array(name, np.full(len(values), np.nan))
    if given and all(isinstance(value, bytes | bytearray | memoryview) for value in given):
        return _from_bytes(name, [b"" if absent else bytes(value) for value, absent in zip(values, missing.tolist())])
    are_arrays = bool(given) and all(map(is_an_array, set(map(type, given))))
    if are_arrays:
        given = as_arrays(name, given)
        if len({array.shape for array in given}) > 1 or not given[0].size:
            return _from_uneven(name, given, missing)
        found = np.ma.stack(given) if any(map(np.ma.is_masked, given)) else np.asarray(np.stack(given))
    else:
        found = as_one_array(name, given)
    if np.ma.is_masked(found):
        found = _from_array(name, found).read(0, len(found)).to_dense()
    whole = np.zeros((len(values), *found.shape[1:]), found.dtype)
    whole[~missing] = found
    if found.dtype == TEXT:
        whole[missing] = None
        return GivenColumn(
            _checked(FieldSpec(name, whole.shape[1:], TEXT)), len(whole), lambda a, b: as_rows(whole[a:b])
        )
    mask = np.broadcast_to(missing.reshape(-1, *[1] * (whole.ndim - 1)), whole.shape)
    column = _from_array(name, np.ma.array(whole, mask=mask) if missing.any() else whole)
    return column._replace(may_vary=whole.ndim > 1, gaps=missing)


def _from_bytes(name: str, blobs: list[bytes]) -> GivenColumn:
    content, mean_bytes = content_for_field(name, content_of_column(blobs)), sum(map(len, blobs)) / len(blobs)
    spec = FieldSpec(name, (None,), np.dtype(np.uint8), mean_values=mean_bytes, content=content)
    return GivenColumn(spec, len(blobs), lambda start, stop: Ragged.of_bytes(blobs[start:stop]))


def _from_uneven(name: str, arrays: list[Array], missing: Array) -> GivenColumn:
    """Take arrays of different shapes, which are those of the rows that are not ``missing``.

    Empty lists are ignored in finding the dtype and the number of axes.
    """
    telling = [array for array in arrays if array.shape != (0,)] or arrays
    for array in telling:
        if np.ma.is_masked(array):
            raise SourceError(f"A sample of {name} has masked values. Fill them, as with NaN, or leave them out.")
        if array.ndim != telling[0].ndim:
            raise SourceError(
                f"Samples of {name} are {format_shape(telling[0].shape)} and {format_shape(array.shape)}. "
                "They may differ in size, but give them the same number of axes."
            )
    shape = tuple(size or None for size in common_shape(array.shape for array in telling))
    shape = shape if None in shape else (None, *shape[1:])
    dtype = as_field_dtype(np.result_type(*{array.dtype for array in telling}))
    samples: list[Array | None] = [None] * len(missing)
    for place, array in zip(np.flatnonzero(~missing).tolist(), arrays):
        if array.shape != (0,):
            samples[place] = BESIDE_NAN.apply(array, dtype, f"In {name}")
    spec = _checked(FieldSpec(name, shape, dtype, mean_values=sum(array.size for array in arrays) / len(samples)))
    return GivenColumn(
        spec, len(samples), lambda start, stop: Ragged.with_gaps(samples[start:stop], dtype, shape), True
    )
