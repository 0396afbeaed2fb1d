"""Finds the axis of a sample that a user's option names, by name or by number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from zarrloader.store.schema import Field, dimensions, kind_of
from zarrloader.store.store import Store
from zarrloader.text import suggest


def is_whole_number(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool | np.timedelta64)


def static_field(store: Store, name: str) -> Field:
    """A static variable, described as if it were one sample of a field."""
    static = store.statics[name]
    return Field(name, static.shape, static.dtype, kind=kind_of(static.dtype), axes=static.axes)


def axis_number(field: Field, key: Any) -> int | None:
    """The axis of a sample that has this name or number, if there is one."""
    if isinstance(key, str):
        # xarray shows an axis without a name as x_feature or x_axis1.
        names = [name or usual for name, usual in zip(field.axes, dimensions(field)[1:])]
        return names.index(key) if key in names else None
    count = len(field.shape)
    return int(key) % count if is_whole_number(key) and -count <= key < count else None


def axes_in_words(fields: Sequence[Field], unknown: Any) -> str:
    """The last sentence of an error about an unknown axis, which tells the user what axes there are."""
    names = dict.fromkeys(name for field in fields for name in field.axes if name is not None)
    count = max(len(field.shape) for field in fields)
    if not count:
        return "A sample is a single value."
    numbers = "0" if count == 1 else f"0 to {count - 1}"
    if names:
        return f"{suggest(str(unknown), names)} Or give the number of a sample's axis: {numbers}."
    return f"The axes have no names, so give the number of a sample's axis: {numbers}."
