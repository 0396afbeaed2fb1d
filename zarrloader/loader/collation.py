"""Gathered rows to the batches that the caller sees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.loader.columns import expanded_bytes
from zarrloader.loader.memory import Recycler
from zarrloader.rows import Dense, Rows, concatenate
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

Batch = dict[str, Any]
#: The same rows of every field, with their numbers under ``ROW``.
Gathered = dict[str, Rows]

ROW = "_row"
VALID = "_valid"
PADDING_ROW = -1

#: Gathering several batches as one group saves hand-offs of the GIL.
_GROUP_BYTES = 4 << 20
_MOST_BATCHES_IN_GROUP = 64


@dataclass(frozen=True)
class BatchSpec:
    """What the batches of a pass look like."""

    fields: tuple[Field, ...]
    return_rows: bool
    sparse: bool
    pad_to: int | None
    transform: Callable[[Batch], Batch] | None
    #: An adapter's conversion, which comes last. Like the transform, it runs on the loader's threads.
    finish: Callable[[Batch], Any] | None = None

    @property
    def keys(self) -> list[str]:
        """What a batch holds before the transform."""
        keys = [field.name for field in self.fields]
        if self.return_rows:
            keys.append(ROW)
        if self.pad_to:
            keys.append(VALID)
        return keys


class Collator:
    """Cuts the rows of a group, which is some consecutive batches gathered together, into those batches."""

    def __init__(self, store: Store, spec: BatchSpec, batch_size: int) -> None:
        self._spec = spec
        self._memory = {field.name: Recycler() for field in spec.fields}
        row_bytes = sum(map(store.row_bytes, spec.fields))
        if not spec.sparse:
            row_bytes += sum(map(expanded_bytes, spec.fields))
        batch_bytes = int(max(1, row_bytes) * batch_size)
        if spec.transform:
            self.batches_in_group = 1  # a transform may be slow or may fail, so each batch is a task of its own
        else:
            self.batches_in_group = max(1, min(_MOST_BATCHES_IN_GROUP, _GROUP_BYTES // batch_bytes))
        self.group_bytes = batch_bytes * self.batches_in_group

    def collate(self, parts: list[Gathered], sizes: list[int]) -> list[Any]:
        """``parts`` has the group's rows from each window that it touches, and ``sizes`` each batch's count."""
        spec = self._spec
        group = self._join(parts)
        if spec.pad_to:
            sizes = [spec.pad_to] * len(sizes)
            group = _padded(group, sum(sizes))
        if not spec.return_rows:
            del group[ROW]
        for field in spec.fields:
            group[field.name] = self._as_handed_over(field, group[field.name])

        columns = [rows.cut(sizes) for rows in group.values()]
        batches: list[Any] = [dict(zip(group, values)) for values in zip(*columns)]
        if spec.transform:
            batches = [spec.transform(batch) for batch in batches]
        if spec.finish:
            batches = [spec.finish(batch) for batch in batches]
        return batches

    def _join(self, parts: list[Gathered]) -> Gathered:
        if parts:
            return {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        # A rank may have no row left for the last, padded step.
        nothing = {field.name: layout_of(field).empty() for field in self._spec.fields}
        return nothing | {ROW: Dense(np.zeros(0, np.int64))}

    def _as_handed_over(self, field: Field, rows: Rows) -> Rows:
        if field.kind == "category":
            return Dense(rows.to_dense().astype(np.int64))
        if self._spec.sparse:
            return rows
        return Dense(rows.to_dense(self._memory[field.name].empty))


def _padded(group: Gathered, total: int) -> Gathered:
    real = len(group[ROW])
    padded = {name: rows.padded(total) for name, rows in group.items()}
    padded[ROW].to_dense()[real:] = PADDING_ROW
    padded[VALID] = Dense(np.arange(total) < real)
    return padded
