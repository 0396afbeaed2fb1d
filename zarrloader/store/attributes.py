"""Converts the attributes of fields and data sets for the catalogue, and for the ``zarr.json`` that others read.

The catalogue keeps each set of attributes as one string, which contains a JSON object. Inside that string, NaN and the
infinities are spelt as Python spells them. That way the catalogue itself and every ``zarr.json`` remain strict JSON.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from zarrloader.arrays import DType

NO_ATTRIBUTES = "{}"
#: The most bytes of JSON for the attributes of one array. Every reader parses all attributes when it opens the store.
MOST_ATTRIBUTE_BYTES = 128 << 10
_MOST_DEPTH = 16

#: These attributes say how a source format links its arrays. They are dropped, since the store has its own way.
_BOOKKEEPING = re.compile(
    "coordinates|zarrloader|_ARRAY_DIMENSIONS|DIMENSION_LIST|DIMENSION_LABELS|REFERENCE_LIST"
    "|_Netcdf4.*|_NCProperties|_nc3_strict|_nczarr_.*"
)
#: xarray decodes an array that has one of these attributes, which would change its values or fail.
_DECODING = frozenset(
    {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "_Encoding", "dtype", "calendar"}
)


class _TooLarge(Exception):
    pass


def encode_attributes(attributes: Mapping[Any, Any], dtype: DType | None = None) -> tuple[str, list[str]]:
    """The attributes as JSON text, and the names of those that were left out because they are too large.

    ``dtype`` is that of the values which the attributes describe.
    """
    unwanted = {*_DECODING, "units"} if dtype is not None and dtype.kind in "mM" else ()
    values, left_out = {}, []
    for name, value in ((_plain(str(name), 0), value) for name, value in attributes.items()):
        if name not in unwanted and not _BOOKKEEPING.fullmatch(name):
            try:
                values[name] = _plain(value, _MOST_DEPTH)
            except _TooLarge:
                left_out.append(name)
    sizes = {name: len(as_text({name: value})) for name, value in values.items()}
    room = MOST_ATTRIBUTE_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room < 0:
            del values[name]
            left_out.append(name)
    return as_text(values), left_out


def as_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _plain(value: Any, depth: int) -> Any:
    """Convert a value to JSON's types. A value of any other type, such as a time, becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > MOST_ATTRIBUTE_BYTES:
            raise _TooLarge
        value = (value if value.dtype.kind in "biufOSU" else np.asarray(value).astype(str)).tolist()
    if isinstance(value, Mapping | list | tuple):
        if not depth or len(value) > MOST_ATTRIBUTE_BYTES:
            raise _TooLarge
        if isinstance(value, Mapping):
            return {_plain(str(key), 0): _plain(each, depth - 1) for key, each in value.items()}
        return [_plain(each, depth - 1) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text.encode(errors="backslashreplace").decode()


def published_attributes(text: str, of_an_array: bool = True) -> dict[str, Any]:
    """The attributes for a ``zarr.json``.

    Those by which xarray would decode an array get the prefix ``source_``, so that xarray shows the values as they are
    stored.
    """
    attributes: dict[str, Any] = json.loads(text, parse_constant=str)
    if not of_an_array:
        return attributes
    units = attributes.get("units")
    hidden = {*_DECODING, "units"} if isinstance(units, str) and "since" in units else _DECODING
    return {f"source_{name.lstrip('_')}" if name in hidden else name: value for name, value in attributes.items()}
