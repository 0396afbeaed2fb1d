"""Joins one label table to the files or samples, which gives a ``JoinedTable``. ``join`` then merges those.

A table may be about only some of the files. Its folder and its name, as in train.csv, say which ones to try first.
"""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.labels.compound_keys import compound_key
from zarrloader.ingestion.labels.header import column_names, empty_columns, header_of
from zarrloader.ingestion.labels.keys import find_key, key_by_file, key_by_identifier
from zarrloader.ingestion.labels.matching import without_any_extension
from zarrloader.ingestion.labels.samples import KeyField, SampleFields, SampleLookup
from zarrloader.ingestion.labels.splits import role_of, split_codes, split_in
from zarrloader.ingestion.labels.table import KeyedTable, LabelTable
from zarrloader.ingestion.patterns import SPLIT
from zarrloader.tables.grid import SPACES, Line
from zarrloader.text import listing

_NUMBER = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?|\[.*\]|", re.IGNORECASE)
#: Cells with at least this many words on average are captions, and shorter ones are classes.
_WORDS_OF_A_SENTENCE = 3
#: A table that names no file is tried against the identifiers that up to this many other tables give.
_MOST_TRIED = 4


@dataclass(frozen=True, eq=False)
class JoinedTable:
    """One table, with its cells in the order of the files or samples that it names."""

    table: LabelTable
    keyed: KeyedTable
    #: The numbers of the files that have a line, or of the rows if ``by_row`` is set.
    numbers: Array
    by_row: bool
    header: Sequence[str]
    #: For each column, one cell for each of ``numbers``. A list of names has no columns.
    columns: Mapping[str, list[str]]
    #: The columns in which a sample had several lines. Newlines separate their values in the cell.
    several: Collection[str]
    #: The columns that have a name and no value.
    empty: Sequence[str]
    #: The first line for each of ``numbers``.
    lines: Sequence[Line]

    @property
    def is_a_list(self) -> bool:
        """Whether the table has only names, as a list of a split's files does."""
        return not self.columns and bool(self.table.split or self.keyed.grid.width == 1)

    @property
    def has_boxes(self) -> bool:
        """Whether the table has a line for each box or other measurement. A sample may then have no line at all."""
        return _are_boxes("\n".join(self.columns[name]).split("\n") for name in self.several)

    @cached_property
    def names(self) -> set[str]:
        """Every name in the table's key, also those that match no sample."""
        lines = (line for line in self.keyed.grid.lines if line.cells != self.header)
        return {" ".join(map(without_any_extension, self.keyed.key(line))) for line in lines}


