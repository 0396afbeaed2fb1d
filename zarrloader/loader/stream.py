"""``BatchStream``, which runs a loader's passes. A pass is one iteration, from a position to the end of its epoch."""

from __future__ import annotations

import atexit
import json
import warnings
import weakref
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.batches.collation import Collator
from zarrloader.batches.maker import BatchMaker
from zarrloader.batches.processes import BatchProcesses
from zarrloader.batches.spec import BatchSpec
from zarrloader.errors import UsageError, ZarrloaderWarning
from zarrloader.loader.chain import Chain
from zarrloader.loader.position import EpochPosition, LoaderPosition
from zarrloader.loader.ranks import RankChoice, Ranks
from zarrloader.loader.sampler import PassRows, Sampler, latest_passes
from zarrloader.order.steps import Steps
from zarrloader.reading.prefetch import Prefetcher
from zarrloader.reading.reader import RankPasses
from zarrloader.store.schema import PADDING_ROW
from zarrloader.text import notice, plural, whole_number
from zarrloader.timings import Timings

#: Looking at the first batch once or twice is usual. This many restarts suggest a loop that cuts every epoch short.
_SUSPICIOUS_RESTARTS = 3
#: The room for a loaded state in the position's shared memory: for each store, and for the history of a mix's
#: categories.
_STATE_BYTES, _HISTORY_BYTES = 4 << 10, 64 << 10

_streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for stream in list(_streams):
        stream.close()


class _Pass(NamedTuple):
    """Everything that decides the batches of a pass."""

    chain: Chain
    ranks: Ranks
    place: EpochPosition
    spec: BatchSpec


