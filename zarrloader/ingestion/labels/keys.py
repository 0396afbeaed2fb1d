"""Whether a label table names the files or their samples, and by what."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.compound import compound_key, facet_names
from zarrloader.ingestion.labels.facets import field_facet, path_facets
from zarrloader.ingestion.labels.join import JoinedLabels, join_labels
from zarrloader.ingestion.labels.matching import FileMatcher, IdentifierMatcher, without_any_extension
from zarrloader.ingestion.labels.table import KeyedTable, Table


class KeyField(NamedTuple):
    """A field of text or whole numbers, with one value for each sample."""

    name: str
    read: Callable[[], list[str | None]]
    #: Whether the format says that these are the samples' names.
    declared: bool = False


@dataclass(frozen=True)
class Samples:
    #: For each sample, the number of its file.
    file_of_row: Array
    #: The likeliest identifier first.
    fields: Sequence[KeyField]


class Key(NamedTuple):
    table: KeyedTable
    #: By what it names samples; empty if it names files.
    fields: Sequence[str] = ()


def key_by_file(table: Table, files: FileMatcher) -> KeyedTable | None:
    """The table as it names the files, if it does at all."""
    keyed = table.keyed_by(files)
    if keyed and keyed.complete and _names_each_once(keyed):
        return keyed
    compound = compound_key(table, path_facets([str(name) for name in files.items]), files.noun)
    if compound and len(files.items) > 1 and _is_likelier(compound, keyed):
        return compound
    return keyed


def _is_likelier(compound: KeyedTable, single: KeyedTable | None) -> bool:
    """Than a column that does not name each item once. If neither does, the error is about the likelier one."""
    if single is None or _is_vague(single) or set(single.key_columns) < set(compound.key_columns):
        return True
    # A table that only lacks some lines must not be joined by a column that happens to be called like a field.
    several = len(compound.key_columns) > 1
    return _names_each_once(compound) and (several or single.repeats)


def _names_each_once(keyed: KeyedTable) -> bool:
    named = [items for line in keyed.grid.lines if (items := keyed.matcher.match(*keyed.key(line)))]
    if len(named) != len(keyed.matcher.items) or any(len(set(items)) > 1 for items in named):
        return False
    return len({items[0] for items in named}) == len(named)


def _is_vague(keyed: KeyedTable) -> bool:
    """Whether a line names several items."""
    return any(len(set(keyed.matcher.match(*keyed.key(line)))) > 1 for line in keyed.grid.lines)


def join_by_name(
    table: Table,
    files: FileMatcher,
    by_file: KeyedTable | None,
    describe: Callable[[], Samples],
    has_tags: bool,
    stored: Collection[str],
) -> JoinedLabels:
    """``by_file`` is from ``key_by_file``. ``describe`` is called only if that may not do."""
    key = find_key(table, files, by_file, describe)
    return join_labels(key.table, " and ".join(key.fields) or None, has_tags, stored)


def find_key(table: Table, files: FileMatcher, by_file: KeyedTable | None, describe: Callable[[], Samples]) -> Key:
    if by_file and not by_file.repeats and _names_each_once(by_file):
        key = Key(by_file)
        if _may_be_chance(by_file):
            key = _surer_key(table, files, describe()) or key
    elif found := _choose_key(table, files, by_file, describe()):
        key = found
    else:
        raise SourceError(
            f"No column of {table.origin} names the files (such as {files.items[0]}) or their samples' identifiers. "
            "Tables are joined by name, never by row order: add such a column, beside at least one of labels."
        )
    return key


def _may_be_chance(by_file: KeyedTable) -> bool:
    """A label such as "a" or 1 names the file a.npz or 1.npz, but then most lines name none."""
    cells = [cell for line in by_file.grid.lines for cell in by_file.key(line)]
    return len(by_file.grid.lines) > 2 * by_file.matched and all(cell == without_any_extension(cell) for cell in cells)


def _surer_key(table: Table, files: FileMatcher, samples: Samples) -> Key | None:
    """A key that accounts for more lines than there are files, and is not just a column of row numbers."""
    if len(samples.file_of_row) <= len(files.items):
        return None
    key = _choose_key(table, files, None, samples)
    if key is None or key.table.matched <= len(files.items):
        return None
    if {name.casefold() for name in key.fields} <= table.titles():
        return key
    only_numbers = all(str(item).isdigit() for item in key.table.matcher.items)
    return key if _names_each_once(key.table) and not only_numbers else None


def _choose_key(table: Table, files: FileMatcher, by_file: KeyedTable | None, samples: Samples) -> Key | None:
    key = Key(by_file) if by_file else None
    share_of_files = by_file.matched / len(files.items) if by_file and not by_file.repeats else 0
    if share_of_files < 1:
        key = _key_by_identifier(table, samples, share_of_files) or key
    if key and _names_each_once(key.table):
        return key
    facets = [field_facet(each.name, each.read()) for each in samples.fields]
    facets += [facet.for_rows(samples.file_of_row) for facet in path_facets([str(name) for name in files.items])]
    compound = compound_key(table, facets, "sample")
    if compound and _is_likelier(compound, key.table if key else None):
        return Key(compound, facet_names(compound))
    return key


def _key_by_identifier(table: Table, samples: Samples, share_to_beat: float) -> Key | None:
    for field in samples.fields:
        identifiers = field.read()
        if not field.declared and len(set(identifiers)) < len(identifiers):
            continue
        keyed = table.keyed_by(IdentifierMatcher(identifiers))
        if keyed and keyed.matched / len(identifiers) > share_to_beat:
            return Key(keyed, [field.name])
    return None
