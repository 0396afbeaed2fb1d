"""Checks for two ways in which a file can be incomplete. ``conventions`` runs both checks after the guess.

A variable may be impossible to read, as behind a broken link. Or parts of an array were never written, so that its
library would return fill values for them.
"""

from __future__ import annotations

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import Pattern
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.matches import parse_field_options
from zarrloader.ingestion.plan.taken import TakenVariable, named_fields, taken_in
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.protocol import Skipped

_MOST_NOTICES = 5


def refuse_unreadable_variables(inventory: Inventory, interpretation: Interpretation, request: IngestRequest) -> None:
    """Stop if a variable that the format marks as needed cannot be read, unless the user named other fields."""
    needed = [(file, item) for file in inventory.files for item in file.contents.skipped if item.needed]
    if not needed:
        return
    fields = interpretation.recipe.fields
    patterns = [option.variable for option in parse_field_options(fields, inventory)] if fields else []
    for file, item in needed:
        if any(isinstance(pattern, Pattern) and _may_match(pattern, item.name) for pattern in patterns):
            raise _cannot_take(file, item, "")
        if not request.recipe.fields:
            command = request.with_recipe(fields=named_fields(interpretation)).command()
            raise _cannot_take(file, item, f" To go on without it:\n    {command}")


def _may_match(pattern: Pattern, name: str) -> bool:
    """Whether a pattern could match ``name`` or something below it, since a broken link may stand for a whole group."""
    below = pattern.text.split("/")[name.count("/") + 1 :]
    return pattern.match("/".join([name, *below])) is not None


def _cannot_take(file: SourceFile, item: Skipped, ending: str) -> SourceError:
    return SourceError(f"{file.source.url}: cannot take {item.name}: {item.reason}.{ending}")


def check_unwritten_values(interpretation: Interpretation, request: IngestRequest) -> list[str]:
    """Return notices about values that were never written.

    If the last rows are unwritten, the writer probably stopped early. That is an error unless the user named the
    fields.
    """
    notices = []
    for group, cohort in interpretation.groups:
        if not any(variable.unwritten for variable in group.variables.values()):
            continue
        for taken in taken_in(group, cohort):
            if unwritten := taken.variable.unwritten:
                if unwritten.rows is not None and taken.axis == 0 and not request.recipe.fields:
                    raise _stopped_early(
                        taken, unwritten.rows, request.with_recipe(fields=named_fields(interpretation))
                    )
                notices.append(
                    f"In {taken.field} of {taken.source.name}, {unwritten.how_much} were never written. "
                    f"They are stored as {unwritten.fill}."
                )
    if len(notices) > _MOST_NOTICES:
        notices[_MOST_NOTICES:] = [f"{len(notices) - _MOST_NOTICES:,} more arrays have parts that were never written."]
    return notices


def _stopped_early(taken: TakenVariable, rows: int, accepting: IngestRequest) -> SourceError:
    return SourceError(
        f"{taken.source.url}: the rows of {taken.field} from {rows:,} on, of {taken.variable.data.shape[0]:,}, were "
        "never written. Finish the file, or copy the written rows to a new one. To store fill values for them, name "
        f"the fields:\n    {accepting.command()}"
    )
