"""A loader's ``weights``, read and checked."""

from __future__ import annotations

from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.labels import scalar_field, scalar_slabs
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.weights import WeightTable
from zarrloader.text import format_shape

_REAL_NUMBERS = "biuf"


def checked_weights(weights: Any, split: SplitView) -> str | Array | None:
    """A field's name, or a copy of the array."""
    if weights is None or isinstance(weights, str):
        return weights
    values = np.asarray(weights)
    if values.dtype.kind not in _REAL_NUMBERS or values.ndim != 1:
        raise UsageError(
            f"weights must be a field's name or one number for each row, not {format_shape(values.shape)} "
            f"{values.dtype}. For the same share of every class, use balance."
        )
    rows = split.manifest.opened.rows
    if len(values) not in (rows, split.manifest.document.data.rows):
        raise UsageError(
            f"weights has {len(values):,} values, and the repository has {rows:,} rows. Give one for every row, "
            "in whichever split it is."
        )
    return values.copy()


def weight_table(split: SplitView, weights: str | Array) -> WeightTable:
    members = split.members
    values = _of_field(split, weights) if isinstance(weights, str) else weights[: members.end].astype(np.float64)
    if len(values) < members.end:
        raise UsageError(f"weights has {len(values):,} values, too few for {split.ref}. Give one for every row.")
    values[~members.mask(0, members.end)] = 0
    unusable = ~np.isfinite(values) | (values < 0)
    if unusable.any():
        row = int(unusable.argmax())
        raise UsageError(f"In weights, row {row:,} has {values[row]}. Give every row of {split.name!r} 0 or more.")
    if not values.any():
        raise UsageError(f"In weights, every row of {split.name!r} has 0, so none can be drawn. Give some more.")
    return WeightTable(members, split.order.block_rows, values)


def _of_field(split: SplitView, name: str) -> Array:
    field = scalar_field(split.store, name)
    if field.kind != "number":
        raise UsageError(f"weights needs numbers, and {name!r} holds none. To draw its values equally, use balance.")
    values = np.empty(split.members.end)
    for rows, slab in scalar_slabs(split.store, field, 0, len(values)):
        values[rows] = slab
    return values
