"""Reads a field as a class for each row, for stratifying, grouping and balancing.

It also guesses which is the label.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from zarrloader.arrays import Array, object_array, spans
from zarrloader.errors import UsageError
from zarrloader.manifest.model import Document, field_names
from zarrloader.order.rowset import RowSet
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.sizes import LENGTH
from zarrloader.store.store import Store
from zarrloader.text import format_shape

LABEL_NAMES = ("label", "labels", "y", "class", "target", "cell_type", "celltype", "clustername")
_MISSING = "(missing)"
#: This many rows are counted at a time, which bounds the memory of their mask.
_COUNTED_ROWS = 1 << 22
#: Guessing a label reads no more than this, so that it stays quick on a wide or long table.
_MOST_CANDIDATES = 20
_SAMPLED_ROWS = 1 << 16
#: A field holds classes if its values have this many rows on average. Fewer suffice if it is named like a label.
_ROWS_PER_CLASS_IF_NAMED = 2
_ROWS_PER_CLASS = 20
#: How far from 1 the sum of rounded probabilities may be.
_PROBABILITY_TOLERANCE = 0.02


@dataclass(frozen=True)
class Labels:
    """The class of every row: ``codes`` has an index into ``values`` for each.

    An append can add classes, but never changes the order of the old ones.
    """

    codes: Array
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def name(self, code: Any) -> str:
        return _name_of(self.values[code])

    def sizes(self, members: RowSet) -> Array:
        """How many of these rows each class has."""
        sizes = np.zeros(len(self), np.int64)
        for start, stop in spans(0, members.end, _COUNTED_ROWS):
            sizes += np.bincount(self.codes[start:stop][members.mask(start, stop)], minlength=len(self))
        return sizes


def _name_of(value: Any) -> str:
    if isinstance(value, tuple):
        return "/".join(map(_name_of, value))
    if value is None or value != value:
        return _MISSING
    if isinstance(value, np.floating) and value.is_integer():
        return str(int(value))
    return str(value)


def scalar_field(store: Store, name: str) -> Field:
    """The field of this name. Raises unless it has one plain value in each row."""
    field = store.field(name)
    if field.layout == "ragged":
        raise UsageError(
            f"The samples of {name!r} differ in size, so they cannot label rows. Use a field with one plain value a "
            f"row. A condition may name {name}{LENGTH}."
        )
    if field.shape or field.dtype.kind == "c":
        raise UsageError(
            f"The field {name!r} holds {format_shape(field.shape)} {field.dtype} values a row, so it cannot "
            f"label rows. Use a field with one plain value a row, or ingest one column: --field NAME='VAR[:, 0]'."
        )
    return field


def scalar_slabs(store: Store, field: Field, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, Array]]:
    for first, values in store.slabs(field, start, stop):
        yield slice(first, first + len(values)), values.to_dense()


def read_labels(store: Store, names: str | Sequence[str]) -> Labels:
    """The classes of one field, or the combinations of several fields' classes."""
    return combined([_field_labels(store, name) for name in field_names(names)])


def combined(parts: Sequence[Labels]) -> Labels:
    """A class for each combination that occurs, with a tuple as its value."""
    if len(parts) == 1:
        return parts[0]
    codes, first_rows = np.zeros(len(parts[0].codes), np.int64), np.zeros(0, np.int64)
    for part in parts:
        _, first_rows, codes = np.unique(codes * len(part) + part.codes, return_index=True, return_inverse=True)
    values = zip(*(part.values[part.codes[first_rows]] for part in parts))
    return Labels(codes, object_array(list(values)))


