"""Where every ``--field`` names files, no other file is opened, so none can be in the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.patterns import Pattern, files_part, match_below
from zarrloader.sources.file import Source


class Picked(NamedTuple):
    sources: list[Source]
    #: Those that are passed over: data files, and files of unknown type.
    unmatched: list[Source]
    unknown: list[Source]


def pick_by_patterns(
    data_files: list[Source], unknown: list[Source], fields: Mapping[str, str], root: str, anchors: Sequence[str]
) -> Picked:
    starts = frozenset(anchors)

    def matching(pattern: Pattern, sources: list[Source]) -> set[str]:
        return {source.url for source in sources if match_below(pattern, relative(source.url, root), starts)}

    named: set[str] = set()
    all_name_files = bool(fields)
    for where in fields.values():
        found: set[str] = set()
        if pattern := files_part(where):
            # A file of unknown type is read only if its extension is spelt out.
            spelt_out = pattern.text[-1:].isalnum()
            found = matching(pattern, [*data_files, *unknown] if spelt_out else data_files)
        named |= found
        all_name_files = all_name_files and bool(found)

    unmatched = [source for source in data_files if source.url not in named] if all_name_files else []
    taken = [source for source in data_files if source.url in named or not all_name_files]
    taken += [source for source in unknown if source.url in named]
    return Picked(taken, unmatched, [source for source in unknown if source.url not in named])
