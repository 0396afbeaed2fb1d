"""Which fields of images are stored as arrays of their pixels, so that a patch does not cost a whole image."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.plan.groups import Group
from zarrloader.ingestion.plan.reading import CohortReading, Reading
from zarrloader.ingestion.recipe import ARRAY
from zarrloader.media import CONTENTS, Content, for_field
from zarrloader.sources.image_arrays import image_as_array
from zarrloader.sources.protocol import Variable
from zarrloader.sources.whole_files import IMAGE, is_large_tiff
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.store import Store


def with_image_arrays(reading: Reading, inventory: Inventory, base: Store | None) -> Reading:
    """Where there are large TIFFs, all images but ordinary pictures are arrays. An append follows the store."""
    asked, contents = reading.recipe.dtypes, _contents_of_images(reading)
    if base is not None:
        keys = [key for key in contents if key in base.fields and base.fields[key].kind == "number"]
    else:
        keys = [key for key in contents if asked.get(key) == ARRAY]
    reading = _converted(reading, keys)
    if base is not None or not _takes_large_tiffs(reading, inventory):
        return reading
    for key, own in contents.items():
        is_open = key not in keys and asked.get(key) not in CONTENTS
        if is_open and all(for_field(key, content) != "rgb" for content in own):
            converted = _converted(reading, [key])
            # Only images that stay encoded can differ in their number of axes.
            if len({len(each.choices[key].example.shape) for each in converted.cohorts if key in each.choices}) == 1:
                reading = converted
    return reading


def _contents_of_images(reading: Reading) -> dict[str, set[Content]]:
    """For each field whose samples are image files, how those would be decoded."""
    found: dict[str, set[Content | None]] = {}
    for cohort in reading.cohorts:
        for key, choice in cohort.choices.items():
            data = choice.example.variable.data
            found.setdefault(key, set()).add(data.elements.content if data.elements and not data.shape else None)
    return {key: set(filter(None, own)) for key, own in found.items() if own <= {"rgb", "pixels", "hyperstack"}}


def _takes_large_tiffs(reading: Reading, inventory: Inventory) -> bool:
    large = {file.source.url for file in inventory.files if is_large_tiff(file.contents)}
    return bool(large) and any(source.url in large for source in (*reading.sources, *reading.partners))


def _converted(reading: Reading, keys: list[str]) -> Reading:
    if not keys:
        return reading

    def with_arrays(pair: tuple[Group, CohortReading]) -> Group:
        group, cohort = pair
        variables = group.variables
        for key in (key for key in keys if key in cohort.choices):
            image = cohort.choices[key].select(group).variable
            data, axes = image_as_array(group.source_of(key))
            variables = _replaced(variables, image, replace(image, data=data, labelled=axes, path=IMAGE))
        return replace(group, variables=variables)

    cohorts: dict[Hashable, CohortReading] = {}
    groups = []
    converted = parallel_map(with_arrays, reading.groups, reading.sources[0].storage.threads)
    for group, (_, old) in zip(converted, reading.groups, strict=True):
        if (alike := (old, group.signature())) not in cohorts:
            choices = {
                key: replace(each, example=each.selector.select(group))
                for key, each in old.choices.items()
                if key in keys
            }
            cohorts[alike] = CohortReading(group, old.rows, {**old.choices, **choices})
        groups.append((group, cohorts[alike]))
    return replace(reading, groups=tuple(groups), image_arrays=(*reading.image_arrays, *keys))


def _replaced(variables: Mapping[str, Variable], old: Variable, new: Variable) -> dict[str, Variable]:
    return {name: new if variable is old else variable for name, variable in variables.items()}
