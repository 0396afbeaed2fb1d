"""Makes a ``GivenBatch`` of a dict, a data frame, an Arrow table, an xarray Dataset or an AnnData."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.objects.alignment import aligned
from zarrloader.ingestion.objects.columns import GivenColumn, arrow_columns, column_of, side_by_side
from zarrloader.ingestion.objects.labelled import (
    array_column,
    dataset_columns,
    feature_columns,
    row_coordinates,
    row_dimension,
)
from zarrloader.ingestion.objects.python_values import is_a
from zarrloader.store.schema import SAMPLE
from zarrloader.tables.features import MATRIX_FIELD, columns_for_matrix
from zarrloader.writing.specs import TextAs

_KINDS = "a dict of arrays, a DataFrame, an Arrow table, an xarray Dataset or an AnnData"


class GivenBatch(NamedTuple):
    """The columns of one batch that a program has given, and what identifies its rows."""

    columns: list[GivenColumn]
    #: The names of the columns that only identify the rows, as a data frame's index does.
    indexes: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    #: The ``pandas.Index`` of the batch's rows, if it has one.
    index: Any = None
    #: The coordinates along the rows of a dict's DataArrays. ``write`` stores them, and to ``add_fields`` they only
    #: identify the rows.
    coordinates: tuple[GivenColumn, ...] = ()

    @property
    def rows(self) -> int:
        return self.columns[0].rows


def is_one_batch(data: Any) -> bool:
    return (
        isinstance(data, Mapping) or hasattr(data, "shape") or is_a(data, "pyarrow", "Table", "RecordBatch")
    ) and not is_a(data, "datasets", "Dataset")


def batches_of(data: Any) -> Iterator[tuple[str, GivenBatch]]:
    """The batches of ``data`` that have any rows. Each comes with its title, which is what error messages call it."""
    if isinstance(data, str | bytes | os.PathLike):
        raise UsageError(f"The data is a path. Files are read by zarrloader.ingest; this takes {_KINDS}.")
    if is_a(data, "datasets", "Dataset"):
        data = data.with_format("arrow").iter(1000)
    if is_one_batch(data):
        numbered: Iterable[tuple[str, Any]] = [("The data", data)]
    elif isinstance(data, Iterable):
        numbered = ((f"Batch {number} (counted from 0)", batch) for number, batch in enumerate(_items(data)))
    else:
        raise UsageError(f"The data is a {type(data).__name__}. Give {_KINDS}, or an iterable of such batches.")
    for title, container in numbered:
        try:
            batch = _checked(_batch_of(container, alone=container is data))
        except SourceError as error:
            raise error if container is data else SourceError(f"{title}: {error}") from None
        if batch.rows:
            yield title, batch


def _items(batches: Iterable[Any]) -> Iterator[Any]:
    """Iterate over the batches, and raise if the user's function has raised ``StopIteration``.

    Python's ``map`` and similar iterators pass that exception on, so it would look like the end of the data.
    """
    iterator = iter(batches)
    while True:
        try:
            batch = next(iterator)
        except StopIteration as stop:
            raised_in = stop.__traceback__ and stop.__traceback__.tb_next
            is_builtin = type(iterator).__module__ in ("builtins", "itertools")
            if is_builtin and raised_in and not raised_in.tb_frame.f_code.co_name.endswith(("__next__", "next")):
                name = raised_in.tb_frame.f_code.co_name
                raise RuntimeError(f"The function {name} raised StopIteration while it made a batch.") from stop
            return
        yield batch


def _batch_of(data: Any, alone: bool) -> GivenBatch:
    if is_a(data, "xarray", "Dataset"):
        return _from_dataset(data)
    if isinstance(data, Mapping):
        entries, index = aligned(data)
        columns = [_column_of_entry(str(name), values) for name, values in entries.items()]
        return GivenBatch(columns, index=index, coordinates=tuple(row_coordinates(entries, columns)))
    if is_a(data, "xarray", "DataArray") and _has_a_name(data):
        return _batch_of({data.name: data}, alone)
    if (is_a(data, "pandas", "Series") or is_a(data, "polars", "Series")) and _has_a_name(data):
        return _batch_of(data.to_frame(), alone)
    if is_a(data, "pandas", "DataFrame"):
        return _folded(_from_frame(data))
    if is_a(data, "anndata", "AnnData"):
        return _from_anndata(data)
    if is_a(data, "pyarrow", "Table", "RecordBatch"):
        return _folded(GivenBatch(arrow_columns(data)))
    if is_a(data, "polars", "DataFrame"):
        return _batch_of(data.to_arrow(), alone)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _folded(GivenBatch([column_of(name, data[name]) for name in data.dtype.names]))
    if alone:
        raise UsageError('The data is one array, and its field needs a name. Give it in a dict, as in {"x": array}.')
    raise SourceError(f'It is a {type(data).__name__}. Give {_KINDS}, as in {{"x": x, "y": y}}.')


def _has_a_name(array: Any) -> bool:
    return isinstance(array.name, str) and bool(array.name)


def _checked(batch: GivenBatch) -> GivenBatch:
    if not batch.columns:
        raise SourceError("There are no fields. Give at least one.")
    first, seen = batch.columns[0], set()
    for column in batch.columns:
        if column.rows != first.rows:
            raise SourceError(
                f"There are {first.rows:,} rows of {first.spec.name} and {column.rows:,} of {column.spec.name}. "
                "Give every field one entry for each row."
            )
        if column.spec.name in seen:
            raise SourceError(f"Two fields are named {column.spec.name!r}. Rename one.")
        seen.add(column.spec.name)
    return batch


def _from_frame(frame: Any) -> GivenBatch:
    columns = [column_of(str(title), series) for title, series in frame.items()]
    indexes = []
    for level, title in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        only_counts = title is None and frame.index.nlevels == 1 and values.dtype.kind in "iu"
        name = str(title) if title is not None else f"index{level or ''}"
        if not only_counts and name not in frame.columns:
            indexes.append(column_of(name, values))
    return GivenBatch([*columns, *indexes], tuple(index.spec.name for index in indexes), index=frame.index)


def _folded(batch: GivenBatch) -> GivenBatch:
    """Join the number columns of a wide table into one 2-D field, as an ingest of the same table would."""
    specs = [column.spec for column in batch.columns if column.spec.name not in batch.indexes]
    names = set(columns_for_matrix([spec.name for spec in specs if not spec.shape and spec.dtype.kind in "iuf"]))
    if not names:
        return batch
    matrix = side_by_side(MATRIX_FIELD, [column for column in batch.columns if column.spec.name in names])
    others = [column for column in batch.columns if column.spec.name not in names]
    said = f"{len(names):,} columns of numbers become the field {MATRIX_FIELD}."
    return batch._replace(columns=[matrix, *others], notices=(said,))


def _from_dataset(dataset: Any) -> GivenBatch:
    along = row_dimension(dataset)
    notices = (f"Rows run along {along}. For another dimension, rename it to {SAMPLE}.",) if along != SAMPLE else ()
    return GivenBatch(
        dataset_columns(dataset, along), tuple(map(str, dataset.coords)), notices, dataset.indexes.get(along)
    )


def _column_of_entry(name: str, values: Any) -> GivenColumn:
    return array_column(name, values) if is_a(values, "xarray", "DataArray") else column_of(name, values)


def _from_anndata(cells: Any) -> GivenBatch:
    """The batch gets the same fields as an ingest of the AnnData's file would give."""
    genes = tuple(map(str, cells.var_names))
    matrices = {"x": cells.X} | {name: layer for name, layer in cells.layers.items() if name is not None}
    columns = [column_of(name, each).with_spec(features=genes) for name, each in matrices.items() if each is not None]
    if columns:
        columns[0] = columns[0].with_spec(feature_columns=feature_columns(cells.var))
    if (raw := cells.raw) is not None:
        described = {"features": tuple(map(str, raw.var_names)), "feature_columns": feature_columns(raw.var)}
        columns.append(column_of("raw_x", raw.X).with_spec(**described))
    columns += [column_of(name, embedding) for name, embedding in cells.obsm.items()]
    index = str(cells.obs.index.name or "obs_names")
    if index not in cells.obs.columns:
        columns.append(column_of(index, cells.obs_names).with_spec(text_as=TextAs.STRINGS))
    for title, series in cells.obs.items():
        is_taken = any(column.spec.name == title for column in columns)
        columns.append(column_of(f"obs_{title}" if is_taken else str(title), series))
    return GivenBatch(columns, (index,), index=cells.obs_names)
