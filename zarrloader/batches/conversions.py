"""A loader's ``features``, ``dtype`` and ``categories``, checked against the store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from zarrloader.arrays import DType
from zarrloader.batches.source import Conversion
from zarrloader.casting import NUMBER_KINDS
from zarrloader.errors import UsageError
from zarrloader.store.schema import Field, field_type
from zarrloader.store.store import Store
from zarrloader.text import format_shape, listing, suggest


def conversions_of(
    store: Store, fields: Sequence[Field], features: Any, dtypes: Any, categories: Any
) -> dict[str, Conversion]:
    columns = {field.name: column_numbers(store, field, own) for field, own in _named(features, "features", fields)}
    types = {field.name: _dtype(field, own) for field, own in _named(dtypes, "dtype", fields)}
    lists = checked_categories(categories, fields)
    return {name: Conversion(columns.get(name), types.get(name), lists.get(name)) for name in columns | types | lists}


def checked_categories(categories: Any, fields: Sequence[Field]) -> dict[str, tuple[str, ...]]:
    checked = {}
    for field, wanted in _named(categories, "categories", fields):
        if field.kind != "category":
            raise UsageError(f"categories is for categorical fields, and {field.name} holds {field_type(field)}.")
        is_a_list = isinstance(wanted, Iterable) and not isinstance(wanted, str | Set | Mapping)
        texts = tuple(wanted) if is_a_list else ()
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UsageError(f"The categories for {field.name} must be a list of texts, as loader.categories gives.")
        if twice := [text for text, count in Counter(texts).items() if count > 1]:
            raise UsageError(f"The categories for {field.name} have {twice[0]!r} more than once. List each once.")
        checked[field.name] = tuple(map(str, texts))
    return checked


def _named(option: Any, title: str, fields: Sequence[Field]) -> list[tuple[Field, Any]]:
    if option is None:
        return []
    if not isinstance(option, Mapping):
        raise UsageError(f'{title} must be a dict by field, such as {title}={{"x": ...}}.')
    by_name = {field.name: field for field in fields}
    for name in option.keys() - by_name.keys():
        raise UsageError(
            f"{title} names {name!r}, which is not among the fields that are read. {suggest(name, by_name)}"
        )
    return [(by_name[name], wanted) for name, wanted in option.items()]


def _dtype(field: Field, wanted: Any) -> DType:
    if field.kind not in ("number", "category"):
        raise UsageError(
            f"dtype is for numbers, and {field.name} holds {field_type(field)}. Convert it in a transform."
        )
    try:
        dtype = np.dtype(wanted)
    except (TypeError, ValueError):
        dtype = None
    if wanted is None or dtype is None or dtype.kind not in NUMBER_KINDS:
        raise UsageError(f'dtype of {field.name} cannot be {wanted!r}. Use a NumPy type of numbers, such as "float32".')
    return dtype.newbyteorder("=")


def column_numbers(store: Store, field: Field, wanted: Any) -> tuple[int, ...]:
    """For names, numbers, a slice or a mask."""
    if field.layout == "ragged" or len(field.shape) != 1:
        raise UsageError(
            f"features is for a field with one axis of columns, and a sample of {field.name} is "
            f"{format_shape(field.shape)}. Choose from it in a transform."
        )
    (width,) = field.shape
    if isinstance(wanted, set | frozenset):
        raise UsageError(f"The features of {field.name} are a set, which has no order. Give a list.")
    if isinstance(wanted, slice) and str in (type(wanted.start), type(wanted.stop)):
        raise UsageError(f"A slice of the features of {field.name} takes numbers. Give names as a list.")
    items = range(width)[wanted] if isinstance(wanted, slice) else np.atleast_1d(np.array(wanted, object)).tolist()
    if len(items) and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != width:
            raise UsageError(f"A mask of features needs {width:,} values for {field.name}, and has {len(items):,}.")
        items = np.flatnonzero(items).tolist()
    if not len(items):
        raise UsageError(f"features chooses no column of {field.name}. Name some, or leave the field out.")
    by_name = _numbers_of_names(store, field, [item for item in items if isinstance(item, str)])
    numbers = tuple(by_name[item] if isinstance(item, str) else _in_range(field, item) for item in items)
    counts = Counter(numbers)
    if twice := [item for item, number in zip(items, numbers) if counts[number] > 1]:
        raise UsageError(f"features has {twice[0]!r} of {field.name} more than once. Name each column once.")
    return numbers


def _in_range(field: Field, item: Any) -> int:
    (width,) = field.shape
    if not isinstance(item, int | np.integer) or not -width <= item < width:
        raise UsageError(f"{field.name} has no feature {item!r}. Give names, or numbers from 0 to {width - 1:,}.")
    return int(item) % width


def _numbers_of_names(store: Store, field: Field, wanted: Sequence[str]) -> dict[str, int]:
    if not wanted:
        return {}
    names = store.features(field.name)
    if names is None:
        raise UsageError(
            f"The columns of {field.name} have no names, so features cannot name {wanted[0]!r}. Give numbers."
        )
    numbers = {name: number for number, name in enumerate(names.tolist())}
    if unknown := [name for name in wanted if name not in numbers]:
        raise UsageError(
            f"{field.name} has no feature {listing(map(repr, unknown), 5)}. {suggest(unknown[0], numbers)}"
        )
    counts = Counter(names.tolist())
    for name in (name for name in wanted if counts[name] > 1):
        raise UsageError(
            f"The columns {listing(np.flatnonzero(names == name))} of {field.name} are all named {name!r}. "
            "Give the number of one in features."
        )
    return numbers
