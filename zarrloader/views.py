"""Tables that show as plain text or as HTML. Their cells are always text, never markup."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from zarrloader.text import printable

if TYPE_CHECKING:
    from jinja2 import Environment

_NUMBER_OR_EMPTY = re.compile(r"[-\d,.]+ ?(%|x|[KMGT]?B)?|")


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]

    def numeric_columns(self) -> list[bool]:
        """Which columns to align to the right. The first holds names, even where they look like numbers."""
        others = range(1, len(self.head))
        return [False, *(all(_NUMBER_OR_EMPTY.fullmatch(row[column]) for row in self.rows) for column in others)]

    def lines(self) -> list[str]:
        rows = [[printable(cell) for cell in row] for row in [self.head, *self.rows]]
        columns = []
        for cells, numeric in zip(zip(*rows), self.numeric_columns()):
            width = max(map(len, cells))
            align = str.rjust if numeric else str.ljust
            columns.append([align(cell, width) for cell in cells])
        return ["  ".join(cells) for cells in zip(*columns)]


@dataclass(frozen=True)
class View:
    """How an object shows at a prompt and in a notebook."""

    title: str
    note: str
    table: Table

    def text(self) -> str:
        indented = [f"  {line}".rstrip() for line in self.table.lines()]
        return "\n".join([printable(f"{self.title}: {self.note}"), *indented])

    def html(self) -> str:
        return render("view.html", view=self)


def render(template: str, **values: Any) -> str:
    """Fill in a file of ``templates/``. All text is escaped, and its control characters are spelt out."""
    return _templates().get_template(template).render(values)


@cache
def _templates() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # not needed to open a repository

    def spelt_out(value: object) -> object:
        is_markup = hasattr(value, "__html__")  # what a macro returns
        return value if is_markup else printable(value)

    return Environment(
        loader=PackageLoader("zarrloader"),
        autoescape=True,
        finalize=spelt_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
