"""``map`` from start to finish.

Every call keeps its results in a folder of its own, without the lease. It uses those of another call, or those that are
stored, only once some of their batches have come out the same again. Whichever call finds all batches finished takes
the lease, and commits them as ``add_fields`` does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.batches.spec import Batch
from zarrloader.errors import Outdated, SourceError, StorageError, StoreError, UsageError
from zarrloader.ingestion.objects.added_fields import commit_given, require_fitting, transaction_for_fields
from zarrloader.ingestion.objects.given_rows import GivenValues, require_possible_names
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.progress import progress
from zarrloader.results.mapping.axes import with_axes
from zarrloader.results.mapping.calls import MapCall, MapTask, OtherCalls
from zarrloader.results.mapping.inputs import InputBatches, checked_request
from zarrloader.results.mapping.own_call import OwnCall
from zarrloader.results.mapping.parts import PartLost
from zarrloader.results.mapping.runner import FunctionRunner
from zarrloader.results.mapping.saved_results import SavedResults, join_types
from zarrloader.results.mapping.sharing import RankShares
from zarrloader.results.mapping.stitched_results import StitchedResults
from zarrloader.results.mapping.stored_patch_results import StoredPatchResults
from zarrloader.results.mapping.stored_results import StoredResults, editions
from zarrloader.results.mapping.usable_calls import UsableCalls
from zarrloader.storage.base import ObjectInfo
from zarrloader.storage.exclusive import pause
from zarrloader.store.after_commit import after_commit
from zarrloader.store.catalogue import ROOT
from zarrloader.store.store import Store
from zarrloader.store.transaction import Transaction
from zarrloader.text import listing, notice
from zarrloader.writing.executors import Executors
from zarrloader.writing.spool import NumberedRows

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


def map_batches(
    manifest: CommittedManifest, function: Callable[[Batch], Any], may_replace: bool, options: Mapping[str, Any]
) -> Store:
    """Return the store that has the results."""
    if not callable(function):
        raise UsageError(f"map takes a function of a batch first, and not a {type(function).__name__}.")
    with closing(InputBatches(manifest, checked_request(options))) as inputs:
        return _MapRun(manifest.opened, FunctionRunner(function, inputs), may_replace).run()


class _MapRun:
    #: The newest state that this call has seen, and the entry of the root that it had then.
    _store: Store
    _root: ObjectInfo | None

    def __init__(self, opened: Store, runner: FunctionRunner, may_replace: bool) -> None:
        self._opened, self._storage, self._may_replace = opened, opened.storage, may_replace
        self._runner, self._inputs, self._results = runner, runner.inputs, runner.results
        self._follow_store()
        self._task = MapTask.of(self._inputs, list(self._results.types), self._store)
        self._own = OwnCall(self._storage, self._task, self._inputs.count // self._inputs.ranks.world_size)
        self._others = OtherCalls(self._storage)
        self._usable = UsableCalls(self._task, runner, self._others)
        #: Whether the store has the results of each batch, and the editions of their fields for which that holds.
        self._stored, self._compared = np.zeros(self._inputs.count, bool), self._task.results

    def run(self) -> Store:
        require_possible_names(list(self._runner.specs.values()), self._store)
        if not self._may_replace:
            self._compare_with_store()
        if self._stored.all():
            notice(f"The results in {listing(self._task.results)} are stored already, so nothing was changed.")
            self._clean_up([])
            return self._store
        # A model may take hours over its batches, so what the first shows is reported now.
        every_sample = self._inputs.samples.members.mask(0, self._store.rows)
        require_fitting(self._given(every_sample, lambda: self._runner.batch(0)), self._store, self._may_replace)
        try:
            self._own.announce()
            with progress("Mapping", self._inputs.count) as show:
                self._work(show)
        except (SourceError, UsageError, Outdated):  # these results can never be stored
            self._own.discard()
            raise
        except BaseException as error:
            self._own.leave_results(was_interrupted=not isinstance(error, Exception))
            self._discard_if_rows_are_gone()
            raise
        self._own.discard()
        with after_commit("opening the repository with its cache"):
            self._store = self._opened.newest()
        return self._store

    def _work(self, show: Callable[[int], None]) -> None:
        """Until the results are committed, by this call or by another."""
        usable, count, longest_pause = self._usable, self._inputs.count, _FIRST_PAUSE_SECONDS
        calls = self._look()
        resumed = usable.finished_by(usable.to_resume(calls, self._may_replace))
        if resumed.any():
            notice(f"Resuming: {resumed.sum():,} of {count:,} batches are finished.")
        shares, calls = RankShares(~(self._stored | resumed), self._inputs.ranks), list(filter(usable.counts, calls))
        while not self._own.is_committed:
            missing = ~(self._stored | usable.finished_by([self._own.call, *calls]))
            show(done := count - int(missing.sum()))
            # Whoever has changed the fields may be about to say that this call's results are among theirs.
            if done == count or self._have_fields_changed():
                if self._commit():
                    return
            elif wanted := shares.next_batches(missing, self._other_ranks(calls), self._runner.longest_seconds):
                self._compute(wanted, lambda more: show(done + more))
            else:
                pause(longest_pause)
                longest_pause = min(2 * longest_pause, _LONGEST_PAUSE_SECONDS)
            calls = self._look()

    def _compute(self, wanted: range, show: Callable[[int], None]) -> None:
        own, results, count = self._own, self._results, 0

        def take(position: int, batch: NumberedRows) -> bool:
            nonlocal count
            count += 1
            if not own.add(position, batch, results.types):
                return True
            show(count)
            return self._storage.stat(ROOT) == self._root  # otherwise rows may have been erased

        self._runner.run(wanted, take)
        own.flush()

    def _look(self) -> list[MapCall]:
        """The other calls whose parts count."""
        calls = self._others.look()
        self._own.follow(calls)
        if self._storage.stat(ROOT) != self._root:
            self._follow_store()
        return [call for call in calls if call.token != self._own.call.token and self._usable.counts(call)]

    def _other_ranks(self, calls: list[MapCall]) -> list[MapCall]:
        return [call for call in calls if self._task.is_other_rank(call.task)]

    # The store

    def _follow_store(self) -> None:
        self._root = self._storage.stat(ROOT)
        self._inputs.samples.require_none_erased()
        self._store = self._opened.newest()

    def _have_fields_changed(self) -> bool:
        return editions(self._store, self._compared) != self._compared

    def _stored_results(self) -> StoredResults:
        if stitching := self._runner.stitching:
            return StoredPatchResults(self._store, self._runner, stitching)
        return StoredResults(self._store, self._runner)

    def _compare_with_store(self) -> None:
        self._compared = editions(self._store, self._compared)
        # Under replace, only another rank of this job is believed to have run this very function.
        if self._may_replace and self._inputs.ranks.world_size == 1:
            return
        stored = self._stored_results()
        if not self._may_replace:
            stored.take_over_types()
        self._stored = stored.finished_batches(may_differ=self._may_replace)

    def _discard_if_rows_are_gone(self) -> None:
        with suppress(StorageError):
            try:
                self._follow_store()
            except StoreError:
                self._own.discard()

    def _given(self, has_value: Array, first: Callable[[], NumberedRows]) -> GivenValues:
        """``first`` is called once the results have the types that the stored fields ask of them."""
        stored, given = self._stored_results(), GivenValues([], has_value, {}, comes_in_parts=True)
        if self._may_replace and given.lacking(self._store):
            given.replaced_whole = stored.replaceable_whole()
        if not self._may_replace or given.lacking(self._store):
            stored.take_over_types(but=given.replaced_whole)
        given.specs = with_axes(list(self._runner.specs.values()), self._inputs, self._store)
        given.first = first().slab
        return given

    # Committing

    def _commit(self) -> bool:
        """Return whether the store has the results. If not, there is more to compute."""
        self._inputs.close()
        with Executors() as executors, transaction_for_fields(self._storage) as transaction:
            self._opened.require_in_place()
            self._root = None  # what is committed must go by the very newest state, whatever a listing's stamps say
            calls = self._look()
            if self._own.is_committed:
                return True
            if self._have_fields_changed():
                self._compare_with_store()
            try:
                finished = self._stored | self._usable.finished_by([self._own.call])
                used = self._usable.checked(calls, finished)
                if not (finished | self._usable.finished_by(used)).all():
                    return False
                self._inputs.close()
                self._write(transaction, used, executors)
            except PartLost as lost:
                if self._storage.stat(lost.key) is not None:
                    if self._own.call.token in lost.key:
                        raise  # computing it again would not help where the storage damages what it is given
                    self._others.unreadable.add(lost.key)
                return False
            self._store = transaction.committed or self._store
            # Under the lease, so that the next rank to get it finds that it has nothing to do.
            self._clean_up(used)
        return True

    def _write(self, transaction: Transaction, others: list[MapCall], executors: Executors) -> None:
        storage, results, samples = self._storage, self._results, self._inputs.samples
        for call in others:
            join_types(storage, results, call, 0, samples.rows)
        stitching = self._runner.stitching
        finished = partial(StitchedResults, stitching=stitching) if stitching else SavedResults
        parts = finished(storage, results, samples, [self._own.call, *others])
        has_value = parts.rows_with_values(self._store.rows)
        if not has_value.any():
            return
        given, stored = self._given(has_value, parts.first), self._stored_results()
        # Under replace, a field either stays as it is or gets every one of the new values.
        kept = [name for name in stored.names if not self._may_replace or all(map(partial(stored.has, name), parts))]
        parts = replace(parts, adjust=partial(stored.without_noise, names=kept))
        commit_given(transaction, given, parts, self._may_replace, executors)

    def _clean_up(self, used: list[MapCall]) -> None:
        """Delete the parts that were used, and what ended calls have left for these fields that nobody can use."""
        with after_commit("deleting the intermediate files"):
            useless = [call for call in self._others.look() if call not in used and self._is_useless(call)]
            self._others.release([*used, *useless])

    def _is_useless(self, call: MapCall) -> bool:
        task = call.task
        if task.split != self._task.split or task.results.keys().isdisjoint(self._task.results):
            return False
        is_outdated = task.results != editions(self._store, task.results) or self._usable.has_refused(call)
        is_empty = not call.parts and self._others.was_killed(call)
        return (is_outdated or is_empty) and not self._others.is_running(call)
