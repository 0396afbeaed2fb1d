"""Builds validated documents and rules from JSON or from arguments, with errors that point at the mistake."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.model import FORMAT, DescribedData, Document, EpochRecord, Members, Model, Order, Rule
from zarrloader.storage import Location
from zarrloader.text import suggest

#: An exported manifest: its path, its JSON text, or that as a dict.
Export = Location | Mapping[str, Any]

_MOST_PROBLEMS = 10
_LONGEST_QUOTE = 60
#: What errors call an export that is not a file.
UNNAMED = "The manifest"
_MODEL_UNDER_KEY: dict[str, type[Model]] = {
    "rules": Rule,
    "order": Order,
    "data": DescribedData,
    "splits": Members,
    "epochs": EpochRecord,
}


def parse_json(data: bytes | str, origin: str) -> dict[str, Any]:
    """Parse a manifest's text. Repeated keys and newer formats are refused, and errors begin with ``origin``."""

    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise ManifestError(f"{origin}: the key {key!r} is given twice in one object. Remove one.")
            seen[key] = value
        return seen

    try:
        text = data.removeprefix("\ufeff") if isinstance(data, str) else data
        content = json.loads(text, object_pairs_hook=no_repeats)
    except json.JSONDecodeError as error:
        before = error.doc[: error.pos].rstrip()
        if before.endswith(",") and error.doc[error.pos : error.pos + 1] in "]}":
            error = json.JSONDecodeError("A stray comma", error.doc, len(before) - 1)
        raise ManifestError(
            f"{origin}, line {error.lineno}, column {error.colno}: {error.msg}. Correct the JSON."
        ) from None
    except (ValueError, RecursionError):
        raise ManifestError(f"{origin} is not JSON text. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise ManifestError(f"{origin} is not a manifest. Start from `zarrloader manifest export`.")
    if isinstance(found := content.get("format"), int) and found > FORMAT:
        raise ManifestError(
            f"{origin} has manifest format {found}; this release reads up to {FORMAT}. Upgrade zarrloader."
        )
    return content


def _problems(error: ValidationError) -> Iterable[str]:
    """Reword pydantic's errors, as one sentence for each that begins with the path of the wrong key."""
    for item in error.errors()[:_MOST_PROBLEMS]:
        path = item["loc"]
        cause = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            owner = _MODEL_UNDER_KEY.get(str(path[0]), Document)
            keys = [key for key in owner.model_fields if key != "schema_"]
            cause = f"unknown key. {suggest(str(path[-1]), keys)}"
        elif item["type"] not in ("missing", "value_error"):
            cause += f", not {str(item['input'])[:_LONGEST_QUOTE]!r}"
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
        if place:
            yield f"{place}: {cause.rstrip('.')}."
        else:
            yield f"{cause[0].upper()}{cause[1:]}."


def parse_document(content: dict[str, Any], origin: str) -> Document:
    try:
        return Document.model_validate(content)
    except ValidationError as error:
        raise ManifestError("\n".join(f"{origin}: {problem}" for problem in _problems(error))) from None


def is_json_text(text: str) -> bool:
    return text.lstrip("\ufeff \t\r\n").startswith("{")


def read_export(export: Export) -> tuple[Document, str]:
    """Parse an exported manifest. Also return the name by which errors refer to it, which is usually its path."""
    text, origin = _text_of(export)
    document = parse_document(parse_json(text, origin), origin)
    if document.extends is not None:
        raise ManifestError(
            f"{origin} has only what {document.ref} adds to another version. Start from `zarrloader manifest export`."
        )
    return document, origin


def _text_of(export: Export) -> tuple[bytes | str, str]:
    if isinstance(export, Mapping):
        try:
            return json.dumps(dict(export)), UNNAMED
        except (TypeError, ValueError) as error:
            raise ManifestError(f"{UNNAMED} is not JSON data: {error}. Use plain numbers, text and lists.") from None
    if isinstance(export, str) and is_json_text(export):
        return export, UNNAMED
    path = local_path(export)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(), path
    except OSError as error:
        raise ManifestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def local_path(location: Location) -> str:
    path = os.fspath(location)
    if "://" in path:  # not quoted, since it may hold credentials
        raise UsageError("A manifest file must be on this machine, not at a URL. Give the path of a local copy.")
    return path


_Part = TypeVar("_Part", bound=Model)


def from_options(model: type[_Part], options: dict[str, Any]) -> _Part:
    """Build part of a document from a caller's arguments."""
    try:
        return model.model_validate(options)
    except ValidationError as error:
        raise UsageError(" ".join(_problems(error))) from None


def make_rule(**keys: Any) -> Rule:
    """A rule from arguments in which None means not given, except that ``to=None`` excludes."""
    return from_options(Rule, {key: value for key, value in keys.items() if value is not None or key == "to"})


def condition_list(conditions: str | Iterable[str] | None) -> list[str] | None:
    if isinstance(conditions, str):
        return [conditions]
    return list(conditions or ()) or None
