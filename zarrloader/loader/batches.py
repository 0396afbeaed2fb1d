"""Gathered rows to the batches that the caller sees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, Csr, Rows, join_rows
from zarrloader.loader.memory import Recycler
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

Batch = dict[str, Any]
ROW, VALID = "_row", "_valid"
_PARCEL_BYTES = 4 << 20


@dataclass(frozen=True)
class Form:
    """What the batches of a pass look like. ``finish`` is an adapter's last step."""

    fields: tuple[Field, ...]
    return_rows: bool
    sparse: bool
    pad_to: int | None
    transform: Callable[[Batch], Batch] | None
    finish: Callable[[Batch], Any] | None = None


class Packer:
    """Cuts a parcel, the rows of some consecutive batches gathered together, into those batches."""

    def __init__(self, store: Store, form: Form, batch_size: int) -> None:
        self._form = form
        self._memory = {field.name: Recycler() for field in form.fields}
        expanded = [f for f in form.fields if f.layout == "sparse" and not form.sparse]
        row_bytes = sum(map(store.row_bytes, form.fields)) + sum(f.shape[0] * f.dtype.itemsize for f in expanded)
        self.batch_bytes = int(max(1, row_bytes) * batch_size)
        # Gathering several batches at once saves hand-offs of the GIL. A transform may be slow or
        # may fail, so there each batch is a job of its own.
        self.parcel_steps = 1 if form.transform else max(1, min(64, _PARCEL_BYTES // self.batch_bytes))

    def __call__(self, parts: list[dict[str, Rows]], sizes: list[int]) -> list[Any]:
        form = self._form
        if not parts:  # a rank with nothing left in the last, padded step
            parts = [{field.name: _no_rows(field) for field in form.fields} | {ROW: np.zeros(0, np.int64)}]
        parcel = {name: join_rows([part[name] for part in parts]) for name in parts[0]}
        if form.pad_to:
            real, sizes = sum(sizes), [form.pad_to] * len(sizes)
            parcel = {name: _padded(rows, sum(sizes), -(name == ROW)) for name, rows in parcel.items()}
            parcel[VALID] = np.arange(sum(sizes)) < real
        if not form.return_rows:
            del parcel[ROW]
        for field in form.fields:
            rows = parcel[field.name]
            if field.kind == "category":
                parcel[field.name] = rows.astype(np.int64)
            elif isinstance(rows, Csr) and not form.sparse:
                out = self._memory[field.name].empty((len(rows), rows.width), field.dtype)
                parcel[field.name] = rows.to_dense(out)
        columns = [_cut(rows, sizes) for rows in parcel.values()]
        batches: list[Any] = [dict(zip(parcel, values)) for values in zip(*columns)]
        for step in (form.transform, form.finish):
            if step:
                batches = [step(batch) for batch in batches]
        return batches


def _cut(rows: Rows, sizes: list[int]) -> list[Any]:
    if isinstance(rows, np.ndarray) and sizes[0] == sizes[-1]:
        return list(rows.reshape(len(sizes), sizes[0], *rows.shape[1:]))
    ends = np.cumsum(sizes).tolist()
    pieces = [rows[end - size : end] for size, end in zip(sizes, ends)]
    return [piece.to_scipy() if isinstance(piece, Csr) else piece for piece in pieces]


def _no_rows(field: Field) -> Rows:
    if field.layout == "sparse":
        return Csr(np.zeros(0, field.dtype), np.zeros(0, np.int32), np.zeros(1, np.int64), field.shape[0])
    return np.zeros((0, *field.shape), field.dtype)


def _padded(rows: Rows, size: int, fill: int) -> Rows:
    if len(rows) == size:
        return rows
    if isinstance(rows, Csr):
        return Csr(rows.data, rows.indices, np.pad(rows.indptr, (0, size - len(rows)), "edge"), rows.width)
    out: Array = np.empty((size, *rows.shape[1:]), rows.dtype)
    out[: len(rows)], out[len(rows) :] = rows, None if rows.dtype == TEXT else fill
    return out
