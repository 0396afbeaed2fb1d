"""Finds the sizes and shapes of a ragged field's samples. They are stored apart from the values, so this is cheap."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, Shape, common_shape, spans
from zarrloader.rows import Ragged
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import Field, is_encoded
from zarrloader.store.store import Store

#: Suffixes for the keys in which a batch gives the sizes of a ragged field's rows, as in ``tokens_length``. Conditions
#: may use the first too.
LENGTH, SHAPE, OFFSETS = "_length", "_shape", "_offsets"
_SLAB_ROWS = 1 << 20


def length_slabs(store: Store, field: Field, start: int, stop: int) -> Iterator[tuple[slice, Array]]:
    layout = RaggedLayout(field)
    for low, high in spans(start, stop, _SLAB_ROWS):
        yield slice(low, high), layout.lengths(store.arrays, low, high)


class DecodedSize(NamedTuple):
    #: The shape of a decoded sample, with None for an axis that varies. It is empty if the number of axes varies.
    shape: Shape
    #: The average number of values in a decoded row.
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
    """The height and width of each image, for a bounded number of rows at a time.

    Each slab comes with its first row.
    """
    shapes = store.arrays[store.specs(field)[-1].path]
    for start, stop in spans(0, store.rows, _SLAB_ROWS):
        yield start, shapes.slice(start, stop)[:, :2]


def first_image(store: Store, field: Field) -> bytes:
    """The bytes of the first image that is not missing."""
    for start, planes in image_planes(store, field):
        for row in start + np.flatnonzero(planes[:, 1])[:1]:
            rows = store.slice(field, int(row), int(row) + 1)
            assert isinstance(rows, Ragged)
            return rows.values.tobytes()
    return b""


def _decoded_shape(field: Field, extremes: list[Shape]) -> Shape:
    """The shape of a decoded image or sound.

    Its length, height and width always count as varying, even if all rows agree so far. Otherwise an append could
    change which keys a batch has.
    """
    if field.kind == "audio":
        return None, common_shape(extremes)[1] if extremes else 1
    if field.decoding != "pixels" or not extremes:
        return (None, None, 3) if field.decoding == "rgb" else (None, None)
    shapes = [tuple(size for size in shape if size) for shape in extremes]
    if len(set(map(len, shapes))) > 1:
        return ()
    return None, None, *common_shape(shapes)[2:]
