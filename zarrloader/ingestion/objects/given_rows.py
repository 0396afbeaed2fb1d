"""Takes in the values that are given to ``add_fields``, finds the row of each, and puts them in a ``Spool``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.objects.columns import GivenColumn
from zarrloader.ingestion.objects.containers import GivenBatch, batches_of, is_one_batch
from zarrloader.ingestion.objects.fitting import fitted, is_all_missing, is_blank, require_same_fields
from zarrloader.ingestion.objects.labelled import in_order_of_features, transposed
from zarrloader.ingestion.objects.loader_order import LoaderOrderCheck
from zarrloader.ingestion.objects.lookahead import with_settled_shapes
from zarrloader.ingestion.objects.numbering import numbering_for
from zarrloader.ingestion.objects.stored_values import require_stored
from zarrloader.ingestion.plan.agreement import fits_into
from zarrloader.ingestion.plan.appending import stored_spec
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.rows import Streamed
from zarrloader.store.schema import PADDING_ROW, PROVENANCE, ROW, VALID
from zarrloader.store.store import Store
from zarrloader.text import notice
from zarrloader.writing.describing import Describer
from zarrloader.writing.in_process import slab_spans
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.spool import NumberedRows, Spool
from zarrloader.writing.stream import Slab

_NO_VALUES = "There are no values to add. Give at least one field, for at least one row."


@dataclass
class GivenValues:
    """What is known about the values for some fields, once they have all arrived. The values are kept elsewhere."""

    specs: list[FieldSpec]
    #: A mask of the store's rows that get a value, and the first few values, unless those are too large to hold.
    has_value: Array
    first: Slab
    #: Set if the data has as many rows as the store had before an append. That is fine if the call only repeats an
    #: earlier one. If the call would change anything, this error is raised.
    row_count_error: SourceError | None = None
    #: The stored fields of which no old value is to stay. Their rows that are not given become missing.
    replaced_whole: frozenset[str] = frozenset()
    #: Whether the caller fills the fields one split after another, so that rows without a value are no surprise.
    comes_in_parts: bool = False

    def replaces_whole(self, name: str, store: Store) -> bool:
        """Whether none of the field's stored values would stay, given that replacing is allowed."""
        return name in self.replaced_whole or not self.lacking(store)

    def lacking(self, store: Store) -> int:
        """How many rows get no value. Erased rows need none, and are not counted."""
        erased = store.erased[store.erased < len(self.has_value)]
        return store.rows - len(store.erased) - int(self.has_value.sum() - self.has_value[erased].sum())


def require_possible_names(specs: Sequence[FieldSpec], store: Store) -> None:
    names = {spec.name for spec in specs}
    namer = FieldNamer()
    for field in store.fields.values():
        if field.name not in (*names, *PROVENANCE):
            namer.claim(field.name, field.shape)
    for spec in specs:
        if (possible := namer.claim(spec.name, spec.shape)) != spec.name:
            raise UsageError(
                f"{spec.name!r} cannot name a new field: it is reserved, is taken in another letter case, "
                f"or is no safe name for a folder. Use another, such as {possible!r}."
            )