class BatchStream:
    """Runs a chain from a position for this rank, and owns the threads and processes that do the work.

    ``Loader`` is its public face, and adapters use it through the protocol ``BatchSource``, which documents its
    methods.
    """

    def __init__(self, chain: Chain, rank_choice: RankChoice, position: LoaderPosition | None = None) -> None:
        # Each live prefetcher, with the next pass if it is idle and reading ahead into that, or None while a pass is
        # using it.
        self._prefetchers: dict[Prefetcher, _Pass | None] = {}
        self._processes: BatchProcesses | None = None
        self._notified: set[str] = set()
        self._chain, self.spec, self.rank_choice = chain, chain.spec, rank_choice
        self.position = position or LoaderPosition(_STATE_BYTES * len(chain.sources) + _HISTORY_BYTES * bool(chain.mix))
        self._states_loaded = self.position.states_loaded
        self.timings = Timings()
        _streams.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchStream, (self.chain, self.rank_choice, self.position), {"spec": self.spec}

    def __del__(self) -> None:
        self.close()

    @property
    def chain(self) -> Chain:
        """The current chain. It is rebuilt if another process that shares the position has loaded a state."""
        if self._states_loaded != (loaded := self.position.states_loaded):
            self._chain, self._states_loaded = self._chain.resumed(json.loads(self.position.loaded_state))[0], loaded
        return self._chain

    @property
    def sampler(self) -> Sampler:
        return Sampler(self)

    # The position and the state

    def steps(self, place: EpochPosition) -> Steps:
        return self.chain.steps(self.rank_choice.resolve(), place)

    @property
    def fixed_batch_size(self) -> int | None:
        batching = self.chain.batching
        return None if batching.last == "keep" or self.spec.shaping.max_tokens else batching.batch_size

    def pass_length(self, start: int = 0) -> int:
        chain, place = self.chain, EpochPosition(self.position.upcoming.epoch, start)
        return (
            self.steps(place) if start else chain.batching.steps(self.rank_choice.resolve(), place, chain.order.size)
        ).count

    def set_epoch(self, epoch: int) -> None:
        self.position.set_epoch(whole_number(epoch, "epoch"))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        steps = self.steps(self.position.origin)
        if consumed is not None and whole_number(consumed, "consumed") > steps.count:
            raise UsageError(f"consumed is {consumed}, but this pass has {steps.count} batches. Count per pass.")
        return self.chain.state(self.position.checkpoint(steps, consumed))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        chain, place = self.chain.resumed(state)
        self.position.load(json.dumps(chain.state(place)).encode(), place)
        self._chain, self._states_loaded = chain, self.position.states_loaded

    def upcoming_rows(self) -> Iterator[Array]:
        """The row numbers of each batch of the next pass. The position stays where it is."""
        steps = self.steps(self.position.upcoming)
        _warn_of_empty_batches(steps, stacklevel=3)
        pad_to = 0 if self.spec.shaping.max_tokens else self.spec.pad_to
        for rows in PassRows(self.chain.order, steps).batches():
            yield np.pad(rows, (0, pad_to - len(rows)), constant_values=PADDING_ROW) if pad_to else rows

    # Batches

    def example(self, spec: BatchSpec) -> Any:
        chain, spec = self.chain, self.chain.fitted(spec)
        count = self.steps(EpochPosition(0, 0)).edge(1) if spec.shaping.max_tokens else chain.batching.batch_size
        first = chain.order.samples[0]
        ids = first.ids_of(next(first.numbers.slabs())[: max(1, count)])
        collator = Collator(self._maker(chain, spec), chain.reader.gatherer(spec), Timings(), len(ids), 0)
        (batch,) = collator.collate([chain.reader.example(spec, ids)], [len(ids)])
        return batch

    def iterate(self, spec: BatchSpec) -> Generator[Any, None, None]:
        self.position.request_pass()
        if self.position.restarts == _SUSPICIOUS_RESTARTS and self.chain.order.shuffle:
            warnings.warn(
                f"Epoch {self.position.epoch} keeps being restarted, so the same rows come first every time. A pass "
                "that is cut short does not move on: call set_epoch, or keep one iterator and use it up.",
                ZarrloaderWarning,
                stacklevel=3,
            )
        return self._run_pass(spec)

    def _run_pass(self, spec: BatchSpec) -> Generator[Any, None, None]:
        """Yield one pass's batches and report each to the position.

        A pass that is dropped early stops its prefetcher.
        """
        position, chain = self.position, self.chain
        this_pass = _Pass(chain, self.rank_choice.resolve(), position.origin, chain.fitted(spec))
        for samples in chain.order.samples:
            samples.require_none_erased()
        steps = chain.steps(this_pass.ranks, this_pass.place)
        self._announce(steps, this_pass.ranks)
        length, ticket = steps.count, position.start_pass(steps.count)
        if length == 0:
            position.end_pass(ticket)
            return

        prefetcher, hand_over, handed = self._prefetcher_for(this_pass), position.hand_over, 0
        latest_passes.append(remembered := PassRows(chain.order, steps))
        try:
            while handed < length:
                if prefetcher.inherited:  # a forked child goes on, without its parent's threads
                    prefetcher = self._prefetcher_for(
                        this_pass._replace(place=EpochPosition(steps.epoch, steps.position(handed)))
                    )
                for batch in prefetcher.take():
                    remembered.yielded = handed = handed + 1
                    hand_over(ticket, handed)
                    if handed == length and prefetcher in self._prefetchers:
                        self._prefetchers[prefetcher] = this_pass._replace(place=EpochPosition(steps.epoch + 1, 0))
                        self._notify_once(prefetcher.notices())
                    yield batch
        except BaseException as error:
            # A framework that counts batches drops its iterator after the last one, just as a `break` does. It will be
            # back for the next epoch, so its prefetcher is kept.
            if not (isinstance(error, GeneratorExit) and handed == length and spec.finish is not None):
                self._discard(prefetcher)
            raise
        position.end_pass(ticket)

    def _prefetcher_for(self, wanted: _Pass) -> Prefetcher:
        """The idle prefetcher that has read ahead into exactly this pass, or else a new one.

        Other idle ones are closed.
        """
        for prefetcher, ahead in list(self._prefetchers.items()):
            if ahead not in (None, wanted) or not prefetcher.usable:
                self._discard(prefetcher)
        waiting = next((prefetcher for prefetcher, ahead in self._prefetchers.items() if ahead is not None), None)
        prefetcher = waiting or self._new_prefetcher(wanted)
        self._prefetchers[prefetcher] = None
        prefetcher.begin_pass()
        return prefetcher

    def _new_prefetcher(self, wanted: _Pass) -> Prefetcher:
        chain, ranks, place, spec = wanted
        passes = RankPasses(chain.steps(ranks, place), partial(_whole_epoch, chain, ranks), chain.order.epoch)
        processes, loads = self._processes_for(spec), chain.reader.loads(spec, passes, self.timings)
        self._notify_once(loads.notices())
        group, depth = loads.budget.batches_in_group, loads.budget.ready_groups
        maker, gatherer = self._maker(chain, spec), chain.reader.gatherer(spec)
        collator = Collator(maker, gatherer, self.timings, chain.batching.batch_size * group, depth, processes)
        group_sizes = (steps.sizes(*edges) for steps in passes.steps() for edges in spans(0, steps.count, group))
        return Prefetcher(
            loads, self.timings, group_sizes, collator, chain.resources.collating_threads(ranks.world_size)
        )

    def _maker(self, chain: Chain, spec: BatchSpec) -> BatchMaker:
        return BatchMaker(spec, chain.order.seed, self.rank_choice.resolve().rank)

    def _processes_for(self, spec: BatchSpec) -> BatchProcesses | None:
        if not self._chain.resources.processes or not (spec.is_transformed or spec.decodes):
            return None
        if self._processes is None or not self._processes.usable:
            self._end_processes()
            self._processes = BatchProcesses(self._chain.resources.processes, spec)
        return self._processes

    def _end_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None

    def _discard(self, prefetcher: Prefetcher) -> None:
        self._prefetchers.pop(prefetcher, None)
        prefetcher.close()

    def close(self) -> None:
        while self._prefetchers:
            self._prefetchers.popitem()[0].close()
        self._end_processes()
        self._chain.reader.close()

    # What the user is told

    def _notify_once(self, notices: list[str]) -> None:
        for message in (message for message in notices if message not in self._notified):
            self._notified.add(message)
            notice(message)

    def _announce(self, steps: Steps, ranks: Ranks) -> None:
        """Warn of empty batches in this pass.

        On the first pass only, also report detected ranks and wasteful settings.
        """
        _warn_of_empty_batches(steps, stacklevel=5)
        if not self.position.claim_announcement():
            return
        (rank, world_size, origin), order, advice = ranks, self.chain.order, []
        if origin and world_size > 1:
            notice(
                f"This is rank {rank} of {world_size} (from {origin}), so the loader gives its share of "
                f"{order.title}. To evaluate on a single rank, pass world_size=1."
            )
        dealt = (each for each in order.samples if order.shuffle and not each.cuts)
        laned = [each.lanes for each in dealt if each.blocks > each.order.window_blocks]
        for lanes in [lanes for lanes in laned if lanes % world_size][:1]:
            better = world_size * max(1, lanes // world_size)
            advice.append(
                f"{world_size} ranks do not divide the manifest's {plural(lanes, 'lane')}. The rows are right, but "
                f"each rank reads more than its share. Set lanes={better}: zarrloader split REPO --lanes {better}"
            )
        if self.pass_length() == 0:
            advice.append(
                f'{order.title} has fewer rows than one step takes, so last="drop" leaves no batch. '
                "Use a smaller batch_size."
            )
        for message in advice:
            warnings.warn(message, ZarrloaderWarning, stacklevel=4)


def _whole_epoch(chain: Chain, ranks: Ranks, epoch: int) -> Steps:
    return chain.steps(ranks, EpochPosition(epoch, 0))


def _warn_of_empty_batches(steps: Steps, stacklevel: int) -> None:
    if steps.empty_batches:
        warnings.warn(
            f"The pass ends with {plural(steps.world_size - steps.empty_batches, 'row')} left for {steps.world_size} "
            f"ranks, so its last step gives {plural(steps.empty_batches, 'rank')} a batch of zero rows. If the "
            'training step cannot take that, use last="pad".',
            ZarrloaderWarning,
            stacklevel=stacklevel,
        )
