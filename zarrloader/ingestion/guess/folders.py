"""Splits and classes from folder names."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.kinds import as_folders, without_archive_ending
from zarrloader.ingestion.patterns import SPLIT_NAMES
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.file import Source
from zarrloader.text import listing

#: In ``--path-fields``: a level that makes no field, and an ending that makes the levels count from the top.
IGNORED, DEEPER = "_", "..."


class Folders(NamedTuple):
    #: A field name for each of the last folder levels, or of the first.
    levels: tuple[str, ...]
    #: For each level that is a field, every source's folder.
    values: dict[str, list[str]]
    notices: list[str]


def read_folders(sources: Sequence[Source], recipe: Recipe, anchors: Sequence[str]) -> Folders:
    if recipe.path_fields == ():
        return Folders((), {}, [])
    names = [source.name for source in sources]
    if recipe.path_fields is None:
        levels, notices = _guess_levels(names, recipe)
    else:
        levels, notices = recipe.path_fields, []
    if levels[-1:] == (DEEPER,):
        names = [_below_anchor(name, anchors) for name in names]
    elif recipe.path_fields is not None:
        # Levels that are given may reach above the root, as when one file is appended.
        names = [source.url.rpartition("://")[2].lstrip("/") for source in sources]
    return Folders(levels, _values(names, levels), notices)


def _below_anchor(name: str, anchors: Sequence[str]) -> str:
    rests = [name.removeprefix(anchor) for anchor in anchors if name.startswith(anchor)]
    return max((rest for rest in rests if not rest.startswith("../")), key=len, default=name)


def _guess_levels(names: list[str], recipe: Recipe) -> tuple[tuple[str, ...], list[str]]:
    paths = list(dict.fromkeys(tuple(name.split("/")[:-1]) for name in names))
    levels = [as_folders(set(level)) for level in zip(*paths)]
    if any(len(path) > len(levels) for path in paths):
        return _guess_uneven_levels(names, levels, recipe)
    fields = name_levels(levels)
    notices = _describe(fields, levels)
    if any(field == IGNORED and len(folders) > 1 for field, folders in zip(fields, levels)):
        notices.append("Some folder levels make no field. Name them with --path-fields, as in site/label.")
    return tuple(fields) if set(fields) != {IGNORED} else (), notices


def _guess_uneven_levels(names: list[str], shared: list[set[str]], recipe: Recipe) -> tuple[tuple[str, ...], list[str]]:
    """``shared`` are the top levels, which all files have. The first that varies, apart from splits, is the class."""
    fields = [IGNORED] * len(shared)
    if (split := _split_level(shared)) is not None:
        fields[split] = SPLIT
    varying = [number for number, folders in enumerate(shared) if len(folders) > 1 and number != split]
    has_splits = any(folder.lower() in SPLIT_NAMES for name in names for folder in name.split("/")[:-1])
    said_to_be_batches = bool(recipe.axes) and recipe.axes.get(MAIN, 0) is not None
    if varying and (split is not None or not (has_splits or said_to_be_batches)):
        fields[varying[0]] = LABEL
        return (*fields, DEEPER), _describe(fields, shared)

    depths = {name.count("/"): name for name in reversed(names)}
    pair = f"{depths[min(depths)]} and {depths[max(depths)]}"
    if recipe.axes and not has_splits:
        return (), [f"Folder names make no fields, because {pair} lie at different depths."]
    raise SourceError(
        f"{pair} lie at different depths, so it is not clear which folders are splits or classes. Move the odd file, "
        "narrow the source to a glob such as 'data/*/*/*', or name the top levels, as in --path-fields split/... "
        "To make no fields of folders, pass --path-fields none."
    )


def _describe(fields: Sequence[str], levels: Sequence[set[str]]) -> list[str]:
    return [
        f"Folders {listing(sorted(folders), 4)} become the field {field}."
        for field, folders in zip(fields, levels)
        if field != IGNORED
    ]


def name_levels(levels: Sequence[set[str]]) -> list[str]:
    """Classes are the first level below the splits that varies, or else the only other level that does."""
    levels = [as_folders(level) for level in levels]
    fields = [IGNORED] * len(levels)
    split = _split_level(levels)
    if split is not None and split + 1 < len(levels) and levels[split + 1] == levels[split]:
        return [IGNORED] * (split + 1) + name_levels(levels[split + 1 :])  # train.zip unpacks to train/train
    varying = [number for number, folders in enumerate(levels) if len(folders) > 1 and number != split]
    if split is not None:
        fields[split] = SPLIT
    if split is not None and split + 1 < len(levels):
        fields[next((number for number in varying if number > split), split + 1)] = LABEL
    elif len(varying) == 1:
        fields[varying[0]] = LABEL
    return fields


def _split_level(levels: Sequence[set[str]]) -> int | None:
    return next((number for number, folders in enumerate(levels) if is_split_level(folders)), None)


def is_split_level(folders: set[str]) -> bool:
    # One such name among others is a class: train, beside bus and car.
    known = {folder for folder in folders if folder.lower() in SPLIT_NAMES}
    return known == folders or len(known) > 1


def _values(paths: list[str], levels: tuple[str, ...]) -> dict[str, list[str]]:
    from_top = levels[-1:] == (DEEPER,)
    named = levels[:-1] if from_top else levels
    chosen = []
    distinct: dict[tuple[str, ...], tuple[str, ...]] = {}
    for path in paths:
        above = path.split("/")[:-1]
        if len(above) < len(named):
            raise SourceError(
                f"{path} has {len(above)} folder level(s), and the path fields {'/'.join(levels)} need "
                f"{len(named)}. Move the file, or change --path-fields."
            )
        own = tuple(above if from_top else above[len(above) - len(named) :])
        chosen.append(distinct.setdefault(own, own))
    # macOS and Linux spell an accented letter differently.
    return {
        level: [unicodedata.normalize("NFC", without_archive_ending(above[number])) for above in chosen]
        for number, level in enumerate(named)
        if level != IGNORED
    }
