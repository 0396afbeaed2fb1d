"""A loader's passes: batches from a prefetcher, counted by the position."""

from __future__ import annotations

import atexit
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from zarrloader.errors import ZarrloaderWarning
from zarrloader.loader.batch_maker import BatchMaker
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.collation import Collator
from zarrloader.loader.cutting import group_sizes
from zarrloader.loader.erased import require_none_erased
from zarrloader.loader.gathering import Part
from zarrloader.loader.prefetch import Loads, Prefetcher
from zarrloader.loader.processes import Processes
from zarrloader.loader.recent_passes import remember_pass
from zarrloader.loader.sampler import Sampler
from zarrloader.loader.supply import Resources
from zarrloader.loader.traversal import Traversal
from zarrloader.sampling.steps import Steps
from zarrloader.store.schema import field_type
from zarrloader.text import format_shape, notice
from zarrloader.timings import Timings
from zarrloader.views import Table, View

#: A peek or two is usual. More restarts than that look like a loop that cuts every epoch short.
_SUSPICIOUS_RESTARTS = 3

_streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for stream in list(_streams):
        stream.close()


class Pass(NamedTuple):
    """Everything that decides the batches of a pass."""

    epoch: int
    steps: Steps
    spec: BatchSpec
    order_key: Hashable

    def successor(self) -> Pass:
        return self._replace(epoch=self.epoch + 1, steps=self.steps.following())


class BatchStream(ABC):
    """What is behind a ``Loader``, and the ``BatchSource`` of its adapters."""

    def __init__(self, traversal: Traversal, spec: BatchSpec, resources: Resources) -> None:
        # Each live prefetcher, with the pass that it has run ahead into, or None while a pass uses it.
        self._prefetchers: dict[Prefetcher, Pass | None] = {}
        self._processes: Processes | None = None
        self._said: set[str] = set()
        self.resources = resources
        self.timings = Timings()
        self.traversal = traversal
        self.spec = spec
        self.position = traversal.position
        self.rank_choice = traversal.rank_choice
        self.sampler = Sampler(traversal)
        _streams.add(self)

    def __del__(self) -> None:
        self.close()

    @abstractmethod
    def state_dict(self, consumed: int | None = None) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def categories(self, field: str) -> list[str]: ...

    @abstractmethod
    def in_this_version(self, spec: BatchSpec) -> BatchSpec:
        """A state may have led to a version from before fields were added or replaced."""

    @abstractmethod
    def example_part(self, spec: BatchSpec) -> Part:
        """The rows of some batch, read apart from any pass."""

    @abstractmethod
    def _loads(self, wanted: Pass) -> Loads:
        """Of this pass and those after it."""

    @abstractmethod
    def _description(self) -> tuple[str, str, str]:
        """Words for the loader, for its rows and for their order."""

    def require_order_for_predictions(self, call: str) -> None:  # noqa: B027
        """Refuse if the rows are shuffled only by default, where they may well be meant for ``predict``."""

    @property
    def fixed_batch_size(self) -> int | None:
        return None if self.traversal.last == "keep" or self.spec.shaping.max_tokens else self.traversal.batch_size

    def pass_length(self, start: int = 0) -> int:
        return self.traversal.steps(start).count

    def set_epoch(self, epoch: int) -> None:
        self.traversal.set_epoch(epoch)

    def close(self) -> None:
        while self._prefetchers:
            prefetcher, _ = self._prefetchers.popitem()
            prefetcher.close()
        self._end_processes()

    def _end_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None

    def _processes_for(self, spec: BatchSpec) -> Processes | None:
        if not self.resources.processes or not (spec.is_transformed or spec.decodes):
            return None
        if self._processes is None or not self._processes.usable:
            self._end_processes()
            self._processes = Processes(self.resources.processes, spec)
        return self._processes

    def _maker(self, spec: BatchSpec) -> BatchMaker:
        return BatchMaker(spec, self.traversal.seed, self.traversal.ranks().rank)

    def example(self, spec: BatchSpec) -> Any:
        spec = self.in_this_version(spec)
        part = _, _, rows = self.example_part(spec)
        (batch,) = Collator(self._maker(spec), Timings(), rows, 0).collate([part], [rows])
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

    def _run_pass(self, spec: BatchSpec) -> Generator[Any, None, None]:
        position, spec = self.position, self.in_this_version(spec)
        for split in self.traversal.splits:
            require_none_erased(split)
        self.traversal.announce()
        this_pass = Pass(position.origin.epoch, self.traversal.current_steps(), spec, self.traversal.order_key)
        length = this_pass.steps.count
        ticket = position.start_pass(length)
        if length == 0:
            position.end_pass(ticket)
            return

        prefetcher = self._prefetcher_for(this_pass)
        hand_over = position.hand_over
        handed = 0
        urls = tuple(split.store.storage.url for split in self.traversal.splits)
        remembered = remember_pass(urls, self.traversal, this_pass.epoch, this_pass.steps)
        try:
            while handed < length:
                if prefetcher.inherited:  # a forked child goes on, without its parent's threads
                    rest = replace(this_pass.steps, start=this_pass.steps.position(handed))
                    prefetcher = self._prefetcher_for(this_pass._replace(steps=rest))
                for batch in prefetcher.take():
                    handed += 1
                    hand_over(ticket, handed)
                    remembered.yielded = handed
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

    def _prefetcher_for(self, wanted: Pass) -> Prefetcher:
        prefetcher = self._already_ahead(wanted) or self._new_prefetcher(wanted)
        self._prefetchers[prefetcher] = None
        prefetcher.begin_pass()
        return prefetcher

    def _new_prefetcher(self, wanted: Pass) -> Prefetcher:
        spec, steps = wanted.spec, wanted.steps
        processes, loads = self._processes_for(spec), self._loads(wanted)
        budget = loads.budget
        group_rows = steps.batch_size * budget.batches_in_group
        collator = Collator(self._maker(spec), self.timings, group_rows, budget.ready_groups, processes)
        threads = self.resources.collating_threads(steps.world_size)
        return Prefetcher(loads, self.timings, group_sizes(steps, budget.batches_in_group), collator, threads)

    def _say(self, notices: list[str]) -> None:
        for message in notices:
            if message not in self._said:
                self._said.add(message)
                notice(message)

    def _already_ahead(self, wanted: Pass) -> Prefetcher | None:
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

    def view(self) -> View:
        spec, traversal = self.spec, self.traversal
        title, rows, order = self._description()
        tokens = spec.shaping.max_tokens
        size = f"up to {tokens:,} tokens" if tokens else traversal.batch_size
        note = f"{rows} in batches of {size}, {order}, epoch {self.position.epoch}"
        rank, world_size, _ = traversal.ranks()
        if world_size > 1:
            note += f", rank {rank} of {world_size}"
        lines = []
        shapes = {form.name: form.shape for form in spec.forms}
        for field in map(spec.as_given, spec.fields):
            shape = (None if tokens else traversal.batch_size, *shapes.get(field.name, field.shape))
            kind = f"{field.dtype} codes" if field.kind == "category" else field_type(field)
            lines.append([field.name, format_shape(shape), kind])
        return View(title, note, Table(["field", "batch", "type"], lines))
