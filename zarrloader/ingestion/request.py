"""The ``IngestRequest``: all the arguments of an ingest, checked once.

``make_request`` builds it for ``ingest`` and ``inspect``. Errors and notices use it to print commands that can be
pasted.
"""

from __future__ import annotations

import glob
import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zarrloader.errors import UsageError
from zarrloader.ingestion.recipe import AxisOption, MissingOption, Recipe, parse_recipe
from zarrloader.storage import Location
from zarrloader.storage.locations import checked, public
from zarrloader.store.transaction import Mode
from zarrloader.text import one_of, parse_size, whole_number
from zarrloader.writing.specs import WriteSettings

#: A printed command replaces more sources than this by a glob, if one matches exactly those.
_FEW_SOURCES = 8
_MODE_FLAGS = {Mode.CREATE: [], Mode.APPEND: ["--append"], Mode.OVERWRITE: ["--overwrite"]}


@dataclass(frozen=True)
class IngestRequest:
    #: The files, folders and globs as they were given. It is empty when stored rows are compared with their files.
    sources: tuple[str, ...]
    to: str
    recipe: Recipe = field(default_factory=Recipe)
    settings: WriteSettings = field(default_factory=WriteSettings)
    mode: Mode = Mode.CREATE
    #: Whether to append even copies of stored files, and to overwrite even what no ingest could make again.
    force: bool = False
    skip_damaged: bool = False
    scheduler: Any = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def with_recipe(self, **changes: Any) -> IngestRequest:
        return replace(self, recipe=replace(self.recipe, **changes))

    def command(self, *more: str) -> str:
        """Return this ingest as a shell command, followed by ``more``.

        Storage options are left out, as they may be secret.
        """
        sources = map(public, _shortened(self.sources))
        words = ["zarrloader", "ingest", *sources, "--to", public(self.to), *self.recipe.arguments()]
        defaults = WriteSettings()
        for option in ("codec", "layout", "seed", "memory"):
            if (value := getattr(self.settings, option)) != getattr(defaults, option):
                words += [f"--{option}", str(value)]
        if self.settings.shuffle:
            words.append("--shuffle")
        if self.skip_damaged:
            words += ["--on-error", "skip"]
        return shlex.join([*words, *_MODE_FLAGS[self.mode], *(["--force"] if self.force else []), *more])

    def options(self) -> dict[str, Any]:
        """Return the options that decide what is stored, as JSON data. A repeated call has the same ones."""
        return json.loads(json.dumps({"recipe": self.recipe.to_record(), **self.settings.options()}))

    def command_to_redo(self) -> str:
        """Return the command for a notice. The user reads that after the repository is made, so it has --overwrite."""
        return (self if self.mode is Mode.APPEND else replace(self, mode=Mode.OVERWRITE)).command()


def _shortened(sources: tuple[str, ...]) -> tuple[str, ...]:
    """Replace many files by one glob if possible, since a shell has often expanded a glob into thousands of them."""
    if len(sources) <= _FEW_SOURCES or "://" in sources[0]:
        return sources
    paths = [source.split("/") for source in sources]
    levels = [level[0] if len(set(level)) == 1 else "*" for level in zip(*paths)]
    pattern = "/".join(levels) + os.path.splitext(sources[0])[1]
    return (pattern,) if set(glob.glob(pattern)) == set(sources) else sources


def make_request(
    sources: Location | Iterable[Location],
    to: Location,
    *,
    fields: Mapping[str, str | int | Sequence[str]] | None = None,
    sample_axis: AxisOption = "auto",
    dtype: Mapping[str, Any] | None = None,
    path_fields: str | Iterable[str] | None = None,
    labels: Location | Iterable[Location] | None = None,
    encoding: str | None = None,
    header: int | str | None = None,
    footer: int | None = None,
    missing: MissingOption = None,
    decimal: str | None = None,
    decode: bool | None = None,
    features: str | None = None,
    raw: str | None = None,
    ignore: Location | Iterable[Location] | None = None,
    codec: str = "auto",
    layout: str = "auto",
    shuffle: bool = False,
    seed: int = 0,
    append: bool = False,
    overwrite: bool = False,
    force: bool = False,
    on_error: str = "stop",
    memory: int | str = "2GB",
    workers: int | None = None,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> IngestRequest:
    """Check the arguments of ``zarrloader.ingest``, which documents them, and make a request of them."""
    places = _places(sources)
    if not places:
        raise UsageError("No source was given. Name a file, a folder or a glob.")
    recipe = parse_recipe(
        fields=fields,
        sample_axis=sample_axis,
        dtype=dtype,
        path_fields=path_fields,
        labels=labels,
        encoding=encoding,
        header=header,
        footer=footer,
        missing=missing,
        decimal=decimal,
        decode=decode,
        features=features,
        raw=raw,
        ignore=ignore,
    )
    one_of(on_error, "--on-error", ("stop", "skip"))
    settings = make_settings(codec, layout, shuffle, seed, memory, workers)
    return IngestRequest(
        sources=tuple(str(checked(place)) for place in places),
        to=checked(to),
        recipe=recipe,
        settings=settings,
        mode=mode_of(append, overwrite),
        force=bool(force),
        skip_damaged=on_error == "skip",
        scheduler=scheduler,
        storage_options=storage_options,
    )


def make_settings(
    codec: str, layout: str, shuffle: bool, seed: int, memory: int | str, workers: int | None
) -> WriteSettings:
    one_of(codec, "--codec", ("auto", "none", "lz4", "zstd"))
    one_of(layout, "--layout", ("auto", "dense", "sparse"))
    return WriteSettings(
        codec=codec,
        layout=layout,
        shuffle=bool(shuffle),
        seed=whole_number(seed, "--seed"),
        memory=parse_size(memory, "--memory"),
        workers=None if workers is None else whole_number(workers, "--workers", 1),
    )


def _places(sources: Any) -> list[Location]:
    """Return the sources as a list of locations. Raise ``UsageError`` if data was given in place of paths."""
    if isinstance(sources, str | os.PathLike):
        return [sources]
    refusal = UsageError(
        f"ingest reads files, and was given data ({type(sources).__name__}). "
        'Write that with zarrloader.write, as in zl.write({"x": array}, "data.zarr"). '
        "For a repository, give its path."
    )
    # A dict or a data frame would pass for a list of its keys.
    entries = sources.values() if isinstance(sources, Mapping) else ()
    has_arrays = any(hasattr(entry, "shape") or isinstance(entry, list) for entry in entries)
    if has_arrays or len(getattr(sources, "shape", ())) > 1 or not isinstance(sources, Iterable):
        raise refusal
    places: list[Location] = []
    for place in sources:  # checked one by one, so that a generator of batches is not used up
        if not isinstance(place, str | os.PathLike):
            raise refusal
        places.append(place)
    return places


def mode_of(append: bool, overwrite: bool) -> Mode:
    if append and overwrite:
        raise UsageError("--append keeps the old rows and --overwrite discards them. Choose one.")
    if append:
        return Mode.APPEND
    return Mode.OVERWRITE if overwrite else Mode.CREATE