def _field_labels(store: Store, name: str) -> Labels:
    field = store.field(name)
    if field.layout != "ragged" and len(field.shape) == 1 and field.dtype.kind in "biuf":
        return _one_hot_labels(store, field)
    field = scalar_field(store, name)
    if field.kind == "text":
        return _text_labels(store, field)
    if field.kind == "category":
        values = np.append(store.categories(name), np.array([None]))
    else:
        values = np.unique(np.concatenate([np.unique(slab) for _, slab in scalar_slabs(store, field)]))
    codes = np.empty(store.rows, np.min_scalar_type(len(values)))
    for rows, slab in scalar_slabs(store, field):
        if field.kind == "category":
            codes[rows] = slab % len(values)  # the missing code, -1, becomes the last class
        else:
            codes[rows] = np.searchsorted(values, slab)
    return Labels(codes, values)


def read_classes(store: Store, names: str | Sequence[str] | Literal[False] | None) -> Labels:
    """Like ``read_labels``, but if no name is given, all rows are one class."""
    return read_labels(store, names) if names else Labels(np.broadcast_to(np.uint8(0), store.rows), np.zeros(1))


def _one_hot_labels(store: Store, field: Field) -> Labels:
    """A row's class is the column of its 1, or of its largest probability. A row of zeros or NaN has none."""
    (width,) = field.shape
    if width == 1:
        column = np.concatenate([slab[:, 0] for _, slab in scalar_slabs(store, field)])
        values, codes = np.unique(column, return_inverse=True)
        return Labels(codes, values)
    codes = np.empty(store.rows, np.min_scalar_type(width))
    for rows, slab in scalar_slabs(store, field):
        totals: Array = np.nan_to_num(slab).sum(axis=1, dtype=np.float64)
        is_odd = (slab < 0).any(axis=1) | ((totals != 0) & (abs(totals - 1) > _PROBABILITY_TOLERANCE))
        if is_odd.any():
            raise UsageError(
                f"The field {field.name!r} holds {width} {field.dtype} values a row, and row "
                f"{rows.start + np.argmax(is_odd)} is not one-hot, so it cannot label rows. Use a field with one "
                "plain value a row, or ingest one column: --field NAME='VAR[:, 0]'."
            )
        codes[rows] = np.where(totals == 0, width, slab.argmax(axis=1))
    return Labels(codes, object_array([*range(width), None]))


def _text_labels(store: Store, field: Field) -> Labels:
    """Classes in the order in which they first appear."""
    code_of: dict[str | None, int] = {}
    codes = []
    for _, slab in scalar_slabs(store, field):
        codes.append([code_of.setdefault(text, len(code_of)) for text in slab.tolist()])
    return Labels(np.concatenate(codes), np.array(list(code_of), object))


def label_of(store: Store, document: Document) -> str | None:
    """The field that the manifest was last stratified by, or else the likeliest label."""
    for rule in reversed(document.current_rules):
        for name in field_names(rule.stratify):
            if name not in (rule.quantiles or ()):
                return name
    return likeliest_label(store)


def likeliest_label(store: Store) -> str | None:
    scalars = [f for f in store.training_fields() if not f.shape and f.name not in ("split", *PROVENANCE)]
    named = [field for name in LABEL_NAMES for field in scalars if field.name.lower() == name]
    categories = [field for field in scalars if field.kind == "category"]
    integers = [field for field in scalars if field.dtype.kind in "iub"]
    for field in [*named, *categories, *integers][:_MOST_CANDIDATES]:
        rows_per_class = _ROWS_PER_CLASS_IF_NAMED if field in named else _ROWS_PER_CLASS
        if _holds_classes(store, field, rows_per_class):
            return field.name
    return None


def _holds_classes(store: Store, field: Field, rows_per_class: int) -> bool:
    if field.kind == "category":
        return len(store.categories(field.name)) > 1
    if field.dtype.kind not in "iubf":
        return False
    sample = store.slice(field, 0, min(store.rows, _SAMPLED_ROWS)).to_dense()
    if field.dtype.kind == "f" and not (sample == np.round(sample)).all():
        return False
    return len(np.unique(sample)) <= len(sample) // rows_per_class


def series_field(store: Store) -> str | None:
    """The field that tells trajectories apart, if the rows were ingested with two sample axes."""
    names = (recipe.get("series") for recipe in store.sources()["recipes"])
    return next((name for name in names if name in store.fields), None)
