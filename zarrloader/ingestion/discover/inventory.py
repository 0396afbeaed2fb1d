"""The ``Inventory``: the sources of an ingest with what their headers say. The guess and the plan work from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zarrloader.errors import DamagedSource
from zarrloader.sources.attributes import Attributes
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents


class SourceFile(NamedTuple):
    """A source, and the variables or the table that its header describes."""

    source: Source
    contents: Contents


@dataclass(frozen=True)
class Inventory:
    #: The folder that the sources' names are relative to.
    root: str
    files: tuple[SourceFile, ...]
    #: For each source that is left out, by URL, what is wrong with it.
    damaged: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    #: The folders at which patterns start, as prefixes of the sources' names.
    anchors: tuple[str, ...] = ("",)
    #: The URLs of sources that the store holds already. They are here only to be paired with new files.
    already_stored: frozenset[str] = frozenset()
    #: The attributes of the files that have any: by URL, and then by path within the file.
    attributes: Mapping[str, Mapping[str, Attributes]] = field(default_factory=dict)
    #: The files that give static variables and no rows. They are not among ``files``.
    static_files: tuple[SourceFile, ...] = ()
    #: The URLs of such files that the store has already.
    stored_static_files: frozenset[str] = frozenset()

    @property
    def of_tables(self) -> bool:
        return all(file.contents.table for file in self.files)

    @property
    def is_fully_surveyed(self) -> bool:
        """Whether no table has taken its types from its first rows alone."""
        return all(file.contents.table.is_fully_surveyed for file in self.files if file.contents.table)

    def without(self, error: DamagedSource) -> Inventory:
        """Leave out a source that turned out to be damaged after its header was read."""
        return self.without_all({error.url: error.cause})

    def without_all(self, causes: Mapping[str, str]) -> Inventory:
        """Leave out several sources. ``causes`` says what is wrong with each, by URL."""
        files = tuple(file for file in self.files if file.source.url not in causes)
        static_files = tuple(file for file in self.static_files if file.source.url not in causes)
        return replace(self, files=files, static_files=static_files, damaged={**self.damaged, **causes})
