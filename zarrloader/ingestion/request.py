"""An ingest as it was asked for, checked once."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zarrloader.errors import UsageError
from zarrloader.ingestion.recipe import AxisOption, Recipe, parse_recipe
from zarrloader.storage import Location, open_storage
from zarrloader.store.transaction import Mode
from zarrloader.text import one_of, parse_size, whole_number
from zarrloader.writing.specs import WriteSettings

_MOST_SOURCES_SHOWN = 3
_MODE_FLAGS = {Mode.CREATE: [], Mode.APPEND: ["--append"], Mode.OVERWRITE: ["--overwrite"]}


@dataclass(frozen=True)
class IngestRequest:
    sources: tuple[str, ...]
    to: str
    recipe: Recipe = field(default_factory=Recipe)
    settings: WriteSettings = field(default_factory=WriteSettings)
    mode: Mode = Mode.CREATE
    skip_damaged: bool = False
    scheduler: Any = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def command(self, *more: str) -> str:
        """This ingest as a command line, with further arguments."""
        words = ["zarrloader", "ingest", *map(_without_credentials, self.sources[:_MOST_SOURCES_SHOWN])]
        if len(self.sources) > _MOST_SOURCES_SHOWN:
            words.append("...")
        words += ["--to", _without_credentials(self.to), *self.recipe.arguments()]
        if self.settings.shuffle:
            words.append("--shuffle")
        return shlex.join([*words, *_MODE_FLAGS[self.mode], *more])


def _without_credentials(place: str) -> str:
    return open_storage(place).url if "://" in place else place


def make_request(
    sources: Location | Iterable[Location],
    to: Location,
    *,
    fields: Mapping[str, str | int] | None = None,
    sample_axis: AxisOption = "auto",
    dtype: Mapping[str, Any] | None = None,
    path_fields: str | Iterable[str] | None = None,
    labels: Location | None = None,
    codec: str = "auto",
    layout: str = "auto",
    shuffle: bool = False,
    seed: int = 0,
    append: bool = False,
    overwrite: bool = False,
    on_error: str = "stop",
    memory: int | str = "2GB",
    workers: int | None = None,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> IngestRequest:
    """From the arguments of ``zarrloader.ingest``."""
    places = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not places:
        raise UsageError("No source was given. Name a file, a folder or a glob.")
    recipe = parse_recipe(fields, sample_axis, dtype, path_fields, labels)
    one_of(codec, "--codec", ("auto", "none", "lz4", "zstd"))
    one_of(layout, "--layout", ("auto", "dense", "sparse"))
    one_of(on_error, "--on-error", ("stop", "skip"))
    settings = WriteSettings(
        codec=codec,
        layout=layout,
        shuffle=bool(shuffle),
        seed=whole_number(seed, "--seed"),
        memory=parse_size(memory, "--memory"),
        workers=None if workers is None else whole_number(workers, "--workers", 1),
    )
    return IngestRequest(
        sources=tuple(str(os.fspath(place)) for place in places),
        to=os.fspath(to),
        recipe=recipe,
        settings=settings,
        mode=_mode(append, overwrite),
        skip_damaged=on_error == "skip",
        scheduler=scheduler,
        storage_options=storage_options,
    )


def _mode(append: bool, overwrite: bool) -> Mode:
    if append and overwrite:
        raise UsageError("--append keeps the old rows and --overwrite discards them. Choose one.")
    if append:
        return Mode.APPEND
    return Mode.OVERWRITE if overwrite else Mode.CREATE
