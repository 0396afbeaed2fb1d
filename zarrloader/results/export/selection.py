"""``ExportedRows``, the rows and fields of an export, which every format reads a few MB at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from zarrloader.arrays import TEXT, Array, offsets_of, spans, text_array
from zarrloader.errors import UsageError
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import ALL
from zarrloader.rows import Dense, Rows
from zarrloader.store.description import Static
from zarrloader.store.erasure import is_hidden
from zarrloader.store.large_rows import slabs_of_rows
from zarrloader.store.layouts import layout_of
from zarrloader.store.layouts.base import EntryKind
from zarrloader.store.schema import ROW, Field, sample_bytes
from zarrloader.store.store import Store
from zarrloader.writing.stream import Slab

#: A pretend field for the row numbers, so that formats can read them like any other field.
ROW_FIELD = Field(ROW, (), np.dtype(np.int64))
#: A slab has about this many bytes, or one row if that is larger.
SLAB_BYTES = 8 << 20
_MOST_SLAB_ROWS = 1 << 16
#: The length of texts is only estimated, so a slab has at most this many chunks of them.
_MOST_TEXT_CHUNKS = 4
#: The store makes a field sparse wherever that saves space, as for one-hot labels. Up to this width, such a field is
#: exported dense and compressed, because Parquet and ``.npz`` have only awkward ways to leave out zeros.
_WIDEST_EXPANDED = 1024
_TIME_UNITS = ("s", "ms", "us", "ns")


class TextSurvey(NamedTuple):
    longest: int
    has_missing: bool
    has_nul: bool


@dataclass(frozen=True)
class ExportedRows:
    store: Store
    fields: Sequence[Field]
    #: A function that gives the row numbers in ascending order, some at a time.
    numbers: Callable[[], Iterable[Array]]
    count: int
    #: The static arrays to export, if the format can hold them. They are all the store's, unless fields were named.
    statics: Sequence[Static] = ()
    #: Whether each row gets a file of its own.
    file_for_each_row: bool = False
    _surveys: dict[str, TextSurvey] = field(default_factory=dict, init=False)
    _time_units: dict[str, str] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, manifest: CommittedManifest, split: str | None, names: Any) -> ExportedRows:
        store, members = manifest.store, manifest.members(ALL if split is None else split)
        everything = [*store.fields, *store.statics]
        wanted = everything if names is None else list(names) if _are_several(names) else [names]
        statics = [static for name, static in store.statics.items() if name in wanted]
        fields = store.pick(name for name in wanted if name not in (ROW, *store.statics))
        if not fields:
            raise UsageError("fields names no field, so there is nothing to export. Name one, or leave it out.")
        return cls(store, fields, members.slabs, members.count, statics)

    def only(self, row: int) -> ExportedRows:
        return replace(self, numbers=lambda: [np.array([row], np.int64)], count=1)

    def without(self, rows: Array) -> ExportedRows:
        """The selection without some of its rows."""
        return replace(
            self, numbers=lambda: (np.setdiff1d(each, rows) for each in self.numbers()), count=self.count - len(rows)
        )

    def in_given_types(self) -> ExportedRows:
        return replace(self, fields=list(map(self.in_given_type, self.fields)))

    def in_given_type(self, field: Field) -> Field:
        """An added field with its integer or boolean type, if it is float64 only because of rows that are not exported.

        The export is then the same before and after those rows are filled.
        """
        given = self.store.catalogue.given_types.get(field.name)
        if given is None or field.dtype != np.float64 or field.layout != "dense":
            return field
        slabs = (slab for rows in self.numbers() for _, slab in slabs_of_rows(self.store, field, rows))
        with np.errstate(invalid="ignore"):
            fits = all((run.astype(given) == run).all() for slab in slabs for run in slab.runs())
        return replace(field, dtype=np.dtype(given)) if fits else field

    def slabs(self, fields: Sequence[Field], expanded: Sequence[Field] = ()) -> Iterator[Slab]:
        """The rows as they are stored, in slabs. The size of a slab allows for making the ``expanded`` fields dense."""
        texts = [self.store.specs(each)[0].chunk_rows * _MOST_TEXT_CHUNKS for each in fields if each.kind == "text"]
        dense = {each.name for each in expanded}
        for many in self.numbers():
            for start, stop in spans(0, len(many), min([_MOST_SLAB_ROWS, *texts])):
                rows = many[start:stop]
                sizes = (self._row_bytes(each, rows, each.name in dense) for each in fields)
                ends, low = offsets_of(sum(sizes, np.zeros(len(rows), np.int64))), 0
                while low < len(rows):
                    high = max(low + 1, int(np.searchsorted(ends, ends[low] + SLAB_BYTES, "right")) - 1)
                    yield {each.name: self.take(each, rows[low:high]) for each in fields}
                    low = high

    def take(self, field: Field, rows: Array) -> Rows:
        if field.name == ROW:
            return Dense(rows)
        taken = self.store.take(stored := self.store.fields[field.name], rows)
        return taken if field.dtype == stored.dtype else taken.converted(lambda values: values.astype(field.dtype))

    def _row_bytes(self, field: Field, rows: Array, is_expanded: bool) -> Array:
        if field.kind == "text":
            return np.full(len(rows), int(self.store.row_bytes(field)))
        if field.layout == "dense" or (field.layout == "sparse" and is_expanded):
            return np.full(len(rows), sample_bytes(field.shape, TEXT if field.kind == "category" else field.dtype))
        layout = layout_of(field)
        entry_bytes = layout.row_bytes(1) - layout.row_bytes(0)
        return (layout.row_bytes(0) + self._entries(field, rows) * entry_bytes).astype(np.int64)

    def _entries(self, field: Field, rows: Array) -> Array:
        """The number of stored entries in each of these rows of a sparse or ragged field."""
        path = next(role.path for role in layout_of(field).arrays if role.entry_kind is EntryKind.OFFSET)
        starts, stops = self.store.arrays[path].row_ranges(rows)
        return stops - starts

    def nonzeros(self, field: Field) -> int:
        return sum(int(self._entries(field, rows).sum()) for rows in self.values(ROW_FIELD))

    def indptr(self, field: Field) -> Iterator[Array]:
        """The ``indptr`` of a sparse field's exported rows, some at a time."""
        yield (ends := np.zeros(1, np.int64))
        for rows in self.values(ROW_FIELD):
            yield (ends := ends[-1] + np.cumsum(self._entries(field, rows)))

    def rows_of(self, field: Field) -> Iterator[Rows]:
        return (slab[field.name] for slab in self.slabs([field]))

    def values(self, field: Field) -> Iterator[Array]:
        """The values of a field that is not ragged, as dense arrays of some rows each. Categories come as text."""
        return (self.decoded(field, slab[field.name]) for slab in self.slabs([field], expanded=[field]))

    def decoded(self, field: Field, rows: Rows) -> Array:
        values = rows.to_dense()
        if field.kind != "category":
            return values
        # `Store.decode` is not used, because it copies all the categories, which may be millions of file names.
        texts = np.full(len(values), None, TEXT)
        texts[values >= 0] = self.store.categories(field.name)[values[values >= 0]]
        return texts

    def categories(self, field: Field) -> tuple[Array, Array]:
        """The categories that are not erased, and each stored code's new code. The last of those is for the code -1."""
        texts = self.store.categories(field.name)
        kept = np.array(
            [not is_hidden(text) for text in texts] if len(self.store.erased) else [True] * len(texts), bool
        )
        return texts[kept], np.append(np.cumsum(kept) - 1, -1).astype(np.int32)

    def survey(self, field: Field) -> TextSurvey:
        """Go through a field of text or categories once, and note what a format needs to know of it beforehand."""
        if field.name not in self._surveys:
            longest, has_missing, has_nul = 0, False, False
            for values in self.values(field):
                texts = set(values.tolist())
                has_missing = has_missing or None in texts
                texts.discard(None)
                longest, has_nul = max([longest, *map(len, texts)]), has_nul or any("\0" in text for text in texts)
            self._surveys[field.name] = TextSurvey(longest, has_missing, has_nul)
        return self._surveys[field.name]

    def time_unit(self, field: Field) -> str:
        if field.name not in self._time_units:
            self._time_units[field.name] = exact_time_unit(self.values(field))
        return self._time_units[field.name]


