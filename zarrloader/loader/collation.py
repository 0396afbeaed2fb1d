"""Rows that have been read, to the batches that the caller sees."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np

from zarrloader.loader.memory import Allocator, Recycler, mapped
from zarrloader.rows import Dense, Rows, concatenate
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import PADDING_ROW, ROW, VALID, Field, sample_bytes
from zarrloader.timings import Timings

Batch = dict[str, Any]
#: The same rows of every field, with their numbers under ``ROW`` if those are wanted.
Gathered = dict[str, Rows]
#: Some consecutive rows of those: where they start and where they stop.
Part = tuple[Gathered, int, int]

#: Categories come as what the frameworks' losses take.
BATCH_CODES = np.dtype(np.int64)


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
    #: Whether ``finish`` takes only microseconds, so that it need not run on the loader's threads.
    finish_is_quick: bool = False
    #: Where the memory of batches comes from.
    allocate: Allocator = mapped
    #: The fields that were asked for by name. Others are left out when a state leads to a version without them.
    needed: tuple[str, ...] = ()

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
        compact = [field for field in spec.fields if not layout_of(field).addressable]
        self._expanded = {}
        for field in [] if spec.sparse else compact:
            group_bytes = group_rows * sample_bytes(field.shape, field.dtype)
            self._expanded[field.name] = Recycler(group_bytes, groups_ahead * group_bytes, spec.allocate)
        #: Whether batches are mere views, which are quicker to make than to hand over from another thread.
        self.only_cuts = not (compact or spec.transform) and (spec.finish is None or spec.finish_is_quick)

    def collate(self, parts: list[Part], sizes: list[int]) -> list[Any]:
        """``parts`` has the group's rows in each piece that it touches, and ``sizes`` each batch's count."""
        if len(parts) <= 1 or len(sizes) == 1:
            return self._batches(self._join(parts), sizes)
        # Joining copies, so it is left to the one batch that lies across an edge.
        _, start, stop = parts[0]
        whole = min(bisect_right(list(accumulate(sizes)), stop - start), len(sizes) - 1)
        count = max(1, whole)
        first, rest = _divided(parts, sum(sizes[:count]))
        return self.collate(first, sizes[:count]) + self.collate(rest, sizes[count:])

    def _batches(self, group: Gathered, sizes: list[int]) -> list[Any]:
        spec = self._spec
        if spec.pad_to:
            group = _padded(group, sum(sizes), spec.pad_to * len(sizes))
            sizes = [spec.pad_to] * len(sizes)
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

    def _join(self, parts: list[Part]) -> Gathered:
        if len(parts) == 1:
            content, start, stop = parts[0]
            return {name: rows[start:stop] for name, rows in content.items()}
        if parts:
            names = parts[0][0]
            return {name: concatenate([content[name][start:stop] for content, start, stop in parts]) for name in names}
        # A rank may have no row left for the last step.
        nothing = {field.name: as_in_batches(field, layout_of(field).empty()) for field in self._spec.fields}
        return nothing | {ROW: Dense(np.zeros(0, np.int64))}


def as_in_batches(field: Field, stored: Rows) -> Rows:
    """For rows that have not come through the kernel, which widens codes by itself."""
    return Dense(stored.to_dense().astype(BATCH_CODES)) if field.kind == "category" else stored


def _divided(parts: list[Part], rows: int) -> tuple[list[Part], list[Part]]:
    """The parts of the first ``rows`` rows, and those of the rest."""
    first, rest = [], []
    for content, start, stop in parts:
        edge = min(stop, start + rows)
        rows -= edge - start
        if start < edge:
            first.append((content, start, edge))
        if edge < stop:
            rest.append((content, edge, stop))
    return first, rest


def _padded(group: Gathered, real: int, total: int) -> Gathered:
    padded = {name: rows.padded(total) for name, rows in group.items()}
    if ROW in padded:
        padded[ROW].to_dense()[real:] = PADDING_ROW
    padded[VALID] = Dense(np.arange(total) < real)
    return padded
