"""The sources of an ingest, with what their headers say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zarrloader.errors import DamagedSource
from zarrloader.sources.attributes import Attributes
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents


class SourceFile(NamedTuple):
    source: Source
    contents: Contents


@dataclass(frozen=True)
class Inventory:
    root: str
    files: tuple[SourceFile, ...]
    #: The cause for each source that is left out, by URL.
    damaged: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    #: As in the ``Listing``.
    anchors: tuple[str, ...] = ("",)
    held: frozenset[str] = frozenset()
    #: By URL, and then as in ``Contents``, for the files that have any.
    attributes: Mapping[str, Mapping[str, Attributes]] = field(default_factory=dict)
    #: Not among ``files``: those that give static variables, and the URLs of such files that the store has already.
    static_files: tuple[SourceFile, ...] = ()
    stored_static_files: frozenset[str] = frozenset()

    @property
    def of_tables(self) -> bool:
        return all(file.contents.table for file in self.files)

    @property
    def is_fully_surveyed(self) -> bool:
        """Whether no table has taken its types from its first rows alone."""
        return all(file.contents.table.is_fully_surveyed for file in self.files if file.contents.table)

    def without(self, error: DamagedSource) -> Inventory:
        """Leave out a source whose damage its header did not show."""
        return self.without_all({error.url: error.cause})

    def without_all(self, causes: Mapping[str, str]) -> Inventory:
        """Leave out sources, by URL."""
        files = tuple(file for file in self.files if file.source.url not in causes)
        static_files = tuple(file for file in self.static_files if file.source.url not in causes)
        return replace(self, files=files, static_files=static_files, damaged={**self.damaged, **causes})
