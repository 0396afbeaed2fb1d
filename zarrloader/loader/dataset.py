"""A split's samples by number, for code that brings a sampler of its own."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zarrloader.errors import RowError, UsageError
from zarrloader.loader import options
from zarrloader.loader.erased import require_none_erased
from zarrloader.loader.gathering import Gatherer, read_part
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.samples import Sample, separated
from zarrloader.loader.subset import Selection
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.split_view import SplitView, default_split
from zarrloader.text import plural, suggest

_OPTIONS = (
    *("fields", "return_rows", "where", "limit", "features", "dtype"),
    *("sequence", "stride", "series", "gaps", "max_length", "image_size"),
)


def dataset_request(split: str | None, given: Mapping[str, Any]) -> LoaderRequest:
    for name in given.keys() - _OPTIONS:
        raise UsageError(f"A dataset has no option {name!r}. {suggest(name, _OPTIONS)}")
    return LoaderRequest(split=split, batch_size=1, **given)


class Dataset:
    """A split's samples in store order, with ``len`` and ``[i]``. Get one from ``Repository.dataset``."""

    def __init__(self, manifest: CommittedManifest, request: LoaderRequest) -> None:
        whole = SplitView(manifest, default_split(manifest) if request.split is None else request.split)
        self._title = f"{whole.name} in {whole.manifest.title}"
        self._split = Selection.of(request).within(whole)
        require_none_erased(self._split)
        self._spec = options.batch_spec(request, whole.store)
        self._gatherer = Gatherer(self._spec)
        self._rows = self._split.members.rows()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Several samples, whose chunks are read together. PyTorch's ``DataLoader`` calls it."""
        numbers = list(map(self._checked, indices))
        if not numbers:
            return []
        gathered = self._gatherer.join([read_part(self._split, self._spec, self._rows[np.array(numbers)])])
        return separated(self._spec, gathered)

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
        return f"Dataset of {self._title}: {plural(len(self), 'sample')}"
