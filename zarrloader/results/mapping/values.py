"""Checks what the user's function returns to ``map``, and converts it to rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, common_shape
from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.columns import GivenColumn, column_of
from zarrloader.ingestion.objects.fitting import fitted, is_all_missing, is_blank
from zarrloader.ingestion.objects.labelled import array_column
from zarrloader.ingestion.objects.python_values import FLOAT, as_numpy, is_a
from zarrloader.ingestion.plan.agreement import described
from zarrloader.rows import Dense, Rows
from zarrloader.store.schema import ORIGIN, ROW
from zarrloader.text import listing, plural
from zarrloader.writing.comparing import are_same_values
from zarrloader.writing.specs import DatasetGrid, FieldSpec
from zarrloader.writing.stream import Slab

NOTHING_STORED = "Nothing was stored."


class ResultType(NamedTuple):
    """The type that the results under one key have had so far."""

    spec: FieldSpec
    #: Whether the results came as a list of arrays, which may differ in size.
    may_vary: bool
    #: Whether any result has shown its type. None and an empty list do not.
    is_known: bool
    #: Whether the results are integers or booleans, which have become float64 only because some are missing.
    has_gaps: bool = False

    def joined_with(self, later: ResultType, where: str) -> ResultType:
        """The type that holds both this and a later one. It is ``self``, the very object, if nothing has to change."""
        first, other = self.spec, later.spec
        if not self.is_known or not later.is_known:
            known, unknown = (later, self) if later.is_known else (self, later)
            if is_blank(unknown.spec) and known.may_vary and not known.spec.is_ragged:
                return known.with_shape((None, *known.spec.shape[1:]))
            if known.is_known and known.spec.dtype.kind in "biu" and not known.spec.shape:
                return known._replace(spec=replace(known.spec, dtype=FLOAT), has_gaps=True)
            return later if is_blank(other) and not known.is_known and not is_blank(first) else known
        are_integers = all(each.has_gaps or each.spec.dtype.kind in "biu" for each in (self, later))
        if are_integers and first.shape == other.shape and self.has_gaps != later.has_gaps:
            return self if self.has_gaps else self._replace(spec=replace(first, dtype=FLOAT), has_gaps=True)
        is_alike = first.dtype == other.dtype and (first.source_nonzeros is None) == (other.source_nonzeros is None)
        if is_alike and first.shape == other.shape:
            return self
        if is_alike and len(first.shape) == len(other.shape) and (self.may_vary or later.may_vary):
            shape = common_shape([first.shape, other.shape])
            return self if shape == first.shape else self.with_shape(shape)
        step = "Give it one type and shape in every batch"
        if is_alike and len(first.shape) == len(other.shape):
            step = "If its samples differ in size, return a list of arrays, without padding"
        raise SourceError(
            f"The result {first.name!r} has changed: a sample was {_described(first)}, and is {_described(other)} "
            f"{where}. {step}. {NOTHING_STORED}"
        )

    def with_shape(self, shape: tuple[int | None, ...]) -> ResultType:
        spec = self.spec
        mean_values = spec.mean_values if spec.is_ragged else float(np.prod(spec.shape))
        return ResultType(replace(spec, shape=shape, mean_values=mean_values, features=None), True, True)


def _described(spec: FieldSpec) -> str:
    return described(spec) + " in a sparse matrix" * (spec.source_nonzeros is not None)


def in_type(rows: Rows, spec: FieldSpec, wanted: FieldSpec) -> Rows:
    """Convert rows from the spec that they had to the ``wanted`` one, which later results have made necessary."""
    if (spec.shape, spec.dtype) == (wanted.shape, wanted.dtype):
        return rows
    column = GivenColumn(spec, len(rows), lambda start, stop: rows[start:stop])
    return fitted(column, wanted, "A result", "the other batches").read(0, len(rows))


class ResultConverter:
    """Converts each result to a slab. The first result sets the keys and their types, which later ones may widen.

    Attributes
    ----------
    types : dict
        By key. When a type changes, this is replaced by another dict.
    in_bfloat16 : set of str
        The keys whose float32 has only the precision of bfloat16.
    """

    def __init__(self) -> None:
        self.types: dict[str, ResultType] = {}
        self.in_bfloat16: set[str] = set()

    def slab_of(self, result: Any, rows: Array) -> Slab:
        """Convert the result for these rows. The values are copied, since the function may reuse its arrays."""
        if type(result) is not dict or result.keys() != self.types.keys():
            result = self._with_checked_keys(result, rows)
        slab: Slab = {}
        for name, values in result.items():
            known = self.types.get(name)
            if known and type(values) is not np.ndarray and _is_dense_tensor(values):
                values = as_numpy(values)
            # This is the fast path. Nearly every result is an array like the last one, and a batch may take
            # microseconds.
            if (
                known
                and type(values) is np.ndarray
                and values.dtype == known.spec.dtype != TEXT
                and values.shape == (len(rows), *known.spec.shape)
                and known.spec.source_nonzeros is None
            ):
                slab[name] = Dense(values.copy())
            else:
                slab[name] = self._rows_of(name, values, rows)
        return slab

    def _with_checked_keys(self, result: Any, rows: Array) -> dict[str, Any]:
        example = 'such as {"prediction": values}, with an entry for each sample'
        if is_a(result, "pandas", "DataFrame") or is_a(result, "polars", "DataFrame"):
            result = {name: result[name] for name in result.columns}
        if not isinstance(result, Mapping):
            raise SourceError(
                f"The function returned {'None' if result is None else f'a {type(result).__name__}'} {_for(rows)}. "
                f"It must return a dict, {example}. {NOTHING_STORED}"
            )
        for key in (key for key in result if not isinstance(key, str)):
            raise SourceError(f"The function returned the key {key!r}. Keys become names of fields, so give text.")
        if ROW in result and not np.array_equal(as_numpy(result[ROW]), rows):
            raise SourceError(
                f"The function returned another {ROW!r} than its batch has, {_for(rows)}. Return one entry for each "
                f"sample, in the batch's order. {NOTHING_STORED}"
            )
        entries = {key: values for key, values in result.items() if key not in (ROW, ORIGIN)}
        if self.types and (odd := entries.keys() ^ self.types.keys()):
            raise SourceError(
                f"The function returned {listing(map(repr, entries))} {_for(rows)}, and "
                f"{listing(map(repr, self.types))} before. Return {listing(map(repr, sorted(odd)))} for every batch, "
                f"or for none. {NOTHING_STORED}"
            )
        if not entries:
            raise SourceError(f"The function returned no result to store. Return a dict {example}.")
        return entries

    def _rows_of(self, name: str, values: Any, rows: Array) -> Rows:
        values, dims = (values[1], values[0]) if _names_its_axes(values) else (values, None)
        column = _column(name, values, rows)
        if dims is not None:
            column = column.with_spec(axes=_sample_axes(name, dims, column))
        if name in self.types and not _have_same_axes(column.spec, self.types[name].spec):
            raise SourceError(
                f"The result {name!r} has other axes or coordinates {_for(rows)} than before. Give it the same ones "
                f"in every batch. {NOTHING_STORED}"
            )
        if "bfloat16" in str(getattr(values, "dtype", "")):
            self.in_bfloat16.add(name)
        is_known = not is_blank(column.spec) and not (_has_no_dtype(values) and is_all_missing(column))
        found = ResultType(column.spec, column.may_vary, is_known, _are_integers_with_gaps(values, column))
        self.join({name: found}, _for(rows))
        spec = self.types[name].spec
        return fitted(column, spec, f"The result {_for(rows)}", "the batches before").read(0, len(rows)).copy()

    def join(self, types: Mapping[str, ResultType], where: str) -> None:
        """Widen the types so that results of these ``types`` fit too, or raise if they cannot."""
        joined = {name: self.types.get(name, each).joined_with(each, where) for name, each in types.items()}
        if any(each is not self.types.get(name) for name, each in joined.items()):
            self.types = self.types | joined

    def in_latest_types(self, slab: Slab, types: Mapping[str, ResultType]) -> Slab:
        return {name: in_type(slab[name], types[name].spec, each.spec) for name, each in self.types.items()}


def _for(rows: Array) -> str:
    return f"for the batch that begins at row {rows[0]:,}"


def _is_dense_tensor(values: Any) -> bool:
    return is_a(values, "jax", "Array") or (is_a(values, "torch", "Tensor") and "sparse" not in str(values.layout))


def _has_no_dtype(values: Any) -> bool:
    return bool(getattr(values, "dtype", TEXT) == TEXT)


def _are_integers_with_gaps(values: Any, column: GivenColumn) -> bool:
    if column.spec.dtype != FLOAT or column.spec.shape:
        return False
    if isinstance(values, list | tuple):
        return all(value is None or isinstance(value, Integral | np.bool_) for value in values)
    # A masked array, or pandas' nullable integers.
    return getattr(getattr(values, "dtype", None), "kind", None) in ("b", "i", "u")


def _names_its_axes(values: Any) -> bool:
    """Whether a result is a pair of dimension names and values, as xarray takes one."""
    if not isinstance(values, tuple) or len(values) != 2 or values[1] is None or isinstance(values[1], str):
        return False
    dims = [values[0]] if isinstance(values[0], str) else values[0]
    return isinstance(dims, list | tuple) and bool(dims) and all(isinstance(dim, str) for dim in dims)


def _sample_axes(name: str, dims: Any, column: GivenColumn) -> tuple[str, ...]:
    names, count = [dims] if isinstance(dims, str) else list(dims), len(column.spec.shape)
    if len(names) not in (count, count + 1):
        raise SourceError(
            f"The result {name!r} has {count + 1} axes, and names {listing(names)}. Give a name for each, with the "
            f"batch's axis first. {NOTHING_STORED}"
        )
    return tuple(names[len(names) - count :])


def _have_same_axes(given: FieldSpec, first: FieldSpec) -> bool:
    if not given.axes or not first.axes:
        return True
    ours, theirs = (
        {each.name: each.values for each in (spec.grid or DatasetGrid()).statics} for spec in (given, first)
    )
    shared = ours.keys() & theirs.keys()
    return given.axes == first.axes and all(are_same_values(ours[name], theirs[name]) for name in shared)


def _column(name: str, values: Any, rows: Array) -> GivenColumn:
    is_a_list = isinstance(values, list | tuple | range) or is_a(values, "pyarrow", "Array", "ChunkedArray")
    if not is_a_list and not len(getattr(values, "shape", ())):
        raise SourceError(
            f"The result {name!r} is a single {type(values).__name__}, {_for(rows)}. Return an array or a list with "
            f"an entry for each sample. {NOTHING_STORED}"
        )
    column = array_column(name, values) if is_a(values, "xarray", "DataArray") else column_of(name, values)
    if column.rows != len(rows):
        raise SourceError(
            f"The result {name!r} has the length {column.rows:,} {_for(rows)}, which has "
            f"{plural(len(rows), 'sample')}. Return one entry for each, along the first axis. {NOTHING_STORED}"
        )
    if is_a(values, "pandas", "Series", "DataFrame") and _is_reordered(values.index, rows):
        raise SourceError(
            f"The index of the result {name!r} shows that it is not in the batch's order, {_for(rows)}. Put it back "
            f"with sort_index(). {NOTHING_STORED}"
        )
    return column


def _is_reordered(index: Any, rows: Array) -> bool:
    """Whether an index has the batch's positions or its row numbers, but in another order."""
    if index.dtype.kind not in "iu" or index.is_monotonic_increasing:
        return False
    return any(np.array_equal(np.sort(index), each) for each in (np.arange(len(rows)), rows))
