"""The options of an ingest, checked once."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from zarrloader.errors import UsageError
from zarrloader.sources.values import unusable
from zarrloader.storage import Location, open_storage
from zarrloader.text import one_of, parse_size, whole_number

#: The key in ``Options.axes`` that stands for the first field.
FIRST = ""
Axis = int | None  # None: the whole array is one sample
AxisOption = int | str | None | Mapping[str, int | str | None]
Pick = tuple[Any, ...]


@dataclass(frozen=True)
class Options:
    sources: tuple[str, ...]
    to: str = "REPO"
    fields: dict[str, str] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    path_fields: tuple[str, ...] | None = None
    labels: str | None = None
    codec: str = "auto"
    layout: str = "auto"
    shuffle: bool = False
    seed: int = 0
    append: bool = False
    overwrite: bool = False
    on_error: str = "stop"
    memory: int = 2 << 30
    workers: int | None = None
    scheduler: Any = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    chunk_bytes: int = 256 << 10
    shard_bytes: int = 128 << 20

    def command(self, *more: str) -> str:
        """This ingest as a command line, with further arguments."""
        shown = [open_storage(place).url if "://" in place else place for place in (*self.sources, self.to)]
        words = [*shown[:-1][:3], *["..."] * (len(shown) > 4), "--to", shown[-1]]
        for flag, pairs in (("--field", self.fields), ("--dtype", self.dtypes)):
            words += [word for name, value in pairs.items() for word in (flag, f"{name}={value}")]
        for name, axis in self.axes.items():
            words += ["--sample-axis", f"{name}={str(axis).lower()}".lstrip("=")]
        words += ["--path-fields", "/".join(self.path_fields) or "none"] if self.path_fields is not None else []
        words += ["--labels", self.labels] if self.labels else []
        words += [f"--{flag}" for flag in ("shuffle", "append", "overwrite") if getattr(self, flag)]
        return shlex.join(["zarrloader", "ingest", *words, *more])


def make_options(
    sources: Location | Iterable[Location],
    to: Location,
    *,
    fields: Mapping[str, str | int] | None,
    sample_axis: AxisOption,
    dtype: Mapping[str, Any] | None,
    path_fields: str | Iterable[str] | None,
    labels: Location | None,
    memory: int | str,
    **rest: Any,
) -> Options:
    places = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not places:
        raise UsageError("No source was given. Name a file, a folder or a glob.")
    for option, value in (("fields", fields), ("dtype", dtype)):
        if not isinstance(value, Mapping | None):
            raise UsageError(f'{option} maps field names to values, as in {option}={{"x": ...}}.')
    axes = sample_axis if isinstance(sample_axis, Mapping) else {FIRST: sample_axis}
    levels = re.split("[/,]", path_fields) if isinstance(path_fields, str) else path_fields
    options = Options(
        tuple(str(os.fspath(place)) for place in places),
        os.fspath(to),
        {name: str(variable) for name, variable in (fields or {}).items()},
        {name: _axis(axis) for name, axis in axes.items() if axis != "auto"},
        {name: _dtype(name, value) for name, value in (dtype or {}).items()},
        None if levels is None else tuple(level for level in levels if level not in ("", "none")),
        None if labels is None else os.fspath(labels),
        memory=parse_size(memory, "--memory"),
        **rest,
    )
    one_of(options.codec, "--codec", ("auto", "none", "lz4", "zstd"))
    one_of(options.layout, "--layout", ("auto", "dense", "sparse"))
    one_of(options.on_error, "--on-error", ("stop", "skip"))
    whole_number(options.seed, "--seed")
    if options.workers is not None:
        whole_number(options.workers, "--workers", 1)
    if options.append and options.overwrite:
        raise UsageError("--append keeps the old rows and --overwrite discards them. Choose one.")
    return options


def _axis(axis: int | str | None) -> Axis:
    if not re.fullmatch(r"none|-?\d{1,2}", text := str(axis).lower()):
        raise UsageError(f"--sample-axis cannot be {axis!r}. Give a number, or none for one sample a file.")
    return None if text == "none" else int(text)


def _dtype(name: str, value: Any) -> str:
    if isinstance(value, str) and value in ("category", "text"):
        return value
    try:
        if (dtype := np.dtype(value)).kind in "biufc" and not unusable(dtype):
            return dtype.name
    except (TypeError, ValueError, SyntaxError):
        pass
    raise UsageError(f"--dtype {name}={value}: use a number type such as float32 or int64, or category or text.")


class Expression(NamedTuple):
    """A variable's name, and the NumPy index that follows it."""

    variable: str
    pick: Pick = ()


def parse_expression(text: str) -> Expression:
    match = re.fullmatch(r"([^\[]+)\[(.*)\]", text.strip())
    if not match:
        return Expression(text.strip())
    pick: list[Any] = []
    try:
        for item in (part.strip() for part in re.split(r",(?![^\[]*\])", match[2])):
            if item == "...":
                pick.append(...)
            elif item.startswith("[") and item.endswith("]"):
                pick.append([int(number) for number in item[1:-1].split(",")])
            elif ":" in item:
                pick.append(slice(*(int(bound) if bound.strip() else None for bound in item.split(":"))))
                pick[-1].indices(0)
            else:
                pick.append(int(item))
    except (ValueError, TypeError):
        raise UsageError(
            f"Cannot read the index in {text!r}. Write it like X[:, :80], X[:, 80] or X[:, [1, 5]]."
        ) from None
    return Expression(match[1].strip(), tuple(pick))
