"""The sizes of a ragged field's samples, which are known without reading a value."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, Shape, common_shape, spans
from zarrloader.rows import Ragged
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import Field, is_encoded
from zarrloader.store.store import Store

#: After a field's name, these name what a batch tells of its rows' sizes. Conditions know the first too.
LENGTH, SHAPE, OFFSETS = "_length", "_shape", "_offsets"
_SLAB_ROWS = 1 << 20


def length_slabs(store: Store, field: Field, start: int, stop: int) -> Iterator[tuple[slice, Array]]:
    layout = RaggedLayout(field)
    for low, high in spans(start, stop, _SLAB_ROWS):
        yield slice(low, high), layout.lengths(store.arrays, low, high)


class DecodedSize(NamedTuple):
    #: Empty if the samples differ in their number of axes.
    shape: Shape
    #: In a row, on average.
    values: float


def decoded_size(store: Store, field: Field) -> DecodedSize:
    if not is_encoded(field):
        entry_values = np.prod(RaggedLayout(field).entry_shape)
        return DecodedSize(field.shape, float(store.entries_per_row(field) * entry_values))
    # The least and the greatest size along each axis tell whether it varies. An axis that a sample lacks is 0.
    extremes: list[Shape] = []
    values = 0
    for slab in store.arrays[store.specs(field)[-1].path].slabs():
        values += int(np.maximum(slab, 1).prod(axis=1).sum())
        if len(present := slab[slab[:, 1] > 0]):
            extremes += [tuple(present.min(axis=0).tolist()), tuple(present.max(axis=0).tolist())]
    return DecodedSize(_decoded_shape(field, extremes), values / max(1, store.rows))


def image_planes(store: Store, field: Field) -> Iterator[tuple[int, Array]]:
    """The first two axes of each decoded image, in bounded portions, each with its first row number."""
    shapes = store.arrays[store.specs(field)[-1].path]
    for start, stop in spans(0, store.rows, _SLAB_ROWS):
        yield start, shapes.slice(start, stop)[:, :2]


def first_image(store: Store, field: Field) -> bytes:
    """The file of the first row that has one."""
    for start, planes in image_planes(store, field):
        for row in start + np.flatnonzero(planes[:, 1])[:1]:
            rows = store.slice(field, int(row), int(row) + 1)
            assert isinstance(rows, Ragged)
            return rows.values.tobytes()
    return b""


def _decoded_shape(field: Field, extremes: list[Shape]) -> Shape:
    """Frames, heights and widths count as varying even where they do not, so that an append changes no batch's keys."""
    if field.kind == "audio":
        return None, common_shape(extremes)[1] if extremes else 1
    if field.decoding != "pixels" or not extremes:
        return (None, None, 3) if field.decoding == "rgb" else (None, None)
    shapes = [tuple(size for size in shape if size) for shape in extremes]
    if len(set(map(len, shapes))) > 1:
        return ()
    return None, None, *common_shape(shapes)[2:]
