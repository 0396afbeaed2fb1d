"""A titled table that shows as plain text or as HTML. Its cells are always text, never markup."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from zarrloader.text import printable

_NUMBER = re.compile(r"[-\d,.]+ ?(%|x|[KMGT]?B)?|")


def numeric_columns(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[bool]:
    return [i > 0 and all(_NUMBER.fullmatch(row[i]) for row in rows) for i in range(len(head))]


def html_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    sides = ["right" if numeric else "left" for numeric in numeric_columns(head, rows)]

    def line(tag: str, cells: Sequence[str]) -> str:
        parts = (f'<{tag} style="text-align:{s}">{escape(printable(c))}</{tag}>' for s, c in zip(sides, cells))
        return f"<tr>{''.join(parts)}</tr>"

    return f"<table><thead>{line('th', head)}</thead><tbody>{''.join(line('td', r) for r in rows)}</tbody></table>"


@dataclass(frozen=True)
class View:
    title: str
    note: str
    head: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in [self.head, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*lines)]
        numeric = numeric_columns(self.head, self.rows)
        cells = [[c.rjust(w) if n else c.ljust(w) for c, w, n in zip(row, widths, numeric)] for row in lines]
        table = [f"  {'  '.join(row)}".rstrip() for row in cells]
        return "\n".join([printable(f"{self.title}: {self.note}"), *table])

    def html(self) -> str:
        title, note = escape(printable(self.title)), escape(printable(self.note))
        return f"<div><p><strong>{title}</strong><br>{note}</p>{html_table(self.head, self.rows)}</div>"
