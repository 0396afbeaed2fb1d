"""Makes the dicts that users get from gathered samples: it decodes and pads them, and calls the user's functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from zarrloader.batches import mix_functions, one_by_one
from zarrloader.batches.key_fields import providing_key_fields, record_key_fields
from zarrloader.batches.ragged import entries_of, flat_columns, is_padded_by_kernel, is_stored_flat, padded_columns
from zarrloader.batches.source import slice_samples
from zarrloader.batches.spec import PLACE, STORE, Batch, BatchSpec, RaggedForm, RowsByKey
from zarrloader.rows import Dense, Ragged, Rows
from zarrloader.store.schema import PADDING_ROW, ROW, SOURCE, VALID


class MadeBatches(NamedTuple):
    """A group's batches, with the time that they took, since a worker process cannot add to the loader's timings."""

    batches: list[Batch]
    decoding_seconds: float
    transforming_seconds: float


@dataclass(frozen=True)
class BatchMaker:
    """Makes the batches of one group. It can be pickled, so that it runs on a thread or in a worker process alike.

    The user's functions run in this order: ``sample_transform`` on each sample, then ``transform`` and ``augment`` on
    each batch.
    """

    spec: BatchSpec
    seed: int
    rank: int
    #: For a loader within a mix: how many mixes lie around it, and the number of its first store.
    depth: int = 0
    first_store: int = 0

    @property
    def gives_views(self) -> bool:
        """Whether batches are just views of the gathered rows, so that making them costs almost nothing."""
        spec, shaping = self.spec, self.spec.shaping
        as_stored = shaping.max_length is None and shaping.pad_multiple == 1
        is_plain = not spec.is_transformed and not spec.statics
        return is_plain and all(as_stored and is_stored_flat(form, shaping) for form in spec.forms)

    def __call__(self, group: RowsByKey, sizes: list[int]) -> MadeBatches:
        if self.spec.key_fields is None:
            return self._make_batches(group, sizes)
        with providing_key_fields(self.spec.key_fields):
            return self._make_batches(group, sizes)

    def _make_batches(self, group: RowsByKey, sizes: list[int]) -> MadeBatches:
        spec = self.spec
        began = perf_counter()
        if spec.loaders:
            stores = np.arange(len(spec.loaders)).repeat([loader.stores for loader in spec.loaders])
            group = group | {SOURCE: Dense(stores[group[STORE].to_dense() - self.first_store])}
        if spec.has_functions_by_loader or spec.sample_transform is not None or (spec.forms and spec.pad_to):
            make = self._loader_by_loader if spec.has_functions_by_loader else self._single_batch
            apart = [make(slice_samples((group, *edges))) for edges in pairwise([0, *accumulate(sizes)])]
            batches, in_transform = [batch for batch, _ in apart], sum(seconds for _, seconds in apart)
        else:
            batches, in_transform = self._all_at_once(group, sizes), 0.0
        if statics := spec.statics_of_batch:
            batches = [batch | one_by_one.copies(statics) for batch in batches]
        joined = perf_counter()
        for batch in batches if spec.transform or spec.augment else ():
            record_key_fields(batch, spec.key_fields)
        if spec.transform:
            batches = [_call_user_function("transform", spec.transform, batch) for batch in batches]
        if spec.augment:
            places = group[PLACE].to_dense()
            firsts = [places[start].tolist() if size else (0, 0) for start, size in zip([0, *accumulate(sizes)], sizes)]
            generators = (one_by_one.batch_rng(self.seed, epoch, at, self.rank, self.depth) for epoch, at in firsts)
            batches = [_call_user_function("augment", spec.augment, *each) for each in zip(batches, generators)]
        return MadeBatches(batches, joined - began - in_transform, perf_counter() - joined + in_transform)

    def _all_at_once(self, group: RowsByKey, sizes: list[int]) -> list[Batch]:
        """Make all the group's batches together, which is quickest where no function needs single samples."""
        spec = self.spec
        if spec.pad_to:
            group = _padded(group, sum(sizes), spec.pad_to * len(sizes))
            sizes = [spec.pad_to] * len(sizes)
        columns: dict[str, list[Any]] = {}
        for form in spec.forms:
            columns |= self._ragged_columns(form, group[form.name], sizes)
        keys = spec.keys
        ordered = [columns[key] if key in columns else group[key].cut(sizes) for key in keys]
        return [dict(zip(keys, values)) for values in zip(*ordered)]

    def _ragged_columns(self, form: RaggedForm, rows: Rows, sizes: list[int]) -> dict[str, list[Any]]:
        """For one ragged field: its values and its sizes by key, each as a list with an entry for each batch."""
        shaping = self.spec.shaping
        if isinstance(rows, Ragged) and is_stored_flat(form, shaping):
            most = shaping.most_length(form.name)
            return flat_columns(form, rows if most is None else rows.cropped(0, most), sizes, shaping)
        if isinstance(rows, Ragged) and is_padded_by_kernel(form, shaping):
            return padded_columns(form, rows, sizes, shaping)
        values = one_by_one.samples_of(form, rows, shaping)
        batches = [
            entries_of(form, values[start:stop], stop - start, shaping, self._dtype_of(form))
            for start, stop in pairwise([0, *accumulate(sizes)])
        ]
        return {key: [batch[key] for batch in batches] for key in batches[0]}

    def _single_batch(self, gathered: RowsByKey) -> tuple[Batch, float]:
        """Make a single batch. Also return the seconds that ``sample_transform`` took."""
        spec = self.spec
        real = len(next(iter(gathered.values())))
        rows = self._rows_with_padding(gathered, real)
        if spec.sample_transform is None or not real:
            uneven = {form.name for form in spec.forms}
            even = {name: each for name, each in gathered.items() if name not in uneven}
            batch = {name: each.native() for name, each in _padded(even, real, rows).items()}
            for form in spec.forms:
                values = one_by_one.samples_of(form, gathered[form.name], spec.shaping)
                batch |= entries_of(form, values, rows, spec.shaping, self._dtype_of(form))
            return {key: batch[key] for key in spec.keys}, 0.0

        given = one_by_one.split_into_samples(spec, gathered)
        generators = [one_by_one.sample_rng(self.seed, *place) for place in gathered[PLACE].to_dense().tolist()]
        began = perf_counter()
        returned = [
            _call_user_function("sample_transform", spec.sample_transform, *each) for each in zip(given, generators)
        ]
        seconds = perf_counter() - began
        return self._join_returned(returned, rows) | self._identifying_entries(gathered, rows), seconds

    def _loader_by_loader(self, gathered: RowsByKey) -> tuple[Batch, float]:
        """Make one batch of a mix, showing each loader's functions only its own samples. Also return their seconds."""
        spec, sources = self.spec, gathered[SOURCE].to_dense()
        batches, places, seconds = [], [], 0.0
        firsts = accumulate((loader.stores for loader in spec.loaders), initial=self.first_store)
        for number, (first, (_, transform, augment, loaders, key_fields)) in enumerate(zip(firsts, spec.loaders)):
            own = np.flatnonzero(sources == number)
            if len(own) or not (number or len(sources)):  # even a batch of no samples needs its keys
                own_spec = replace(spec, pad_to=None, transform=transform, augment=augment, loaders=loaders)
                maker = replace(
                    self, spec=replace(own_spec, key_fields=key_fields), depth=self.depth + 1, first_store=first
                )
                (batch,), _, spent = maker({name: rows[own] for name, rows in gathered.items()}, [len(own)])
                batches.append(mix_functions.own_entries(batch, spec))
                places.append(own)
                seconds += spent
        rows = self._rows_with_padding(gathered, len(sources))
        return mix_functions.join_batches(batches, places, rows, spec.shaping) | self._identifying_entries(
            gathered, rows
        ), seconds

    def _identifying_entries(self, gathered: RowsByKey, rows: int) -> Batch:
        """The entries that say which row each sample is, and which are padding."""
        real = len(next(iter(gathered.values())))
        padded = _padded({name: gathered[name] for name in self.spec.numbers}, real, rows)
        return {name: padded[name].to_dense() for name in padded if name != VALID or self.spec.pad_to}

    def _rows_with_padding(self, gathered: RowsByKey, real: int) -> int:
        """How many rows a batch of ``real`` samples has after ``last="pad"``.

        Under a token budget it gets as many rows as the budget has room for, so that the padded length decides the
        batch's whole shape. A compiler such as JAX's then sees few different shapes.
        """
        spec, shaping = self.spec, self.spec.shaping
        if not spec.pad_to or shaping.max_tokens is None or shaping.ragged != "pad":
            return spec.pad_to or real
        room = 1
        for form in (form for form in spec.forms if form.name in shaping.measured):
            rows, axis = gathered[form.name], 0 if form.content else form.shape.index(None)
            parts = [rows] if isinstance(rows, Ragged) else rows.to_dense()
            longest = max([1, *(int(part.shapes[:, axis].max(initial=0)) for part in parts)])
            room = max(room, shaping.size_for(min(longest, shaping.max_length or longest)) * (form.rows_in_sample or 1))
        return max(real, min(spec.pad_to, shaping.max_tokens // room))

    def _dtype_of(self, form: RaggedForm) -> Any:
        """The type of a ragged field's values, for a batch that has no sample to take the type from."""
        stored = next(field.dtype for field in self.spec.fields if field.name == form.name)
        return np.float32 if form.content == "audio" else stored

    def _join_returned(self, returned: list[Any], rows: int) -> Batch:
        """Join the samples that ``sample_transform`` returned into a batch of ``rows`` rows."""
        spec = self.spec
        one_by_one.require_same_keys(returned)
        forms = {form.name: form for form in spec.forms}
        fields = {field.name: field for field in spec.fields}
        # If the input has texts or sequences, a new key that is made from them, such as tokens, may differ in size too.
        has_sequences = any(field.kind == "text" for field in spec.fields) or any(not f.is_image for f in spec.forms)
        batch: Batch = {}
        for name in returned[0]:
            if name in forms:
                may_vary = None in forms[name].shape
            else:
                may_vary = has_sequences and (name not in fields or fields[name].kind == "text")
            values = [sample[name] for sample in returned]
            batch |= one_by_one.join_samples(name, values, rows, forms.get(name), may_vary, spec.shaping)
        return batch


def _call_user_function(option: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of the user's. A StopIteration from it becomes an error, or a loop would take it for the end."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise RuntimeError(f"{option} raised StopIteration, as next() does on an iterator that is used up.") from error


def _padded(group: RowsByKey, real: int, total: int) -> RowsByKey:
    """Pad the ``real`` samples with empty rows up to ``total``, and add the key that says which rows are real."""
    padded = {name: rows.padded(total) for name, rows in group.items()}
    for name in padded.keys() & {ROW, SOURCE}:
        padded[name].to_dense()[real:] = PADDING_ROW
    padded[VALID] = Dense(np.arange(total) < real)
    return padded
