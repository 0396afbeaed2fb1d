"""Decides which fields of images are stored as arrays of pixels, and not as the encoded bytes of their files.

Arrays are cut into tiles, so the loader can read a patch without decoding a whole image. ``prepare`` calls this.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import CohortChoices, Interpretation
from zarrloader.ingestion.recipe import ARRAY
from zarrloader.media import CONTENTS, Content, content_for_field
from zarrloader.sources.image_arrays import image_as_array
from zarrloader.sources.protocol import Variable
from zarrloader.sources.whole_files import IMAGE, is_large_tiff
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.store import Store


def with_image_arrays(interpretation: Interpretation, inventory: Inventory, base: Store | None) -> Interpretation:
    """Turn the fields into arrays that ``--dtype NAME=array`` names, or that the store has as arrays already.

    If a new store takes any large TIFF, every other field of images is converted too, except for ordinary RGB pictures.
    """
    asked, contents = interpretation.recipe.dtypes, _contents_of_images(interpretation)
    if base is not None:
        keys = [key for key in contents if key in base.fields and base.fields[key].kind == "number"]
    else:
        keys = [key for key in contents if asked.get(key) == ARRAY]
    interpretation = _converted(interpretation, keys)
    if base is not None or not _takes_large_tiffs(interpretation, inventory):
        return interpretation
    for key, own in contents.items():
        is_open = key not in keys and asked.get(key) not in CONTENTS
        if is_open and all(content_for_field(key, content) != "rgb" for content in own):
            converted = _converted(interpretation, [key])
            # Arrays must agree in their number of axes, so images that differ in that stay encoded.
            if len({len(each.choices[key].example.shape) for each in converted.cohorts if key in each.choices}) == 1:
                interpretation = converted
    return interpretation


def _contents_of_images(interpretation: Interpretation) -> dict[str, set[Content]]:
    """For each field whose samples are image files, return the ways in which those files are decoded."""
    found: dict[str, set[Content | None]] = {}
    for cohort in interpretation.cohorts:
        for key, choice in cohort.choices.items():
            data = choice.example.variable.data
            found.setdefault(key, set()).add(data.elements.content if data.elements and not data.shape else None)
    return {key: set(filter(None, own)) for key, own in found.items() if own <= {"rgb", "pixels", "hyperstack"}}


def _takes_large_tiffs(interpretation: Interpretation, inventory: Inventory) -> bool:
    large = {file.source.url for file in inventory.files if is_large_tiff(file.contents)}
    return bool(large) and any(source.url in large for source in (*interpretation.sources, *interpretation.partners))


def _converted(interpretation: Interpretation, keys: list[str]) -> Interpretation:
    """Replace the variables of these fields by their pixels. The cohorts are made anew, since shapes are now known."""
    if not keys:
        return interpretation

    def with_arrays(pair: tuple[VariableGroup, CohortChoices]) -> VariableGroup:
        group, cohort = pair
        variables = group.variables
        for key in (key for key in keys if key in cohort.choices):
            image = cohort.choices[key].select(group).variable
            data, axes = image_as_array(group.source_of(key))
            variables = _replaced(variables, image, replace(image, data=data, labelled=axes, path=IMAGE))
        return replace(group, variables=variables)

    cohorts: dict[Hashable, CohortChoices] = {}
    groups = []
    converted = parallel_map(with_arrays, interpretation.groups, interpretation.sources[0].storage.threads)
    for group, (_, old) in zip(converted, interpretation.groups, strict=True):
        if (alike := (old, group.signature())) not in cohorts:
            choices = {
                key: replace(each, example=each.selector.select(group))
                for key, each in old.choices.items()
                if key in keys
            }
            cohorts[alike] = CohortChoices(group, old.rows, {**old.choices, **choices})
        groups.append((group, cohorts[alike]))
    return replace(interpretation, groups=tuple(groups), image_arrays=(*interpretation.image_arrays, *keys))


def _replaced(variables: Mapping[str, Variable], old: Variable, new: Variable) -> dict[str, Variable]:
    return {name: new if variable is old else variable for name, variable in variables.items()}
