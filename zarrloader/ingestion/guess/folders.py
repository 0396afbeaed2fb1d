"""Splits and classes from folder names."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.guess.words import SPLIT_NAMES
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.text import listing

#: In ``--path-fields``, a level that makes no field.
_IGNORED = "_"


class Folders(NamedTuple):
    #: A field name for each of the last folder levels.
    levels: tuple[str, ...]
    #: For each level that is a field, every source's folder.
    values: dict[str, list[str]]
    notices: list[str]


def read_folders(sources: Sequence[Source], recipe: Recipe) -> Folders:
    if recipe.path_fields is not None:
        # Levels that are given may reach above the root, as when one file is appended.
        paths = [source.url.rpartition("://")[2].lstrip("/") for source in sources]
        return Folders(recipe.path_fields, _values(paths, recipe.path_fields), [])
    names = [source.name for source in sources]
    levels, notices = _guess_levels(names, axis_given=bool(recipe.axes))
    return Folders(levels, _values(names, levels), notices)


def _guess_levels(names: list[str], axis_given: bool) -> tuple[tuple[str, ...], list[str]]:
    paths = [name.split("/")[:-1] for name in names]
    shallow, deep = min(paths, key=len), max(paths, key=len)
    if len(shallow) != len(deep):
        pair = f"{names[paths.index(shallow)]} and {names[paths.index(deep)]}"
        if axis_given and not any(folder.lower() in SPLIT_NAMES for path in paths for folder in path):
            return (), [f"Folder names make no fields, because {pair} lie at different depths."]
        raise SourceError(
            f"{pair} lie at different depths, so it is not clear which folders are splits or classes. Move the "
            "odd file, narrow the source to a glob such as 'data/*/*/*', or pass --path-fields none."
        )
    levels = [set(level) for level in zip(*paths)]
    fields = _name_levels(levels)
    notices = [
        f"Folders {listing(sorted(folders), 4)} become the field {field}."
        for field, folders in zip(fields, levels)
        if field != _IGNORED
    ]
    if any(field == _IGNORED and len(folders) > 1 for field, folders in zip(fields, levels)):
        notices.append("Some folder levels make no field. Name them with --path-fields, as in site/label.")
    return tuple(fields) if set(fields) != {_IGNORED} else (), notices


def _name_levels(levels: list[set[str]]) -> list[str]:
    """Classes are the first level below the splits that varies, or else the only other level that does."""
    fields = [_IGNORED] * len(levels)
    split = next((number for number, folders in enumerate(levels) if _is_split_level(folders)), None)
    varying = [number for number, folders in enumerate(levels) if len(folders) > 1 and number != split]
    if split is not None:
        fields[split] = SPLIT
    if split is not None and split + 1 < len(levels):
        fields[next((number for number in varying if number > split), split + 1)] = LABEL
    elif len(varying) == 1:
        fields[varying[0]] = LABEL
    return fields


def _is_split_level(folders: set[str]) -> bool:
    # One such name among others is a class: train, beside bus and car.
    known = {folder for folder in folders if folder.lower() in SPLIT_NAMES}
    return known == folders or len(known) > 1


def _values(paths: list[str], levels: tuple[str, ...]) -> dict[str, list[str]]:
    folders = [path.split("/")[:-1] for path in paths]
    for path, above in zip(paths, folders):
        if len(above) < len(levels):
            raise SourceError(
                f"{path} has {len(above)} folder level(s), and the path fields {'/'.join(levels)} need "
                f"{len(levels)}. Move the file, or change --path-fields."
            )
    # macOS and Linux spell an accented letter differently.
    return {
        level: [unicodedata.normalize("NFC", above[number - len(levels)]) for above in folders]
        for number, level in enumerate(levels)
        if level != _IGNORED
    }
