"""What a caller tells ``writing``: a ``FieldSpec`` for each field, and the ``WriteSettings`` for how to store them."""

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
#: The limit for a static array, which both the write and its readers hold in memory whole.
MOST_STATIC_BYTES = 512 << 20


class TextAs(Enum):
    """How a field's text is stored."""

    #: As categories if it has few distinct values, else as strings.
    AUTO = auto()
    CATEGORY = auto()
    STRINGS = auto()
    #: The stream gives int32 codes, not text. The store's categories have the first codes, and the spec's the next.
    CODES = auto()


@dataclass(frozen=True, eq=False)
class StaticSpec:
    """An array without a sample axis, as a source gives it. The coordinate of an axis has the name of that axis."""

    name: str
    axes: tuple[str, ...]
    #: The decoded values. Text has the dtype ``object``.
    values: Array = field(repr=False)
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    is_coordinate: bool = False
    #: Whether later rows may bring other values for it, as they always may for a scalar. The array is then dropped.
    may_differ: bool = False


@dataclass(frozen=True, eq=False)
class DatasetGrid:
    """What a data set has besides its rows: static arrays and attributes. All its fields share one such object."""

    statics: tuple[StaticSpec, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: What error messages call the data set.
    origin: str = "the data"


@dataclass(frozen=True)
class FieldSpec:
    """A field as the stream gives it. Text has the dtype ``object``, and an axis that varies in size is None."""

    name: str
    shape: Shape
    dtype: DType
    text_as: TextAs = TextAs.AUTO
    #: Categories that get the first codes, in this order, whether or not any row has them.
    categories: tuple[str, ...] = field(default=(), repr=False)
    #: Names for the columns of a 2-D field.
    features: tuple[str, ...] | None = field(default=None, repr=False)
    #: The average number of non-zero values in a row. It is set only if the whole field comes from sparse matrices.
    source_nonzeros: float | None = None
    #: The field's size in its source files, divided by its size in memory.
    source_share: float = 1.0
    #: How many times a field of this name has been replaced.
    edition: int = 0
    #: For a ragged field: the estimated number of values in a row, and if they are bytes, what they encode.
    mean_values: float = 0.0
    content: Content | None = None
    #: Whether the user asked for that content with ``dtype``. Only then may decoding drop bits, bands or pages.
    content_is_asked: bool = False
    #: The source's name for each axis of a sample, or None for an axis without one. The tuple may be empty.
    axes: tuple[str | None, ...] = field(default=(), compare=False)
    #: The source's attributes, without those that have been applied in decoding the values, such as ``scale_factor``.
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: Whether the field labels the rows, as a field of times does.
    is_coordinate: bool = field(default=False, compare=False)
    grid: DatasetGrid | None = field(default=None, repr=False, compare=False)
    #: Columns that describe the features, such as gene symbols. Each has an entry for every feature.
    feature_columns: Mapping[str, Array] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    @property
    def row_bytes(self) -> float:
        """The memory of one row as the stream gives it."""
        if self.is_ragged:
            return _RAGGED_ROW_BYTES + self.mean_values * self.dtype.itemsize
        if self.source_nonzeros is None:
            return sample_bytes(self.shape, self.dtype)
        return _SPARSE_ROW_BYTES + self.source_nonzeros * (self.dtype.itemsize + _INDEX_BYTES)

    def without_names(self) -> FieldSpec:
        """A copy that is quick to pickle for each task. It lacks the categories and features, which may be millions."""
        return replace(self, categories=(), features=None, attributes={}, grid=None, feature_columns={})


def provenance_specs(new_sources: tuple[str, ...]) -> list[FieldSpec]:
    """The specs of ``source_file`` and ``source_row``, which are the last two fields of every write.

    ``new_sources`` are the names that the categories of ``source_file`` gain.
    """
    return [
        FieldSpec(SOURCE_FILE, (), CODES, TextAs.CODES, categories=new_sources),
        FieldSpec(SOURCE_ROW, (), np.dtype(np.int64)),
    ]


@dataclass(frozen=True)
class WriteSettings:
    """How to store the rows. ``memory`` and ``workers`` never change a stored byte."""

    codec: str = "auto"
    layout: str = "auto"
    shuffle: bool = False
    seed: int = 0
    memory: int = 2 << 30
    workers: int | None = None
    #: A chunk of this size compresses well, and a loader's window still holds many of them.
    chunk_bytes: int = 256 << 10
    #: With shards of this size, a terabyte is some 8,000 objects.
    shard_bytes: int = 128 << 20

    def options(self) -> dict[str, object]:
        """The settings that a user can give and that change what is stored. The list of sources records them."""
        seed = self.seed if self.shuffle else 0
        return {"codec": self.codec, "layout": self.layout, "shuffle": self.shuffle, "seed": seed}
