"""A group's rows to its batches, with the user's functions applied. It runs on a thread or in a worker process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from zarrloader.loader import samples
from zarrloader.loader.batch_spec import PLACE, Batch, BatchSpec, Gathered
from zarrloader.loader.shaping import Form
from zarrloader.loader.uneven import entries_of, flat_columns, is_cut_flat, is_padded_by_kernel, padded_columns
from zarrloader.rows import Dense, Ragged, Rows
from zarrloader.store.schema import PADDING_ROW, ROW, SOURCE, VALID


class Made(NamedTuple):
    batches: list[Batch]
    decoding_seconds: float
    transforming_seconds: float


@dataclass(frozen=True)
class BatchMaker:
    spec: BatchSpec
    seed: int
    rank: int

    @property
    def only_cuts(self) -> bool:
        """Whether batches are mere views."""
        spec, shaping = self.spec, self.spec.shaping
        as_stored = shaping.max_length is None and shaping.pad_multiple == 1
        return not spec.is_transformed and all(as_stored and is_cut_flat(form, shaping) for form in spec.forms)

    def __call__(self, group: Gathered, sizes: list[int]) -> Made:
        spec = self.spec
        began = perf_counter()
        if spec.sample_transform is None and not (spec.forms and spec.pad_to):
            batches, in_transform = self._all_at_once(group, sizes), 0.0
        else:
            apart = [self._one(_cut(group, *edges)) for edges in pairwise([0, *accumulate(sizes)])]
            batches, in_transform = [batch for batch, _ in apart], sum(seconds for _, seconds in apart)
        joined = perf_counter()
        if spec.transform:
            batches = [_call("transform", spec.transform, batch) for batch in batches]
        if spec.augment:
            places = group[PLACE].to_dense()
            firsts = [places[start].tolist() if size else (0, 0) for start, size in zip([0, *accumulate(sizes)], sizes)]
            generators = (samples.batch_rng(self.seed, epoch, position, self.rank) for epoch, position in firsts)
            batches = [_call("augment", spec.augment, *each) for each in zip(batches, generators)]
        return Made(batches, joined - began - in_transform, perf_counter() - joined + in_transform)

    def _all_at_once(self, group: Gathered, sizes: list[int]) -> list[Batch]:
        spec = self.spec
        if spec.pad_to:
            group = _padded(group, sum(sizes), spec.pad_to * len(sizes))
            sizes = [spec.pad_to] * len(sizes)
        columns: dict[str, list[Any]] = {}
        for form in spec.forms:
            columns |= self._uneven_columns(form, _ragged(group[form.name]), sizes)
        keys = spec.keys
        ordered = [columns[key] if key in columns else group[key].cut(sizes) for key in keys]
        return [dict(zip(keys, values)) for values in zip(*ordered)]

    def _uneven_columns(self, form: Form, rows: Ragged, sizes: list[int]) -> dict[str, list[Any]]:
        shaping = self.spec.shaping
        if is_cut_flat(form, shaping):
            most = shaping.most_length(form.name)
            return flat_columns(form, rows if most is None else rows.cropped(0, most), sizes, shaping)
        if is_padded_by_kernel(form, shaping):
            return padded_columns(form, rows, sizes, shaping)
        values = samples.samples_of(form, rows, shaping)
        batches = [
            entries_of(form, values[start:stop], stop - start, shaping, _dtype_of(form, rows))
            for start, stop in pairwise([0, *accumulate(sizes)])
        ]
        return {key: [batch[key] for batch in batches] for key in batches[0]}

    def _one(self, gathered: Gathered) -> tuple[Batch, float]:
        """A batch, and the seconds that ``sample_transform`` took."""
        spec = self.spec
        real = len(next(iter(gathered.values())))
        rows = self._rows_with_padding(gathered, real)
        if spec.sample_transform is None or not real:
            uneven = {form.name for form in spec.forms}
            even = {name: each for name, each in gathered.items() if name not in uneven}
            batch = {name: each.native() for name, each in _padded(even, real, rows).items()}
            for form in spec.forms:
                own = _ragged(gathered[form.name])
                values = samples.samples_of(form, own, spec.shaping)
                batch |= entries_of(form, values, rows, spec.shaping, _dtype_of(form, own))
            return {key: batch[key] for key in spec.keys}, 0.0

        given = samples.separated(spec, gathered)
        generators = [samples.sample_rng(self.seed, *place) for place in gathered[PLACE].to_dense().tolist()]
        began = perf_counter()
        returned = [_call("sample_transform", spec.sample_transform, *each) for each in zip(given, generators)]
        seconds = perf_counter() - began
        batch = self._joined(returned, rows)
        for name in spec.numbers:
            batch[name] = np.pad(gathered[name].to_dense(), (0, rows - real), constant_values=PADDING_ROW)
        if spec.pad_to:
            batch[VALID] = np.arange(rows) < real
        return batch, seconds

    def _rows_with_padding(self, gathered: Gathered, real: int) -> int:
        """Under a token budget, as many as it has room for, so that the length decides a batch's whole shape."""
        spec, shaping = self.spec, self.spec.shaping
        if not spec.pad_to or shaping.max_tokens is None or shaping.ragged != "pad":
            return spec.pad_to or real
        longest = 1
        for form in spec.forms:
            if form.name in shaping.measured:
                axis = 0 if form.content else form.shape.index(None)
                longest = max(longest, int(_ragged(gathered[form.name]).shapes[:, axis].max(initial=0)))
        width = shaping.size_for(min(longest, shaping.max_length or longest))
        return max(real, min(spec.pad_to, shaping.max_tokens // width))

    def _joined(self, returned: list[Any], rows: int) -> Batch:
        spec = self.spec
        samples.require_same_keys(returned)
        forms = {form.name: form for form in spec.forms}
        fields = {field.name: field for field in spec.fields}
        # What is made from these, such as tokens from a text, may well differ in size too.
        has_sequences = any(field.kind == "text" for field in spec.fields) or any(not f.is_image for f in spec.forms)
        batch: Batch = {}
        for name in returned[0]:
            if name in forms:
                may_vary = None in forms[name].shape
            else:
                may_vary = has_sequences and (name not in fields or fields[name].kind == "text")
            values = [sample[name] for sample in returned]
            batch |= samples.joined(name, values, rows, forms.get(name), may_vary, spec.shaping)
        return batch


def _call(option: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Every function of the user's is called here. Any loop on the way would take its StopIteration for the end."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise RuntimeError(f"{option} raised StopIteration, as next() does on an iterator that is used up.") from error


def _ragged(rows: Rows) -> Ragged:
    assert isinstance(rows, Ragged)
    return rows


def _dtype_of(form: Form, rows: Ragged) -> Any:
    """For a batch in which no sample shows it."""
    return np.float32 if form.content == "audio" else rows.dtype


def _cut(group: Gathered, start: int, stop: int) -> Gathered:
    return {name: rows[start:stop] for name, rows in group.items()}


def _padded(group: Gathered, real: int, total: int) -> Gathered:
    padded = {name: rows.padded(total) for name, rows in group.items()}
    for name in padded.keys() & {ROW, SOURCE}:
        padded[name].to_dense()[real:] = PADDING_ROW
    padded[VALID] = Dense(np.arange(total) < real)
    return padded
