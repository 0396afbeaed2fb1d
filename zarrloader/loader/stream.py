"""A loader's passes: batches from a prefetcher, counted by the position."""

from __future__ import annotations

import atexit
import warnings
import weakref
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import ZarrloaderWarning
from zarrloader.loader import options
from zarrloader.loader.batch_maker import BatchMaker
from zarrloader.loader.batch_spec import PLACE, BatchSpec
from zarrloader.loader.collation import Collator, as_in_batches
from zarrloader.loader.prefetch import Prefetcher
from zarrloader.loader.processes import Processes
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.sampler import Sampler
from zarrloader.loader.shaping import forms_of
from zarrloader.loader.state import load_state, require_fields, save_state
from zarrloader.loader.supply import Resources, Supply
from zarrloader.loader.traversal import Traversal
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.rows import Dense
from zarrloader.sampling.steps import Steps
from zarrloader.store.schema import ROW, field_type
from zarrloader.text import format_shape, notice, plural
from zarrloader.timings import Timings
from zarrloader.views import Table, View

#: A peek or two is usual. More restarts than that look like a loop that cuts every epoch short.
_SUSPICIOUS_RESTARTS = 3

_streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for stream in list(_streams):
        stream.close()


class _Pass(NamedTuple):
    """Everything that decides the batches of a pass."""

    epoch: int
    steps: Steps
    spec: BatchSpec
    seed: int | None
    version: int

    def successor(self) -> _Pass:
        return _Pass(self.epoch + 1, self.steps.following(), self.spec, self.seed, self.version)


