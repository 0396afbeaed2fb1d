"""Merges all the label tables and lists of an ingest into one set of columns, with a cell for each file or sample.

Tables may cover different splits or give different columns, and lists may declare splits. Tables that overlap must
agree, and every sample needs a label unless its whole split has none. ``guess.label_tables`` calls ``join_tables``. A
"part" here is one table that has been joined by itself.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array, text_array
from zarrloader.errors import SourceError
from zarrloader.ingestion.labels.matching import AnyExtensionMatcher
from zarrloader.ingestion.labels.one_table import JoinedTable, TableJoiner
from zarrloader.ingestion.labels.splits import UNLISTED, require_nested, split_codes, split_in, with_lists
from zarrloader.ingestion.labels.table import LabelTable
from zarrloader.ingestion.patterns import LABEL, SPLIT
from zarrloader.ingestion.recipe import Recipe
from zarrloader.store.store import Store
from zarrloader.text import is_training_name, listing, plural

_CALLED_LIKE_SPLITS = re.compile(r"(data[_ ]?)?(split|set|subset|partition|usage|phase)", re.IGNORECASE)


@dataclass(frozen=True)
class EarlierLabels:
    """What the store that is appended to already has. It is empty for a new store."""

    fields: Collection[str] = ()
    #: The columns that label tables have given the store.
    columns: Sequence[str] = ()
    classes: Collection[str] = ()
    splits: Collection[str] = ()
    #: The splits that had no labels.
    unlabelled: Collection[str] = ()

    @classmethod
    def of(cls, store: Store | None, recipe: Recipe) -> EarlierLabels:
        if store is None:
            return cls()
        kinds = {name: field.kind for name, field in store.fields.items()}
        classes, splits = (store.categories(n).tolist() if kinds.get(n) == "category" else () for n in (LABEL, SPLIT))
        return cls(kinds.keys(), recipe.label_columns, classes, splits, recipe.unlabelled)

    def may_lack_labels(self, split: str) -> bool:
        """Whether a whole split may go without labels.

        A new store allows that for any named split. An append allows it for the splits that were without labels before,
        and for new splits that are not for training.
        """
        if split == UNLISTED or split in self.unlabelled:
            return True
        return bool(split) and not (self.fields and (split in self.splits or is_training_name(split)))


@dataclass(frozen=True)
class JoinedLabels:
    """The cells of all the label tables, as text. ``plan.label_fields`` parses them into fields."""

    #: The tables' names, for messages.
    origin: str
    #: The fields by which the tables identify samples, for messages. It is empty if they all name files.
    key: str
    #: Whether the columns have a cell for each row. Otherwise they have one for each file.
    by_row: bool
    columns: Mapping[str, list[str]]
    #: The columns in which a sample had several lines, such as captions or boxes. Newlines separate those in the cell.
    several: Collection[str]
    #: The fields from paths that the tables have filled in for more files. They are now among ``columns``.
    completed: Sequence[str]
    #: The column that declares the splits, if one does.
    split_column: str | None
    #: The splits in which no sample has a line for some column.
    unlabelled: Collection[str]
    #: The columns that make no field, because all their cells are empty.
    empty: tuple[str, ...]
    notices: tuple[str, ...]
    #: A notice for each column that has empty cells. It is not printed for a column of tags, where those mean no tags.
    gaps: Mapping[str, str]
    #: If one table gives all the cells, its delimiter, and in ``places`` the line number of each cell, for messages.
    delimiter: str = ""
    places: Sequence[str] = ()


def join_tables(
    tables: Sequence[LabelTable], joiner: TableJoiner, from_paths: Mapping[str, Sequence[str]], earlier: EarlierLabels
) -> JoinedLabels:
    """Join and merge the tables. ``from_paths`` has each file's split and class, as far as the paths give those."""
    parts = joiner.parts(tables)
    # A table that names nothing is an error, except in an append, where it may be about another split.
    fitting = {part.table.location for part in parts}
    idle = [table for table in tables if table.location not in fitting and not table.is_submission]
    if idle and not earlier.fields:
        raise _no_key(idle[0], joiner)
    for keyed in (part.keyed for part in parts if not (part.columns or part.is_a_list or earlier.fields)):
        named = {item for _, items in keyed.named for item in items}
        missing = [name for item, name in enumerate(keyed.matcher.items) if keyed.complete or item not in named]
        raise _no_label(keyed.grid.origin, missing, keyed.matcher.noun, keyed.complete)
    return _TableMerger(tables, parts, joiner, from_paths, earlier).merge()


