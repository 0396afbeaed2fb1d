"""Groups table files by their columns. The tables of one group hold further rows of the same fields."""

from __future__ import annotations

import re
from collections.abc import Mapping

from zarrloader.errors import SourceError
from zarrloader.tables.table import RecordedChoices, TableFile

#: The name of a competition's example submission. It has the test table's ids and the training table's target, with
#: made-up values, so it must not join either.
_SUBMISSION = re.compile(r"(?i)(sample|gender|example).?submission|submission.?(format|example|template|sample)")


def is_a_submission(name: str) -> bool:
    return bool(_SUBMISSION.search(name.rpartition("/")[2]))


def group_by_columns(tables: Mapping[str, TableFile]) -> list[list[str]]:
    """Return the tables' names in groups, with the widest group first.

    A table may lack some of its group's columns, as a test set lacks the target.
    """
    alike: dict[tuple[frozenset[str], bool], list[str]] = {}
    for name, table in tables.items():
        # Without a header, nothing says which column a narrower table lacks.
        may_differ = table.has_header and not is_a_submission(name)
        alike.setdefault((frozenset(table.columns), may_differ), []).append(name)
    groups: list[tuple[set[str], bool, list[str]]] = []
    for (columns, may_differ), names in sorted(alike.items(), key=lambda item: len(item[0][0]), reverse=True):
        for known, group_may_differ, members in groups:
            if columns == known or (may_differ and group_may_differ and _belongs(columns, known)):
                known |= columns
                members += names
                break
        else:
            groups.append((set(columns), may_differ, names))
    place = {name: number for number, name in enumerate(tables)}
    return [sorted(members, key=place.__getitem__) for _, _, members in groups]


def _belongs(names: frozenset[str], known: set[str]) -> bool:
    """Whether a table with these columns shares enough of them with a group: about half of all that the two have."""
    shared, together = len(names & known), len(names | known)
    return 2 * shared >= together if names <= known else 2 * shared > together


def require_alike_ends(tables: Mapping[str, TableFile], earlier: RecordedChoices) -> RecordedChoices:
    """Stop if ``--header`` or ``--footer`` skips real headers or footers in some tables, and a row in another.

    The options apply to all tables alike. The result is what the store should record, so that appends are checked too.
    """
    remembered = {}
    for option in ("--header", "--footer"):
        taken = {
            name: table.skipped_by_option[option] for name, table in tables.items() if option in table.skipped_by_option
        }
        key = f"{option} takes lines unlike rows"
        if key in earlier or None in taken.values():
            remembered[key] = "yes"
            if row := next((f"{name}: {line}" for name, line in taken.items() if line), None):
                raise SourceError(
                    f"{row} looks like a row, and {option} would pass over it. In other tables it passes over lines "
                    f"that do not. Give all tables the same lines, or append this one with its own {option}."
                )
    return remembered