def _are_several(names: object) -> bool:
    return isinstance(names, Iterable) and not isinstance(names, str)


def exact_time_unit(portions: Iterable[Array]) -> str:
    """The coarsest of ``_TIME_UNITS`` in which all these times are whole numbers."""
    units = list(_TIME_UNITS)
    for times in portions:
        present = times[~np.isnat(times)]
        while len(units) > 1 and (present.astype(f"{times.dtype.kind}8[{units[0]}]") != present).any():
            del units[0]
    return units[0]


def as_iso(times: Array, unit: str) -> Array:
    """Dates and durations as text, and None where they are missing."""
    if times.dtype.kind == "M":
        texts = np.datetime_as_string(times.astype(f"M8[{unit}]")).astype(TEXT)
        texts[np.isnat(times)] = None
        return texts
    # In ISO 8601, a negative duration does not begin with a minus, which a spreadsheet would take for a formula.
    return text_array([None if np.isnat(each) else pd.Timedelta(each).isoformat() for each in times])


def is_text(field: Field) -> bool:
    return field.kind in ("text", "category")


def stays_sparse(field: Field) -> bool:
    return field.layout == "sparse" and field.shape[0] > _WIDEST_EXPANDED


# Reasons why a format cannot hold a field, which several formats share


def varies_in_size(field: Field) -> str | None:
    return "its samples differ in size" if field.layout == "ragged" else None


def has_complex_numbers(field: Field) -> str | None:
    return "it has complex numbers" if field.dtype.kind == "c" else None


def has_odd_times(field: Field) -> str | None:
    unit = np.datetime_data(field.dtype)[0] if field.kind == "time" else None
    if unit in ("ps", "fs", "as"):
        return "its times are finer than nanoseconds"
    return "its durations have no fixed length" if unit in ("Y", "M", "generic") and field.dtype.kind == "m" else None


def has_nul(selection: ExportedRows, field: Field) -> str | None:
    return "one of its texts has the character NUL" if is_text(field) and selection.survey(field).has_nul else None
