"""Decides whether the small text files that belong to samples ("notes") hold text, or lines of numbers such as YOLO's
boxes.

``prepare`` calls it before the guess. The decision needs all the files of a field, so a file's reader cannot make it.
"""

from __future__ import annotations

from dataclasses import replace

from zarrloader.arrays import Shape
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.patterns import files_part, match_below
from zarrloader.ingestion.recipe import TEXT_TYPES, Recipe
from zarrloader.sources.whole_files import NOTE, NoteText, as_numbers, ending_of
from zarrloader.store.store import Store


def settle_notes(inventory: Inventory, recipe: Recipe, base: Store | None) -> Inventory:
    """Read a field's notes as numbers if every one of them holds only numbers. A single caption may well be "1 2 3"."""
    notes = [file for file in inventory.files if file.contents.format == NOTE]
    if not notes:
        return inventory
    if base is not None and not recipe.fields and len(notes) < len(inventory.files):
        name = notes[0].source.name
        raise SourceError(
            f"{name} belongs to a sample, and {base.storage.url} has no field for such files. To go on without them, "
            f"pass --ignore '*{ending_of(name)}'. To store them, ingest everything again with --overwrite."
        )
    patterns = {name: pattern for name, where in recipe.fields.items() if (pattern := files_part(where))}
    anchors = frozenset(inventory.anchors)
    others = (file.source.name for file in inventory.files if file.contents.format != NOTE)
    of_samples = {level for name in others for level in name.split("/")[:-1]}

    def field_of(name: str) -> str:
        """Return the field that a note will belong to: the one whose pattern matches, or one named by folder or
        extension.
        """
        named = (field for field, pattern in patterns.items() if match_below(pattern, name, anchors))
        own_folders = (level for level in name.split("/")[:-1] if level not in of_samples)
        return next(named, "") or next(own_folders, ending_of(name)[1:])

    by_field = grouped(notes, lambda file: field_of(file.source.name))
    changed: dict[str, SourceFile] = {}
    for field, files in by_field.items():
        if recipe.dtypes.get(field) not in TEXT_TYPES and (shape := _shape_of_numbers(field, files, base)):
            changed |= {file.source.url: file._replace(contents=as_numbers(file.contents, shape)) for file in files}
    return replace(inventory, files=tuple(changed.get(file.source.url, file) for file in inventory.files))


def _shape_of_numbers(field: str, files: list[SourceFile], base: Store | None) -> Shape | None:
    """Return the shape of the field's samples, or None if they stay text. A single number in each file stays text."""
    texts = [
        data for file in files if isinstance(data := file.contents.variables[0].data, NoteText) and data.are_numbers
    ]
    if len(texts) < len(files):
        return None
    widths = {width for text in texts for width in text.widths}
    if base is not None:
        shape = base.fields[field].shape if field in base.fields else ()
        if len(shape) != 2:
            return None
        if shape[1] is None or widths <= {shape[1]}:
            return shape
    elif max((text.count for text in texts), default=0) < 2:
        return None
    return None, widths.pop() if len(widths) == 1 else None
