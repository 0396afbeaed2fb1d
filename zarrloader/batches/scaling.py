"""The arithmetic of ``standardise`` and ``restore`` for one field, on NumPy, PyTorch and JAX arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from zarrloader.arrays import Array, DType, deviations, is_long_integer
from zarrloader.batches.features import FeatureSelection, SelectedAxis, labels_in_words, places_among
from zarrloader.errors import UsageError
from zarrloader.text import format_shape

#: If rounding the mean to the values' type errs by more than this many standard deviations, the rounding error is
#: subtracted separately.
_MOST_ROUNDING = 1e-6
_REMEDY = "If either has features, give the same to repo.stats and to the loader."


@dataclass(frozen=True, eq=False)
class Scaling:
    """One field's means and standard deviations, which bring its values to mean 0 and deviation 1, and back."""

    #: The field and the features that the statistics were computed on.
    selection: FeatureSelection
    #: The stored axes that the three arrays below have. The statistics were pooled over all other axes.
    kept: tuple[int, ...]
    #: The mean is ``base + rest``, as in ``Moments``.
    base: Array
    rest: Array
    #: The standard deviation. A feature for which it is 0 is only centred.
    spread: Array
    #: The names of all the store's fields. Any other key of a batch may have been made by `offsets`.
    stored_names: frozenset[str]
    is_static: bool = False

    @property
    def name(self) -> str:
        return self.selection.field.name

    def fitted(self, theirs: FeatureSelection) -> Scaling:
        """The statistics for values with the axes and labels of ``theirs``. Raises unless the two certainly match."""
        fitted = self
        for own in self.selection.axes:
            other = self._counterpart(own, theirs) if own.chosen or own.number in self.kept else None
            if other is None:
                continue
            if other.is_patched:
                raise UsageError(
                    f"The statistics of {self.name} are for places along {own.title}, and patches begin anywhere on "
                    f"it. Pool them over that axis, as repo.stats({self.name!r}, keep=()) does."
                )
            places = _places(own, other, self.selection.field.shape[own.number] == theirs.field.shape[other.number])
            fits = bool((places >= 0).all())
            if own.number in self.kept:
                fits = fits and _from_end(own, self.selection) == _from_end(other, theirs)
                # The values may have a subset of the labels, but not all of them in another order. A model's output has
                # no labels, so `restore` could notice a subset by its shape, but would miss another order.
                if fits and len(places) < (own.size or 0):
                    fitted = fitted._taken(own, places)
                else:
                    fits = fits and np.array_equal(places, np.arange(own.size or 0))
            if not fits:
                raise UsageError(
                    f"The statistics of {self.name} are for {_in_words(own, self.selection)}, and the values have "
                    f"{_in_words(other, theirs)}. {_REMEDY}"
                )
        return fitted

    def _counterpart(self, own: SelectedAxis, theirs: FeatureSelection) -> SelectedAxis | None:
        """The axis of ``theirs`` that matches one of ours: by name, or else by its distance from the last axis."""
        for namesake in theirs.axes:
            if own.name is not None and namesake.name == own.name:
                return namesake
        from_end = len(self.selection.axes) - own.number
        other = theirs.axes[-from_end] if from_end <= len(theirs.axes) else None
        return other if other is not None and None in (own.name, other.name) else None

    def _taken(self, own: SelectedAxis, places: Array) -> Scaling:
        axes = tuple(own.narrowed(places.tolist()) if axis is own else axis for axis in self.selection.axes)
        along = self.kept.index(own.number)
        base, rest, spread = (each.take(places, along) for each in (self.base, self.rest, self.spread))
        return replace(
            self, selection=FeatureSelection(self.selection.field, axes), base=base, rest=rest, spread=spread
        )

    @cached_property
    def _last_axes(self) -> tuple[SelectedAxis, ...]:
        """The axes from the first kept one on.

        The values must end in these axes, and may have any others before them.
        """
        return tuple(axis for axis in self.selection.given if self.kept and axis.number >= self.kept[0])

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        axes, sample = self._last_axes, tuple(axis.size for axis in self.selection.given)
        last, whole = shape[len(shape) - len(axes) :], shape[len(shape) - len(sample) :]
        # Values may be cropped along the axes that were pooled, but not transposed.
        is_turned = bool(axes) and None not in sample and whole != sample and sorted(whole) == sorted(sample)  # type: ignore[type-var]
        differ = any(axis.number in self.kept and axis.size != size for axis, size in zip(axes, last))
        if len(shape) < len(axes) or differ or is_turned:
            raise UsageError(
                f"The statistics of {self.name} are for values that end in the shape {format_shape(sample)}, and "
                f"these are {format_shape(shape)}. Keep the order of the axes, and if the loader has features, give "
                "the same to repo.stats."
            )

    @cached_property
    def _exact(self) -> tuple[Array, Array, Array]:
        """``base``, ``rest`` and the divisor, unrounded, and reshaped so that they broadcast against the values."""
        sizes = [axis.size or 0 if axis.number in self.kept else 1 for axis in self._last_axes]
        return (
            self.base.reshape(sizes),
            self.rest.reshape(sizes),
            np.where(self.spread > 0, self.spread, 1).reshape(sizes),
        )

    def _rounded(self, working: DType) -> tuple[Array, Array | None, Array]:
        """In the type ``working``: the mean, its rounding error if that is large enough to matter, and the divisor."""
        if working not in self._by_type:
            base, rest, exact = self._exact
            mean, divisor = (
                np.asarray(base + rest, working),
                np.where(exact.astype(working) > 0, exact, 1).astype(working),
            )
            lost = np.where(self.spread.reshape(base.shape) > 0, (base - mean) + rest, 0).astype(working)
            self._by_type[working] = mean, lost if (abs(lost) > _MOST_ROUNDING * divisor).any() else None, divisor
        return self._by_type[working]

    @cached_property
    def _by_type(self) -> dict[DType, tuple[Array, Array | None, Array]]:
        return {}

    def standardised(self, values: Any) -> Any:
        """Subtract the mean and divide by the deviation.

        Floats keep their type, and all other values become float32.
        """
        self._require_shape(tuple(np.shape(values)))
        if is_of_a_framework(values):
            wide, working, constant = _for_arithmetic(values)
            mean, lost, divisor = self._rounded(working)
            wide = wide - constant(mean)
            wide = (wide if lost is None else wide - constant(lost)) / constant(divisor)
            if hasattr(values, "new_tensor"):
                return wide.to(values.dtype) if values.is_floating_point() else wide.float()
            return wide.astype(values.dtype) if "float" in values.dtype.name else wide
        values = np.asarray(values)
        if values.dtype.kind in "mM":
            values = values.astype(self.selection.field.dtype)  # in the unit of the statistics
        if is_long_integer(values.dtype):
            base, rest, divisor = self._exact
            centred = np.where(np.isnan(values), np.nan, deviations(values, base) - rest)
        else:
            working = np.result_type(values.dtype, np.float32)
            mean, lost, divisor = self._rounded(working)
            centred = np.subtract(values, mean, dtype=working)
            if lost is not None:
                centred -= lost
        centred /= divisor
        return centred.astype(values.dtype if values.dtype.kind == "f" else np.float32, copy=False)

    def restored(self, values: Any) -> Any:
        """Undo ``standardised``.

        The result is at least float32, because the stored units may be beyond the range of float16. A NumPy array gets
        at least the precision of the stored field.
        """
        self._require_shape(tuple(np.shape(values)))
        if is_of_a_framework(values):
            wide, working, constant = _for_arithmetic(values)
            mean, lost, divisor = self._rounded(working)
            wide = wide * constant(divisor)
            return (wide if lost is None else wide + constant(lost)) + constant(mean)
        values, stored = np.asarray(values), self.selection.field.dtype
        if stored.kind in "mM":
            base, rest, divisor = self._exact
            start, steps = np.floor(base), np.rint(values * divisor + (rest + base % 1))
            return start.astype(np.int64).astype(stored) + steps.astype(stored.str.replace("M", "m"))
        working = np.result_type(values.dtype, stored, np.float32)
        mean, lost, divisor = self._rounded(working)
        scaled = np.multiply(values, divisor, dtype=working)
        if lost is not None:
            scaled += lost
        scaled += mean
        return scaled


