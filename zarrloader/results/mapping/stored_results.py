"""Compares the results of ``map`` with the fields of the same names that the store already has.

That is how a repeated call does nothing, how a call on another split fills in a field, and how other values are
refused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import repeat

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.ingestion.objects.stored_values import difference_from_stored
from zarrloader.ingestion.plan.agreement import fits_into
from zarrloader.ingestion.plan.appending import stored_spec
from zarrloader.order.rowset import RowSet
from zarrloader.reading.reader import recut
from zarrloader.results.mapping.comparing import SpotChecks, has_value, is_close
from zarrloader.results.mapping.runner import FunctionRunner
from zarrloader.results.mapping.values import ResultType
from zarrloader.rows import Rows, Streamed, as_ragged, concatenate
from zarrloader.store.large_rows import take_or_stream
from zarrloader.store.store import Store
from zarrloader.writing.spool import NumberedRows


def editions(store: Store, names: Iterable[str]) -> dict[str, int | None]:
    """How many times each field has been replaced, or None for a field that the store does not have."""
    return {name: store.edition(name) if name in store.fields else None for name in names}


class StoredResults:
    """The stored values for a call's result keys, in one state of the store.

    Attributes
    ----------
    names : list of str
        The keys of the results that are fields.
    """

    def __init__(self, store: Store, runner: FunctionRunner, kept_batches: int = 1) -> None:
        self._store, self._runner, self._results = store, runner, runner.results
        self.names = [name for name in self._results.types if name in store.fields]
        self._batch = lru_cache(kept_batches)(runner.batch)

    def replaceable_whole(self) -> frozenset[str]:
        """The added fields that have no value outside the mapped rows, so that even their type and shape may change.

        With ``sequence`` or ``offsets``, a row at the edge of the split is not a sample. It then loses any earlier
        result.
        """
        store, samples = self._store, self._runner.inputs.samples
        is_narrowed = samples.options.where or samples.options.limit
        mapped = samples.members if is_narrowed else samples.split.members
        others = RowSet.from_ranges([(0, store.rows)]).without(mapped).without(RowSet.from_rows(store.erased))
        original = store.as_of(store.catalogue.history[0].id).fields if self.names else {}
        added = (name for name in self.names if name not in original)
        return frozenset(name for name in added if not any(map(np.any, self._have_values(name, others))))

    def take_over_types(self, but: Collection[str] = ()) -> None:
        """Give the results the stored fields' types, where those are wider.

        One split's results may all be missing, or all have one size, and must still fit among those of another split.
        """
        for name in (name for name in self.names if name not in but):
            ours, stored = self._results.types[name], stored_spec(self._store, self._store.fields[name])
            if not ours.is_known and (stored.is_ragged or stored.dtype.kind in "fcmM"):
                ours = ResultType(stored, stored.is_ragged, True)
            elif stored.is_ragged and ours.spec.shape and fits_into(ours.spec, stored):
                ours = ours.with_shape(stored.shape)
            self._results.types = self._results.types | {name: ours}

    def finished_batches(self, may_differ: bool) -> Array:
        """A mask of the batches whose results are stored. Unless ``may_differ``, other stored values are an error."""
        inputs = self._runner.inputs
        nothing = np.zeros(inputs.count, bool)
        if not may_differ:
            self._require_no_other_values(0)
        if len(self.names) < len(self._results.types) or any(map(self._is_older_than_inputs, self.names)):
            return nothing
        found = np.logical_and.reduce([self._batches_with_values(name) for name in self.names])
        checks = SpotChecks(np.flatnonzero(found))
        for number in checks:
            if any(self._difference(name, number) for name in self.names):
                if not may_differ:
                    self._require_no_other_values(number)
                return nothing
            # Checking a batch of patches needs its neighbours too, so it may be quicker to compute every batch once.
            if self._batch.cache_info().misses > inputs.count + 1:
                return nothing
            checks.came_out_the_same(self._batch(number).slab)
        return found

    def has(self, name: str, part: NumberedRows) -> bool:
        return difference_from_stored(self._store, self._runner.specs[name], [self.without_noise(part, [name])]) is None

    def _difference(self, name: str, number: int, may_fill: bool = False) -> str | None:
        """Words that say how a batch's results differ from the stored ones, or None if they do not."""
        part = self.without_noise(self._batch(number), [name])
        return difference_from_stored(self._store, self._runner.specs[name], [part], may_fill)

    def without_noise(self, part: NumberedRows, names: Iterable[str]) -> NumberedRows:
        """Replace the results that differ from the stored values only by noise (see ``comparing.py``) with those
        values.
        """
        return NumberedRows(part.numbers, part.slab | {name: self._without_noise(name, part) for name in names})

    def _without_noise(self, name: str, part: NumberedRows) -> Rows:
        rows, field = part.slab[name], self._store.fields[name]
        if rows.dtype.kind not in "fc" or field.dtype.kind != rows.dtype.kind:
            return rows
        stored = (take_or_stream if isinstance(rows, Streamed) else Store.take)(self._store, field, part.numbers)
        places = np.flatnonzero(has_value(stored))
        if field.layout == "ragged" and len(self._runner.specs[name].shape) == len(field.shape):
            rows = as_ragged(rows, len(field.shape))
        in_bfloat16 = name in self._results.in_bfloat16
        if type(stored) is not type(rows) or not len(places) or not is_close(rows[places], stored[places], in_bfloat16):
            return part.slab[name]
        stored = stored.converted(lambda values: values.astype(rows.dtype))
        if len(places) == len(rows):
            return stored
        order = np.arange(len(rows))
        order[places] += len(rows)
        return concatenate([rows, stored])[order]

    def _require_no_other_values(self, number: int) -> None:
        for name in self.names:
            if self._results.types[name].is_known and (difference := self._difference(name, number, may_fill=True)):
                raise UsageError(
                    f"{self._store.storage.url} has the field {name!r} already, {difference}. To overwrite it, "
                    "pass replace=True, or else return another key. If this very function made it, then its results "
                    "are random, as those of a model in training mode are."
                )

    def _batches_with_values(self, name: str) -> Array:
        inputs = self._runner.inputs
        found, position = np.ones(inputs.count, bool), 0
        for flags in self._samples_with_values(name):
            found[np.searchsorted(inputs.edges, position + np.flatnonzero(~flags), "right") - 1] = False
            position += len(flags)
        return found

    def _samples_with_values(self, name: str) -> Iterator[Array]:
        return self._have_values(name, self._runner.inputs.samples.members)

    def _have_values(self, name: str, rows: RowSet) -> Iterator[Array]:
        """Masks that say which of these rows have a value in the field, for some rows at a time."""
        store, field = self._store, self._store.fields[name]
        for numbers in recut(rows.slabs(), repeat(store.slab_rows(field))):
            yield has_value(store.with_text(field, take_or_stream(store, field, numbers)))

    def _is_older_than_inputs(self, name: str) -> bool:
        """Whether an input field has changed since this field was made.

        Checking a few batches would not show that, if only some labels were corrected.
        """
        store, source = self._store, self._runner.inputs.source
        read = [field.name for field in source.fields.values() if field.name not in self.names]
        now = editions(source.samples.store, read)
        if not any(now.values()):
            return False
        history, then = store.catalogue.history, store
        for earlier in reversed(store.catalogue.earlier):
            before = store.as_of(history[earlier.snapshots - 1].id)
            if editions(before, [name]) != editions(store, [name]):
                break
            then = before
        return any(edition not in (None, now[field]) for field, edition in editions(then, read).items())
