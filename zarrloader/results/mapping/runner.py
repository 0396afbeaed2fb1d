"""``FunctionRunner``, which calls the user's function on batches and converts what it returns."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.batches.key_fields import providing_key_fields
from zarrloader.batches.spec import Batch
from zarrloader.results.mapping.inputs import InputBatches
from zarrloader.results.mapping.stitching import Stitching
from zarrloader.results.mapping.values import ResultConverter
from zarrloader.samples.patches import PatchSamples
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.spool import NumberedRows


class FunctionRunner:
    """Creating a runner computes the first batch, because only a result shows which fields the call will make."""

    def __init__(self, function: Callable[[Batch], Any], inputs: InputBatches) -> None:
        self._function, self.inputs, self.results = function, inputs, ResultConverter()
        self.longest_seconds = 0.0
        self._has_patches = isinstance(inputs.samples, PatchSamples)
        self._categorical = [field.name for field in inputs.spec.fields if field.kind == "category"]
        self.stitching: Stitching | None = None
        self._first = self._computed(0), self.results.types
        if self._has_patches:
            self.stitching = Stitching(inputs.source, self.results.types)

    @property
    def specs(self) -> dict[str, FieldSpec]:
        """For each key, the field that the results so far would make."""
        return self.stitching.specs if self.stitching else {key: each.spec for key, each in self.results.types.items()}

    def batch(self, number: int) -> NumberedRows:
        if number:
            return self._computed(number)
        (rows, slab), types = self._first
        return NumberedRows(rows, self.results.in_latest_types(slab, types))

    def run(self, numbers: range, take: Callable[[int, NumberedRows], bool]) -> None:
        """Compute some batches. ``take`` gets each one's position and results, and stops the run by returning False."""
        if numbers.start == 0:
            numbers = numbers[1:] if take(0, self.batch(0)) else range(0)
        if not numbers:
            return
        inputs, position = self.inputs, int(self.inputs.edges[numbers.start])
        with closing(inputs.batches(numbers.start, numbers.stop)) as batches:
            for rows, batch in zip(inputs.rows(numbers.start, numbers.stop), batches):
                if not take(position, self._call(batch, rows)):
                    return
                position += len(rows)

    def _computed(self, number: int) -> NumberedRows:
        with closing(self.inputs.batches(number, number + 1)) as batches:
            return self._call(next(batches), next(self.inputs.rows(number, number + 1)))

    def _call(self, batch: Batch, rows: Array) -> NumberedRows:
        began = time.monotonic()
        names = () if self.inputs.spec.is_transformed else batch if self._has_patches else self._categorical
        given = {key: (batch[key], batch[key].tobytes()) for key in names if isinstance(batch.get(key), np.ndarray)}
        if origins := self.inputs.spec.key_fields:
            # This lets `standardise` check the arrays that the function gives it.
            with providing_key_fields(origins):
                result = self._function(batch)
        else:
            result = self._function(batch)
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        for name, (values, before) in given.items() if isinstance(result, dict) else ():
            # A function may return its whole batch with a further key. Category codes and patches that come back
            # unchanged are not results, so they are dropped.
            if result.get(name) is values and values.tobytes() == before:
                result = {key: each for key, each in result.items() if key != name}
        slab = self.results.slab_of(result, rows)
        if self.stitching:
            self.stitching.require_unchanged(self.results.types, int(rows[0]))
        return NumberedRows(rows, slab)
