"""The loads of a mix: rows from its sources' feeds, copied to their places."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.batch_spec import PLACE, BatchSpec, Gathered
from zarrloader.loader.budget import Budget, Demand, plan_budget
from zarrloader.loader.cutting import LoadRows
from zarrloader.loader.gathering import Gatherer, Part
from zarrloader.loader.mixing.feed import Feed
from zarrloader.loader.mixing.landing import Landing
from zarrloader.loader.scheduler import Load, Piece
from zarrloader.loader.supply import expanded_bytes
from zarrloader.rows import Dense, Rows, as_rows, concatenate
from zarrloader.sampling.steps import Steps
from zarrloader.store.schema import ROW, SOURCE, Field, sample_bytes
from zarrloader.timings import Timings

#: For the mixed batches, beside what each source holds.
_MEMORY = 256 << 20
_PIECES_AHEAD = 6


def mix_budget(spec: BatchSpec, stored_row_bytes: float, steps: Steps, threads: int) -> Budget:
    """``stored_row_bytes`` is for the fields whose rows are not dense. Each load is one piece."""
    dense = [field for field in map(spec.as_given, spec.fields) if field.layout == "dense"]
    row_bytes = stored_row_bytes + sum(sample_bytes(field.shape, field.dtype) for field in dense)
    demand = Demand(
        batch_size=steps.batch_size,
        row_bytes=row_bytes,
        first_row_bytes=row_bytes,
        expanded_bytes=expanded_bytes(spec),
        split_rows=steps.total,
        window_rows=0,
        batches_apart=spec.is_transformed or spec.decodes,
        threads=threads,
    )
    budget = plan_budget(_MEMORY, demand, split_is_kept=False, kept_bytes=0)
    # Here a piece counts as its rows.
    ready_rows = budget.ready_groups * budget.batches_in_group * steps.batch_size
    return replace(budget, load_rows=budget.piece_rows, ahead_bytes=_PIECES_AHEAD * budget.piece_rows + ready_rows)


class _Placed(NamedTuple):
    samples: Gathered
    places: Array


class Merger:
    def __init__(self, spec: BatchSpec, gatherers: Sequence[Gatherer], landing: Landing) -> None:
        self._spec = spec
        self._gatherers = gatherers
        self._landing = landing

    def merged(self, sources: Array, parts: Sequence[Sequence[Part]], epoch: int, before: int) -> Gathered:
        """One piece, which follows so many rows of its pass. ``parts`` has the rows of each source in turn."""
        placed = []
        for number, own in enumerate(parts):
            places = np.flatnonzero(sources == number)
            for part in own:
                _, start, stop = part
                placed.append(_Placed(self._gatherers[number].join([part]), places[: stop - start]))
                places = places[stop - start :]
        numbers = [Field(ROW, (), np.dtype(np.int64))] if self._spec.return_rows else []
        merged = {SOURCE: as_rows(sources.astype(np.int64))}
        for field in (*self._spec.fields, *numbers):
            if field.layout != "dense":
                merged[field.name] = _merged_uneven(field, placed)
                continue
            if field.name in self._landing.fields:
                out = self._landing.hand_on(field, epoch, before // self._landing.piece_rows)[: len(sources)]
            else:
                out = np.empty((len(sources), *field.shape), field.dtype)
            for samples, places in placed:
                if field.name in samples:  # else they have been read to their places
                    out[places] = samples[field.name].to_dense()
            merged[field.name] = as_rows(out)
        return merged


def _merged_uneven(field: Field, placed: Sequence[_Placed]) -> Rows:
    cast = partial(np.asarray, dtype=field.dtype)
    own = [samples[field.name] for samples, _ in placed]
    in_turn = concatenate([rows if rows.dtype == field.dtype else rows.converted(cast) for rows in own])
    order = np.empty(len(in_turn), np.int64)
    order[np.concatenate([places for _, places in placed])] = np.arange(len(in_turn))
    return in_turn[order]


class _Plan(NamedTuple):
    loads: MixLoads
    wanted: LoadRows
    parts: list[list[Part]]
    content: Gathered

    def run(self, task: int) -> None:
        if len(self.wanted.rows):
            self.content.update(self.loads.merged(self.wanted, self.parts))
        self.parts.clear()  # the sources reuse that memory


class MixLoads:
    """In ``wanted``, each row is the number of its source."""

    def __init__(
        self,
        spec: BatchSpec,
        budget: Budget,
        threads: int,
        wanted: Iterator[LoadRows],
        feeds: Sequence[Feed],
        merger: Merger,
        timings: Timings,
    ) -> None:
        self.budget = budget
        self.threads = threads
        self._spec = spec
        self._wanted = wanted
        self._feeds = feeds
        self._merger = merger
        self._timings = timings

    def stock_up(self, stopped: threading.Event) -> None:
        """The feeds do that for themselves."""

    def next_load(self) -> Load:
        wanted = next(self._wanted)
        if wanted.before == 0:
            for feed in self._feeds:
                feed.prefetcher.begin_pass()
                feed.prefetcher.set_off()
        counts = np.bincount(wanted.rows, minlength=len(self._feeds)).tolist()
        plan = _Plan(self, wanted, [feed.take(count) for feed, count in zip(self._feeds, counts)], {})
        rows = len(wanted.rows)
        return Load(plan, [Piece(rows, rows, plan.content)] if rows else [], 1, wanted.ends_pass)

    def merged(self, wanted: LoadRows, parts: Sequence[Sequence[Part]]) -> Gathered:
        began = perf_counter()
        content = self._merger.merged(wanted.rows, parts, wanted.epoch, wanted.before)
        self._timings.add("decoding", perf_counter() - began)
        return content | ({PLACE: Dense(wanted.places())} if self._spec.is_random else {})

    def notices(self) -> list[str]:
        return [message for feed in self._feeds for message in feed.prefetcher.notices()]

    def stop(self) -> None:
        for feed in self._feeds:
            feed.prefetcher.close()
