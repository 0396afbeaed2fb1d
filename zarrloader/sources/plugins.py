"""Loads the formats that other packages add through an entry point, and checks everything that their code returns."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ZarrloaderError, ZarrloaderWarning
from zarrloader.sources.dense import Stored
from zarrloader.sources.file import MOST_QUOTED, OpenSource
from zarrloader.sources.protocol import Access, Contents, Data, Format, RowReader, Variable

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ENTRY_POINT_GROUP = "zarrloader.formats"


@dataclass(frozen=True)
class Plugin:
    """A format from another package. If it fails, the error names the plugin, and other files are not affected."""

    format: Format
    #: The entry point and its package, as messages show them.
    title: str

    def recognises(self, head: bytes) -> bool:
        try:
            return bool(self.format.recognises(head))
        except Exception as error:
            _warn_of(self.title, "failed while it looked at a file, and is passed over for that file", error)
            return False

    def read_header(self, file: OpenSource) -> Contents:
        try:
            contents = _checked(self.format.read_header(file))
        except ZarrloaderError:
            raise
        except Exception as error:
            # Either the file or the plugin may be at fault, so the message names both.
            raise file.damaged(f"the format plugin {self.title} failed on it ({_quoted(error)})") from error
        return replace(contents, variables=[self._guarded(variable) for variable in contents.variables])

    def _guarded(self, variable: Variable) -> Variable:
        if type(variable.data) is Stored:
            return variable
        return replace(variable, data=_GuardedData(variable.data, self.title))


class _GuardedData(Data):
    """Wraps a plugin's own subclass of ``Data``.

    It checks what the reader returns, as a wrong result could be stored.
    """

    def __init__(self, inner: Data, title: str) -> None:
        self._inner, self._title = inner, title
        self.shape, self.dtype = inner.shape, inner.dtype

    @property
    def holds_lock(self) -> bool:
        return self._inner.holds_lock

    def stored_fraction(self) -> float:
        return self._inner.stored_fraction()

    def access(self, axis: int, remote: bool) -> Access:
        return self._inner.access(axis, remote)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        with self._reporting_failure(file):
            inner = self._inner.reader(file, axis)
        sample_shape = self.shape[:axis] + self.shape[axis + 1 :]

        def read(start: int, stop: int) -> Array:
            with self._reporting_failure(file):
                values = inner(start, stop)
                if not isinstance(values, np.ndarray):
                    raise TypeError(f"its reader returned {type(values).__name__}, not an array")
                as_declared = (values.shape[1:], values.dtype) == (sample_shape, self.dtype)
                if not (as_declared and 0 < len(values) <= stop - start):
                    raise ValueError(
                        f"its reader returned {values.shape} {values.dtype} when asked for up to {stop - start:,} "
                        f"samples of {sample_shape} {self.dtype}"
                    )
                return values

        return read

    @contextmanager
    def _reporting_failure(self, file: OpenSource) -> Iterator[None]:
        try:
            yield
        except (ZarrloaderError, CancelledError):
            raise
        except Exception as error:
            raise file.damaged(f"the format plugin {self._title} failed on it ({_quoted(error)})") from error


@cache
def installed_plugins() -> tuple[Plugin, ...]:
    """The plugins that can be loaded. They are sorted by name, so that every process asks them in the same order."""
    # Imported here because it is slow, and a worker that meets only built-in formats never needs it.
    from importlib.metadata import entry_points

    plugins = []
    for entry in sorted(entry_points(group=_ENTRY_POINT_GROUP), key=_title):
        try:
            plugins.append(_load(entry))
        except Exception as error:
            _warn_of(_title(entry), "cannot be loaded, so its files are not read", error)
    return tuple(plugins)


def _load(entry: EntryPoint) -> Plugin:
    format = entry.load()
    if not isinstance(format, Format):
        raise TypeError(f"{entry.value} is not a zarrloader.formats.Format")
    return Plugin(format, _title(entry))


def _title(entry: EntryPoint) -> str:
    package = entry.dist.name if entry.dist else entry.module
    return f"{entry.name!r} of the package {package}"


def _checked(contents: object) -> Contents:
    """Check what a plugin's ``read_header`` has returned. A later failure could no longer name the plugin."""
    if not isinstance(contents, Contents):
        raise TypeError(f"read_header returned {type(contents).__name__}, not Contents")
    for variable in contents.variables:
        if not isinstance(variable, Variable) or not isinstance(variable.data, Data):
            raise TypeError("each variable must be a Variable whose data is a Data, such as Stored")
        if not isinstance(variable.data.shape, tuple) or not isinstance(variable.data.dtype, np.dtype):
            raise TypeError(f"the data of {variable.name} needs a tuple as its shape and a numpy.dtype as its dtype")
    return contents


def _quoted(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:MOST_QUOTED]}"


def _warn_of(title: str, problem: str, error: Exception) -> None:
    message = f"The format plugin {title} {problem} ({_quoted(error)}). Upgrade or uninstall that package."
    warnings.warn(message, ZarrloaderWarning, stacklevel=2)
