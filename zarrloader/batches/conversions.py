"""Checks a loader's options ``features``, ``dtype`` and ``categories`` against the store, and groups them by field."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from copy import deepcopy
from typing import Any

import numpy as np

from zarrloader.arrays import DType
from zarrloader.batches.features import select
from zarrloader.batches.source import Conversion
from zarrloader.casting import NUMBER_KINDS
from zarrloader.errors import UsageError
from zarrloader.store.schema import Field, field_type
from zarrloader.store.store import Store
from zarrloader.text import suggest


def conversions_of(
    store: Store, fields: Sequence[Field], features: Any, dtypes: Any, categories: Any
) -> dict[str, Conversion]:
    chosen = {field.name: _features(store, field, own) for field, own in _named(features, "features", fields)}
    types = {field.name: _dtype(field, own) for field, own in _named(dtypes, "dtype", fields)}
    lists = checked_categories(categories, fields)
    return {name: Conversion(chosen.get(name), types.get(name), lists.get(name)) for name in chosen | types | lists}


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
    """Check that an option is a dict by field name, and pair each field with its entry."""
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


def _features(store: Store, field: Field, wanted: Any) -> Any:
    """Check one field's entry in ``features``, and return a copy of it.

    The entry is kept as the user wrote it, because a loaded state may lead to a version of the field whose labels lie
    at other positions.
    """
    select(store, field, wanted)
    return deepcopy(dict(wanted) if isinstance(wanted, Mapping) else wanted)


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
