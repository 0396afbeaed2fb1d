"""Reads a label table from JSON: JSON Lines, a list of objects, an object with an entry for each sample, or COCO."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from zarrloader.errors import SourceError
from zarrloader.tables.grid import CellGrid, Line, cell_text, text_lines

Record = dict[str, Any]
#: For an object with an entry for each sample, the name of the column that gets the entries' keys.
_KEY = "key"
#: These keys only number COCO's annotations and images, and are left out.
_COCO_NUMBERS = ("id", "image_id")


def json_grid(text: str, origin: str) -> CellGrid:
    """Parse JSON into a grid whose line 0 has the keys. A list or an object in a cell stays JSON text."""
    try:
        document = json.loads(text)
    except RecursionError:
        raise SourceError(f"{origin} is nested too deeply to be a table. Give each sample one flat object.") from None
    except ValueError as error:
        return _grid(_objects_by_line(text, origin, error), origin)
    if isinstance(document, dict) and not any(isinstance(value, list | dict) for value in document.values()):
        if origin.lower().endswith((".jsonl", ".ndjson")):
            return _grid({1: document}, origin)
        pairs = enumerate(document.items(), 1)
        return CellGrid(origin, [Line(number, [_cell(name), _cell(label)]) for number, (name, label) in pairs])
    return _grid(dict(enumerate(_records(document, origin), 1)), origin)


def _objects_by_line(text: str, origin: str, as_a_whole: ValueError) -> dict[int, Record]:
    """Parse JSON Lines. ``as_a_whole`` is the error from parsing the text as one document."""
    objects: dict[int, Record] = {}
    for number, row in enumerate(text_lines(text), 1):
        try:
            objects[number] = {**json.loads(row.strip() or "{}")}
        except (ValueError, TypeError, RecursionError):
            if not any(objects.values()):
                raise SourceError(f"{origin} is not valid JSON: {as_a_whole}. Correct the file.") from None
            raise SourceError(f"{origin}, line {number} is not a JSON object. Give each object one line.") from None
    return objects


def _records(document: Any, origin: str) -> list[Record]:
    """Find the list of samples in a JSON document."""
    if _are_objects(document):
        return list(document)
    if isinstance(document, dict):
        if _are_objects(list(document.values())):
            return [{_KEY: name} | record for name, record in document.items()]
        if _are_objects(document.get("images")) and {"id", "file_name"} <= document["images"][0].keys():
            return _coco_records(document, origin)
        if len(lists := list(filter(_are_objects, document.values()))) == 1:
            return list(lists[0])
        if origin.lower().endswith((".jsonl", ".ndjson")):
            return [document]
    raise SourceError(
        f"{origin} is not a table: it should be a list with an object for each sample, or an object with an entry for "
        "each. Load it with json, and give the labels to add_fields."
    )


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _coco_records(document: Record, origin: str) -> list[Record]:
    """Make a record for each annotation, with its image's name. Without annotations, make one for each image."""
    try:
        files = {image["id"]: image["file_name"] for image in document["images"]}
        categories = {category["id"]: category["name"] for category in document.get("categories", ())}
        records = []
        for annotation in document.get("annotations", ()):
            record = {"file_name": files[annotation["image_id"]]}
            if categories and "category_id" in annotation:
                record["category"] = categories[annotation["category_id"]]
            records.append(record | {key: value for key, value in annotation.items() if key not in _COCO_NUMBERS})
    except (KeyError, TypeError, AttributeError) as error:
        raise SourceError(
            f"{origin} looks like COCO's format, but an annotation, image or category lacks {error}. Correct that."
        ) from None
    return records or [{"file_name": name} for name in files.values()]


def _grid(records: Mapping[int, Record], origin: str) -> CellGrid:
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    lines = [Line(number, [_cell(record.get(key)) for key in keys]) for number, record in records.items() if record]
    return CellGrid(origin, [Line(0, keys), *lines])


def _cell(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return repr(value) if isinstance(value, float) else cell_text(value)
