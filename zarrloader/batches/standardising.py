"""A field's values at mean 0 and standard deviation 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.store.schema import VALID, Field
from zarrloader.store.sizes import LENGTH, OFFSETS, SHAPE
from zarrloader.text import format_shape, suggest


@dataclass(frozen=True, eq=False)
class Standardiser:
    """A transform that brings one field to mean 0 and standard deviation 1. It takes a batch, a sample or an array.

    A constant feature becomes 0, NaN and padding stay as they are, floats keep their type, and integers become float32.
    """

    field: Field
    #: The features that it is for, if not all.
    columns: tuple[int, ...] | None
    mean: Array
    #: 0 or NaN says that a feature has no spread. It is then only centred.
    std: Array

    def __call__(self, batch: Any, rng: Any = None) -> Any:
        return _standardised_batch(batch, self.field, self.mean, self.std)

    def __repr__(self) -> str:
        return f"standardise of {self.field.name}"

    def require_columns(self, columns: tuple[int, ...] | None) -> None:
        if columns != self.columns:
            raise UsageError(
                f"standardise is for other columns of {self.field.name} than the loader gives. "
                "If either has features, give the same to repo.stats and to the loader."
            )


def _standardised_batch(batch: Any, field: Field, mean: Array, std: Array) -> Any:
    name = field.name
    if not isinstance(batch, Mapping):
        return _standardised(batch if hasattr(batch, "tocsr") else np.asarray(batch), name, mean, std)
    if name not in batch:
        raise UsageError(f"standardise is for the field {name!r}, which the batch lacks. {suggest(name, batch)}")
    values = _standardised(batch[name], name, mean, std)
    if isinstance(values, list):
        return {**batch, name: values}
    if field.layout == "ragged":
        _clear_padding(values, field, batch)
    if VALID in batch and name + OFFSETS not in batch:
        values[~batch[VALID]] = 0
    return {**batch, name: values}


def _standardised(values: Any, name: str, mean: Array, std: Array) -> Any:
    if isinstance(values, list):
        return [_standardised(each, name, mean, std) for each in values]
    if hasattr(values, "tocsr"):
        raise UsageError(f"Standardising {name} would fill in its zeros. Leave sparse=True out.")
    values = np.asarray(values)
    if mean.ndim and values.shape[-mean.ndim :] != mean.shape:
        raise UsageError(
            f"The statistics of {name} are {format_shape(mean.shape)}, and its values {format_shape(values.shape)}. "
            "If the loader has features, give the same to repo.stats."
        )
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float32)
    # Wide enough for the values themselves: times in seconds would lose their differences in float32.
    working = np.result_type(values.dtype, np.float32)
    centred = np.subtract(values, np.where(np.isfinite(mean), mean, 0).astype(working), dtype=working)
    centred /= np.where(np.isfinite(std) & (std.astype(working) > 0), std, 1).astype(working)
    return centred.astype(dtype, copy=False)


def _clear_padding(values: Array, field: Field, batch: Mapping[str, Any]) -> None:
    name = field.name
    if name + OFFSETS in batch:
        values[batch[name + OFFSETS][-1] :] = 0
    elif name + SHAPE in batch:
        shapes = batch[name + SHAPE]
        for row in np.ndindex(shapes.shape[:-1]):  # a sequence has several rows
            for axis, size in enumerate(
                shapes[row][: 1 if name + LENGTH in batch else None]
            ):  # mono fills every channel
                values[row][(slice(None),) * axis + (slice(size, None),)] = 0
    elif name + LENGTH in batch:
        for row, length in np.ndenumerate(batch[name + LENGTH]):
            values[row][(slice(None),) * field.shape.index(None) + (slice(length, None),)] = 0
