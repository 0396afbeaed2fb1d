"""Whether results come from the function that made some earlier ones."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.reading.reader import recut
from zarrloader.rows import Csr, Dense, Ragged, Rows, Streamed
from zarrloader.rows.streamed import run_values
from zarrloader.writing.row_hashes import is_missing
from zarrloader.writing.stream import Slab

#: By the bytes of a float, how far another order of adding, or another GPU, may move it as a share of its size.
#: That is two of the last bits of float16, and five of float32.
_NOISE = {2: 2.0**-9, 4: 2.0**-18, 8: 2.0**-40}
_BFLOAT16_NOISE = 2.0**-6
_VALUES_FOR_A_MEDIAN = 4096

#: The batches that are computed again: at least, where the results all differ, and at most where they have few values.
_FEWEST_BATCHES, _USUAL_BATCHES, _MOST_BATCHES = 2, 3, 32
#: Two models do not agree by chance on results that take so many different values.
_TELLING_VALUES = 32


def is_close(first: Rows, second: Rows, in_bfloat16: bool) -> bool:
    """Whether rows in one kind of container are equal but for the last bits of floats."""
    if isinstance(first, Streamed) and isinstance(second, Streamed):
        runs = zip(*(recut(each.runs(), repeat(run_values())) for each in (first, second)))
        return first.shape == second.shape and all(are_close(ours, theirs, in_bfloat16) for ours, theirs in runs)
    if isinstance(first, Csr) and isinstance(second, Csr):
        is_alike = np.array_equal(first.indptr, second.indptr) and np.array_equal(first.indices, second.indices)
        values = first.data, second.data
    elif isinstance(first, Ragged) and isinstance(second, Ragged):
        is_alike, values = np.array_equal(first.shapes, second.shapes), (first.values, second.values)
    else:
        is_alike, values = first.sample_shape == second.sample_shape, (first.to_dense(), second.to_dense())
    return is_alike and are_close(*values, in_bfloat16)


def are_close(first: Array, second: Array, in_bfloat16: bool) -> bool:
    if first.shape != second.shape:
        return False
    differs = (first != second) & ~(is_missing(first) & is_missing(second))
    if not differs.any() or first.dtype.kind not in "fc" or second.dtype.kind not in "fc":
        return not differs.any()
    ours, theirs = (each[differs].astype(np.result_type(each.dtype, np.float64)) for each in (first, second))
    if not (np.isfinite(ours) & np.isfinite(theirs)).all():
        return False
    noise = _BFLOAT16_NOISE if in_bfloat16 else max(_noise_of(first.dtype, ours), _noise_of(second.dtype, theirs))
    if noise <= _NOISE[4] and ((ours.real % 1 == 0) & (theirs.real % 1 == 0) & (ours.real != theirs.real)).any():
        return False  # counts and codes are exact, however large they are
    # A sum that nearly cancels has the noise of its terms, which are about as large as the other values.
    sizes = np.abs(first.reshape(-1)[:: max(1, first.size // _VALUES_FOR_A_MEDIAN) | 1]).astype(np.float64)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    usual = np.median(sizes) if len(sizes) else 0.0
    with np.errstate(over="ignore"):
        return bool((np.abs(ours - theirs) <= noise * (np.abs(ours) + usual)).all())


def _noise_of(dtype: DType, values: Array) -> float:
    size = np.finfo(dtype).dtype.itemsize
    with np.errstate(over="ignore"):
        was_float32 = size > 4 and bool((values.real.astype(np.float32) == values.real).all())  # as tolist() gives
    return _NOISE[4 if was_float32 else min(size, 8)]


def has_value(rows: Rows) -> Array:
    """For stored rows, with categories as text. An empty or all-zero row is what a missing one looks like."""
    if isinstance(rows, Dense):
        return np.asarray(~is_missing(rows.values).reshape(len(rows), -1).all(axis=1))
    if isinstance(rows, Streamed):
        return np.array([rows.is_ragged or not all(is_missing(run).all() for run in rows.runs())])
    assert isinstance(rows, Csr | Ragged)
    return np.diff(rows.indptr if isinstance(rows, Csr) else rows.offsets) > 0


class SpotChecks:
    """Chooses finished batches to compute again, until their results have told enough.

    Two models may agree on a batch whose results are class labels, and all do on one that gives only zeros. So the
    batches are spread over the finished work, and there are more of them the fewer values the results take.
    """

    def __init__(self, finished: Array, shared_by: int = 1) -> None:
        """``finished`` has the batches' numbers. ``shared_by`` is how many calls' results are being checked."""
        self._finished = finished
        self._usual = _USUAL_BATCHES if len(finished) > 8 * _FEWEST_BATCHES else _FEWEST_BATCHES
        self._most = max(self._usual, min(len(finished) // 8, _MOST_BATCHES // shared_by))
        self._seen: dict[str, set[int]] = {}

    def __iter__(self) -> Iterator[int]:
        for count, place in enumerate(_spread(len(self._finished)), 1):
            yield int(self._finished[place])
            values = max(map(len, self._seen.values()))
            if values > 1 and count >= (self._usual if values >= _TELLING_VALUES else self._most):
                return

    def came_out_the_same(self, slab: Slab) -> None:
        for name, rows in slab.items():
            seen = self._seen.setdefault(name, set())
            seen.update(rows.hashes().tolist())
            if isinstance(rows, Dense) and rows.dtype.kind == "f" and len(seen) > 1:
                # A few large samples, such as maps, tell as much as many small ones.
                seen.update(map(hash, np.nan_to_num(rows.values[0].flat[:_VALUES_FOR_A_MEDIAN]).tolist()))


def _spread(count: int) -> Iterator[int]:
    """Every number below ``count``: the first, the last, and then the middles of ever smaller stretches."""
    yield from dict.fromkeys([0, count - 1][:count])
    stretches = [(0, count - 1)]
    for low, high in stretches:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            stretches += [(low, middle), (middle, high)]