def is_of_a_framework(values: Any) -> bool:
    """Whether this is an array of PyTorch or JAX. Those must stay on their device and keep their gradients."""
    is_of_numpy = isinstance(values, np.ndarray | np.generic)
    return not is_of_numpy and (hasattr(values, "new_tensor") or hasattr(values, "__array_namespace__"))


def _for_arithmetic(values: Any) -> tuple[Any, DType, Callable[[Array], Any]]:
    """A framework's values as float32 or float64, that type in NumPy, and a function that makes constants for them."""
    working = np.dtype(np.float64 if values.dtype.itemsize == 8 else np.float32)
    if not hasattr(values, "new_tensor"):
        return values.astype(working), working, partial(np.asarray, dtype=working)
    wide = values.double() if working == np.float64 else values.float()
    return wide, working, wide.new_tensor


@lru_cache(64)  # it is asked for every batch, and an axis may have many thousands of labels
def _places(own: SelectedAxis, other: SelectedAxis, have_one_stored_size: bool) -> Array:
    """The index on the axis ``own`` of each entry of the axis ``other``, or -1."""
    if own.labels is not None and other.labels is not None:
        return places_among(own.labels, other.labels)
    if have_one_stored_size:
        return places_among(own.positions, other.positions)
    return np.arange(own.size or 0) if own.size == other.size else np.array([-1])


def _from_end(axis: SelectedAxis, selection: FeatureSelection) -> int | None:
    return None if axis.is_dropped else len(selection.given) - selection.given.index(axis)


def _in_words(axis: SelectedAxis, selection: FeatureSelection) -> str:
    entries = f"the positions {labels_in_words(axis.positions)}"
    entries = entries if axis.labels is None else labels_in_words(axis.labels)
    return f"{entries} along {axis.title}, in the shape {format_shape(tuple(each.size for each in selection.given))}"
