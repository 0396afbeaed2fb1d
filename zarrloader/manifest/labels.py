"""A scalar field seen as classes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import UsageError
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store
from zarrloader.text import format_shape

LABEL_NAMES = ("label", "labels", "y", "class", "target", "cell_type", "celltype", "clustername")
_MISSING = "(missing)"


@dataclass(frozen=True)
class Labels:
    """A code for every row. An append can add classes, but never changes the order of the old ones."""

    codes: Array
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def name(self, code: Any) -> str:
        value = self.values[code]
        if value is None or value != value:
            return _MISSING
        return str(int(value)) if isinstance(value, np.floating) and value.is_integer() else str(value)

    def sizes(self, members: RowSet) -> Array:
        sizes = np.zeros(len(self), np.int64)
        for start, stop in spans(0, members.end, 1 << 22):
            sizes += np.bincount(self.codes[start:stop][members.mask(start, stop)], minlength=len(self))
        return sizes


def scalar_field(store: Store, name: str) -> Field:
    field = store.field(name)
    if field.shape or field.dtype.kind == "c":
        raise UsageError(
            f"The field {name!r} holds {format_shape(field.shape)} {field.dtype} values a row, so it cannot "
            f"label rows. Use a field with one plain value a row, or ingest one column: --field NAME='VAR[:, 0]'."
        )
    return field


def column(store: Store, field: Field, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, Array]]:
    for first, values in store.slabs(field, start, stop):
        yield slice(first, first + len(values)), values.to_dense()


def read_labels(store: Store, name: str) -> Labels:
    field = scalar_field(store, name)
    if field.kind == "text":
        seen: dict[Any, int] = {}
        numbers = [[seen.setdefault(v, len(seen)) for v in part.tolist()] for _, part in column(store, field)]
        return Labels(np.concatenate(numbers), np.array(list(seen), object))
    if field.kind == "category":
        values = np.append(store.categories(name), np.array([None]))
    else:
        values = np.unique(np.concatenate([np.unique(part) for _, part in column(store, field)]))
    codes = np.empty(store.rows, np.min_scalar_type(len(values)))
    for rows, part in column(store, field):
        codes[rows] = part % len(values) if field.kind == "category" else np.searchsorted(values, part)
    return Labels(codes, values)


def guess_label(store: Store) -> str | None:
    """The field that most likely holds the classes."""
    scalars = [f for f in store.training_fields() if not f.shape and f.name not in ("split", *PROVENANCE)]
    named = [field for name in LABEL_NAMES for field in scalars if field.name.lower() == name]
    categories = [field for field in scalars if field.kind == "category"]
    for field in [*named, *categories, *(field for field in scalars if field.dtype.kind in "iub")][:20]:
        if field.kind == "category":
            if len(store.categories(field.name)) > 1:
                return field.name
            continue
        sample = store.arrays[field.name].slice(0, min(store.rows, 1 << 16))
        whole = field.dtype.kind in "iub" or (field.dtype.kind == "f" and (sample == np.round(sample)).all())
        if whole and len(np.unique(sample)) <= len(sample) // (2 if field in named else 20):
            return field.name
    return None
