"""What a store's values mean: the names of axes, attributes, and the arrays that have no sample axis.

None of this counts towards the data id.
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
    #: For each axis of a sample, the sources' name or None.
    axes: tuple[str | None, ...]
    #: Their names in Zarr and xarray, where one name can mean only one thing. An axis that varies in size has None.
    dims: tuple[str | None, ...]
    attributes: str = NO_ATTRIBUTES
    #: Whether it labels the rows, as their times do.
    is_coordinate: bool = False


@dataclass(frozen=True)
class Static:
    """An array without a sample axis: a coordinate, a static variable, or a column that describes features."""

    name: str
    #: As xarray names them.
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DType
    is_coordinate: bool
    #: Differs from ``name`` if that was taken or unsafe.
    source_name: str = field(repr=False)
    attributes: str = field(default=NO_ATTRIBUTES, repr=False)
    #: Whether it is a column that describes features.
    is_column: bool = field(default=False, repr=False)
    #: A scalar has no shard. This is the JSON of its value, which other readers find as its fill value.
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
            # No shard of an array that had this name before can be taken for its chunk.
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
    #: Only those of which anything is known.
    fields: Mapping[str, FieldDescription] = field(default_factory=dict)
    statics: Mapping[str, Static] = field(default_factory=dict)
    #: Of the whole data set.
    attributes: str = NO_ATTRIBUTES

    def dimensions(self, of: Field) -> tuple[str, ...]:
        usual, known = dimensions(of), self.fields.get(of.name)
        return (SAMPLE, *(dim or other for dim, other in zip(known.dims, usual[1:]))) if known else usual

    def publish(self, nodes: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Add to the Zarr metadata of the arrays and groups, by path. Return the root's attributes."""
        nodes |= {name: static.scalar_zarr() for name, static in self.statics.items() if not static.shape}
        described: dict[str, FieldDescription | Static] = {**self.fields, **self.statics}
        for name, each in described.items():
            attributes = published_attributes(each.attributes) | nodes[name].get("attributes", {})
            nodes[name] = nodes[name] | {"attributes": attributes}
        # xarray makes coordinates of the arrays that this attribute lists, with spaces in between.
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
