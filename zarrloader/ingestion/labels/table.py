"""Reads label tables, and finds the single column that names the most files or samples.

A file can often be cut into cells in several ways, by delimiter or by sheet. Each way is a ``Grid``, and the key
decides which one is right.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zarrloader.errors import DamagedSource, SourceError
from zarrloader.ingestion.discover.label_files import label_files, without_sheet
from zarrloader.ingestion.labels.matching import Matcher, without_any_extension
from zarrloader.ingestion.labels.splits import split_codes, split_in
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.file import OpenSource, Source
from zarrloader.storage import open_storage
from zarrloader.tables.grid import SPACES, CellGrid, Line, text_lines
from zarrloader.tables.grouping import is_a_submission
from zarrloader.tables.small import SmallTable, read_small_table

#: Words in a table's name that say nothing about its columns.
_SAYS_NOTHING = re.compile(r"list|labels?|annotations?|annos?|gt|.*[0-9].*|")
#: Names of tables whose lines are a key followed by a sentence.
_OF_SENTENCES = re.compile(r"(^|_)(trans|transcript(ion)?s?|text|captions?|prompts|sentences)(_|$)")


@dataclass(frozen=True, eq=False)
class KeyedTable:
    """A table's cells, with the columns that are taken as its key and the matcher that looks those up."""

    grid: CellGrid
    key_columns: tuple[int, ...]
    matcher: Matcher
    #: How many distinct items the key names.
    matched: int
    #: Whether most keys occur on many lines, as they do if a column of classes happens to name the files.
    repeats: bool = False
    #: The fields by which the key identifies samples. It is empty if the key names files.
    fields: tuple[str, ...] = ()

    def key(self, line: Line) -> list[str]:
        return [line.cell(column) for column in self.key_columns]

    @cached_property
    def named(self) -> list[tuple[Line, list[int]]]:
        """The lines that name at least one item, each with the numbers of its items."""
        lines = self.grid.lines
        if len(lines[0].cells) == 1 < len(lines[-1].cells) and lines[0].cell(0).isdigit():
            # CelebA's tables begin with their count of lines, which would match the last picture's name.
            lines = lines[1:]
        found = ((line, self.matcher.match(*key)) for line in lines if all(key := self.key(line)))
        return [(line, list(dict.fromkeys(items))) for line, items in found if items]

    @property
    def complete(self) -> bool:
        """Whether every item has a line."""
        return self.matched == len(self.matcher.items)

    @property
    def names_each_once(self) -> bool:
        return self.complete and len(self.named) == self.matched and not self.is_vague

    @property
    def names_groups(self) -> bool:
        """Whether several files or samples share a line."""
        return len(self.matcher.items) < len(self.matcher.item_of_each())

    @property
    def is_vague(self) -> bool:
        """Whether some line names several items."""
        return any(len(items) > 1 for _, items in self.named)

    @property
    def by_numbers(self) -> bool:
        """Whether all the key's cells that match are bare numbers, which makes a chance match more likely."""
        return all(cell.isdigit() for line, _ in self.named for cell in self.key(line))

    @property
    def keyed_by_row_numbers(self) -> bool:
        """Whether the key is a first column without a name, which is usually a data frame's index."""
        return self.key_columns == (0,) and not self.grid.lines[0].cell(0)