def receive(data: Any, rows: Any, store: Store, may_replace: bool, spool: Spool) -> GivenValues:
    """Put all of ``data`` in the spool. ``rows`` is the argument of ``add_fields``, which may name each entry's row."""
    order_check = LoaderOrderCheck(store)
    batches = with_settled_shapes(batches_of(data))
    first = next(batches, None)
    if first is None:
        raise SourceError(_NO_VALUES)
    numbering = numbering_for(first[1], rows, store, may_replace, order_check)
    given = GivenValues([], np.zeros(store.rows, bool), {})
    describer = Describer(None)  # every batch must lie on the first one's grid
    for title, labelled in chain([first], batches):
        batch, numbers = numbering.numbered(title, labelled)
        columns = _fields_of(batch, store)
        if not given.specs:
            given.specs = [_spec_of(_in_stored_order(column, store), store) for column in columns]
            require_possible_names(given.specs, store)
            describer.add_fields(given.specs)
            describer.notices.clear()  # the commit will say what the names become
            # A clash with the store's grid is reported now, and not after hours of batches.
            if not may_replace:
                Describer(store).add_fields([spec for spec in given.specs if spec.name not in store.fields])
        columns = [transposed(column, describer.axes_of(column.spec.name)) for column in columns]
        features = {spec.name: spec.features for spec in given.specs}
        describer.add_rows([in_order_of_features(each.spec, features.get(each.spec.name)) for each in columns])
        for part, slab in _slabs(title, columns, given.specs, numbers):
            if not given.first:
                given.first = {
                    name: values[:0] if isinstance(values, Streamed) else values.copy() for name, values in slab.items()
                }
                # A model may take hours to make its batches, so a forgotten replace=True is reported now. If there is
                # only one batch, that waits until the end, because its labels may show that replace=True would be the
                # wrong advice.
                newest = store.newest()
                for spec in () if may_replace or is_one_batch(data) else given.specs:
                    if spec.name in newest.fields:
                        require_stored(newest, spec, [NumberedRows(part, slab)])
            numbering.look_at(part, slab)
            spool.add(part, slab)
            given.has_value[part] = True
    numbering.finish()
    for line in describer.notices:
        notice(line)
    given.row_count_error, given.specs = numbering.row_count_error, describer.without_contradicted(given.specs)
    if not given.first and not len(store.erased):
        raise SourceError("There are no values to add: every row is padding.")
    spool.finish()
    return given


def _spec_of(column: GivenColumn, store: Store) -> FieldSpec:
    """The spec for a column. If all its values are missing, it takes the type of the stored field of its name."""
    field = store.fields.get(column.spec.name)
    if field is not None and field.layout == "ragged":
        stored = stored_spec(store, field)
        if is_blank(column.spec) or is_all_missing(column):
            return stored
        if column.spec.shape and fits_into(column.spec, stored):
            return replace(stored, dtype=column.spec.dtype)
    if field is None or field.dtype.kind not in "fcmM" or not is_all_missing(column):
        return column.spec
    return replace(column.spec, shape=field.shape, dtype=field.dtype)


def _in_stored_order(column: GivenColumn, store: Store) -> GivenColumn:
    field = store.fields.get(column.spec.name)
    return transposed(column, field.axes) if field else column


def _fields_of(batch: GivenBatch, store: Store) -> list[GivenColumn]:
    """The batch's columns that hold values to store, without those that only identify the rows.

    ``source_file`` and ``source_row`` only identify rows. If there is nothing else, they are kept so that their names
    are refused. Coordinates along the rows only identify them too, unless they have a further axis, as the times of a
    forecast's steps do.
    """
    labels = {ROW, VALID, *batch.indexes}
    labels -= {
        spec.name
        for spec in (column.spec for column in batch.columns)
        if spec.is_coordinate and spec.shape and (spec.name not in store.fields or spec.name in store.catalogue.added)
    }
    columns = [column for column in batch.columns if column.spec.name not in labels]
    if not columns:
        raise SourceError(_NO_VALUES)
    return [column for column in columns if column.spec.name not in PROVENANCE] or columns


def _slabs(title: str, given: list[GivenColumn], specs: list[FieldSpec], numbers: Array) -> Iterator[NumberedRows]:
    """The batch's values in the fields' types, slab by slab. Rows that are a loader's padding are left out."""
    by_name = {column.spec.name: column for column in given}
    require_same_fields(title, list(by_name), [spec.name for spec in specs])
    columns = [fitted(by_name[spec.name], spec, title, "the first batch") for spec in specs]
    for start, stop in slab_spans(specs, 0, len(numbers)):
        part = NumberedRows(numbers[start:stop], {column.spec.name: column.read(start, stop) for column in columns})
        real = np.flatnonzero(part.numbers != PADDING_ROW)
        if len(real):
            yield part if len(real) == stop - start else part.picked(real)
