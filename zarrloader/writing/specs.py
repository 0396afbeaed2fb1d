"""What a write is asked for: the fields, and how to store them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from zarrloader.arrays import Array, DType, Shape
from zarrloader.media import Content
from zarrloader.store.schema import CODES, SOURCE_FILE, SOURCE_ROW, sample_bytes

_SPARSE_ROW_BYTES, _INDEX_BYTES = 8, 4
_RAGGED_ROW_BYTES = 16
#: A static array is held whole, by the write and by whoever reads it.
MOST_STATIC_BYTES = 512 << 20


class TextAs(Enum):
    """How a field's text is stored."""

    #: As categories if it has few distinct values, else as strings.
    AUTO = auto()
    CATEGORY = auto()
    STRINGS = auto()
    #: The stream gives int32 codes already. They count through the store's categories, then the spec's.
    CODES = auto()


@dataclass(frozen=True, eq=False)
class StaticSpec:
    """An array without a sample axis, as a source gives it. An axis's coordinate has that axis's name."""

    name: str
    axes: tuple[str, ...]
    #: Decoded, and with text as ``object``.
    values: Array = field(repr=False)
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    is_coordinate: bool = False
    #: Whether rows with other values for it are welcome, as they are for any scalar. It is then no longer kept.
    may_differ: bool = False


@dataclass(frozen=True, eq=False)
class DatasetGrid:
    """What a data set has beside its rows. All its fields share one."""

    statics: tuple[StaticSpec, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: What messages call it.
    origin: str = "the data"


@dataclass(frozen=True)
class FieldSpec:
    """A field as the stream gives it. Text has the dtype ``object``."""

    name: str
    shape: Shape
    dtype: DType
    text_as: TextAs = TextAs.AUTO
    #: These get the first codes, in this order, whether they occur or not.
    categories: tuple[str, ...] = field(default=(), repr=False)
    #: Names for the columns of a 2-D field.
    features: tuple[str, ...] | None = field(default=None, repr=False)
    #: A row's non-zero values on average, if all of the field comes from sparse matrices.
    source_nonzeros: float | None = None
    #: The share of its size in memory that the field takes where it comes from.
    source_share: float = 1.0
    #: How often a field of this name has been replaced.
    edition: int = 0
    #: For a ragged field: about how many values a row has, and what they stand for if they are bytes.
    mean_values: float = 0.0
    content: Content | None = None
    #: Whether ``dtype`` asked for that content, which then may drop bits, bands and pages.
    content_is_asked: bool = False
    #: The source's name, or None, for each axis of a sample. It may be empty.
    axes: tuple[str | None, ...] = field(default=(), compare=False)
    #: Without those that have been applied in decoding the values.
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: Whether it labels the rows, as their times do.
    is_coordinate: bool = field(default=False, compare=False)
    grid: DatasetGrid | None = field(default=None, repr=False, compare=False)
    #: Each has an entry for every feature.
    feature_columns: Mapping[str, Array] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    @property
    def row_bytes(self) -> float:
        """The memory of a row as it comes."""
        if self.is_ragged:
            return _RAGGED_ROW_BYTES + self.mean_values * self.dtype.itemsize
        if self.source_nonzeros is None:
            return sample_bytes(self.shape, self.dtype)
        return _SPARSE_ROW_BYTES + self.source_nonzeros * (self.dtype.itemsize + _INDEX_BYTES)

    def without_names(self) -> FieldSpec:
        """For tasks, which are pickled one by one. Categories and features may be millions."""
        return replace(self, categories=(), features=None, attributes={}, grid=None, feature_columns={})


def provenance_specs(new_sources: tuple[str, ...]) -> list[FieldSpec]:
    """The two fields that every write ends with. ``new_sources`` are the names that ``source_file`` gains."""
    return [
        FieldSpec(SOURCE_FILE, (), CODES, TextAs.CODES, categories=new_sources),
        FieldSpec(SOURCE_ROW, (), np.dtype(np.int64)),
    ]


@dataclass(frozen=True)
class WriteSettings:
    """``memory`` and ``workers`` never change a stored byte."""

    codec: str = "auto"
    layout: str = "auto"
    shuffle: bool = False
    seed: int = 0
    memory: int = 2 << 30
    workers: int | None = None
    #: Large enough to compress well, and small enough for a window to mix many.
    chunk_bytes: int = 256 << 10
    #: A terabyte is then some 8,000 objects.
    shard_bytes: int = 128 << 20

    def options(self) -> dict[str, object]:
        """Those that a user gives and that change what is stored."""
        seed = self.seed if self.shuffle else 0
        return {"codec": self.codec, "layout": self.layout, "shuffle": self.shuffle, "seed": seed}
