"""Lines up the entries of a dict by their indexes, if they are pandas or xarray objects.

So ``{"x": a, "y": b}`` pairs the rows of two Series by label, or is refused. It never pairs different labels silently.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.python_values import is_a


def aligned(data: Mapping[Any, Any]) -> tuple[Mapping[Any, Any], Any]:
    """The entries, reordered to match the first index, and that ``pandas.Index``. It is None if no entry has one."""
    indexes = {name: index for name, values in data.items() if (index := _index_of(values)) is not None}
    # If some entries are indexed by names or times, the default index 0, 1, 2... of the others says nothing.
    if not all(map(_is_numbering, indexes.values())):
        indexes = {name: index for name, index in indexes.items() if not _is_default(index)}
    if not indexes:
        return data, None
    (first_name, first), *others = indexes.items()
    entries = dict(data)
    for name, index in others:
        if len(index) != len(first) or index.equals(first):
            continue  # a difference in length is reported elsewhere
        if _agree_in_coordinates(data[first_name], data[name]):
            continue
        same_labels = index.nlevels == first.nlevels and index.isin(first).all()
        # We reorder only by real keys. An unnamed index of integers may have been reset in just one of the entries. And
        # if there is a plain array too, we could not tell which order it has.
        are_keys = all(each.is_unique and not _is_numbering(each) for each in (first, index))
        same_names = index.names == first.names or None in (*index.names, *first.names)
        if not (same_labels and are_keys and same_names and len(indexes) == len(data)):
            problem = "their index in different orders" if same_labels else "different labels in their index"
            raise SourceError(
                f"{first_name} and {name} have {problem}. Align them, as in one DataFrame, "
                "or give plain arrays if they are to be paired by position."
            )
        order = index.get_indexer(first)
        entries[name] = data[name][order] if is_a(data[name], "xarray", "DataArray") else data[name].iloc[order]
    return entries, first


def _agree_in_coordinates(first: Any, second: Any) -> bool:
    """Whether two DataArrays without an index agree in the coordinates along their rows that both of them have."""
    if not all(is_a(each, "xarray", "DataArray") and each.dims[0] not in each.indexes for each in (first, second)):
        return False
    shared = _coordinates(first).keys() & _coordinates(second).keys()
    return all(first[name].variable.equals(second[name].variable) for name in shared)


def _coordinates(array: Any) -> dict[Any, Any]:
    """The coordinates along a DataArray's rows."""
    return {name: each.values for name, each in array.coords.items() if each.dims == array.dims[:1]}


def _is_numbering(index: Any) -> bool:
    return index.name is None and index.dtype.kind in "iu"


def _is_default(index: Any) -> bool:
    return _is_numbering(index) and bool((index == np.arange(len(index))).all())


def _index_of(values: Any) -> Any:
    if is_a(values, "pandas", "Series", "DataFrame"):
        return values.index
    if not is_a(values, "xarray", "DataArray") or not values.dims:
        return None
    if values.dims[0] in values.indexes:
        return values.indexes[values.dims[0]]
    import pandas

    along = _coordinates(values)
    return pandas.DataFrame(along).set_index(list(along)).index if along else None
