"""Splits and classes from folder names."""

from __future__ import annotations

import unicodedata

from zarrloader.errors import SourceError
from zarrloader.text import EVALUATION_NAMES, TRAINING_NAMES, listing

SPLIT_NAMES = TRAINING_NAMES | EVALUATION_NAMES
#: In ``--path-fields``, a level that makes no field.
IGNORED = "_"


def _is_split_level(values: set[str]) -> bool:
    # One such name among others is a class: train, beside bus and car.
    known = {value for value in values if value.lower() in SPLIT_NAMES}
    return known == values or len(known) > 1


def guess_levels(names: list[str], settled: bool) -> tuple[tuple[str, ...], list[str]]:
    """A field name for each folder level, and notices. ``settled``: the sample axis was given."""
    paths = [name.split("/")[:-1] for name in names]
    shallow, deep = min(paths, key=len), max(paths, key=len)
    if len(shallow) != len(deep):
        pair = f"{names[paths.index(shallow)]} and {names[paths.index(deep)]}"
        if settled and not any(part.lower() in SPLIT_NAMES for path in paths for part in path):
            return (), [f"Folder names make no fields, because {pair} lie at different depths."]
        raise SourceError(
            f"{pair} lie at different depths, so it is not clear which folders are splits or classes. Move the "
            "odd file, narrow the source to a glob such as 'data/*/*/*', or pass --path-fields none."
        )
    levels = [set(level) for level in zip(*paths)]
    fields = [IGNORED] * len(levels)
    split = next((i for i, values in enumerate(levels) if _is_split_level(values)), None)
    varying = [i for i, values in enumerate(levels) if len(values) > 1 and i != split]
    if split is not None:
        fields[split] = "split"
    if split is not None and split + 1 < len(levels):
        fields[next((i for i in varying if i > split), split + 1)] = "label"
    elif len(varying) == 1:
        fields[varying[0]] = "label"
    notices = [
        f"Folders {listing(sorted(values), 4)} become the field {field}."
        for field, values in zip(fields, levels)
        if field != IGNORED
    ]
    if any(fields[i] == IGNORED for i in varying):
        notices.append("Some folder levels make no field. Name them with --path-fields, as in site/label.")
    return tuple(fields) if set(fields) != {IGNORED} else (), notices


def folder_values(names: list[str], levels: tuple[str, ...]) -> dict[str, list[str]]:
    """For each named level, every source's folder. The levels are the last ones of each path."""
    paths = [name.split("/")[:-1] for name in names]
    for name, path in zip(names, paths):
        if len(path) < len(levels):
            raise SourceError(
                f"{name} has {len(path)} folder level(s), and the path fields {'/'.join(levels)} need "
                f"{len(levels)}. Move the file, or change --path-fields."
            )
    # macOS and Linux spell an accented letter differently.
    return {
        level: [unicodedata.normalize("NFC", path[i - len(levels)]) for path in paths]
        for i, level in enumerate(levels)
        if level != IGNORED
    }