@dataclass(frozen=True)
class LabelTable(SmallTable):
    """A file of labels or a list of names, held in memory. Its key is not known yet."""

    url: str = ""
    #: The value of ``--labels`` that names the table, as a store records it. It may be a glob.
    location: str = ""

    @cached_property
    def name(self) -> str:
        """The name of the sheet if one was chosen, or else the file's name without its extension."""
        return without_sheet(self.origin)[1] or without_any_extension(posixpath.basename(self.url))

    @property
    def is_submission(self) -> bool:
        return is_a_submission(self.name)

    @cached_property
    def split(self) -> str:
        """The split that the table's name declares, or an empty text."""
        return "test" if self.is_submission else "" if split_codes(self.name) else split_in(self.name)

    @property
    def subject(self) -> str:
        return subject_of(self.name)

    @property
    def length(self) -> int:
        return len((self.stacks or self.sheets or [self.whole_lines])[0].lines)

    def grids(self) -> Iterator[list[CellGrid]]:
        """Yield the ways to cut the table into cells, the likeliest first."""
        # Transcripts are cut only after the key, since the words of a few may line up as if they were columns.
        if _OF_SENTENCES.search(self.subject) and self.text and not re.search(r"[\t|]", self.text):
            rows = [row.split(None, 1) for row in text_lines(self.text)]
            yield [self._grid(rows, SPACES)._replace(cut_once=True)]
        yield from super().grids()
        if self.text:
            yield [self.whole_lines]

    def keyed_by(self, matcher: Matcher, title: str = "") -> KeyedTable | None:
        """Find the grid and the single column that name the most items.

        If ``title`` is given, the column must have it.
        """
        best = None
        for grids in self.grids():
            for attempt in matcher.from_strict_to_loose():
                found = self.one_of(filter(None, (_best_column(grid, attempt, title) for grid in grids)))
                if found and (best is None or found.matched > best.matched):
                    best = found
                if best and (best.complete or best.matched >= self.length):
                    return best
        return best

    def one_of(self, candidates: Iterable[KeyedTable]) -> KeyedTable | None:
        """Return the first candidate among those that name the most items.

        If several sheets tie, ask the user to choose.
        """
        usable = []
        for keyed in candidates:
            usable += [] if self.stacks and _sheets_overlap(keyed) else [keyed]
            if keyed.complete and not self.sheets:
                return keyed
        most = max((keyed.matched for keyed in usable), default=0)
        best = [keyed for keyed in usable if keyed.matched == most]
        if self.sheets and best and best[0].grid not in self.stacks:
            rivals = [keyed.grid.origin for keyed in best if not keyed.repeats]
            if len(rivals) > 1 and best[0].complete:
                choices = "".join(f"\n  --labels {shlex.quote(origin)}" for origin in rivals)
                raise SourceError(f"Several sheets label the same {best[0].matcher.noun}s. Choose one:{choices}")
            best.sort(key=lambda keyed: keyed.repeats)
        return best[0] if best else None


def subject_of(name: str) -> str:
    """Return what a table's name says about its columns: ``boxes`` for ``n01_train_boxes``, and nothing for
    ``val_list``.
    """
    words = (word.lower() for word in re.split(r"[\W_]+", name) if not split_in(word))
    return "_".join(word for word in words if not _SAYS_NOTHING.fullmatch(word))


def _best_column(grid: CellGrid, matcher: Matcher, title: str) -> KeyedTable | None:
    best, width = None, grid.width
    for column in range(width):
        if title and title.casefold() not in grid.titles(column):
            continue
        keys = {line.cells[column] for line in grid.lines if len(line.cells) > max(width > 1, column)}
        matched = len(matcher.named_by(keys))
        # Row numbers can pass for the names 0, 1, 2...; a later column that does as well is likelier.
        least = 1 if best is None else best.matched + (not best.keyed_by_row_numbers)
        if matched >= least:
            best = KeyedTable(grid, (column,), matcher, matched, repeats=len(grid.lines) > 2 * len(keys))
            if matched == len(matcher.items) and not best.keyed_by_row_numbers:
                break
    return best


def _sheets_overlap(keyed: KeyedTable) -> bool:
    """Whether two stacked sheets name the same item. Then they are versions of a table, and not parts of one."""
    sheet_of: dict[int, str] = {}
    return any(sheet_of.setdefault(item, line.sheet) != line.sheet for line, items in keyed.named for item in items)


def read_tables(locations: Sequence[str], options: Mapping[str, Any] | None, encoding: str | None) -> list[LabelTable]:
    """Read all the tables of ``--labels``. A location may be a glob, and may end in ``::SHEET``."""
    tables: dict[str, LabelTable] = {}
    for location in locations:
        path, sheet = without_sheet(location)
        files = label_files(location, options)
        recorded = open_storage(path, options).url + location[len(path) :]
        tables |= {table.origin: table for table in (read_table(file, recorded, encoding, sheet) for file in files)}
    return list(tables.values())


def read_table(file: Source, location: str, encoding: str | None, sheet: str | None = None) -> LabelTable:
    try:
        with closing(OpenSource(unwrapped(file))) as opened, opened.reporting_damage():
            data = opened.bytes(0, opened.size)
    except DamagedSource as error:  # a plain SourceError, so that --on-error skip cannot skip a label table
        raise SourceError(str(error)) from None
    read = read_small_table(data, file.url, encoding, sheet)
    return LabelTable(read.origin, read.text, read.sheets, read.stacks, read.encoding_notice, file.url, location)
