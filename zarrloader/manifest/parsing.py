"""Documents from hand-edited JSON and from arguments, with errors that point at the mistake."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.model import FORMAT, Data, Document, EpochRecord, Members, Model, Order, Rule
from zarrloader.text import suggest

_MOST_PROBLEMS = 10
_LONGEST_QUOTE = 60
_MODEL_UNDER_KEY: dict[str, type[Model]] = {
    "rules": Rule,
    "order": Order,
    "data": Data,
    "splits": Members,
    "epochs": EpochRecord,
}


def parse_json(data: bytes | str, origin: str) -> dict[str, Any]:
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
        raise ManifestError(f"{origin} has manifest format {found}; this release reads up to {FORMAT}. Upgrade it.")
    return content


def _problems(error: ValidationError) -> Iterable[str]:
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


M = TypeVar("M", bound=Model)


def from_options(model: type[M], options: dict[str, Any]) -> M:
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
