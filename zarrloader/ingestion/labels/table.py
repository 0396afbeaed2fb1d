"""A label table, and the columns of it that name what it labels."""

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

_SAYS_NOTHING = re.compile(r"list|labels?|annotations?|annos?|gt|.*[0-9].*|")
_OF_SENTENCES = re.compile(r"(^|_)(trans|transcript(ion)?s?|text|captions?|prompts|sentences)(_|$)")


@dataclass(frozen=True, eq=False)
class KeyedTable:
    """A table's cells, which of its columns hold names, and what those name."""

    grid: CellGrid
    key_columns: tuple[int, ...]
    matcher: Matcher
    #: How many items are named.
    matched: int
    #: Whether most names occur again and again, as when files are named after the classes in a column.
    repeats: bool = False
    #: By what it names samples; empty if it names files.
    fields: tuple[str, ...] = ()

    def key(self, line: Line) -> list[str]:
        return [line.cell(column) for column in self.key_columns]

    @cached_property
    def named(self) -> list[tuple[Line, list[int]]]:
        """The lines that name something, each with its items."""
        lines = self.grid.lines
        if len(lines[0].cells) == 1 < len(lines[-1].cells) and lines[0].cell(0).isdigit():
            lines = lines[1:]  # CelebA's tables begin with their count, which is the last picture's name
        found = ((line, self.matcher.match(*key)) for line in lines if all(key := self.key(line)))
        return [(line, list(dict.fromkeys(items))) for line, items in found if items]

    @property
    def complete(self) -> bool:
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
        return any(len(items) > 1 for _, items in self.named)

    @property
    def by_numbers(self) -> bool:
        return all(cell.isdigit() for line, _ in self.named for cell in self.key(line))

    @property
    def keyed_by_row_numbers(self) -> bool:
        """A nameless first column is a data frame's index."""
        return self.key_columns == (0,) and not self.grid.lines[0].cell(0)


@dataclass(frozen=True)
class LabelTable(SmallTable):
    url: str = ""
    #: The value of ``--labels`` that names it, as a store records that. It may be a glob.
    location: str = ""

    @cached_property
    def name(self) -> str:
        """That of its sheet if one was chosen, or else its file's without the extension."""
        return without_sheet(self.origin)[1] or without_any_extension(posixpath.basename(self.url))

    @property
    def is_submission(self) -> bool:
        return is_a_submission(self.name)

    @cached_property
    def split(self) -> str:
        return "test" if self.is_submission else "" if split_codes(self.name) else split_in(self.name)

    @property
    def subject(self) -> str:
        return subject_of(self.name)

    @property
    def length(self) -> int:
        return len((self.stacks or self.sheets or [self.whole_lines])[0].lines)

    def grids(self) -> Iterator[list[CellGrid]]:
        # The words of a few transcripts may line up as if they were columns.
        if _OF_SENTENCES.search(self.subject) and self.text and not re.search(r"[\t|]", self.text):
            rows = [row.split(None, 1) for row in text_lines(self.text)]
            yield [self._grid(rows, SPACES)._replace(cut_once=True)]
        yield from super().grids()
        if self.text:
            yield [self.whole_lines]

    def keyed_by(self, matcher: Matcher, title: str = "") -> KeyedTable | None:
        """The cells, and the one column, under which the most items are named. It must have ``title``, if given."""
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
        """The first of those that name the most items. Between a workbook's sheets, that is the user's to say."""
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
    """What a table's name says about its columns: ``boxes`` for ``n01_train_boxes``, and nothing for ``val_list``."""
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
    """Stacked sheets that name the same item are versions of a table, not parts of one."""
    sheet_of: dict[int, str] = {}
    return any(sheet_of.setdefault(item, line.sheet) != line.sheet for line, items in keyed.named for item in items)


def read_tables(locations: Sequence[str], options: Mapping[str, Any] | None, encoding: str | None) -> list[LabelTable]:
    """A location may be a glob, and may end in ``::SHEET``."""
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
    except DamagedSource as error:  # --on-error skip leaves out only sources
        raise SourceError(str(error)) from None
    read = read_small_table(data, file.url, encoding, sheet)
    return LabelTable(read.origin, read.text, read.sheets, read.stacks, read.encoding_notice, file.url, location)
