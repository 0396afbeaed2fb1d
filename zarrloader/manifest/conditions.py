"""Conditions such as ``label=cat,dog`` and ``age>=18``. They are parsed, never evaluated as code."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.labels import column, scalar_field
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import natural_key, suggest

_FORM = re.compile(r"\s*(.+?)\s*(!=|<=|>=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

Test = Callable[[Array], Array]


def matching(store: Store, conditions: list[str], start: int, stop: int, strict: bool) -> Array:
    """Which rows from ``start`` to ``stop`` meet every condition.

    ``strict`` refuses a category that does not exist, since that is nearly always a typing mistake.
    """
    mask = np.ones(stop - start, bool)
    for condition in conditions:
        parts = _FORM.fullmatch(condition)
        if not parts:
            raise UsageError(
                f"{condition!r} is not a condition. Write FIELD=VALUE[,VALUE...], or use !=, <, <=, > or >=."
            )
        name, sign, right = parts.groups()
        field = scalar_field(store, name)
        if field.kind == "category":
            names = store.categories(name)
            test: Test = _text_test(sign, right, names if strict else None, condition)(
                np.append(names, np.array([None]))
            ).take
        elif field.kind == "text":
            test = _text_test(sign, right, None, condition)
        else:
            test = _number_test(field, sign, right, condition)
        for rows, values in column(store, field, start, stop):
            mask[rows.start - start : rows.stop - start] &= test(values)
    return mask


def _text_test(sign: str, right: str, known: Array | None, condition: str) -> Test:
    if sign in _ORDERINGS:
        compare, bound = _ORDERINGS[sign], natural_key(right)
        return lambda values: np.array([v is not None and compare(natural_key(v), bound) for v in values], bool)

    def test(values: Array) -> Array:
        texts = [value or "" for value in values.tolist()]  # an empty value asks for the missing
        present = set(texts) | {""}
        wanted: set[str] = set()
        # A name that holds a comma or a bracket is first taken as it stands.
        for item in [right] if right in present else [item.strip() for item in right.split(",")]:
            if item in present:
                found = {item}
            else:
                found = {t for t in present if t and fnmatchcase(t, item)} if set(item) & set("*?[") else set()
            if not found and known is not None:
                raise ManifestError(f"In {condition!r}, {item!r} matches no rows. {suggest(item, known)}")
            wanted |= found
        return np.array([text in wanted for text in texts], bool) ^ (sign == "!=")

    return test


def _number_test(field: Field, sign: str, right: str, condition: str) -> Test:
    def parse(text: str) -> Any:
        text = text.strip()
        try:
            if field.kind == "time":
                return np.array(text).astype(field.dtype.kind + "8")
            if text.lower() in ("true", "false"):
                return text.lower() == "true"
            return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text or "nan")
        except ValueError:
            raise UsageError(
                f"In {condition!r}, {text!r} is not a value of {field.name}, which holds {field.dtype}. "
                "Give numbers, or a range with >= and <."
            ) from None

    if sign in _ORDERINGS:
        bound = parse(right)
        return lambda values: _ORDERINGS[sign](values, bound)
    wanted = [parse(item) for item in right.split(",")]

    def test(values: Array) -> Array:
        found = np.zeros(len(values), bool)
        for value in wanted:
            found |= values != values if value != value else values == value
        return found ^ (sign == "!=")

    return test
