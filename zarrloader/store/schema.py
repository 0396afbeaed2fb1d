"""The types that describe what a store holds: ``Field``, and ``ArraySpec`` for each Zarr array behind a field.

The names that zarrloader reserves in stores and in batches are here too.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, TEXT_BYTES, DType, Shape
from zarrloader.media import Content, base_decoding
from zarrloader.store.codecs import Codec

SAMPLE = "sample"
SOURCE_FILE, SOURCE_ROW = PROVENANCE = ("source_file", "source_row")
#: Names that no field may take, in lower case. Names that start with an underscore are reserved too.
RESERVED = frozenset({SAMPLE, *PROVENANCE, "manifests", "zarr.json"})
#: Keys that a batch may have besides its fields: each row's number, whether it is real or padding, and in a mix the
#: loader that it came from.
ROW, VALID, SOURCE = "_row", "_valid", "_source"
#: The key of a batch that says where each patch begins in its row.
ORIGIN = "_origin"
PADDING_ROW = -1
#: The folder for the shards of replaced fields. A field's edition is the number of times that it has been replaced.
EDITIONS = "_editions"
CODES: DType = np.dtype(np.int32)
#: A chunk of text has ``TEXT_RUN_ROWS`` rows, or fewer if those would have more than ``TEXT_CHUNK_BYTES`` characters.
TEXT_RUN_ROWS, TEXT_CHUNK_BYTES = 2048, 1 << 20
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')
#: File systems allow 255 bytes, but the names of temporary files and of dimensions are longer than their field's.
_MOST_NAME_BYTES = 200

LayoutName = Literal["dense", "sparse", "ragged"]
Kind = Literal["number", "time", "category", "text", "bytes", "image", "audio"]


@dataclass(frozen=True)
class Field:
    """One value or array for every row.

    Attributes
    ----------
    name : str
    shape : tuple of int
        The shape of one sample; ``()`` for a scalar. An axis that differs from sample to sample is None.
    dtype : numpy.dtype
        The stored type: int32 codes for a category, ``object`` for text, and uint8 for bytes, images and audio.
    layout : {"dense", "sparse", "ragged"}
    kind : {"number", "time", "category", "text", "bytes", "image", "audio"}
    decoding : {"rgb", "grey", "pixels"} or None
        How an image is decoded.
    variant : {"unturned", "hyperstack", "pillow"} or None
        Set where the decoding differs from the usual one of its name.
    axes : tuple of str or None
        The sources' name for each axis of a sample, and None for an axis without one.
    """

    name: str
    shape: Shape
    dtype: DType
    layout: LayoutName = "dense"
    kind: Kind = "number"
    decoding: Content | None = dataclasses.field(default=None, repr=False)
    variant: Content | None = dataclasses.field(default=None, repr=False)
    axes: tuple[str | None, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        if len(self.axes) != len(self.shape):
            object.__setattr__(self, "axes", (None,) * len(self.shape))


def safe_name(wanted: str) -> str:
    """The nearest name that can be the name of a folder on any file system."""
    safe = _UNSAFE.sub("_", wanted).lstrip("_. ").rstrip(". ")
    return safe.encode()[:_MOST_NAME_BYTES].decode(errors="ignore") or "field"


def ragged_field(name: str, shape: Shape, dtype: DType, content: Content | None) -> Field:
    if content is None:
        return Field(name, shape, dtype, "ragged", kind_of(dtype))
    if content == "bytes" or content == "audio":
        return Field(name, shape, dtype, "ragged", content)
    family = base_decoding(content)
    return Field(name, shape, dtype, "ragged", "image", family, None if content == family else content)


def content_of(field: Field) -> Content | None:
    """What the field's bytes encode, such as an image in RGB. The result is None for plain numbers, times and text."""
    return field.kind if field.kind == "bytes" or field.kind == "audio" else field.variant or field.decoding


def is_encoded(field: Field) -> bool:
    return field.kind in ("image", "audio")


def field_type(field: Field) -> str:
    if field.kind == "image":
        return f"image ({field.decoding if field.variant == 'pillow' else content_of(field)})"
    return field.dtype.name if field.kind in ("number", "time") else field.kind


def kind_of(dtype: DType) -> Kind:
    """The kind of a field that holds such values directly."""
    if dtype == TEXT:
        return "text"
    return "time" if dtype.kind in "mM" else "number"


def sample_bytes(shape: Shape, dtype: DType) -> int:
    """Memory that one dense sample takes. A string counts as a short Python object, and an axis that varies as 1."""
    return math.prod(size for size in shape if size is not None) * (TEXT_BYTES if dtype == TEXT else dtype.itemsize)


def dimensions(field: Field) -> tuple[str, ...]:
    """The default names of a field's dimensions, which are used where the sources name none."""
    if len(field.shape) == 1:
        return SAMPLE, f"{field.name}_feature"
    return SAMPLE, *(f"{field.name}_axis{axis + 1}" for axis in range(len(field.shape)))


def categories_path(name: str) -> str:
    return f"_categories/{name}"


def features_path(name: str) -> str:
    return f"_features/{name}"