class BatchStream:
    """What is behind a ``Loader``, and the ``BatchSource`` of its adapters."""

    def __init__(self, traversal: Traversal, spec: BatchSpec, resources: Resources) -> None:
        # Each live prefetcher, with the pass that it has run ahead into, or None while a pass uses it.
        self._prefetchers: dict[Prefetcher, _Pass | None] = {}
        # The latest supply, with all that it was made for.
        self._supply: tuple[tuple[Any, ...], Supply] | None = None
        self._resources = resources
        self._processes: Processes | None = None
        self._said: set[str] = set()
        self.timings = Timings()
        self.traversal = traversal
        self.spec = spec
        self.position = traversal.position
        self.rank_choice = traversal.rank_choice
        self.sampler = Sampler(traversal)
        _streams.add(self)

    @classmethod
    def open(cls, manifest: CommittedManifest, request: LoaderRequest) -> BatchStream:
        spec = options.batch_spec(request, manifest.store)
        return cls(Traversal(manifest, request, spec.shaping), spec, options.resources(request, manifest.store))

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchStream, (self.traversal, self.spec, self._resources)

    @property
    def fixed_batch_size(self) -> int | None:
        return None if self.traversal.last == "keep" or self.spec.shaping.max_tokens else self.traversal.batch_size

    def pass_length(self, start: int = 0) -> int:
        return self.traversal.steps(start).count

    def set_epoch(self, epoch: int) -> None:
        self.traversal.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        return save_state(self.traversal, consumed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_state(self.traversal, state, self.spec.needed)

    def close(self) -> None:
        while self._prefetchers:
            prefetcher, _ = self._prefetchers.popitem()
            prefetcher.close()
        self._supply = None
        self._end_processes()

    def _end_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None

    def _processes_for(self, spec: BatchSpec) -> Processes | None:
        if not self._resources.processes or not (spec.is_transformed or spec.decodes):
            return None
        if self._processes is None or not self._processes.usable:
            self._end_processes()
            self._processes = Processes(self._resources.processes, spec)
        return self._processes

    def _maker(self, spec: BatchSpec) -> BatchMaker:
        return BatchMaker(spec, self.traversal.seed, self.traversal.ranks().rank)

    def example(self, spec: BatchSpec) -> Any:
        split, spec = self.traversal.split, self._in_this_version(spec)
        rows = next(split.members.slabs())[: self.traversal.batch_size]
        if spec.shaping.max_tokens:
            rows = next(self.traversal.upcoming_rows(), rows[:1])
        gathered = {field.name: as_in_batches(field, split.store.take(field, rows)) for field in spec.fields}
        gathered[ROW] = Dense(rows)
        gathered[PLACE] = Dense(np.zeros((len(rows), 2), np.int64))
        (batch,) = Collator(self._maker(spec), Timings(), len(rows), 0).collate([(gathered, 0, len(rows))], [len(rows)])
        return batch

    def iterate(self, spec: BatchSpec) -> Generator[Any, None, None]:
        self.position.request_pass()
        if self.position.restarts == _SUSPICIOUS_RESTARTS and self.traversal.shuffle:
            warnings.warn(
                f"Epoch {self.position.epoch} keeps being restarted, so the same rows come first every time. A pass "
                "that is cut short does not move on: call set_epoch, or keep one iterator and use it up.",
                ZarrloaderWarning,
                stacklevel=3,
            )
        return self._run_pass(spec)

    def _in_this_version(self, spec: BatchSpec) -> BatchSpec:
        """A state may have led to a version from before fields were added or replaced."""
        split = self.traversal.split
        require_fields(split, spec.needed)
        stored = split.store.fields
        fields = tuple(stored[field.name] for field in spec.fields if field.name in stored)
        if fields == spec.fields:
            return spec
        return replace(spec, fields=fields, forms=forms_of(split.store, fields, spec.shaping))

    def _run_pass(self, spec: BatchSpec) -> Generator[Any, None, None]:
        position, spec = self.position, self._in_this_version(spec)
        self.traversal.announce()
        this_pass = _Pass(position.origin.epoch, self.traversal.current_steps(), spec, position.seed, position.version)
        length = this_pass.steps.count
        ticket = position.start_pass(length)
        if length == 0:
            position.end_pass(ticket)
            return

        prefetcher = self._prefetcher_for(this_pass)
        hand_over = position.hand_over
        handed = 0
        try:
            while handed < length:
                if prefetcher.supply.inherited:  # a forked child goes on, without its parent's threads
                    rest = replace(this_pass.steps, start=this_pass.steps.position(handed))
                    prefetcher = self._prefetcher_for(this_pass._replace(steps=rest))
                for batch in prefetcher.take():
                    handed += 1
                    hand_over(ticket, handed)
                    if handed == length and prefetcher in self._prefetchers:
                        self._prefetchers[prefetcher] = this_pass.successor()
                        self._say(prefetcher.notices())
                    yield batch
        except GeneratorExit:
            # A framework that counts batches drops its iterator just as a `break` does, but it will be back.
            counted_by_framework = handed == length and spec.finish is not None
            if not counted_by_framework:
                self._discard(prefetcher)
            raise
        except BaseException:
            self._discard(prefetcher)
            raise
        position.end_pass(ticket)

    def _prefetcher_for(self, wanted: _Pass) -> Prefetcher:
        prefetcher = self._already_ahead(wanted)
        if prefetcher is None:
            supply = self.supply_for(wanted.spec)
            maker, processes = self._maker(wanted.spec), self._processes_for(wanted.spec)
            order = self.traversal.order
            prefetcher = Prefetcher(supply, maker, processes, order, wanted.epoch, wanted.steps, self.timings)
        self._prefetchers[prefetcher] = None
        prefetcher.begin_pass()
        return prefetcher

    def supply_for(self, spec: BatchSpec) -> Supply:
        traversal = self.traversal
        world_size = traversal.ranks().world_size
        purpose = (spec.fields, spec.keys, spec.sparse, spec.is_transformed, world_size, self.position.version)
        if self._supply is None or self._supply[0] != purpose or self._supply[1].inherited:
            self._supply = None  # its memory is freed before more is taken
            reordered = traversal.shuffle or traversal.groups_by_length
            supply = Supply(traversal.split, spec, self._resources, traversal.batch_size, world_size, reordered)
            self._supply = (purpose, supply)
            self._say(supply.notices())
        return self._supply[1]

    def _say(self, notices: list[str]) -> None:
        for message in notices:
            if message not in self._said:
                self._said.add(message)
                notice(message)

    def _already_ahead(self, wanted: _Pass) -> Prefetcher | None:
        """The prefetcher that has run ahead into this very pass. Any other idle one is closed."""
        for prefetcher, ahead in list(self._prefetchers.items()):
            if ahead == wanted and prefetcher.usable:
                return prefetcher
            if ahead is not None or not prefetcher.usable:
                self._discard(prefetcher)
        return None

    def _discard(self, prefetcher: Prefetcher) -> None:
        self._prefetchers.pop(prefetcher, None)
        prefetcher.close()


def loader_view(stream: BatchStream) -> View:
    traversal = stream.traversal
    split = traversal.split
    if not traversal.shuffle:
        order = "in store order"
    elif traversal.balance:
        order = f"balanced by {traversal.balance}"
    else:
        order = "shuffled"
    if traversal.groups_by_length:
        order += ", grouped by length"
    tokens = traversal.shaping.max_tokens
    size = f"up to {tokens:,} tokens" if tokens else traversal.batch_size
    note = f"{plural(split.rows, 'row')} in batches of {size}, {order}, epoch {stream.position.epoch}"
    rank, world_size, _ = traversal.ranks()
    if world_size > 1:
        note += f", rank {rank} of {world_size}"
    rows = []
    shapes = {form.name: form.shape for form in stream.spec.forms}
    for field in stream.spec.fields:
        shape = (None if tokens else traversal.batch_size, *shapes.get(field.name, field.shape))
        kind = "int64 codes" if field.kind == "category" else field_type(field)
        rows.append([field.name, format_shape(shape), kind])
    return View(f"Loader of {split.name} in {split.manifest.title}", note, Table(["field", "batch", "type"], rows))
