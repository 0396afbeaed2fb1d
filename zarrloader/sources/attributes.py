"""Turns the attributes of a file and its arrays into short JSON texts, which ingest later copies to the store."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

#: One JSON text of ``[name, value]`` for each attribute. Thousands of files can then share their equal entries in
#: memory, even if one attribute, such as ``history``, differs.
Attributes = tuple[str, ...]
#: The key under which the attributes of the file itself are kept, beside those of each array's path.
OF_THE_FILE = ""
#: A longer attribute is data rather than a description, and is left out.
MOST_ATTRIBUTE_BYTES = 64 << 10
#: The attributes that HDF5, NetCDF and Zarr write for their own use. They are left out.
BOOKKEEPING = frozenset(
    {
        *("DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST", "_ARRAY_DIMENSIONS"),
        *("_NCProperties", "_Netcdf4Coordinates", "_Netcdf4Dimid", "_nc3_strict"),
    }
)


def as_shared_json(by_path: Mapping[str, Mapping[str, Any]]) -> dict[str, Attributes]:
    """Encode each array's attributes. Values that JSON cannot hold, such as references and records, are left out."""
    found = {path: tuple(_entries(attributes)) for path, attributes in by_path.items()}
    return {path: entries for path, entries in found.items() if entries}


def variables_listed_in(several: Iterable[Attributes], name: str) -> set[str]:
    """All the words in the attributes called ``name``.

    An attribute such as ``coordinates`` lists variables that way.
    """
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