@dataclass(eq=False)
class TableJoiner:
    """Joins tables one by one, and caches the results.

    If train/ and test/ both have a 1.jpg, train.csv names the first.
    """

    samples: SampleLookup
    #: The folder that the files' names are relative to.
    root: str
    #: The names of the files that the store has already.
    stored: Sequence[str] = ()
    #: The columns of tags. A sample may have several lines for those.
    tags: Collection[str] = ()
    #: The names that the columns of earlier ingests' tables got.
    known_columns: Collection[str] = ()
    _by_file: dict[tuple[str, SampleLookup], KeyedTable | None] = field(default_factory=dict)
    _parts: dict[tuple[str, bool], JoinedTable | None] = field(default_factory=dict)
    _subsets: dict[tuple[str, str], tuple[Array, SampleLookup]] = field(default_factory=dict)

    def names_files(self, table: LabelTable) -> bool:
        """Whether the table's lines name single files, and not samples or whole folders."""
        samples = self._scope(table)[1]
        keyed = self._key_by_file(table, samples if samples.names else self.samples)
        return keyed is not None and not keyed.repeats and not keyed.names_groups

    def parts(self, tables: Sequence[LabelTable], among_others: bool = False) -> list[JoinedTable]:
        """Join each table, and return those that name something, in order.

        A table without a header names its columns after itself, unless it stands alone. ``among_others`` says that it
        does not, even if it is the only one in this call.
        """
        # A table's name says nothing about its columns if it is the only one, or if each split's is named otherwise.
        is_only = len(tables) == 1 and tables[0].location == tables[0].origin
        one_for_each_split = len({table.split for table in tables} - {""}) == len(tables)
        is_alone = not among_others and (is_only or (one_for_each_split and len({t.subject for t in tables}) > 1))
        for table in tables:
            if (table.origin, is_alone) not in self._parts:
                self._parts[table.origin, is_alone] = self._direct(table, is_alone)
        direct = [self._parts[table.origin, is_alone] for table in tables]
        giving = [part for part in direct if part and part.columns and not part.by_row][:_MOST_TRIED]
        found = (
            part or next(filter(None, (self._through(table, other) for other in giving)), None)
            for table, part in zip(tables, direct)
        )
        parts = list(filter(None, found))
        phrases = {name for part in parts if len(part.columns) == 1 and not part.header for name in part.columns}
        return [_with_phrases(part, {*phrases, *self.known_columns}) for part in parts]

    def _direct(self, table: LabelTable, is_alone: bool) -> JoinedTable | None:
        """Join a table by its own key: to the files of its folder and split, or to all files if that clearly fits
        better.
        """
        files, samples = self._scope(table)
        keyed = self._key(table, samples)
        if files is not None and (keyed is None or len(keyed.named) < len(keyed.grid.lines)):
            wider = self._key(table, self.samples)
            if wider and wider.matched > (keyed.matched if keyed else 0) and self._is_clear_everywhere(wider):
                files, keyed = None, wider
        if keyed is None:
            return None
        part = self._part(table, keyed, is_alone)
        if files is None:
            return part
        return replace(part, numbers=(self.samples.rows_of(files) if part.by_row else files)[part.numbers])

    def _through(self, table: LabelTable, other: JoinedTable) -> JoinedTable | None:
        """Join a table by identifiers that the ``other`` table gives the files, as images.txt does
        in the CUB data set.
        """
        titles = {"id", *table.titles()}
        names = [self.samples.names[number] for number in other.numbers]
        fields = [
            KeyField(name, cache(cells.copy)) for name, cells in other.columns.items() if name.casefold() in titles
        ]
        if not fields:
            return None
        samples = SampleLookup(names, lambda: SampleFields(np.arange(len(names)), fields))
        keyed = key_by_identifier(table, samples) or compound_key(
            table, samples.sample_components[: len(fields)], "file"
        )
        if keyed is None or (keyed.key_columns != (0,) and keyed.fields[0].casefold() not in table.titles()):
            return None
        part = self._part(table, keyed, is_alone=False)
        return replace(part, numbers=other.numbers[part.numbers], by_row=False)

    def _key(self, table: LabelTable, samples: SampleLookup) -> KeyedTable | None:
        return find_key(table, samples, self._key_by_file(table, samples)) if samples.names else None

    def _key_by_file(self, table: LabelTable, samples: SampleLookup) -> KeyedTable | None:
        if (place := (table.origin, samples)) not in self._by_file:
            self._by_file[place] = key_by_file(table, samples)
        return self._by_file[place]

    def _scope(self, table: LabelTable) -> tuple[Array | None, SampleLookup]:
        """Return the numbers of the files in the table's folder and split, and a lookup of them. None means all files.

        The folder or the split narrows the files only if it holds any, whether new or stored.
        """
        *folders, name = relative(table.url, self.root).split("/")
        folder = "/".join(folders) if "/".join(folders) in self._files_below else ""
        role = next(filter(None, map(_role_in, [name, *reversed(folders)])), "")
        if not role and self._names_repeat and 0 <= table.length - self._roles.count("train") <= 1:
            role = "train"  # labels.csv has a line for each file of train/, and perhaps a header
        role = role if role in self._role_names else ""
        if not (folder or role):
            return None, self.samples
        if (folder, role) not in self._subsets:
            below = self._files_below[folder] if folder else range(len(self.samples.names))
            files = np.array([number for number in below if role in ("", self._roles[number])], np.int64)
            self._subsets[folder, role] = files, self.samples.of_files(files)
        return self._subsets[folder, role]

    @cached_property
    def _files_below(self) -> dict[str, list[int]]:
        """The numbers of the new files below each folder. A folder with only stored files has an empty list."""
        below: dict[str, list[int]] = {}
        for number, name in enumerate([*self.samples.names, *self.stored]):
            while (name := name.rpartition("/")[0]) and posixpath.basename(name) != "..":
                below.setdefault(name, []).extend([number] if number < len(self.samples.names) else [])
        return below

    @cached_property
    def _roles(self) -> list[str]:
        """Whether each file's path says train, val, test or nothing: first for the new files, then
        for the stored ones.
        """
        role_in = cache(_role_in)
        names = dict.fromkeys([*self.samples.names, *self.stored])
        paths = (re.sub("[0-9]+", "", name).split("/") for name in names)
        return [next(filter(None, map(role_in, path)), "") for path in paths]

    @cached_property
    def _role_names(self) -> set[str]:
        return set(self._roles)

    @cached_property
    def _names_repeat(self) -> bool:
        """Whether files in different folders have the same name."""
        names = {*self.samples.names, *self.stored}
        return len({posixpath.splitext(posixpath.basename(name))[0] for name in names}) < len(names)

    def _is_clear_everywhere(self, keyed: KeyedTable) -> bool:
        """Whether the key means the same outside the table's folder and split.

        Numbers often start again in each split.
        """
        if len(keyed.key_columns) > 1 or all(re.search(r"[/\\]", keyed.key(line)[0]) for line, _ in keyed.named):
            return True
        return not (keyed.is_vague or (keyed.by_numbers if keyed.fields else self._names_repeat))

    def _part(self, table: LabelTable, keyed: KeyedTable, is_alone: bool) -> JoinedTable:
        """Read the header and collect the cells of a table whose key is known."""
        used = [line for line, _ in keyed.named]
        header = header_of(keyed, used)
        names = {} if table.is_submission else column_names(keyed, header, used)
        if not header and (not is_alone or set(_named_after(table, keyed, names).values()) & set(self.known_columns)):
            names = _named_after(table, keyed, names)
        several = _columns_of_several_lines(keyed, names, self.tags)
        found = lines_of_items(keyed, may_repeat=several is not None)
        item_of_each = keyed.matcher.item_of_each()
        if isinstance(item_of_each, range):
            numbers = np.array(sorted(found), np.int64)
        else:
            numbers = np.flatnonzero(np.isin(item_of_each, list(found)))
        lines = [found[item_of_each[number]] for number in numbers.tolist()]
        columns = {
            name: ["\n".join(line.cell(column) for line in own) for own in lines]
            if name in (several or ())
            else [own[0].cell(column) for own in lines]
            for column, name in names.items()
        }
        codes = split_codes(table.name)
        if codes and len(columns) == 1 and set(cells := next(iter(columns.values()))) <= codes.keys():
            columns = {SPLIT: [codes[cell] for cell in cells]}
        empty, first = empty_columns(header, used), [own[0] for own in lines]
        return JoinedTable(table, keyed, numbers, bool(keyed.fields), header, columns, several or (), empty, first)


