"""Renames the field from folders that were guessed to be classes, if the files show that they are something else.

``completion`` calls it last, because the names of the files' own fields are not known earlier. The new name is recorded
in the recipe, so an append uses it too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from zarrloader.ingestion.guess.levels import FOLDER
from zarrloader.ingestion.guess.proposal import field_name
from zarrloader.ingestion.patterns import LABEL
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.subjects import SUBJECT, names_a_subject

#: The field for folders that each hold the cells of one donor or run. The name "sample" is reserved.
_SAMPLE_ID = "sample_id"


def without_false_label(interpretation: Interpretation) -> Interpretation:
    """Keep folders from being ``label`` if a variable or a label table has that name, or if each is a run of cells."""
    if (folders := interpretation.folders.get(LABEL)) is None:
        return interpretation
    columns = interpretation.labels.columns if interpretation.labels else ()
    taken = [*interpretation.variable_fields, *columns]
    if _are_runs_of_cells(folders, interpretation):
        wanted = _SAMPLE_ID
    elif LABEL in map(str.lower, taken):
        wanted = SUBJECT if all(map(names_a_subject, set(folders))) else FOLDER
    else:
        return interpretation
    name = field_name(wanted, [*taken, *interpretation.folders])
    old, new = f"the field {LABEL}", f"the field {name}"
    levels = tuple(level.replace(LABEL, name) for level in interpretation.recipe.path_fields or ())
    return replace(
        interpretation,
        recipe=replace(interpretation.recipe, path_fields=levels),
        folders={name if level == LABEL else level: cells for level, cells in interpretation.folders.items()},
        notices=tuple(line.replace(f"become {old}.", f"become {new}.") for line in interpretation.notices),
        reasons=tuple(each._replace(answer=new) if each.answer == old else each for each in interpretation.reasons),
    )


def _are_runs_of_cells(folders: Sequence[str], interpretation: Interpretation) -> bool:
    """Whether each folder holds one matrix of cells. Folders with several, such as healthy and ill, may be classes."""
    are_cells = all(cohort.example.contents.holds_cells for cohort in interpretation.cohorts)
    return are_cells and len(set(folders)) == len(folders)
