"""Hides the names of the files whose rows are all erased.

A name such as ``scans/jane-doe.npy`` is personal data too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from zarrloader.arrays import Array
from zarrloader.ingestion.patterns import file_patterns, match_below
from zarrloader.ingestion.record import SourceRecord
from zarrloader.store.blanking import codes_in_use
from zarrloader.store.erasure import hidden_name, is_hidden
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store


def files_to_hide(store: Store, erased: Array) -> list[int]:
    """The ``source_file`` codes of the files that have no row left, and of the files that pair only with those."""
    record = SourceRecord.of(store)
    in_use = codes_in_use(store.arrays[SOURCE_FILE], len(store.categories(SOURCE_FILE)), erased)
    files = {code: source for code, source in enumerate(record.sources) if source.is_a_file}
    with_rows = {code for code, source in files.items() if source.has_rows}
    left = {code for code in with_rows if in_use[code] or any(in_use[part.code] for part in files[code].parts)}
    gone = [code for code in with_rows - left if not is_hidden(files[code].path)]

    @cache
    def placeholders(code: int) -> list[dict[str, str]]:
        return list(_placeholders(record, code))

    @cache
    def only_in_gone(names: tuple[str, ...]) -> set[tuple[str | None, ...]]:
        ours, others = (
            {tuple(map(values.get, names)) for code in codes for values in placeholders(code)} for codes in (gone, left)
        )
        return ours - others

    partners = (code for code, source in files.items() if gone and not source.has_rows and not is_hidden(source.path))
    paired = [
        code
        for code in partners
        if any(tuple(each.values()) in only_in_gone(tuple(each)) for each in placeholders(code))
    ]
    return sorted([*gone, *paired])


def _placeholders(record: SourceRecord, code: int) -> Iterator[dict[str, str]]:
    """For each of the recipe's patterns that a file matches, the values of the placeholders. Files pair by those."""
    source = record.sources[code]
    recipe = record.recipes[source.recipe]
    for pattern in file_patterns(recipe.fields):
        if pattern.names and (found := match_below(pattern, source.path, recipe.anchors)):
            yield dict(zip(pattern.names, found[1]))


def with_hidden_names(document: Mapping[str, Any], codes: list[int]) -> dict[str, Any]:
    """The list of sources, with the names of some files hidden, and those of the folders that held only such files."""
    names = {document["sources"][code]["path"] for code in codes}
    others = {source["path"] for source in document["sources"]} - names
    names |= _folders(names) - _folders(others)

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {hidden(key): hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(hidden, value))
        return hidden_name(value) if isinstance(value, str) and value in names else value

    def with_hidden(item: Mapping[str, Any], key: str) -> dict[str, Any]:
        return {**item, key: hidden(item[key])} if key in item else dict(item)

    return with_hidden(document, "parts") | {
        "sources": [with_hidden(source, "path") for source in document["sources"]],
        "recipes": [with_hidden(recipe, "anchors") for recipe in document["recipes"]],
    }


def _folders(names: set[str]) -> set[str]:
    return {f"{name.rsplit('/', up)[0]}/" for name in names for up in range(1, name.count("/") + 1)}
