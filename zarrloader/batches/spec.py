"""``BatchSpec``, which describes the batches of a pass: their keys, their padding, and the functions that run on them.

``loader/options.py`` builds it from the user's options. An adapter derives a copy with its own conversion.
"""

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
#: A user's function that takes a sample or a batch, and a generator of random numbers.
RandomTransform = Callable[[Any, np.random.Generator], Any]
RaggedAs = Literal["pad", "flat", "list"]

#: The rows of some samples under each key. Where they are needed, it also has `ROW` and the two keys below.
RowsByKey = dict[str, Rows]
#: A key with each sample's epoch and its position in that epoch, which seed the user's random functions.
PLACE = "_place"
#: In a mix, a key with the number of each sample's store. The stores of inner mixes are counted too.
STORE = "_store"

#: The type of category codes in batches, which is the one that the frameworks' losses take.
BATCH_CODES = np.dtype(np.int64)


@dataclass(frozen=True)
class ShapingOptions:
    """The loader's checked options for samples that differ in size."""

    ragged: RaggedAs = "pad"
    max_length: int | None = None
    pad_multiple: int = 1
    max_tokens: int | None = None
    image_size: tuple[int, int] | None = None
    #: The fields whose lengths count, for ``max_length``, ``max_tokens`` and ``group_by_length``.
    measured: tuple[str, ...] = ()
    #: Extra padding. An adapter compares example batches with and without it to see which axes vary.
    spare: int = 0

    @property
    def measure(self) -> LengthMeasure:
        return LengthMeasure(self.measured, self.max_length, self.pad_multiple if self.ragged == "pad" else None)

    def size_for(self, longest: int) -> int:
        """The padded size of an axis along which the longest sample has ``longest`` entries."""
        return -(-longest // self.pad_multiple) * self.pad_multiple + self.spare

    def most_length(self, name: str) -> int | None:
        """The length to which a field's rows are cut, or None."""
        return self.max_length if name in self.measured else None


class RaggedForm(NamedTuple):
    """Describes the decoded rows of a ragged field, or the values that ``sample_transform`` returns under one key.

    ``shape`` has None for each axis that varies, and ``content`` says how stored bytes are decoded.
    """

    name: str
    shape: Shape
    content: Content | None = None
    #: How many values a row has, on average.
    mean_values: float = 0
    #: The rows in a sample, if it has several. Such a sample is gathered as one object: the `Ragged` of its rows.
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
        """The further keys of a batch that give each row's size, such as ``x_length``."""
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
    """All that decides the keys and values of a batch, given its samples."""

    #: The fields, under their keys and with the shapes and types that their samples have in batches.
    fields: tuple[Field, ...]
    #: One for each ragged field.
    forms: tuple[RaggedForm, ...] = ()
    #: The fields that the user named. A state that leads to a version without one of them is refused, whereas other
    #: missing fields are left out.
    needed: tuple[str, ...] = ()
    #: The arrays without a sample axis that were named in ``fields``.
    statics: Mapping[str, Array] = dataclasses.field(default_factory=dict, compare=False)
    return_rows: bool = False
    #: How many numbers ``ORIGIN`` has for each sample. It is 0 where batches lack that key.
    origin_axes: int = 0
    sparse: bool = False
    #: With `last="pad"`, the number of rows to which a short batch is padded.
    pad_to: int | None = None
    shaping: ShapingOptions = ShapingOptions()
    sample_transform: RandomTransform | None = None
    transform: Callable[[Batch], Batch] | None = None
    augment: RandomTransform | None = None
    #: The loaders that were given to a mix. It is empty for any other loader.
    loaders: tuple[MixedLoader, ...] = ()
    #: The field and labels behind each key. It is None if every key is a whole field and no function could ask.
    key_fields: KeyFields | None = None
    #: An adapter's conversion, which comes last. It runs on the loader's threads.
    finish: Callable[[Batch], Any] | None = None
    #: Whether ``finish`` takes only microseconds, so that it need not run on the loader's threads.
    finish_is_quick: bool = False
    #: Allocates the memory of batches. The CUDA adapter replaces it to get pinned memory.
    allocate: Allocator = map_pages

    @property
    def is_mix(self) -> bool:
        return bool(self.loaders)

    @property
    def keys(self) -> list[str]:
        """The keys that have an entry for each sample, before any function of the user's has run."""
        sizes = [key for form in self.forms for key in form.size_keys(self.shaping.ragged)]
        return [*(field.name for field in self.fields), *sizes, *self.numbers, *([VALID] if self.pad_to else [])]

    @property
    def numbers(self) -> list[str]:
        """The keys that identify a sample: its row, its patch's origin and its source, as far as batches have them."""
        wanted = {ROW: self.return_rows, ORIGIN: self.origin_axes, SOURCE: self.loaders}
        return [key for key, is_wanted in wanted.items() if is_wanted]

    @property
    def statics_of_batch(self) -> Mapping[str, Array]:
        """The static variables that a batch has once.

        With a ``sample_transform`` there are none, because each sample gets a copy that the function can crop or flip
        with it.
        """
        return self.statics if self.sample_transform is None else {}

    def is_static(self, key: object, values: Any) -> bool:
        """Whether an entry of a finished batch has no batch axis."""
        return isinstance(key, str) and key in self.statics_of_batch and values.shape == self.statics[key].shape

    @property
    def has_functions_by_loader(self) -> bool:
        return any(loader.has("transform") or loader.has("augment") for loader in self.loaders)

    @property
    def is_random(self) -> bool:
        """Whether a function of the user's takes a random generator."""
        is_given = self.sample_transform is not None or self.augment is not None
        return is_given or any(loader.has("augment") for loader in self.loaders)

    @property
    def is_transformed(self) -> bool:
        """Whether any function of the user's runs on the samples or the batches."""
        return self.is_random or self.transform is not None or self.has_functions_by_loader

    @property
    def decodes(self) -> bool:
        """Whether images or sounds have to be decoded."""
        return any(form.content not in (None, "bytes") for form in self.forms)

    @property
    def varies(self) -> bool:
        """Whether batches may differ in more than their number of rows."""
        return any(None in form.shape and form.content != "bytes" for form in self.forms)

    def with_only(self, fields: tuple[Field, ...]) -> BatchSpec:
        names = {field.name for field in fields}
        return replace(self, fields=fields, forms=tuple(form for form in self.forms if form.name in names))
