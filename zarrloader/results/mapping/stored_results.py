"""Results against the fields of their names that the store has already."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import repeat

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.ingestion.objects.stored_values import as_given, difference_from_stored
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
    """How often each field has been changed. It is None for one that the store lacks."""
    return {name: store.edition(name) if name in store.fields else None for name in names}


class StoredResults:
    """Of one state of the store.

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
        """The added fields that have no value outside the rows that are mapped, and so may change in every way.

        Under ``sequence`` or ``offsets``, a row at the edge of the split is no sample, and loses an earlier result.
        """
        store, samples = self._store, self._runner.inputs.samples
        is_narrowed = samples.options.where or samples.options.limit
        mapped = samples.members if is_narrowed else samples.split.members
        others = RowSet.from_ranges([(0, store.rows)]).without(mapped).without(RowSet.from_rows(store.erased))
        original = store.as_of(store.catalogue.history[0].id).fields if self.names else {}
        added = (name for name in self.names if name not in original)
        return frozenset(name for name in added if not any(map(np.any, self._have_values(name, others))))

    def take_over_types(self, but: Collection[str] = ()) -> None:
        """One split's results may all be missing or of one size, and must still fit among those of another."""
        for name in (name for name in self.names if name not in but):
            ours, stored = self._results.types[name], stored_spec(self._store, self._store.fields[name])
            if not ours.is_known and (stored.is_ragged or stored.dtype.kind in "fcmM"):
                ours = ResultType(stored, stored.is_ragged, True)
            elif stored.is_ragged and ours.spec.shape and fits_into(ours.spec, stored):
                ours = ours.with_shape(stored.shape)
            self._results.types = self._results.types | {name: ours}

    def finished_batches(self, may_differ: bool) -> Array:
        """Which batches the store has the results of. Unless they ``may_differ``, other values are an error."""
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
            # A probe of patches needs the batches around it too, so computing each once may be quicker.
            if self._batch.cache_info().misses > inputs.count + 1:
                return nothing
            checks.came_out_the_same(self._batch(number).slab)
        return found

    def has(self, name: str, part: NumberedRows) -> bool:
        return difference_from_stored(self._store, self._runner.specs[name], [self.without_noise(part, [name])]) is None

    def _difference(self, name: str, number: int, may_fill: bool = False) -> str | None:
        """Words for how the results of a batch differ from the stored ones, if they do."""
        part = self.without_noise(self._batch(number), [name])
        return difference_from_stored(self._store, self._runner.specs[name], [part], may_fill)

    def without_noise(self, part: NumberedRows, names: Iterable[str]) -> NumberedRows:
        """With the stored values in place of results that differ from them only in the last bits of floats."""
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
        """Whether each of these rows has one, some rows at a time."""
        store, field = self._store, self._store.fields[name]
        for numbers in recut(rows.slabs(), repeat(store.slab_rows(field))):
            yield has_value(as_given(store, name, take_or_stream(store, field, numbers)))

    def _is_older_than_inputs(self, name: str) -> bool:
        """A few batches would not show that some labels, say, have been corrected since the field was made."""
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
