"""What a loader is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from zarrloader.loader.collation import Batch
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
