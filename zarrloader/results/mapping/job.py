"""Runs ``map`` from start to finish.

Every call saves its results in a folder of its own, without taking the lease. It may use the results of another call,
or those that are stored already, but only after it has computed some of their batches again and got the same values.
Whichever call finds that all batches are finished takes the lease, and commits them as ``add_fields`` does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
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
    """Run the function over the batches, and return the store that has the results."""
    if not callable(function):
        raise UsageError(f"map takes a function of a batch first, and not a {type(function).__name__}.")
    with closing(InputBatches(manifest, checked_request(options))) as inputs:
        return _MapRun(manifest.opened, FunctionRunner(function, inputs), may_replace).run()


class _MapRun:
    """One call of ``map``."""

    #: The newest state that this call has seen, and the size and stamp that the root had at that time.
    _store: Store
    _root: ObjectInfo | None

    def __init__(self, opened: Store, runner: FunctionRunner, may_replace: bool) -> None:
        self._opened, self._storage, self._may_replace = opened, opened.storage, may_replace
        self._runner, self._inputs, self._results = runner, runner.inputs, runner.results
        self._follow_store()
        self._task = MapTask.of(self._inputs, list(self._results.types), self._store)
        self._own = OwnCall(self._storage, self._task, self._inputs.count // self._inputs.ranks.world_size)
        self._others = OtherCalls(self._storage)
        self._tell = cache(notice)  # each notice is given once
        self._usable = UsableCalls(self._task, runner, self._others)
        #: A mask of the batches whose results are in the store, and the editions of the fields for which that was
        #: found.
        self._stored, self._compared = np.zeros(self._inputs.count, bool), self._task.results

    def run(self) -> Store:
        require_possible_names(list(self._runner.specs.values()), self._store)
        if not self._may_replace:
            self._compare_with_store()
        if self._stored.all():
            notice(f"The results in {listing(self._task.results)} are stored already, so nothing was changed.")
            self._clean_up([])
            return self._store
        # A model may take hours over all the batches, so any error that the first batch shows is raised now.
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
        """Compute batches and wait for other ranks, until this call or another has committed the results."""
        usable, count, longest_pause = self._usable, self._inputs.count, _FIRST_PAUSE_SECONDS
        calls = self._usable_calls()
        resumed = usable.finished_by(usable.to_resume(calls, self._may_replace))
        if resumed.any():
            notice(f"Resuming: {resumed.sum():,} of {count:,} batches are finished.")
        shares, calls = RankShares(~(self._stored | resumed), self._inputs.ranks), list(filter(usable.counts, calls))
        while not self._own.is_committed:
            missing = ~(self._stored | usable.finished_by([self._own.call, *calls]))
            show(done := count - int(missing.sum()))
            # If another call has changed the fields, it may have used our results. Taking the lease waits until it says
            # so.
            if done == count or self._have_fields_changed():
                if self._commit():
                    return
            elif wanted := shares.next_batches(missing, self._other_ranks(calls), self._runner.longest_seconds):
                self._compute(wanted, lambda more: show(done + more))
            else:
                pause(longest_pause)
                longest_pause = min(2 * longest_pause, _LONGEST_PAUSE_SECONDS)
            calls = self._usable_calls()

    def _compute(self, wanted: range, show: Callable[[int], None]) -> None:
        own, results, count = self._own, self._results, 0

        def take(position: int, batch: NumberedRows) -> bool:
            nonlocal count
            count += 1
            if not own.add(position, batch, results.types):
                return True
            show(count)
            # If the root has changed, rows may have been erased, so we stop and look.
            return self._storage.stat(ROOT) == self._root

        self._runner.run(wanted, take)
        own.flush()

    def _usable_calls(self) -> list[MapCall]:
        """Update our view of the repository, and return the other calls whose parts may be used."""
        calls = self._others.list_calls()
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
        # With replace=True, the stored values may be those of another function. Only another rank of this job is
        # trusted to have run this very one.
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
        """Describe the results for the commit.

        ``first`` gives the first ones, and is called after their types are final.
        """
        stored, given = self._stored_results(), GivenValues([], has_value, {}, comes_in_parts=True)
        if self._may_replace and given.lacking(self._store):
            given.replaced_whole = stored.replaceable_whole()
        if not self._may_replace or given.lacking(self._store):
            stored.take_over_types(but=given.replaced_whole)
        given.specs = with_axes(list(self._runner.specs.values()), self._inputs, self._store, self._tell)
        given.first = first().slab
        return given

    # Committing

    def _commit(self) -> bool:
        """Try to commit, and return whether the store now has the results. If not, there is more to compute."""
        self._inputs.close()
        with Executors() as executors, transaction_for_fields(self._storage) as transaction:
            self._opened.require_in_place()
            # This forces a fresh look, since the commit needs the very newest state even if the root's stamp is
            # unchanged.
            self._root = None
            calls = self._usable_calls()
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
                        # Our own part is damaged, so the storage is at fault, and computing it again would not help.
                        raise
                    self._others.unreadable.add(lost.key)
                return False
            self._store = transaction.committed or self._store
            # This is done under the lease, so that the next rank to get the lease finds that it has nothing to do.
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
        # With replace=True, a field stays as it is only if all the new values are close to it. Otherwise it gets them
        # all.
        kept = [name for name in stored.names if not self._may_replace or all(map(partial(stored.has, name), parts))]
        parts = replace(parts, adjust=partial(stored.without_noise, names=kept))
        commit_given(transaction, given, parts, self._may_replace, executors)

    def _clean_up(self, used: list[MapCall]) -> None:
        """Delete the parts that were used, and the unusable files that ended calls have left for these fields."""
        with after_commit("deleting the intermediate files"):
            useless = [call for call in self._others.list_calls() if call not in used and self._is_useless(call)]
            self._others.release([*used, *useless])

    def _is_useless(self, call: MapCall) -> bool:
        task = call.task
        if task.split != self._task.split or task.results.keys().isdisjoint(self._task.results):
            return False
        is_outdated = task.results != editions(self._store, task.results) or self._usable.has_failed_check(call)
        is_empty = not call.parts and self._others.was_killed(call)
        return (is_outdated or is_empty) and not self._others.is_running(call)
