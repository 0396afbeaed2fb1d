"""Finds the key of a label table: whether its lines name files or samples, and in which columns.

File names in one column are tried first, then the values of a field of identifiers, and then ``compound_keys``. Small
numbers and class names often match by chance, and most of the code here guards against that.
"""

from __future__ import annotations

from dataclasses import replace

from zarrloader.ingestion.labels.compound_keys import compound_key
from zarrloader.ingestion.labels.matching import without_any_extension
from zarrloader.ingestion.labels.samples import SampleLookup
from zarrloader.ingestion.labels.table import KeyedTable, LabelTable


def key_by_file(table: LabelTable, samples: SampleLookup) -> KeyedTable | None:
    """Return the table with the key that names the files, or None if no columns name any."""
    keyed = table.keyed_by(samples.files)
    if keyed and (keyed.names_each_once or _is_surely_a_part(keyed)):
        return keyed
    compound = compound_key(table, samples.file_components, "file") if len(samples.names) > 1 else None
    return replace(compound, fields=()) if compound and _is_likelier(compound, keyed) else keyed


def find_key(table: LabelTable, samples: SampleLookup, by_file: KeyedTable | None) -> KeyedTable | None:
    """Return the table with its best key, by file or by sample. ``by_file`` is the result of ``key_by_file``."""
    if by_file and not by_file.repeats and by_file.names_each_once:
        return (_may_be_chance(by_file) and _surer_key(table, samples)) or by_file
    return by_file if by_file and _is_surely_a_part(by_file) else _choose_key(table, samples, by_file)


def _is_surely_a_part(by_file: KeyedTable) -> bool:
    """Whether the table surely is about some of the files: most lines name one each, and not by a bare number."""
    named = by_file.named
    are_distinct = not by_file.is_vague and by_file.matched == len(named)
    return are_distinct and 2 * len(named) > len(by_file.grid.lines) and not by_file.by_numbers


def _is_likelier(compound: KeyedTable, single: KeyedTable | None) -> bool:
    """Whether a compound key is likelier than a single column that does not name each item once.

    If neither fits exactly, the likelier one is used, so that the error names the right lines.
    """
    if single is None or single.is_vague or set(single.key_columns) < set(compound.key_columns):
        return True
    # A table that only lacks some lines must not be joined by a column that happens to be called like a field.
    return compound.names_each_once and (len(compound.key_columns) > 1 or single.repeats)


def _may_be_chance(by_file: KeyedTable) -> bool:
    """Whether the files may be named by chance, as the label "a" names a.npz. Most lines then name no file."""
    cells = [cell for line in by_file.grid.lines for cell in by_file.key(line)]
    return len(by_file.grid.lines) > 2 * by_file.matched and all(cell == without_any_extension(cell) for cell in cells)


def _surer_key(table: LabelTable, samples: SampleLookup) -> KeyedTable | None:
    """Find a key of samples that matches more lines than there are files, and that is not just a
    column of row numbers.
    """
    if len(samples.describe().file_of_row) <= len(samples.names):
        return None
    keyed = _choose_key(table, samples, None)
    if keyed is None or keyed.matched <= len(samples.names):
        return None
    is_called_so = {name.casefold() for name in keyed.fields} <= table.titles()
    return keyed if is_called_so or (keyed.names_each_once and not keyed.by_numbers) else None


def _choose_key(table: LabelTable, samples: SampleLookup, keyed: KeyedTable | None) -> KeyedTable | None:
    """Return the best of the key by file, a field of identifiers and a compound key."""
    share_of_files = keyed.matched / len(samples.names) if keyed and not keyed.repeats else 0
    if share_of_files < 1:
        keyed = key_by_identifier(table, samples, share_of_files) or keyed
    if keyed and keyed.names_each_once:
        return keyed
    compound = compound_key(table, samples.sample_components, "sample")
    return compound if compound and _is_likelier(compound, keyed) else keyed


def key_by_identifier(table: LabelTable, samples: SampleLookup, share_to_beat: float = 0) -> KeyedTable | None:
    """Find a column that matches a field of identifiers for more than ``share_to_beat`` of the samples.

    Any column of small numbers matches some samples, so a column with the field's name is tried first.
    """
    titles = table.titles()
    for name, matcher in sorted(samples.identifiers.items(), key=lambda item: item[0].casefold() not in titles):
        keyed = (name.casefold() in titles and table.keyed_by(matcher, name)) or table.keyed_by(matcher)
        if keyed and keyed.matched / len(matcher.items) > share_to_beat:
            return replace(keyed, fields=(name,))
    return None
