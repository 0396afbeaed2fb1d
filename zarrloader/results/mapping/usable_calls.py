"""Decides which other calls of ``map`` have results that may be stored together with this call's own."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.results.mapping.calls import MapCall, MapTask, OtherCalls
from zarrloader.results.mapping.comparing import SpotChecks, is_close
from zarrloader.results.mapping.parts import PartLost
from zarrloader.results.mapping.runner import FunctionRunner
from zarrloader.results.mapping.saved_results import join_types, saved_batch
from zarrloader.text import listing, notice


class UsableCalls:
    """A call is believed at first, so that this call leaves its batches to it. It is checked before the commit."""

    def __init__(self, task: MapTask, runner: FunctionRunner, others: OtherCalls) -> None:
        self._task, self._runner, self._others, self._inputs = task, runner, others, runner.inputs
        #: By token: whether a call has matching samples and fields, and whether its batches gave the same results
        #: again.
        self._fits: dict[str, bool] = {}
        self._checks: dict[str, bool] = {}

    def counts(self, call: MapCall) -> bool:
        """Whether a call's parts count for now.

        A running call must be a rank of this job, since another trial's function may differ in any row.
        """
        if not call.parts:  # such a call may not even have shown yet that it is running
            return self._task.is_other_rank(call.task)
        if call.token not in self._fits:
            self._fits[call.token] = self._task.can_use(call.task, self._inputs) and (
                self._task.is_other_rank(call.task) or not self._others.is_running(call, wait=True)
            )
        return self._fits[call.token] and not self.has_failed_check(call)

    def has_failed_check(self, call: MapCall) -> bool:
        """Whether one of the call's batches gave other results when it was computed again."""
        return self._checks.get(call.token) is False

    def finished_by(self, calls: list[MapCall]) -> Array:
        return self._inputs.within([part for call in calls for part in call.parts])

    def to_resume(self, calls: list[MapCall], may_discard: bool) -> list[MapCall]:
        """The ended calls to resume from. One check is enough for now, and the rank that commits checks the others."""
        ended = [call for call in calls if self.finished_by([call]).any() and not self._others.is_running(call)]
        for call in sorted(ended, key=lambda call: -len(call.parts)):
            with suppress(PartLost):
                if self._check(call, 1):
                    return list(filter(self.counts, ended))
        if not may_discard and any(self.has_failed_check(call) and self._others.was_killed(call) for call in ended):
            raise UsageError(
                f"An interrupted map has left results for {listing(map(repr, self._task.results))} in "
                f"{self._others.storage.url}, and this function gives others for the same batch. To go on from them, "
                "use the function and the options that made them. To start afresh, pass replace=True."
            )
        return []

    def checked(self, calls: list[MapCall], finished: Array) -> list[MapCall]:
        """The calls whose results have passed their check. None is checked if their batches are ``finished`` anyway."""
        used = [call for call in calls if self._checks.get(call.token)]
        unchecked = [call for call in calls if call.parts and call.token not in self._checks]
        for call in () if (finished | self.finished_by(used)).all() else unchecked:
            if self._check(call, len(unchecked)):
                used.append(call)
            elif self._task.is_other_rank(call.task) and self._others.is_running(call):
                notice(
                    f"Rank {call.task.rank} gives other results for the same batch, so they are not used. It has "
                    "another function, or one that is random, as a model in training mode is."
                )
        return used

    def _check(self, call: MapCall, shared_by: int) -> bool:
        results, edges, storage = self._runner.results, self._inputs.edges, self._others.storage
        checks, is_same = SpotChecks(np.flatnonzero(self.finished_by([call])), shared_by), False
        for number in checks:
            ours, types = self._runner.batch(number).slab, results.types
            try:
                join_types(storage, results, call, edges[number], edges[number + 1])
                theirs = saved_batch(storage, results, [call], edges[number], edges[number + 1]).slab
                ours = results.in_latest_types(ours, types)
                is_same = all(is_close(ours[name], theirs[name], name in results.in_bfloat16) for name in ours)
            except SourceError:  # the results are of another type
                is_same = False
            if not is_same:
                results.types = types
                break
            checks.came_out_the_same(ours)
        self._checks[call.token] = is_same
        return is_same
