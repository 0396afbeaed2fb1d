"""What the batches of a pass look like."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarrloader.loader.conversions import Conversion
from zarrloader.loader.memory import Allocator, mapped
from zarrloader.loader.shaping import Form, Shaping
from zarrloader.rows import Rows
from zarrloader.store.schema import ROW, SOURCE, VALID, Field

Batch = dict[str, Any]
#: Takes a sample or a batch, and a generator of random numbers.
RandomTransform = Callable[[Any, np.random.Generator], Any]
#: The same rows of every field. Where they are wanted, also their numbers under ``ROW`` and their ``PLACE``.
Gathered = dict[str, Rows]
#: A row's epoch and its position in that.
PLACE = "_place"
#: Where each sequence begins among the rows that were read for it.
START = "_start"

#: Categories come as what the frameworks' losses take.
BATCH_CODES = np.dtype(np.int64)


@dataclass(frozen=True)
class BatchSpec:
    fields: tuple[Field, ...]
    return_rows: bool
    sparse: bool
    pad_to: int | None
    transform: Callable[[Batch], Batch] | None
    #: An adapter's conversion, which comes last. It runs on the loader's threads.
    finish: Callable[[Batch], Any] | None = None
    #: Whether ``finish`` takes only microseconds, so that it need not run on the loader's threads.
    finish_is_quick: bool = False
    #: Where the memory of batches comes from.
    allocate: Allocator = mapped
    #: The fields that were asked for by name. Others are left out when a state leads to a version without them.
    needed: tuple[str, ...] = ()
    shaping: Shaping = Shaping()
    #: One for each ragged field.
    forms: tuple[Form, ...] = ()
    sample_transform: RandomTransform | None = None
    augment: RandomTransform | None = None
    conversions: tuple[Conversion, ...] = ()
    #: The rows in a sample, if samples are sequences of them.
    sequence: int | None = None
    #: Whether batches tell each row's source, as those of a mix do.
    with_sources: bool = False

    @property
    def keys(self) -> list[str]:
        """What a batch holds before any function of the user's."""
        keys = [field.name for field in self.fields]
        keys += [key for form in self.forms for key in form.size_keys(self.shaping.ragged)]
        keys += self.numbers
        if self.pad_to:
            keys.append(VALID)
        return keys

    @property
    def numbers(self) -> list[str]:
        """Those of the keys that say which row a sample is."""
        return [key for key, is_wanted in ((ROW, self.return_rows), (SOURCE, self.with_sources)) if is_wanted]

    @property
    def is_random(self) -> bool:
        return self.sample_transform is not None or self.augment is not None

    @property
    def is_transformed(self) -> bool:
        """Whether a function of the user's has a say in what batches hold."""
        return self.is_random or self.transform is not None

    @property
    def decodes(self) -> bool:
        return any(form.content not in (None, "bytes") for form in self.forms)

    @property
    def varies(self) -> bool:
        """Whether batches may differ in more than their number of rows."""
        return any(None in form.shape and form.content != "bytes" for form in self.forms)

    def converts(self, name: str) -> bool:
        return any(each.field == name for each in self.conversions)

    def conversion_of(self, name: str) -> Conversion:
        return next((each for each in self.conversions if each.field == name), Conversion(name))

    def as_given(self, field: Field) -> Field:
        """With the shape and the type of its samples in a batch."""
        _, columns, dtype = self.conversion_of(field.name)
        if dtype is None:
            dtype = BATCH_CODES if field.kind == "category" else field.dtype
        given = replace(field, shape=(len(columns),) if columns else field.shape, dtype=dtype)
        return given if self.sequence is None else replace(given, shape=(self.sequence, *given.shape), layout="dense")

    def with_only(self, fields: tuple[Field, ...]) -> BatchSpec:
        names = {field.name for field in fields}
        return replace(self, fields=fields, forms=tuple(form for form in self.forms if form.name in names))