def shard_folder(path: str, edition: int) -> str:
    return f"{EDITIONS}/{edition}/{path}" if edition else path


class Shard(NamedTuple):
    """What the catalogue records about one shard."""

    size: int
    digest: str  # of the footer, which holds every chunk's checksum
    values: str  # of the decoded rows, whatever the codec


class RaggedTiles(NamedTuple):
    """The tiles of a ragged field's values: how many there are in all, and how many in one shard."""

    total: int
    in_shard: int
    #: The ``Shard.values`` that the array's shards would have without tiles. The data id is computed from these.
    digests: tuple[str, ...] = ()


@dataclass(frozen=True)
class ArraySpec:
    """Describes one Zarr array. Without tiles, the array is cut into chunks and shards along its first axis only."""

    path: str
    shape: tuple[int, ...]
    dtype: DType
    dims: tuple[str, ...]
    chunk_rows: int
    shard_rows: int
    codec: Codec
    shards: tuple[Shard, ...] = ()
    #: How many times the array's field has been replaced.
    edition: int = 0
    #: The shape of a tile along the axes of a sample, if the rows are cut into tiles. ``shape``, ``chunk_rows`` and
    #: ``shard_rows`` stay as they would be without tiles.
    tile: tuple[int, ...] = ()
    ragged_tiles: RaggedTiles | None = None
    #: Whether this is the ``as_tiles`` of another array. Its shards' footers then count each tile's foreground.
    holds_tiles: bool = False

    @cached_property
    def as_tiles(self) -> ArraySpec:
        """The same shards, seen as an ordinary array whose entries are tiles: those of each row in turn, in C order."""
        if not self.tile:
            return self
        in_row = math.prod(self._tile_grid)
        total, in_shard, _ = self.ragged_tiles or RaggedTiles(self.shape[0] * in_row, self.shard_rows * in_row)
        return dataclasses.replace(
            self,
            shape=(total, *self.tile),
            dims=("tile", *(f"tile_axis{axis + 1}" for axis in range(len(self.tile)))),
            chunk_rows=1,
            shard_rows=in_shard,
            tile=(),
            ragged_tiles=None,
            holds_tiles=True,
        )

    @property
    def _tile_grid(self) -> list[int]:
        return [-(-size // edge) for size, edge in zip(self.shape[1:], self.tile)]

    @property
    def value_digests(self) -> tuple[str, ...]:
        """The digest of the values in each shard, with the shards cut as they would be without tiles."""
        return self.ragged_tiles.digests if self.ragged_tiles else tuple(shard.values for shard in self.shards)

    def with_value_digests(self, digests: Iterable[str]) -> ArraySpec:
        """Set the digests of a ragged array in tiles. Any other array has them in its shards, and stays unchanged."""
        tiles = self.ragged_tiles
        return dataclasses.replace(self, ragged_tiles=tiles and tiles._replace(digests=tuple(digests)))

    @cached_property
    def row_bytes(self) -> int:
        return sample_bytes(self.shape[1:], self.dtype)

    @cached_property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @cached_property
    def shard_chunks(self) -> int:
        return self.shard_rows // self.chunk_rows

    @cached_property
    def stored_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def chunk_memory(self) -> int:
        """The memory to allow for one decoded chunk."""
        return TEXT_CHUNK_BYTES if self.dtype == TEXT else self.chunk_bytes

    @property
    def typesize(self) -> int:
        return 1 if self.dtype == TEXT else self.dtype.itemsize

    def key(self, shard: int) -> str:
        return f"{shard_folder(self.path, self.edition)}/c/{shard}" + "/0" * len(self.tile or self.shape[1:])

    def copy_key(self, shard: int) -> str:
        """Where other Zarr readers find a shard of a replaced field."""
        return f"{self.path}/c.{shard}" + ".0" * len(self.tile or self.shape[1:])

    def zarr(self) -> dict[str, Any]:
        if self.ragged_tiles:
            return self.as_tiles.zarr()
        padded = [count * edge for count, edge in zip(self._tile_grid, self.tile)] or self.shape[1:]
        little = {"name": "bytes", "configuration": {"endian": "little"}}
        checksum = {"name": "crc32c"}
        first = {"name": "vlen-utf8", "configuration": {}} if self.dtype == TEXT else little
        data_type, fill = zarr_type(self.dtype)
        sharding = {
            "chunk_shape": [1, *self.tile] if self.tile else [self.chunk_rows, *self.shape[1:]],
            "codecs": [first, *self.codec.zarr(self.typesize), checksum],
            "index_codecs": [little, checksum],
            "index_location": "end",
        }
        grid = {"chunk_shape": [self.shard_rows, *padded]}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": data_type,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "." if self.edition else "/"}},
            "fill_value": fill,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": list(self.dims),
            "attributes": {},
        }


def zarr_type(dtype: DType) -> tuple[Any, Any]:
    if dtype == TEXT:
        return "string", ""
    if dtype.kind in "mM":
        unit, scale = np.datetime_data(dtype)
        name = f"numpy.{dtype.type.__name__}"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": scale}}, 0
    return dtype.name, {"b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtype.kind, 0)
