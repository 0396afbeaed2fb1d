"""Rows that have been read, to the batches that the caller sees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from zarrloader.loader.memory import Allocator, Recycler, mapped
from zarrloader.rows import Dense, Rows, concatenate
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import Field, sample_bytes
from zarrloader.timings import Timings

Batch = dict[str, Any]
#: The same rows of every field, with their numbers under ``ROW`` if those are wanted.
Gathered = dict[str, Rows]

ROW = "_row"
VALID = "_valid"
PADDING_ROW = -1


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
    #: Where the memory of batches comes from.
    allocate: Allocator = mapped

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
    """Cuts the rows of a group, which is some consecutive batches, into those batches."""

    def __init__(self, spec: BatchSpec, timings: Timings, group_rows: int, groups_ahead: int) -> None:
        self._spec = spec
        self._timings = timings
        self._keys = spec.keys
        self._categories = [field.name for field in spec.fields if field.kind == "category"]
        compact = [field for field in spec.fields if not layout_of(field).addressable]
        self._expanded = {}
        for field in [] if spec.sparse else compact:
            group_bytes = group_rows * sample_bytes(field.shape, field.dtype)
            self._expanded[field.name] = Recycler(group_bytes, groups_ahead * group_bytes, spec.allocate)
        #: Whether batches are mere views, which are quicker to make than to hand over from another thread.
        self.only_cuts = not (compact or spec.transform or spec.finish)

    def collate(self, parts: list[Gathered], sizes: list[int]) -> list[Any]:
        """``parts`` has the group's rows from each piece that it touches, and ``sizes`` each batch's count."""
        spec = self._spec
        group = self._join(parts)
        if spec.pad_to:
            group = _padded(group, sum(sizes), spec.pad_to * len(sizes))
            sizes = [spec.pad_to] * len(sizes)
        for name in self._categories:
            group[name] = Dense(group[name].to_dense().astype(np.int64, copy=False))
        for name, memory in self._expanded.items():
            began = perf_counter()
            group[name] = Dense(group[name].to_dense(memory.empty))
            self._timings.add("decoding", perf_counter() - began)

        keys = self._keys
        columns = [group[key].cut(sizes) for key in keys]
        batches: list[Any] = [dict(zip(keys, values)) for values in zip(*columns)]
        for step in (spec.transform, spec.finish):
            if step:
                began = perf_counter()
                batches = [step(batch) for batch in batches]
                self._timings.add("transforming", perf_counter() - began)
        return batches

    def _join(self, parts: list[Gathered]) -> Gathered:
        if len(parts) == 1:
            return parts[0]
        if parts:
            return {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        # A rank may have no row left for the last step.
        nothing = {field.name: layout_of(field).empty() for field in self._spec.fields}
        return nothing | {ROW: Dense(np.zeros(0, np.int64))}


def _padded(group: Gathered, real: int, total: int) -> Gathered:
    padded = {name: rows.padded(total) for name, rows in group.items()}
    if ROW in padded:
        padded[ROW].to_dense()[real:] = PADDING_ROW
    padded[VALID] = Dense(np.arange(total) < real)
    return padded
