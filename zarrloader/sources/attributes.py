"""The attributes of a file and of its arrays, in a form that thousands of files can share."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

#: Each name with its value, as JSON. Files then share equal entries, though their ``history`` differs.
Attributes = tuple[str, ...]
#: In place of an array's path.
OF_THE_FILE = ""
#: A longer attribute is data, and is not kept.
MOST_ATTRIBUTE_BYTES = 64 << 10
#: What HDF5, NetCDF and Zarr write for their own use.
BOOKKEEPING = frozenset(
    {
        *("DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST", "_ARRAY_DIMENSIONS"),
        *("_NCProperties", "_Netcdf4Coordinates", "_Netcdf4Dimid", "_nc3_strict"),
    }
)


def as_shared_json(by_path: Mapping[str, Mapping[str, Any]]) -> dict[str, Attributes]:
    """Without the values that JSON cannot hold, such as references and records."""
    found = {path: tuple(_entries(attributes)) for path, attributes in by_path.items()}
    return {path: entries for path, entries in found.items() if entries}


def variables_listed_in(several: Iterable[Attributes], name: str) -> set[str]:
    """Of an attribute that lists variables, as ``coordinates`` does."""
    start = json.dumps([name])[:-1]
    values = (json.loads(entry)[1] for attributes in several for entry in attributes if entry.startswith(start))
    return {word for value in values for word in str(value).split()}


def _entries(attributes: Mapping[str, Any]) -> Iterable[str]:
    for name, value in attributes.items():
        if name not in BOOKKEEPING:
            with suppress(TypeError, RecursionError):
                if len(entry := json.dumps([name, value], default=_plain)) <= MOST_ATTRIBUTE_BYTES:
                    yield entry


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufOU" and value.dtype.char != "g":
        return value.tolist()
    raise TypeError
