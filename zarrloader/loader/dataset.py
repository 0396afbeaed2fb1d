"""The map-style ``Dataset``, which gives samples by index to code that brings its own sampler."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from zarrloader.batches.key_fields import record_key_fields
from zarrloader.batches.one_by_one import Sample, split_into_samples
from zarrloader.batches.source import SampleGatherer
from zarrloader.errors import RowError, UsageError
from zarrloader.loader.chain import with_key_fields
from zarrloader.loader.options import LoaderRequest, batch_spec, open_source
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.samples.base import SampleOptions
from zarrloader.text import plural, suggest

_OPTIONS = (
    *("return_rows", "features", "dtype", "categories", "max_length", "image_size"),
    *(option.name for option in fields(SampleOptions) if option.name != "shuffle"),
)


class Dataset:
    """A split's samples in store order, with ``len`` and ``[i]``. Get one from ``Repository.dataset``."""

    def __init__(self, manifest: CommittedManifest, split: str | None, options: Mapping[str, Any]) -> None:
        for name in options.keys() - _OPTIONS:
            raise UsageError(f"A dataset has no option {name!r}. {suggest(name, _OPTIONS)}")
        request = LoaderRequest(split=split, shuffle=False, **options)
        self._source = source = open_source(manifest, request)
        source.samples.require_none_erased()
        manifest.require_unseen_by_resumed_run(source.samples.name)
        self._spec = with_key_fields(batch_spec(request, {"": source}, ()), [source])
        self._gather = SampleGatherer(source, source.names, stays_sparse=False)
        self._ids = source.samples.ids_of(source.samples.numbers.rows())

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Several samples, whose chunks are read together. PyTorch's ``DataLoader`` calls it."""
        numbers = list(map(self._checked, indices))
        if not numbers:
            return []
        read = self._source.read(self._ids[np.array(numbers)], self._source.names)
        samples = split_into_samples(self._spec, self._gather(read))
        for sample in samples:
            record_key_fields(sample, self._spec.key_fields)
        return samples

    def _checked(self, index: Any) -> int:
        try:
            number = operator.index(index)
        except TypeError:
            raise UsageError(
                f"A dataset takes one sample's number, not {index!r}. For many rows, use repo.read."
            ) from None
        if not -len(self) <= number < len(self):
            raise RowError(f"Sample {number} is out of range: the dataset has the samples 0 to {len(self) - 1}.")
        return number

    def __repr__(self) -> str:
        samples = self._source.samples
        return f"Dataset of {samples.name} in {samples.manifest.title}: {plural(len(self), 'sample')}"
