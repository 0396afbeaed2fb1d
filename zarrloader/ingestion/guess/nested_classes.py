"""Class folders among other folders that vary too: in several sources, or with subjects below them."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.guess.folders import IGNORED, name_levels
from zarrloader.ingestion.guess.proposal import Proposal, Proposals
from zarrloader.ingestion.patterns import outline
from zarrloader.ingestion.plan.reading import LABEL
from zarrloader.ingestion.recipe import MAIN, Recipe

_SUBJECT = "subject"


def find_nested_classes(inventory: Inventory, recipe: Recipe) -> Proposals | None:
    """None where the folders are plain: no level varies, apart from one of splits and one of classes."""
    paths = list({tuple(file.source.name.split("/")[:-1]) for file in inventory.files})
    if recipe.path_fields is not None or len({len(path) for path in paths}) > 1:
        return None
    levels = [set(level) for level in zip(*paths)]
    plain = name_levels(levels)
    unnamed = [number for number, folders in enumerate(levels) if len(folders) > 1 and plain[number] == IGNORED]
    if not unnamed:
        return None

    def with_class_at(number: int) -> Proposal:
        fields = [IGNORED if name == LABEL else name for name in plain]
        fields[number] = LABEL
        if below := [other for other in unnamed if other > number]:
            fields[below[0]] = _SUBJECT
        examples = ", ".join(sorted(levels[number])[:2])
        return Proposal((f"folders such as {examples} as classes",), path_fields=tuple(fields))

    if LABEL in plain:
        return Proposals(others=tuple(map(with_class_at, unnamed)))
    likeliest = _class_level(unnamed, levels, paths, inventory.anchors)
    said_otherwise = recipe.labels or recipe.axes.get(MAIN) is not None
    if likeliest is None or said_otherwise or not _could_be_samples(inventory):
        return Proposals(others=tuple(map(with_class_at, unnamed)))
    others = (with_class_at(number) for number in unnamed if number != likeliest)
    return Proposals(with_class_at(likeliest), (*others, Proposal(path_fields=())))


def _class_level(
    varying: list[int], levels: list[set[str]], paths: list[tuple[str, ...]], anchors: Sequence[str]
) -> int | None:
    source_depth = min((anchor.count("/") for anchor in anchors if anchor), default=0)
    in_sources = [number for number in varying if number >= source_depth]
    shared = [number for number in in_sources if _recurs(number, paths)]
    if source_depth and shared:
        return shared[0]
    # Subjects, sessions and dates are numbered, and classes mostly are not.
    worded = [number for number in varying if len(set(map(outline, levels[number]))) > 1]
    classes = [number for number in varying if any("class" in folder.lower() for folder in levels[number])]
    return next(iter(classes or [number for number in worded if number in shared] or worded), None)


def _recurs(number: int, paths: list[tuple[str, ...]]) -> bool:
    """Whether the same folder names are found below different parents."""
    return len({path[number] for path in paths}) < len({path[: number + 1] for path in paths})


def _could_be_samples(inventory: Inventory) -> bool:
    shapes = {tuple(variable.data.shape for variable in file.contents.variables) for file in inventory.files}
    variables = inventory.files[0].contents.variables
    lengths = [variable.data.shape[0] for variable in variables if variable.data.shape[:1] not in ((), (1,))]
    share_a_count = len(set(lengths)) < len(lengths)
    return len(shapes) == 1 and not share_a_count and all(variable.axis is None for variable in variables)
