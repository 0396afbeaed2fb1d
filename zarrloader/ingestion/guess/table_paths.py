"""Finds fields in the paths of data tables: Hive's ``key=value`` folders, and splits as in
train-00000-of-00002.parquet.

``completion`` adds these to the fields that ``levels`` has found in other folders.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from urllib.parse import unquote

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.levels import FOLDER, FolderFields
from zarrloader.ingestion.patterns import LABEL, SPLIT, SPLIT_NAMES
from zarrloader.sources.whole_files import ending_of
from zarrloader.store.store import Store
from zarrloader.text import listing

_PARTITION = re.compile(r"([^=/]+)=([^/]*)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
#: How Hugging Face names the files of a split. The split may have any name.
_SPLIT_PART = re.compile(r"(.+)-\d{5}-of-\d{5}(-[0-9a-f]+)?\.")
#: Extensions that stand for splits, as in adult.data and adult.test.
_SPLITS_BY_ENDING = {".data": "train", ".train": "train", ".test": "test"}


def has_partitions(files: Sequence[SourceFile]) -> bool:
    return any(_partitions_in(file.source.name) for file in files)


def _partitions_in(path: str) -> dict[str, str]:
    matches = filter(None, map(_PARTITION.fullmatch, path.split("/")[:-1]))
    return {unquote(match[1]): unquote(match[2]).replace(_NO_VALUE, "") for match in matches}


def partitions_of(files: Sequence[SourceFile], base: Store | None) -> dict[str, list[str]]:
    """Return every file's value for each partition key. A file without the key gets an empty text."""
    # An append looks at the whole URL, since the folder that is appended may itself be a partition.
    found = [_partitions_in(file.source.url if base else file.source.name) for file in files]
    return {key: [own.get(key, "") for own in found] for key in dict.fromkeys(key for own in found for key in own)}


def with_table_names(folders: FolderFields, files: Sequence[SourceFile], base: Store | None) -> FolderFields:
    """Add the partitions and the splits in the tables' names to ``folders``. A column of the same name wins."""
    columns = {variable.name for file in files for variable in file.contents.variables}
    if LABEL in folders.values and LABEL in columns:
        folders = _with_label_as_folder(folders)
    values, notices = dict(folders.values), list(folders.notices)
    for key, cells in partitions_of(files, base).items():
        if key not in columns and key not in values:
            values[key] = cells
            notices += [] if base else [f"Folders such as {key}={cells[0]} become the field {key}."]
    if SPLIT not in values and (
        splits := _splits(files, base is not None and SPLIT in base.fields and SPLIT not in columns)
    ):
        values[SPLIT] = splits
        notices.append(f"The tables' names declare the splits {listing(dict.fromkeys(splits))}.")
    return folders._replace(values=values, notices=notices)


def _with_label_as_folder(folders: FolderFields) -> FolderFields:
    """Rename the field from class folders to ``folder``, because the tables have a column ``label`` of their own."""
    return FolderFields(
        tuple(FOLDER if level == LABEL else level for level in folders.levels),
        {FOLDER if level == LABEL else level: cells for level, cells in folders.values.items()},
        [line.replace(f"the field {LABEL}.", f"the field {FOLDER}.") for line in folders.notices],
    )


def _splits(files: Sequence[SourceFile], store_has_splits: bool) -> list[str]:
    """Return the split in each file's name, or an empty list if the names declare none."""
    splits = [_split_in(file.source.name.rpartition("/")[2]) for file in files]
    known = {split for split in splits if split and split.lower() in SPLIT_NAMES}
    if not store_has_splits and not (known and len(set(splits) - {None}) > 1):
        return []
    if None in splits and known:
        odd = files[splits.index(None)].source.url
        raise SourceError(
            f"The other tables are named for the splits {listing(sorted(known))}, and {odd} is not, so it may repeat "
            "their rows, or be unrelated to them. Name only the tables of the splits, or rename it."
        )
    return [split for split in splits if split] if None not in splits else []


def _split_in(name: str) -> str | None:
    words = [word for word in re.findall("[A-Za-z]+", name.rpartition(".")[0]) if word.lower() in SPLIT_NAMES]
    part = _SPLIT_PART.match(name)
    if part and (not words or part[1].startswith(words[0])):
        return part[1]  # the whole name counts, as in validation_matched
    return words[0] if len(words) == 1 else None if words else _SPLITS_BY_ENDING.get(ending_of(name))
