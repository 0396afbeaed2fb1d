"""Which tables continue one another."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.patterns import SPLIT_NAMES, escape
from zarrloader.ingestion.request import IngestRequest
from zarrloader.tables.table import Table
from zarrloader.text import listing

_MOST_FAMILIES_SHOWN, _MOST_FILES_NAMED = 5, 8


def table_of(file: SourceFile) -> Table:
    assert file.contents.table is not None
    return file.contents.table


def find_families(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    """The widest first. A table may lack some of its family's columns, as a test set lacks the labels."""
    alike: dict[frozenset[str], list[SourceFile]] = {}
    for file in files:
        alike.setdefault(frozenset(table_of(file).columns), []).append(file)
    families: list[tuple[set[str], list[SourceFile]]] = []
    for names in sorted(alike, key=len, reverse=True):
        for known, members in families:
            if _belongs(names, known):
                known |= names
                members += alike[names]
                break
        else:
            families.append((set(names), alike[names]))
    place = {file.source.url: number for number, file in enumerate(files)}
    return [sorted(members, key=lambda file: place[file.source.url]) for _, members in families]


def _belongs(names: frozenset[str], known: set[str]) -> bool:
    shared, together = len(names & known), len(names | known)
    return 2 * shared >= together if names <= known else 2 * shared > together


def require_one_family(families: list[list[SourceFile]], request: IngestRequest) -> None:
    filled = [family for family in families if any(table_of(file).rows for file in family)]
    if len(filled) < 2:
        return
    lines = ["The tables have different columns, so they do not continue one another:"]
    for family in filled[:_MOST_FAMILIES_SHOWN]:
        lines.append(f"  {family[0].source.name}: {listing(table_of(family[0]).columns, 6)}")
    first, second = filled[:2]
    if len(first) <= _MOST_FILES_NAMED:
        only_first = replace(request, sources=tuple(file.source.url for file in first))
        lines += ["To take only the first kind:", f"  {only_first.command()}"]
    label = list(table_of(second[0]).columns)[-1]
    pairing = ["--field", f"x={_pattern(first)}::*", "--field", f"y={_pattern(second)}::{escape(label)}"]
    lines.append(f"If they hold fields of the same rows, pair them, as in {shlex.join(pairing)}.")
    raise SourceError("\n".join([*lines, "A table that names the rows of another goes in --labels."]))


def _pattern(family: list[SourceFile]) -> str:
    name = escape(family[0].source.name)
    if len(family) == 1:
        return name
    with_split = re.sub("[A-Za-z]+", lambda word: "{split}" if word[0].lower() in SPLIT_NAMES else word[0], name)
    return with_split if with_split != name else re.sub("[0-9]+", "{part}", name, count=1)
