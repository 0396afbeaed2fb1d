"""The part of a catalogue that says what the values mean: names of axes, attributes, and static arrays.

A static array is one without a sample axis, such as a coordinate. Nothing here counts towards the data id.
``writing/describing.py`` builds a description, and ``Store`` answers questions from it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.store.attributes import NO_ATTRIBUTES, as_text, published_attributes
from zarrloader.store.schema import SAMPLE, Field, dimensions, zarr_type


@dataclass(frozen=True)
class FieldDescription:
    #: The name that the sources gave each axis of a sample, or None where they gave none.
    axes: tuple[str | None, ...]
    #: The same axes' names in Zarr and xarray. They may differ from ``axes``, because there one name can mean only one
    #: thing in the whole store. An axis that varies in size has None.
    dims: tuple[str | None, ...]
    attributes: str = NO_ATTRIBUTES
    #: Whether the field labels the rows, as a field of times does.
    is_coordinate: bool = False


@dataclass(frozen=True)
class Static:
    """An array without a sample axis: a coordinate, a static variable, or a column that describes features."""

    name: str
    #: The names of its dimensions in xarray.
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DType
    is_coordinate: bool
    #: Its name in the sources. That differs from ``name`` if the name was taken, or was not safe for a folder.
    source_name: str = field(repr=False)
    attributes: str = field(default=NO_ATTRIBUTES, repr=False)
    #: Whether it is a column that describes features.
    is_column: bool = field(default=False, repr=False)
    #: The value of a scalar, as JSON. A scalar has no shard, so other Zarr readers get the value as its fill value.
    value: str | None = field(default=None, repr=False)

    def scalar(self) -> Array:
        assert self.value is not None
        value = json.loads(self.value)
        return np.array(complex(*value) if self.dtype.kind == "c" else value, self.dtype)

    def scalar_zarr(self) -> dict[str, Any]:
        assert self.value is not None
        value = json.loads(self.value, parse_constant=str)
        first = {"name": "bytes", "configuration": {"endian": "little"}}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [],
            "data_type": zarr_type(self.dtype)[0],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": []}},
            # With this encoding, no shard of an earlier array of the same name can be mistaken for the scalar's chunk.
            "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            "fill_value": "\0" if value is None else value,
            "codecs": [{"name": "vlen-utf8", "configuration": {}} if self.dtype == TEXT else first],
            "dimension_names": [],
        }


def scalar_text(value: Array) -> str:
    if value.dtype.kind == "c":
        return as_text([value.real.item(), value.imag.item()])
    return as_text((value.astype(np.int64) if value.dtype.kind in "mM" else value).item())


@dataclass(frozen=True)
class Description:
    #: A field is listed only if anything is known about its axes or attributes.
    fields: Mapping[str, FieldDescription] = field(default_factory=dict)
    statics: Mapping[str, Static] = field(default_factory=dict)
    #: The attributes of the whole data set.
    attributes: str = NO_ATTRIBUTES

    def dimensions(self, of: Field) -> tuple[str, ...]:
        usual, known = dimensions(of), self.fields.get(of.name)
        return (SAMPLE, *(dim or other for dim, other in zip(known.dims, usual[1:]))) if known else usual

    def publish(self, nodes: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Add attributes and scalars to ``nodes``, the Zarr metadata by path. Return the attributes for the root."""
        nodes |= {name: static.scalar_zarr() for name, static in self.statics.items() if not static.shape}
        described: dict[str, FieldDescription | Static] = {**self.fields, **self.statics}
        for name, each in described.items():
            attributes = published_attributes(each.attributes) | nodes[name].get("attributes", {})
            nodes[name] = nodes[name] | {"attributes": attributes}
        # xarray treats the arrays that the attribute `coordinates` lists as coordinates. Spaces separate the names.
        coordinates = [
            name
            for name, each in described.items()
            if each.is_coordinate and nodes[name]["node_type"] == "array" and len(name.split()) == 1
        ]
        listed = {"coordinates": " ".join(coordinates)} if coordinates else {}
        return published_attributes(self.attributes, of_an_array=False) | listed

    def encode(self) -> dict[str, Any]:
        return {
            "fields": {name: asdict(each) for name, each in self.fields.items()},
            "statics": [asdict(static) | {"dtype": static.dtype.name} for static in self.statics.values()],
            "attributes": self.attributes,
        }

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Description:
        def with_tuples(item: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in item.items()}

        statics = (Static(**with_tuples(item) | {"dtype": np.dtype(item["dtype"])}) for item in data.get("statics", ()))
        return cls(
            {name: FieldDescription(**with_tuples(item)) for name, item in data.get("fields", {}).items()},
            {static.name: static for static in statics},
            data.get("attributes", NO_ATTRIBUTES),
        )