def _no_key(table: LabelTable, joiner: TableJoiner) -> SourceError:
    only_one_line = " It has only one line." if table.length == 1 else ""
    return SourceError(
        f"No column of {table.origin} names the files (such as {joiner.samples.names[0]}) or their samples' "
        f"identifiers.{only_one_line} Tables are joined by name, never by row order: add such a column, beside at "
        "least one of labels."
    )


def _no_label(origin: str, missing: Sequence[str | None], noun: str, only_empty: bool) -> SourceError:
    or_tags = " If an empty cell means no tags, pass --dtype COLUMN=multihot." if only_empty else ""
    return SourceError(
        f"{origin} has no label for {plural(len(missing), noun)}: {listing(missing, 5)}. Add the missing rows, or "
        f"leave those {noun}s out.{or_tags} To label only some, ingest without the table, and give it to add-fields."
    )


class _TableMerger:
    """Fills the columns from each table in turn, and then settles the classes, the splits and the missing labels."""

    def __init__(
        self,
        tables: Sequence[LabelTable],
        parts: Sequence[JoinedTable],
        joiner: TableJoiner,
        from_paths: Mapping[str, Sequence[str]],
        earlier: EarlierLabels,
    ) -> None:
        self._tables, self._joiner, self._samples, self._earlier = tables, joiner, joiner.samples, earlier
        self._origin = listing((table.origin for table in tables), 3)
        # A sample submission has only the names of the test files to give.
        self._parts = [part for part in parts if not (part.table.is_submission and SPLIT in from_paths)]
        self._by_row = any(part.by_row for part in self._parts)
        self._noun = "sample" if self._by_row else "file"
        self._file_of = self._samples.describe().file_of_row if self._by_row else np.arange(len(self._samples.names))
        self._from_paths = {name: text_array(cells)[self._file_of] for name, cells in from_paths.items()}
        self._columns: dict[str, Array] = {}
        #: For each column, a mask of the files or samples that have a line in a table with that column.
        self._has_line: dict[str, Array] = {}
        self._completed: list[str] = []
        self._notices: list[str] = []

    def merge(self) -> JoinedLabels:
        if all(table.is_submission for table in self._tables):
            raise SourceError(f"{self._origin} is a sample submission, whose values are not labels. Leave it out.")
        for part in self._parts:
            self._add(part)
        self._complete_classes()
        split_column, splits = self._settle_splits()
        unlabelled = self._unlabelled(splits)
        empty = tuple(dict.fromkeys(name for part in self._parts for name in part.empty if name not in self._columns))
        gaps = {
            name: f"{self._origin} has no {name} for {listing(self._names(lacking), 3)}; that is kept as missing."
            for name, has_line in self._has_line.items()
            if len(lacking := np.flatnonzero((self._columns[name] == "") & has_line))
        }
        is_one_table = len(self._parts) == 1 and len(self._parts[0].lines) == len(splits)
        return JoinedLabels(
            origin=self._origin,
            key=", ".join(dict.fromkeys(" and ".join(part.keyed.fields) for part in self._parts if part.by_row)),
            by_row=self._by_row,
            columns={name: cells.tolist() for name, cells in self._columns.items()},
            several={name for part in self._parts for name in part.several},
            completed=self._completed,
            split_column=split_column,
            unlabelled=unlabelled,
            empty=empty,
            notices=(*self._notices, *self._remarks(empty)),
            gaps=gaps,
            delimiter=self._parts[0].keyed.grid.delimiter if self._parts else "",
            places=[line.place for line in self._parts[0].lines] if is_one_table else (),
        )

    def _blank(self) -> Array:
        return np.full(len(self._file_of), "", object)

    def _places(self, part: JoinedTable) -> tuple[Array, Array]:
        """Return the numbers of the files or samples that a part covers, and for each the position of its cells."""
        if part.by_row == self._by_row:
            return part.numbers, np.arange(len(part.numbers))
        rows = self._samples.rows_of(part.numbers)
        return rows, np.searchsorted(part.numbers, self._file_of[rows])

    def _names(self, numbers: Sequence[int] | Array) -> list[str]:
        """Return the names that messages use for these files or samples."""
        files = [self._samples.names[self._file_of[number]] for number in numbers]
        if not self._by_row:
            return files
        keyed = next(part.keyed for part in self._parts if part.by_row)
        if len(item_of_each := keyed.matcher.item_of_each()) == len(self._file_of):
            return list(dict.fromkeys(str(keyed.matcher.items[item_of_each[number]]) for number in numbers))
        values = next((each.read() for each in self._samples.describe().fields if each.name in keyed.fields), None)
        return [f"{values[number]} of {file}" if values else file for number, file in zip(numbers, files)]

    def _add(self, part: JoinedTable) -> None:
        """Copy one table's cells into the columns. Raise ``SourceError`` if they contradict an earlier table."""
        if part.several and not part.by_row and len(self._samples.describe().file_of_row) > len(self._samples.names):
            raise SourceError(
                f"{part.table.origin} has several lines for a file, and the files hold several samples. Add a column "
                "with the samples' identifiers, or pass --sample-axis none if each file is one sample."
            )
        numbers, places = self._places(part)
        own = {name: text_array(cells)[places] for name, cells in part.columns.items()}
        own |= {name: np.full(len(places), "", object) for name in part.empty if name in self._earlier.fields}
        # A line with nothing but its key counts as a label only in an append, or in a table of tags.
        counts = bool(self._joiner.tags or self._earlier.fields) or np.any([each != "" for each in own.values()], 0)
        for name, cells in own.items():
            if name not in self._columns:
                self._columns[name], self._has_line[name] = self._blank(), np.zeros(len(self._file_of), bool)
            before = self._columns[name][numbers]
            for at in np.flatnonzero((before != "") & (cells != "") & (before != cells)):
                other = next(
                    each for each in self._parts if name in each.columns and numbers[at] in self._places(each)[0]
                )
                raise SourceError(
                    f"The {name} of {self._names([numbers[at]])[0]} is {before[at]!r} in {other.table.origin}, and "
                    f"{cells[at]!r} in {part.table.origin}. Give --labels only one, or rename the column in one."
                )
            self._columns[name][numbers] = np.where(cells != "", cells, before)
            self._has_line[name][numbers] |= counts

    def _complete_classes(self) -> None:
        """If some files lie in class folders and a column has the classes of the others, merge both into ``label``."""
        columns, of_folders = self._columns, self._from_paths.get(LABEL)
        if of_folders is None or of_folders.all():
            return
        classes = {*of_folders, *self._earlier.classes} - {""}
        for name in sorted(columns, key=lambda name: name != LABEL):
            fills = (of_folders == "") & (columns[name] != "")
            # ImageNet's table has the class before the numbers of its boxes.
            given = [cell if cell in classes or name == LABEL else cell.split()[0] for cell in columns[name][fills]]
            if 2 * sum(cell in classes for cell in given) > len(given):
                merged, has_line = of_folders.copy(), self._has_line[name] | (of_folders != "")
                merged[fills] = given
                if ((columns[name] == merged) | (columns[name] == "")).all():
                    del columns[name], self._has_line[name]
                if LABEL in columns:  # a column label with other values is renamed, as beside any class folders
                    columns[f"{LABEL}_1"], self._has_line[f"{LABEL}_1"] = columns[LABEL], self._has_line[LABEL]
                columns[LABEL], self._has_line[LABEL] = merged, has_line
                self._completed.append(LABEL)
                self._notices.append(f"The column {name} gives the {LABEL} of the files that lie in no class folder.")
                return

    def _settle_splits(self) -> tuple[str | None, Array]:
        """Return the column that declares the splits, if any does, and the split of each file or sample."""
        column = None
        if SPLIT in self._from_paths:
            splits = self._from_paths[SPLIT]
        else:
            like_splits = (name for name, cells in self._columns.items() if _holds_splits(name, cells))
            column = SPLIT if SPLIT in self._columns else next(like_splits, None)
            splits = self._columns[column] if column else self._blank()
        listed = self._listed(splits)
        if listed is None or (listed == splits).all():
            return column, splits
        if SPLIT in self._from_paths:
            self._completed.append(SPLIT)
        self._columns[column or SPLIT] = listed
        self._has_line.pop(column or SPLIT, None)
        self._notices.append(f"The names of {self._origin} declare the splits {listing(dict.fromkeys(listed))}.")
        return column or SPLIT, listed

    def _listed(self, given: Array) -> Array | None:
        """Return the split of each file or sample if the names of the lists and tables declare splits, and otherwise
        None.

        The name of a single table of labels, such as train.csv, declares none. ``given`` has the splits from paths or a
        column.
        """
        named = {table.split for table in self._tables} - {""}
        with_column = (table for table in self._tables if SPLIT in table.titles() or split_codes(table.name))
        as_before = SPLIT in self._earlier.columns and not any(with_column)
        if not (len(named) > 1 or as_before or any(part.is_a_list for part in self._parts)):
            return None
        by_split = defaultdict(list)
        for part in self._parts:
            if part.table.split or part.is_a_list:
                by_split[part.table.split or part.table.name].append(part)
        if len(self._tables) == 1 and not named and not as_before and len(self._parts[0].numbers) == len(given):
            raise SourceError(
                f"{self._origin} has only names, and is not named after a split. Add a column of labels, or give it a "
                "name such as test.txt."
            )
        names = {split: set().union(*(part.names for part in parts)) for split, parts in by_split.items()}
        listed = self._blank()
        # longest first, so that the shortest list wins
        for split in sorted(by_split, key=lambda split: -len(names[split])):
            for part in by_split[split]:
                numbers = self._places(part)[0]
                for other, number in dict(zip(listed[numbers], numbers)).items():
                    if other not in ("", split):
                        both = f"{by_split[other][0].table.origin} and {part.table.origin}"
                        overlap = f"{both} both list {self._names([number])[0]}"
                        require_nested(names[split], (each.names for each in by_split[other]), other, overlap)
                listed[numbers] = split
        return text_array(with_lists(given.tolist(), listed.tolist(), {*named, *by_split}))

    def _unlabelled(self, splits: Array) -> set[str]:
        """Return the splits in which a column is missing altogether.

        Raise ``SourceError`` for any other missing line.
        """
        names = set(splits)
        may_lack = set(filter(self._earlier.may_lack_labels, names))
        of_boxes = {name for part in self._parts if part.has_boxes for name in part.columns}
        absent = [name for name in self._earlier.columns if name not in (*self._columns, *self._from_paths)]
        if not self._parts and not self._columns and may_lack != names:
            raise _no_key(self._tables[0], self._joiner)
        if may_lack == names:  # otherwise the append itself reports the fields that are lacking
            for name in absent:
                self._columns[name], self._has_line[name] = self._blank(), np.zeros(len(splits), bool)
        lacking: dict[str, list[str]] = defaultdict(list)
        for name, has_line in self._has_line.items():
            without = set(splits[~has_line])
            partly = without & set(splits[has_line]) - {UNLISTED} if without else set()
            if name not in of_boxes and (odd := partly | (without - may_lack)):
                raise self._without_line(name, np.flatnonzero(~has_line & np.isin(splits, list(odd))))
            for split in without:
                lacking[split].append(name)
        for split in sorted(lacking):
            where = f" of the split {split}" if split else ""
            self._notices.append(
                f"{self._noun.title()}s{where} have no line, so they lack {listing(lacking[split], 4)}."
            )
        return set(lacking)

    def _without_line(self, column: str, numbers: Array) -> SourceError:
        parts = [part for part in self._parts if column in part.columns] or self._parts
        only_empty = np.isin(numbers, np.concatenate([self._places(part)[0] for part in parts])).all()
        origin = listing((part.table.origin for part in parts), 3)
        return _no_label(origin, self._names(numbers), self._noun, bool(only_empty))

    def _remarks(self, empty: Sequence[str]) -> Iterator[str]:
        if empty:
            yield f"{self._origin} has no values for these {self._noun}s in {listing(empty)}, which makes no field."
        for table in self._tables:
            if table.is_submission:
                yield f"{table.origin} is a sample submission, so its values are not labels."
        for keyed in [part.keyed for part in self._parts if isinstance(part.keyed.matcher, AnyExtensionMatcher)][:1]:
            line, (item, *_) = keyed.named[0]
            example = f"{keyed.key(line)[0]} names {keyed.matcher.items[item]}"
            yield f"Extensions in {keyed.grid.origin} are ignored, so that {example}."


def _holds_splits(column: str, cells: Array) -> bool:
    return bool(_CALLED_LIKE_SPLITS.fullmatch(column)) and all(map(split_in, set(cells)))
