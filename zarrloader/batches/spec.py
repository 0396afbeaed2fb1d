"""What the batches of a pass look like."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from zarrloader.arrays import Array, Shape
from zarrloader.batches.key_fields import KeyFields
from zarrloader.batches.memory import Allocator, map_pages
from zarrloader.media import Content
from zarrloader.rows import Rows
from zarrloader.samples.base import LengthMeasure
from zarrloader.store.schema import ORIGIN, ROW, SOURCE, VALID, Field
from zarrloader.store.sizes import LENGTH, OFFSETS, SHAPE

Batch = dict[str, Any]
#: Takes a sample or a batch, and a generator of random numbers.
RandomTransform = Callable[[Any, np.random.Generator], Any]
RaggedAs = Literal["pad", "flat", "list"]

#: Every field of some samples. Where they are wanted, it also has ``ROW`` and the keys below.
RowsByKey = dict[str, Rows]
#: A sample's epoch, and its position in that epoch.
PLACE = "_place"
#: In a mix: the number of a sample's store, counted through the mixes within the mix.
STORE = "_store"

#: Categories come as what the frameworks' losses take.
BATCH_CODES = np.dtype(np.int64)


@dataclass(frozen=True)
class ShapingOptions:
    """The loader's arguments for samples of different sizes, checked."""

    ragged: RaggedAs = "pad"
    max_length: int | None = None
    pad_multiple: int = 1
    max_tokens: int | None = None
    image_size: tuple[int, int] | None = None
    #: The fields whose lengths count, for ``max_length``, ``max_tokens`` and ``group_by_length``.
    measured: tuple[str, ...] = ()
    #: Padding beyond what is needed, by which an adapter can tell the axes that vary.
    spare: int = 0

    @property
    def measure(self) -> LengthMeasure:
        return LengthMeasure(self.measured, self.max_length, self.pad_multiple if self.ragged == "pad" else None)

    def size_for(self, longest: int) -> int:
        """The size of an axis that varies."""
        return -(-longest // self.pad_multiple) * self.pad_multiple + self.spare

    def most_length(self, name: str) -> int | None:
        return self.max_length if name in self.measured else None


class RaggedForm(NamedTuple):
    """The rows of a ragged field once they are decoded, or what a ``sample_transform`` has returned under one key."""

    name: str
    shape: Shape
    content: Content | None = None
    #: How many values a row has, on average.
    mean_values: float = 0
    #: As in ``Samples``. Each such sample is gathered as one object, which is the ``Ragged`` of its rows.
    rows_in_sample: int | None = None

    @property
    def is_image(self) -> bool:
        return self.content not in (None, "bytes", "audio")

    @property
    def varies_only_at_first(self) -> bool:
        return None not in self.shape[1:]

    @property
    def of_one_row(self) -> RaggedForm:
        return self._replace(rows_in_sample=None)

    def size_keys(self, ragged: RaggedAs) -> list[str]:
        """The keys beside ``name`` that tell each row's size."""
        varying = self.shape.count(None)
        if ragged == "list" or self.content == "bytes" or not varying:
            return []
        if ragged == "flat":
            endings = [OFFSETS] if self.varies_only_at_first else [OFFSETS, SHAPE]
        elif varying == 1:
            endings = [LENGTH]
        else:
            endings = [LENGTH, SHAPE] if self.content == "audio" else [SHAPE]
        return [self.name + ending for ending in endings]


class MixedLoader(NamedTuple):
    """One of the loaders that were given to a mix, with the functions that are for its samples alone."""

    #: How many stores it reads. Only a mix has several, and only a mix has ``loaders``.
    stores: int
    transform: Callable[[Batch], Batch] | None = None
    augment: RandomTransform | None = None
    loaders: tuple[MixedLoader, ...] = ()
    key_fields: KeyFields | None = None

    def has(self, function: str) -> bool:
        return getattr(self, function) is not None or any(loader.has(function) for loader in self.loaders)


@dataclass(frozen=True)
class BatchSpec:
    #: With the shapes and types that they have in batches.
    fields: tuple[Field, ...]
    #: One for each ragged field.
    forms: tuple[RaggedForm, ...] = ()
    #: The fields that were asked for by name. Others are left out when a state leads to a version without them.
    needed: tuple[str, ...] = ()
    #: The arrays without a sample axis that were named in ``fields``.
    statics: Mapping[str, Array] = dataclasses.field(default_factory=dict, compare=False)
    return_rows: bool = False
    #: How many numbers ``ORIGIN`` has for each sample. It is 0 where batches lack that key.
    origin_axes: int = 0
    sparse: bool = False
    pad_to: int | None = None
    shaping: ShapingOptions = ShapingOptions()
    sample_transform: RandomTransform | None = None
    transform: Callable[[Batch], Batch] | None = None
    augment: RandomTransform | None = None
    #: Only a mix has any.
    loaders: tuple[MixedLoader, ...] = ()
    #: The field and the labels of each key. It is None if no key is unusual, and no function could ask.
    key_fields: KeyFields | None = None
    #: An adapter's conversion, which comes last. It runs on the loader's threads.
    finish: Callable[[Batch], Any] | None = None
    #: Whether ``finish`` takes only microseconds, so that it need not run on the loader's threads.
    finish_is_quick: bool = False
    #: Where the memory of batches comes from.
    allocate: Allocator = map_pages

    @property
    def with_sources(self) -> bool:
        return bool(self.loaders)

    @property
    def keys(self) -> list[str]:
        """What a batch holds for each sample, before any function of the user's."""
        sizes = [key for form in self.forms for key in form.size_keys(self.shaping.ragged)]
        return [*(field.name for field in self.fields), *sizes, *self.numbers, *([VALID] if self.pad_to else [])]

    @property
    def numbers(self) -> list[str]:
        """Those of the keys that say which row a sample is."""
        wanted = {ROW: self.return_rows, ORIGIN: self.origin_axes, SOURCE: self.loaders}
        return [key for key, is_wanted in wanted.items() if is_wanted]

    @property
    def statics_of_batch(self) -> Mapping[str, Array]:
        """A ``sample_transform`` gets them with each sample instead, so that it can crop or flip them alike."""
        return self.statics if self.sample_transform is None else {}

    def is_static(self, key: object, values: Any) -> bool:
        """Whether an entry of a finished batch has no batch axis."""
        return isinstance(key, str) and key in self.statics_of_batch and values.shape == self.statics[key].shape

    @property
    def has_functions_by_loader(self) -> bool:
        return any(loader.has("transform") or loader.has("augment") for loader in self.loaders)

    @property
    def is_random(self) -> bool:
        is_given = self.sample_transform is not None or self.augment is not None
        return is_given or any(loader.has("augment") for loader in self.loaders)

    @property
    def is_transformed(self) -> bool:
        """Whether a function of the user's has a say in what batches hold."""
        return self.is_random or self.transform is not None or self.has_functions_by_loader

    @property
    def decodes(self) -> bool:
        return any(form.content not in (None, "bytes") for form in self.forms)

    @property
    def varies(self) -> bool:
        """Whether batches may differ in more than their number of rows."""
        return any(None in form.shape and form.content != "bytes" for form in self.forms)

    def with_only(self, fields: tuple[Field, ...]) -> BatchSpec:
        names = {field.name for field in fields}
        return replace(self, fields=fields, forms=tuple(form for form in self.forms if form.name in names))
