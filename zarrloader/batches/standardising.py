"""``stats.standardise`` and ``stats.restore``.

They find their fields in a batch, and ``scaling.py`` does the arithmetic.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import Array, Shape
from zarrloader.batches.features import FeatureSelection, SelectedAxis
from zarrloader.batches.key_fields import KeyFields, key_fields_of, record_key_fields
from zarrloader.batches.scaling import Scaling, is_of_a_framework
from zarrloader.errors import UsageError
from zarrloader.store.schema import VALID, Field
from zarrloader.store.sizes import LENGTH, OFFSETS, SHAPE
from zarrloader.text import listing

_UNKNOWN = KeyFields({})


@dataclass(frozen=True, eq=False)
class Standardiser:
    """A transform that brings fields to mean 0 and standard deviation 1, or back to their own units.

    It takes a batch or a sample, and for one field an array too. A constant feature becomes 0, and NaN and padding
    stay as they are.
    """

    scalings: tuple[Scaling, ...]
    restores: bool = False

    @property
    def _title(self) -> str:
        return "restore" if self.restores else "standardise"

    def __repr__(self) -> str:
        return f"{self._title} of {listing(scaling.name for scaling in self.scalings)}"

    def __call__(self, batch: Any, rng: Any = None) -> Any:
        known, key = key_fields_of(batch)
        key_fields = known or _UNKNOWN
        if not isinstance(batch, Mapping):
            return self._of_array(batch, key_fields, key)
        if known is None:
            self._refuse_unknown_offsets(batch)
        result = dict(batch)
        for key, scaling in self.scalings_by_key(batch, key_fields).items():
            result[key] = values = self._applied(scaling, batch[key])
            # A static variable has rows only where a sample_transform has given it to each sample.
            if not isinstance(values, list) and (not scaling.is_static or values.ndim > len(scaling.selection.given)):
                result[key] = _without_padding(values, key, scaling.selection, batch)
        record_key_fields(result, key_fields)
        return result

    def _refuse_unknown_offsets(self, batch: Mapping[str, Any]) -> None:
        """Refuse a batch of unknown origin with a key that looks like a field at several offsets.

        A copy of a batch does not say which field such a key has, so the key would silently stay unscaled.
        """
        for scaling in (each for each in self.scalings if each.name in batch and not each.is_static):
            sample = tuple(axis.size for axis in scaling.selection.given)
            for key in batch.keys() - scaling.stored_names if sample else ():
                if tuple(getattr(batch[key], "shape", ())[2:]) == sample:
                    raise UsageError(
                        f"{key!r} has the shape of {scaling.name} at some offsets, and {self._title} cannot tell from "
                        f"a copy of a batch whether it is. Give the loader transform=stats.standardise, or call "
                        f"stats[{scaling.name!r}].{self._title} on each array."
                    )

    def scalings_by_key(self, keys: Mapping[str, Any], key_fields: KeyFields) -> dict[str, Scaling]:
        """The statistics for each of ``keys`` that comes from one of our fields. Raises if the batch lacks a field."""
        found: dict[str, Scaling] = {}
        lacking = []
        for scaling in self.scalings:
            name = scaling.name
            own = {key: each for key, each in key_fields.by_key.items() if each.field.name == name and key in keys}
            found |= {key: scaling.fitted(each) for key, each in own.items()}
            if name in keys and name not in key_fields.by_key:
                found[name] = scaling
            elif not own:
                lacking.append(name)
        # A model may predict only some of the fields, so `restore` accepts fewer. It does not if the output has an
        # unknown key, because that key could hold one of the missing fields.
        is_all_known = all(key in found or str(key).startswith("_") for key in keys)
        if lacking and not (self.restores and found and is_all_known):
            raise UsageError(
                f"{self._title} is for the field {lacking[0]!r}, which the batch lacks: it has {listing(keys)}. If "
                f"one of those holds that field, call stats[{lacking[0]!r}].{self._title} on its array. Otherwise "
                "give repo.stats and the loader the same fields."
            )
        return found

    def _of_array(self, values: Any, key_fields: KeyFields, key: str | None) -> Any:
        scaling, *others = self.scalings
        if others:
            raise UsageError(
                f"{self!r} takes a dict, since an array does not say which of these fields it is. For an array, use "
                f"stats[{scaling.name!r}].{self._title} or the like."
            )
        of_field = (each for each in key_fields.by_key.values() if each.field.name == scaling.name)
        possible = of_field if key is None else [key_fields.by_key[key]]
        fitted, *others = list(map(scaling.fitted, possible)) or [scaling]
        if not all(np.array_equal(fitted.base, other.base) for other in others):
            raise UsageError(
                f"The loader's keys have different features of {scaling.name}, and {self._title} cannot tell which "
                "key this array is. Give it a dict with that key."
            )
        result = self._applied(fitted, values)
        record_key_fields({key: result}, key_fields)
        return result

    def _applied(self, scaling: Scaling, values: Any) -> Any:
        if isinstance(values, list) and not all(map(np.isscalar, values)):
            return [self._applied(scaling, each) for each in values]
        if hasattr(values, "tocsr"):
            raise UsageError(f"Standardising {scaling.name} would fill in its zeros. Leave sparse=True out.")
        if not is_of_a_framework(values) and np.asarray(values).dtype.kind not in "biufcmM":
            raise UsageError(f"{self._title} takes the numbers of {scaling.name}, and got {type(values).__name__}.")
        if (labelled := _own_labels(values)) is not None:
            scaling = scaling.fitted(labelled)
        return scaling.restored(values) if self.restores else scaling.standardised(values)


def _own_labels(values: Any) -> FeatureSelection | None:
    """The axes and labels that a DataArray, or a DataFrame with named columns, carries itself.

    None for other values.
    """
    if hasattr(values, "dims") and hasattr(values, "indexes"):
        labels = [(dim, values[dim].values if dim in values.indexes else None) for dim in values.dims]
    elif hasattr(values, "iloc") and values.ndim == 2 and values.columns.inferred_type == "string":
        labels = [(None, None), (None, values.columns.to_numpy(object))]
    else:
        return None
    axes = tuple(SelectedAxis(number, name, values.shape[number], own) for number, (name, own) in enumerate(labels))
    return FeatureSelection(Field("", values.shape, np.dtype(float)), axes)


def _without_padding(values: Any, key: str, selection: FeatureSelection, batch: Mapping[str, Any]) -> Any:
    """Set the padding back to 0, which scaling has changed. A NumPy array is changed in place."""
    is_ragged = selection.field.layout == "ragged"
    names = {ending: key + ending for ending in (OFFSETS, SHAPE, LENGTH) if is_ragged} | {VALID: VALID}
    # A framework's array may lie on another device.
    sizes = {what: np.array(batch[name].tolist()) for what, name in names.items() if name in batch}
    if not sizes:
        return values
    shape = tuple(axis.size for axis in selection.given)
    if not is_of_a_framework(values):
        _clear_padding(values, shape, sizes)
        return values
    is_real = np.ones(values.shape, bool)
    _clear_padding(is_real, shape, sizes)
    return values * (values.new_tensor(is_real) if hasattr(values, "new_tensor") else is_real)


def _clear_padding(values: Array, shape: Shape, sizes: Mapping[str, Array]) -> None:
    if OFFSETS in sizes:
        values[sizes[OFFSETS][-1] :] = 0
        return
    if SHAPE in sizes:
        for row in np.ndindex(sizes[SHAPE].shape[:-1]):  # a sequence has several rows
            # A sound is padded only in length, because a mono sound fills every channel.
            for axis, size in enumerate(sizes[SHAPE][row][: 1 if LENGTH in sizes else None]):
                values[row][(slice(None),) * axis + (slice(size, None),)] = 0
    elif LENGTH in sizes:
        for row, length in np.ndenumerate(sizes[LENGTH]):
            values[row][(slice(None),) * shape.index(None) + (slice(length, None),)] = 0
    if VALID in sizes:
        values[~sizes[VALID].astype(bool)] = 0