def _with_phrases(part: JoinedTable, names: Collection[str]) -> JoinedTable:
    """Merge a table's columns into one if other tables have a single column of that name.

    In a table that is separated by spaces, all phrases may have two words by chance, and look like two columns.
    """
    name = part.table.subject
    if name in names and f"{name}_2" in part.columns and not part.header and part.keyed.grid.delimiter == SPACES:
        return replace(part, columns={name: [" ".join(cells) for cells in zip(*part.columns.values())]})
    return part


def _role_in(name: str) -> str:
    return role_of(split_in(name))


def _named_after(table: LabelTable, keyed: KeyedTable, names: Mapping[int, str]) -> dict[int, str]:
    """Name the columns of a table without a header after the table itself, so that several such tables do not clash."""
    if not table.subject:
        return dict(names)
    if list(names) == [0] and len({line.cell(0) for line in keyed.grid.lines}) == len(keyed.grid.lines):
        return {0: "id"}
    return {column: table.subject + (f"_{n}" if len(names) > 1 else "") for n, column in enumerate(names, 1)}


def _columns_of_several_lines(keyed: KeyedTable, names: Mapping[int, str], tags: Collection[str]) -> set[str] | None:
    """Return the columns that differ between a sample's lines, if it has a line for each caption, box or tag.

    Return None if repeated lines are a mistake. Lines about other files count too, so that an append decides as the
    first ingest did.
    """
    if keyed.is_vague or (len(keyed.named) == keyed.matched == len(keyed.grid.lines)):
        return None
    lines = defaultdict(list)
    for line in keyed.grid.lines:
        lines[tuple(re.sub("#[0-9]+$", "", cell) for cell in keyed.key(line))].append(line)
    repeated = [own for own in lines.values() if len(own) > 1]
    if not names:
        return set() if 2 * len(lines) > len(keyed.grid.lines) else None
    differing = {
        name: [line.cell(column) for own in repeated for line in own]
        for column, name in names.items()
        if any(line.cell(column) != own[0].cell(column) for own in repeated for line in own)
    }
    has_sentences = any(
        sum(len(cell.split()) for cell in values) >= _WORDS_OF_A_SENTENCE * len(values) for values in differing.values()
    )
    is_usual = len(repeated) > 1 and 20 * len(repeated) > len(lines)
    return (
        set(differing)
        if differing.keys() & tags or (is_usual and (has_sentences or _are_boxes(differing.values())))
        else None
    )


def _are_boxes(columns: Iterable[list[str]]) -> bool:
    """Whether there are several columns of numbers, or one of lists.

    One column of numbers could be conflicting classes.
    """
    numbers = [cells for cells in columns if all(map(_NUMBER.fullmatch, cells))]
    return len(numbers) > 1 or any(cells[0].startswith("[") for cells in numbers)


def lines_of_items(keyed: KeyedTable, may_repeat: bool = False) -> dict[int, list[Line]]:
    """Return the lines of each item that the table names. Raise ``SourceError`` for a vague or a repeated key."""
    origin, matcher = keyed.grid.origin, keyed.matcher
    found: dict[int, list[Line]] = {}
    for line, items in keyed.named:
        if len(items) > 1:
            raise SourceError(
                f"{origin}, line {line.place}: {keyed.key(line)[0]!r} names several {matcher.noun}s: "
                f"{listing((matcher.items[item] for item in items), 3)}. Make the names unique, add a column with "
                "their folders or files, or name the table after its split, as in train.csv."
            )
        own = found.setdefault(items[0], [])
        if own and not may_repeat:
            raise SourceError(
                f"{origin}: {' + '.join(keyed.key(line))!r} is repeated, on lines {own[0].place} and {line.place}. "
                "Remove one. If each line gives a tag, pass --dtype COLUMN=multihot."
            )
        own.append(line)
    return found
