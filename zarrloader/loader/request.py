"""What a loader is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zarrloader.loader.batch_spec import Batch, RandomTransform
from zarrloader.loader.shaping import RaggedAs
from zarrloader.sampling.steps import Last


@dataclass(frozen=True, kw_only=True)
class LoaderRequest:
    """The arguments of ``Repository.loader``, unchecked. The defaults are for ``bench``, which names only some."""

    split: str | None
    batch_size: int
    fields: str | Iterable[str] | None = None
    shuffle: bool | None = None
    seed: int | None = None
    last: Last = "keep"
    return_rows: bool = False
    sparse: bool = False
    balance: str | None = None
    transform: Callable[[Batch], Batch] | None = None
    rank: int | None = None
    world_size: int | None = None
    threads: int | None = None
    memory: int | str | None = None
    io: str = "auto"
    ragged: RaggedAs = "pad"
    max_length: int | None = None
    pad_multiple: int = 1
    group_by_length: bool = False
    max_tokens: int | None = None
    image_size: Sequence[int] | None = None
    sample_transform: RandomTransform | None = None
    augment: RandomTransform | None = None
    processes: int = 0
    where: str | Iterable[str] | None = None
    limit: int | None = None
    features: Mapping[str, Any] | None = None
    dtype: Mapping[str, Any] | None = None
    weights: Any = None
    sequence: int | None = None
    stride: int = 1
    series: Any = None
    gaps: bool = False
