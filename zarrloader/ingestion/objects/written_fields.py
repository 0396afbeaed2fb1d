"""``WrittenFields``, which settles the fields of a ``zl.write``, and converts each batch to slabs of those fields."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT, common_shape, fits
from zarrloader.errors import ReadAgain, SourceError, UsageError
from zarrloader.ingestion.objects.columns import GivenColumn
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.objects.fitting import (
    as_keywords,
    converted,
    fitted,
    is_all_missing,
    is_blank,
    require_same_fields,
    with_declared_categories,
)
from zarrloader.ingestion.objects.labelled import in_order_of_features, transposed
from zarrloader.ingestion.objects.lookahead import LOOKAHEAD_ROWS
from zarrloader.ingestion.plan.appending import (
    FLOAT,
    has_nan,
    may_be_lacking,
    needed_type,
    stored_spec,
    type_when_lacking,
)
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.plan import FieldOrigin, PlannedField
from zarrloader.ingestion.plan.planner import with_asked_types
from zarrloader.ingestion.recipe import EVERY_FLOAT, MULTIHOT, RAGGED
from zarrloader.media.masks import masks_by_picture, require_aligned
from zarrloader.rows import Dense
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import CODES, PROVENANCE, SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.describing import Describer
from zarrloader.writing.in_process import slab_spans
from zarrloader.writing.specs import FieldSpec, provenance_specs
from zarrloader.writing.stream import Slab


class WrittenFields:
    """The fields are those of the store ``base``, or without one those of the first batch.

    ``earlier_dtypes`` are the ``dtype`` options that the store has recorded. Later batches may still change a field. In
    an append, its type changes with its first missing value, or with its first real one. In any write, a batch may show
    that its samples vary along a further axis.
    """

    def __init__(
        self, first: GivenBatch, dtypes: Mapping[str, str], earlier_dtypes: Mapping[str, str], base: Store | None
    ) -> None:
        namer = FieldNamer()
        names = ((each, namer.claim(each.spec.name, each.spec.shape)) for each in first.columns)
        self._names = {
            each.spec.name: name for each, name in names if not each.is_optional or base is None or name in base.fields
        }
        #: The fields that later rows may lack.
        self.optional = tuple(self._names[each.spec.name] for each in first.columns if each.is_optional and not base)
        #: The names of the fields that the data gives.
        self.given = list(self._names.values())
        self._dtypes = {
            name: earlier_dtypes[name]
            for name in (*self.given, EVERY_FLOAT)
            if earlier_dtypes.get(name, MULTIHOT) != MULTIHOT
        }
        self._dtypes |= dtypes
        self._base = base
        self._model = "the first batch" if base is None else base.storage.url
        self._source_code = len(base.categories(SOURCE_FILE)) if base else 0
        #: The name that these rows get in ``source_file``.
        self.source = f"<write {len(base.sources()['recipes']) + 1 if base else 1}>"
        self.notices = [*first.notices, *namer.notices]
        #: Holds the grid that every batch must lie on.
        self.describer = Describer(base)
        given = self._as_asked(first, "The data")
        while base is None and (finding := _misplaced_masks(given, [each.spec for each in given.values()], "the data")):
            if not isinstance(finding, ReadAgain) or finding.dtypes.keys() <= self._dtypes.keys():
                break
            self._dtypes |= finding.dtypes
            self.notices.append(as_keywords(str(finding)))
            given = self._as_asked(first, "The data")
        self._asked_ragged = {name for name, wanted in self._dtypes.items() if wanted == RAGGED}
        #: For each field of arrays, the shape that all its samples so far have in common.
        self._shapes = {name: field.shape for name, field in base.fields.items()} if base else {}
        # From here on, `_widened` decides which axes vary, so "ragged" is dropped from the dtypes.
        self._dtypes = {name: wanted for name, wanted in self._dtypes.items() if wanted != RAGGED}
        self._own = [column.spec for column in given.values()] if base is None else self._specs_in(base, given)
        if base is None:
            self.describer.add_fields(self.specs)
        #: The fields in which no batch has had a real value yet.
        self._unfilled = set(given)

    @property
    def specs(self) -> list[FieldSpec]:
        """The fields as the batches so far need them, followed by ``source_file`` and ``source_row``."""
        return [*self._own, *provenance_specs((self.source,))]

    def columns(self, title: str, batch: GivenBatch, first_row: int) -> list[GivenColumn]:
        """A column for each of ``specs``, which this batch may change.

        ``first_row`` counts the rows before the batch.
        """
        require_same_fields(title, [column.spec.name for column in self._wanted(batch)], list(self._names))
        given, rows = self._as_asked(batch, title), batch.rows
        if self._base is not None:
            self._own = [self._retyped(spec, given[spec.name]) if spec.name in given else spec for spec in self._own]
        self._own = [
            self._widened(spec, given[spec.name], first_row) if spec.name in given else spec for spec in self._own
        ]
        features = {spec.name: spec.features for spec in self._own}
        self.describer.add_rows([in_order_of_features(each.spec, features[name]) for name, each in given.items()])
        if finding := _misplaced_masks(given, self._own, title):
            raise SourceError(as_keywords(str(finding)))
        own = [
            fitted(given[spec.name], spec, title, self._model) if spec.name in given else self._lacking(spec, rows)
            for spec in self._own
        ]
        file, row = self.specs[-2:]
        return [
            *own,
            GivenColumn(file, rows, lambda start, stop: Dense(np.full(stop - start, self._source_code, CODES))),
            GivenColumn(row, rows, lambda start, stop: Dense(first_row + np.arange(start, stop))),
        ]

    def slabs(self, batches: Iterable[tuple[str, GivenBatch]]) -> Iterator[Slab]:
        rows = 0
        for title, batch in batches:
            yield from slabs_of(self.columns(title, batch, rows), 0, batch.rows)
            rows += batch.rows

    def _wanted(self, batch: GivenBatch) -> list[GivenColumn]:
        return [column for column in batch.columns if not column.is_optional or column.spec.name in self._names]

    def _as_asked(self, batch: GivenBatch, title: str) -> dict[str, GivenColumn]:
        """The batch's columns under the fields' names, and in the types that ``dtype`` asks for."""
        columns = [column.with_spec(name=self._names[column.spec.name]) for column in self._wanted(batch)]
        columns = [transposed(column, self.describer.axes_of(column.spec.name)) for column in columns]
        asked = with_asked_types([PlannedField(column.spec, FieldOrigin.VARIABLE) for column in columns], self._dtypes)
        return {
            planned.name: converted(column, planned.spec, planned.cast, f"{title}: in {planned.name}")
            for column, planned in zip(columns, asked)
        }

    def _specs_in(self, base: Store, given: Mapping[str, GivenColumn]) -> list[FieldSpec]:
        stored = [field for field in base.fields.values() if field.name not in PROVENANCE]
        if unknown := [name for name in given if name not in base.fields]:
            raise UsageError(
                f"{base.storage.url} has no field {listing(unknown)}; "
                f"it has {listing(field.name for field in stored)}. "
                "Leave that out, or give it to the old rows first with add_fields."
            )
        lack = f"the data gives only {listing(given)}"
        self.notices += [may_be_lacking(base, field, lack) for field in stored if field.name not in given]
        specs = with_declared_categories([stored_spec(base, field) for field in stored], given)
        specs = [
            spec if spec.name in given else replace(spec, dtype=type_when_lacking(field))
            for spec, field in zip(specs, stored)
        ]
        return [spec if spec.dtype == TEXT else replace(spec, categories=()) for spec in specs]

    def _retyped(self, spec: FieldSpec, column: GivenColumn) -> FieldSpec:
        assert self._base is not None
        if spec.dtype.kind in "biu" and not spec.is_ragged:
            return replace(spec, dtype=FLOAT) if _has_gaps(column) else spec
        if spec.name not in self._unfilled or is_all_missing(column):
            return spec
        self._unfilled.remove(spec.name)
        needed = needed_type(self._base, self._base.fields[spec.name], column.spec)
        return spec if needed is None else replace(column.spec, dtype=needed)

    def _widened(self, spec: FieldSpec, column: GivenColumn, first_row: int) -> FieldSpec:
        """Mark the axes along which this batch is the first to differ as varying, if the field allows that."""
        given = column.spec
        if not spec.shape or len(given.shape) != len(spec.shape) or spec.content or given.content or is_blank(given):
            return spec
        shape = self._shapes[spec.name] = common_shape([self._shapes.get(spec.name, given.shape), given.shape])
        if self._base is None:
            may_vary = spec.name in self._asked_ragged or (column.may_vary and first_row < LOOKAHEAD_ROWS)
        # An append never makes a dense field ragged, which its readers would not expect.
        else:
            may_vary = spec.name in self._asked_ragged and spec.is_ragged
        if fits(given.shape, spec.shape) or not may_vary:
            return spec
        spec = replace(spec, shape=shape, mean_values=column.mean_values, features=None, source_nonzeros=None)
        self.describer.widen(spec)
        return spec

    def _lacking(self, spec: FieldSpec, rows: int) -> GivenColumn:
        assert self._base is not None
        field = self._base.fields[spec.name]
        layout = layout_of(replace(field, dtype=FLOAT) if spec.dtype == FLOAT else field)
        return GivenColumn(spec, rows, lambda start, stop: layout.missing(stop - start))


def slabs_of(columns: Sequence[GivenColumn], start: int, stop: int) -> Iterator[Slab]:
    for low, high in slab_spans([column.spec for column in columns], start, stop):
        yield {column.spec.name: column.read(low, high) for column in columns}


def _misplaced_masks(given: Mapping[str, GivenColumn], specs: Sequence[FieldSpec], title: str) -> SourceError | None:
    contents = {spec.name: spec.content for spec in specs}
    for name, masks in masks_by_picture([spec for spec in specs if spec.name in given]).items():
        columns = [given[each] for each in (name, *masks)]
        for slab in slabs_of(columns, 0, columns[0].rows):
            try:
                require_aligned(name, contents[name], columns[0].spec.content_is_asked, slab.pop(name), slab, title)
            except SourceError as finding:
                return finding
    return None


def _has_gaps(column: GivenColumn) -> bool:
    if column.spec.dtype.kind != "f" or column.spec.is_ragged:
        return is_all_missing(column)
    return any(has_nan(column.read(*span)) for span in slab_spans([column.spec], 0, column.rows))
