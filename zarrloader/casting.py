"""Converts arrays to another dtype, and refuses a conversion that would change a value."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.errors import SourceError

NUMBER_KINDS = frozenset("biufc")


def common_dtype(first: DType, second: DType) -> DType | None:
    """A type for both, which a ``Cast`` still checks value by value where it may be inexact."""
    kinds = {first.kind, second.kind}
    if first == second:
        return first
    if len(kinds) > 1 and not kinds <= NUMBER_KINDS:
        return None
    both = np.result_type(first, second)
    # NumPy gives float64 for uint64 with a signed type, which would round large values.
    return np.dtype(np.int64) if kinds == {"i", "u"} and both.kind == "f" else both


@dataclass(frozen=True)
class Cast:
    #: Whether floats may lose precision.
    may_round: bool = False
    #: Ends the sentence about a value that does not fit.
    advice: str = "."

    def apply(self, values: Array, dtype: DType, where: str) -> Array:
        """Convert, or refuse the first value that would change. ``where`` begins the sentence about it."""
        if values.dtype == dtype:
            return values
        if dtype == TEXT:
            return np.array([None if value != value else str(value) for value in values.reshape(-1).tolist()], TEXT)
        if self.may_round and np.can_cast(values.dtype, dtype):
            return values.astype(dtype)
        drops_imaginary = values.dtype.kind == "c" and dtype.kind != "c"
        source = values.real if drops_imaginary else values
        overflowed_only = self.may_round and dtype.kind in "fc"
        try:
            with np.errstate(all="ignore"):
                out = source.astype(dtype)
                changed = np.isinf(out) & np.isfinite(source) if overflowed_only else _changed(source, out)
        except OverflowError:  # a recent NumPy refuses a time that an older one wraps around
            if source.dtype.kind not in "mM":
                raise
            sizes = np.where(np.isnat(source), 0, np.abs(source.view(np.int64)))
            out, changed = source, sizes == sizes.max()
        if drops_imaginary:
            changed |= values.imag != 0
        if changed.any():
            value = values[np.unravel_index(np.argmax(changed), changed.shape)]
            raise SourceError(f"{where}, the value {value} does not fit {dtype}{self.advice}")
        return out


def _changed(source: Array, out: Array) -> Array:
    result = out.real if out.dtype.kind == "c" and source.dtype.kind != "c" else out
    both_missing = (source != source) & (out != out)
    changed = (result.astype(source.dtype) != source) & ~both_missing
    # A value that wrapped around, or was rounded up past the end, can survive the round trip.
    if out.dtype.kind in "iu" and source.dtype.kind in "iuf":
        limits = np.iinfo(out.dtype)
        too_large = source >= np.float64(limits.max + 1) if source.dtype.kind == "f" else source > limits.max
        changed |= too_large | (source < limits.min)
    elif source.dtype.kind in "iu" and out.dtype.kind in "fc":
        changed |= result >= np.float64(np.iinfo(source.dtype).max + 1)
    return changed
