"""Takes a column of Arrow's nested lists apart into the lists' lengths and their values, for ``arrow_columns``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import Array, Shape
from zarrloader.sources.protocol import MOST_DEPTH

_UNEVEN = "the lists within one of its rows differ in length, or some are missing"


class UnusableColumn(Exception):
    """Its message says why a column cannot be a field."""


@dataclass
class FlatColumn:
    """A column as one flat array of the values of all its rows, with the lengths of the lists that held them."""

    values: Any
    #: For each level of lists, from the outside in: the length of each list.
    counts: list[Array]
    #: For each level: a mask of the lists that are not null, or None if none is null.
    present: list[Array | None]
    #: For Arrow's tensor type, which stores each row as one flat list: the shape of a row.
    tensor: tuple[int, ...] | None

    @classmethod
    def of(cls, column: Any) -> FlatColumn:
        counts: list[Array] = []
        present: list[Array | None] = []
        tensor = _tensor_shape(column.type)
        while _is_list((column := plain_array(column)).type):
            if len(counts) >= MOST_DEPTH - 1:
                raise UnusableColumn(f"its lists are nested past the limit of {MOST_DEPTH} levels")
            counts.append(pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64))
            present.append(column.is_valid().to_numpy(zero_copy_only=False) if column.null_count else None)
            column = pc.list_flatten(column)
        return cls(column, counts, present, tensor)

    @property
    def lengths(self) -> Shape | None:
        """The shape of a row, with None for an axis whose lists differ in length. It is None if no row has a value."""
        if not self.counts:
            return None if pa.types.is_null(self.values.type) else ()
        if not len(self.values):
            return None
        given = [counts if mask is None else counts[mask] for counts, mask in zip(self.counts, self.present)]
        return self.tensor or tuple(int(each[0]) if each.min() == each.max() else None for each in given)

    @property
    def has_only_empty_lists(self) -> bool:
        return bool(self.counts) and not len(self.values) and len(self.counts[0]) > 0 and self._has_a_list

    @property
    def _has_a_list(self) -> bool:
        return self.present[0] is None or bool(self.present[0].any())

    def row_shapes(self, shape: Shape) -> Array:
        """The shape of each row, as an array of rows by axes.

        ``shape`` fills in where a row has no list at some level.
        """
        shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(self.counts[0]), 1))
        if self.tensor:
            shapes[self.counts[0] > 0] = self.tensor
            return shapes
        shapes[:, 0] = self.counts[0]
        owners = np.arange(len(shapes))
        for axis in range(1, min(len(self.counts), len(shape))):
            owners = np.repeat(owners, self.counts[axis - 1])
            shapes[owners, axis] = self.counts[axis]
            if self.present[axis] is not None or (shapes[owners, axis] != self.counts[axis]).any():
                raise UnusableColumn(_UNEVEN)
        return shapes


def _is_list(kind: Any) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list, pa.types.is_list_view)
    return any(check(kind) for check in checks)


def _tensor_shape(kind: Any) -> tuple[int, ...] | None:
    if not isinstance(kind, pa.FixedShapeTensorType):
        return None
    if kind.permutation and list(kind.permutation) != sorted(kind.permutation):
        raise UnusableColumn("it is a tensor whose axes are permuted")
    return tuple(kind.shape)


def is_a_file(kind: Any) -> bool:
    """Whether a type is the struct in which Hugging Face keeps an image or a sound: a file's bytes and its path."""
    return pa.types.is_struct(kind) and {member.name for member in kind} == {"bytes", "path"}


def plain_array(column: Any) -> Any:
    """A column as one array of its bare values, without chunks, a dictionary, an extension type or a file's path."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if getattr(column.type, "extension_name", "") == "arrow.uuid":
        return pa.array([None if each is None else str(each) for each in column.to_pylist()], pa.string())
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = plain_array(column.dictionary).take(column.indices)
    if is_a_file(column.type):
        data, paths = pc.struct_field(column, "bytes"), pc.struct_field(column, "path")
        if pc.any(pc.and_(data.is_null(), paths.is_valid())).as_py():
            raise UnusableColumn(
                "it names files that the table does not hold. Ingest those, with this table as --labels"
            )
        return data
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column
