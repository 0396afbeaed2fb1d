"""Whether a label table names the files or their samples, and by what."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.ingestion.labels.compound_keys import compound_key
from zarrloader.ingestion.labels.matching import without_any_extension
from zarrloader.ingestion.labels.samples import SampleLookup
from zarrloader.ingestion.labels.table import KeyedTable, LabelTable


def key_by_file(table: LabelTable, samples: SampleLookup) -> KeyedTable | None:
    """The table as it names the files, if it does at all."""
    keyed = table.keyed_by(samples.files)
    if keyed and (keyed.names_each_once or _is_surely_a_part(keyed)):
        return keyed
    compound = compound_key(table, samples.file_components, "file") if len(samples.names) > 1 else None
    return replace(compound, fields=()) if compound and _is_likelier(compound, keyed) else keyed


def find_key(table: LabelTable, samples: SampleLookup, by_file: KeyedTable | None) -> KeyedTable | None:
    """``by_file`` is from ``key_by_file``."""
    if by_file and not by_file.repeats and by_file.names_each_once:
        return (_may_be_chance(by_file) and _surer_key(table, samples)) or by_file
    return by_file if by_file and _is_surely_a_part(by_file) else _choose_key(table, samples, by_file)


def _is_surely_a_part(by_file: KeyedTable) -> bool:
    """Whether most lines name one file each, and not by a number, which any column could hold."""
    named = by_file.named
    are_distinct = not by_file.is_vague and by_file.matched == len(named)
    return are_distinct and 2 * len(named) > len(by_file.grid.lines) and not by_file.by_numbers


def _is_likelier(compound: KeyedTable, single: KeyedTable | None) -> bool:
    """Than a column that does not name each item once. If neither does, the error is about the likelier one."""
    if single is None or single.is_vague or set(single.key_columns) < set(compound.key_columns):
        return True
    # A table that only lacks some lines must not be joined by a column that happens to be called like a field.
    return compound.names_each_once and (len(compound.key_columns) > 1 or single.repeats)


def _may_be_chance(by_file: KeyedTable) -> bool:
    """A label such as "a" or 1 names the file a.npz or 1.npz, but then most lines name none."""
    cells = [cell for line in by_file.grid.lines for cell in by_file.key(line)]
    return len(by_file.grid.lines) > 2 * by_file.matched and all(cell == without_any_extension(cell) for cell in cells)


def _surer_key(table: LabelTable, samples: SampleLookup) -> KeyedTable | None:
    """A key that accounts for more lines than there are files, and is not just a column of row numbers."""
    if len(samples.describe().file_of_row) <= len(samples.names):
        return None
    keyed = _choose_key(table, samples, None)
    if keyed is None or keyed.matched <= len(samples.names):
        return None
    is_called_so = {name.casefold() for name in keyed.fields} <= table.titles()
    return keyed if is_called_so or (keyed.names_each_once and not keyed.by_numbers) else None


def _choose_key(table: LabelTable, samples: SampleLookup, keyed: KeyedTable | None) -> KeyedTable | None:
    share_of_files = keyed.matched / len(samples.names) if keyed and not keyed.repeats else 0
    if share_of_files < 1:
        keyed = key_by_identifier(table, samples, share_of_files) or keyed
    if keyed and keyed.names_each_once:
        return keyed
    compound = compound_key(table, samples.sample_components, "sample")
    return compound if compound and _is_likelier(compound, keyed) else keyed


def key_by_identifier(table: LabelTable, samples: SampleLookup, share_to_beat: float = 0) -> KeyedTable | None:
    """Any column of small numbers names some samples, so a column that is called like its field comes first."""
    titles = table.titles()
    for name, matcher in sorted(samples.identifiers.items(), key=lambda item: item[0].casefold() not in titles):
        keyed = (name.casefold() in titles and table.keyed_by(matcher, name)) or table.keyed_by(matcher)
        if keyed and keyed.matched / len(matcher.items) > share_to_beat:
            return replace(keyed, fields=(name,))
    return None
