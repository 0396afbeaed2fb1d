"""Decides whether earlier results were made by the same function, by computing some again and comparing them.

Floats may differ in their last bits, since a GPU need not add in the same order each time. That is called noise here.
"""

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

#: The relative noise that is allowed in a float, by its size in bytes. It is the last two bits of float16, and the last
#: five of float32.
_NOISE = {2: 2.0**-9, 4: 2.0**-18, 8: 2.0**-40}
_BFLOAT16_NOISE = 2.0**-6
_VALUES_FOR_A_MEDIAN = 4096

#: How many batches are computed again. The first two numbers apply if the results take many different values, and the
#: last is the limit if they take few.
_FEWEST_BATCHES, _USUAL_BATCHES, _MOST_BATCHES = 2, 3, 32
#: Two models do not agree by chance on results that take this many different values.
_TELLING_VALUES = 32


def is_close(first: Rows, second: Rows, in_bfloat16: bool) -> bool:
    """Whether two sets of rows, in the same kind of container, are equal apart from noise."""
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
        return False  # counts and codes must be exactly equal, however large they are
    # A sum that nearly cancels still has the noise of its terms. We assume that those are as large as the median value.
    sizes = np.abs(first.reshape(-1)[:: max(1, first.size // _VALUES_FOR_A_MEDIAN) | 1]).astype(np.float64)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    usual = np.median(sizes) if len(sizes) else 0.0
    with np.errstate(over="ignore"):
        return bool((np.abs(ours - theirs) <= noise * (np.abs(ours) + usual)).all())


def _noise_of(dtype: DType, values: Array) -> float:
    size = np.finfo(dtype).dtype.itemsize
    with np.errstate(over="ignore"):
        # Tolist() turns float32 into float64.
        was_float32 = size > 4 and bool((values.real.astype(np.float32) == values.real).all())
    return _NOISE[4 if was_float32 else min(size, 8)]


def has_value(rows: Rows) -> Array:
    """A mask of the stored rows that are not missing. An empty ragged row or an all-zero sparse row counts as missing.

    Categories must have been decoded to text.
    """
    if isinstance(rows, Dense):
        return np.asarray(~is_missing(rows.values).reshape(len(rows), -1).all(axis=1))
    if isinstance(rows, Streamed):
        return np.array([rows.is_ragged or not all(is_missing(run).all() for run in rows.runs())])
    assert isinstance(rows, Csr | Ragged)
    return np.diff(rows.indptr if isinstance(rows, Csr) else rows.offsets) > 0


class SpotChecks:
    """Chooses which finished batches to compute again, and stops once their results are proof enough.

    Two different models may agree on a batch of class labels, and all models agree on one that gives only zeros. So the
    batches are spread over all the finished work, and more are checked if the results take few different values. The
    caller must call ``came_out_the_same`` after each batch that it does not stop at.
    """

    def __init__(self, finished: Array, shared_by: int = 1) -> None:
        """``finished`` has the batches' numbers. ``shared_by`` is the number of calls that are checked in all."""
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
                # A few large samples, such as maps, prove as much as many small ones, so their single values count too.
                seen.update(map(hash, np.nan_to_num(rows.values[0].flat[:_VALUES_FOR_A_MEDIAN]).tolist()))


def _spread(count: int) -> Iterator[int]:
    """Every number below ``count``: the first, the last, and then the middles of ever smaller ranges."""
    yield from dict.fromkeys([0, count - 1][:count])
    stretches = [(0, count - 1)]
    for low, high in stretches:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            stretches += [(low, middle), (middle, high)]
