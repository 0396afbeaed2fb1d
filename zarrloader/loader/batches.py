"""Gathered rows to the batches that the caller sees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.loader.memory import Recycler
from zarrloader.rows import Dense, Rows, concatenate
from zarrloader.store.layouts import layout_of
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
            parts = [{f.name: layout_of(f).empty() for f in form.fields} | {ROW: Dense(np.zeros(0, np.int64))}]
        parcel = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        if form.pad_to:
            real, sizes = sum(sizes), [form.pad_to] * len(sizes)
            parcel = {name: rows.padded(sum(sizes)) for name, rows in parcel.items()}
            parcel[ROW].to_dense()[real:] = -1
            parcel[VALID] = Dense(np.arange(sum(sizes)) < real)
        if not form.return_rows:
            del parcel[ROW]
        for field in form.fields:
            rows = parcel[field.name]
            if field.kind == "category":
                parcel[field.name] = Dense(rows.to_dense().astype(np.int64))
            elif not form.sparse:
                parcel[field.name] = Dense(rows.to_dense(self._memory[field.name].empty))
        columns = [rows.cut(sizes) for rows in parcel.values()]
        batches: list[Any] = [dict(zip(parcel, values)) for values in zip(*columns)]
        for step in (form.transform, form.finish):
            if step:
                batches = [step(batch) for batch in batches]
        return batches
