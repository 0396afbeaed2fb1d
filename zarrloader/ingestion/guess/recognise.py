"""Put together what the recognisers find in folders, file names and variable names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.file_families import Families, Support, find_families
from zarrloader.ingestion.guess.folders import name_levels
from zarrloader.ingestion.guess.keyed_variables import KeyedVariables, find_keyed_variables
from zarrloader.ingestion.guess.nested_classes import find_nested_classes
from zarrloader.ingestion.guess.proposal import Omission, Proposal, Proposals, field_name
from zarrloader.ingestion.guess.split_variables import find_split_variables
from zarrloader.ingestion.guess.templates import CLASS_PLACES, Templater, levels_of, split_word_level, split_words
from zarrloader.ingestion.guess.words import is_surely_a_label
from zarrloader.ingestion.patterns import FILES_END, compile_pattern, escape
from zarrloader.ingestion.plan.groups import whole_file
from zarrloader.ingestion.plan.matches import resolve_targets
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.ingestion.recipe import Recipe
from zarrloader.text import listing

_MOST_DOUBTS = 3
_MOST_CLASSES_IN_NAMES = 1000
#: As in data.npz beside data_test.npz, where only some names say which split they are.
_FEW_FILES = 4


def recognise(inventory: Inventory, recipe: Recipe) -> Proposals:
    """Ways to read the sources. Fields that were named are kept, and only their splits are looked for."""
    files = inventory.files
    if recipe.fields:
        plain = all(target.is_plain for target in resolve_targets(recipe.fields, inventory))
        return Proposals(_by_split_names(files, recipe.fields, recipe) if plain else Proposal())

    families = find_families(files)
    if families and families.in_folders and recipe.path_fields is not None:
        families = None  # the folders' meaning was given
    if families and families.support is Support.SURE:
        return _as_pairs(families)
    joined = _end_to_end(inventory, recipe)
    if families is None:
        return joined
    if families.support is Support.POSSIBLE:
        return replace(joined, others=(*joined.others, *_quietly(families)))
    paired = _as_pairs(families)
    return Proposals(paired.best, (joined.best, *paired.others, *joined.others), families.support is Support.TIED)


def _end_to_end(inventory: Inventory, recipe: Recipe) -> Proposals:
    """The readings in which every file has every field."""
    files = inventory.files
    keyed = find_keyed_variables(files)
    doubted = [find_keyed_variables(files, number) for number in range(min(keyed.doubts, _MOST_DOUBTS))]
    best, *others = (_one_family(files, each, recipe) for each in (keyed, *doubted))
    if recipe.path_fields is None:
        if not best.fields and (nested := find_nested_classes(inventory)):
            return replace(nested, others=(*nested.others, *others))
        others += _from_file_names(files, keyed)
    return Proposals(best, tuple(others))


def _one_family(files: Sequence[SourceFile], keyed: KeyedVariables, recipe: Recipe) -> Proposal:
    in_files = Proposal((keyed.description,), keyed.fields, omissions=keyed.omissions) if keyed.fields else Proposal()
    splits_inside = any("{split}" in where for where in keyed.fields.values())
    if splits_inside or (not keyed.fields and find_split_variables(files, store_has_splits=False)):
        return in_files
    by_split = _by_split_names(files, keyed.fields or _shared_variables(files), recipe)
    if not by_split.fields:
        return in_files
    return replace(by_split, features=(*by_split.features, *in_files.features), omissions=keyed.omissions)


def _by_split_names(files: Sequence[SourceFile], variables: Mapping[str, str], recipe: Recipe) -> Proposal:
    """Splits that are part of a name, as in train_1.npz and test_set/a.npz. Empty if there are none."""
    names = [file.source.name for file in files]
    paths = [levels_of(name) for name in names]
    if recipe.path_fields is not None or SPLIT in variables or len({len(path) for path in paths}) > 1:
        return Proposal()
    level = split_word_level(paths)
    plain_folders = SPLIT in name_levels([set(level) for level in zip(*(path[:-1] for path in paths))])
    if level is None or plain_folders or len(words := split_words({path[level] for path in paths})) < 2:
        return Proposal()
    pattern = Templater.for_paths(paths, None, list(variables)).pattern(names)
    if pattern is None:
        return Proposal()
    return Proposal((f"the splits {listing(sorted(words))} from the names",), _within(pattern, variables))


def _from_file_names(files: Sequence[SourceFile], keyed: KeyedVariables) -> Iterator[Proposal]:
    """Classes or splits that the files' own names may hold."""
    names = [file.source.name for file in files]
    paths = [levels_of(name) for name in names]
    variables = keyed.fields or _shared_variables(files)
    if len(files) < 2 or any(map(is_surely_a_label, variables)) and not split_words(names):
        return
    templater = Templater.for_paths(paths, None, list(variables))
    if pattern := next(filter(None, (_with_class(templater, place, names) for place in CLASS_PLACES)), None):
        some_are_splits = len(files) <= _FEW_FILES and split_words(names) and "{split}" not in pattern
        if some_are_splits:
            yield Proposal(("the files' names as splits",), _within(pattern.replace("{label}", "{split}"), variables))
        elif LABEL not in variables and not any("{label}" in where for where in variables.values()):
            yield Proposal(("classes from the files' names",), _within(pattern, variables))


def _with_class(templater: Templater, place: re.Pattern[str], names: list[str], word: str = "") -> str | None:
    """A pattern with {label} in the files' own names, if a few words there could be classes."""
    if LABEL in templater.folders:
        return None
    text = replace(templater, class_place=place).pattern(names, word)
    if text is None or "{label}" not in text:
        return None
    pattern = compile_pattern(text)
    classes = {values[pattern.names.index(LABEL)] for name in names if (values := pattern.match(name))}
    return text if len(classes) <= _MOST_CLASSES_IN_NAMES else None


def _shared_variables(files: Sequence[SourceFile]) -> dict[str, str]:
    """By default name, the variables that most files have, and any label. A lone one needs no name."""
    found: dict[str, str] = {}
    counts: Counter[str] = Counter()
    alike = Counter(tuple(variable.name for variable in file.contents.variables) for file in files)
    examples = {tuple(variable.name for variable in file.contents.variables): file for file in files}
    for names, file in examples.items():
        for key, variable in whole_file(file).variables.items():
            if variable.role not in ("hidden", "column"):
                found.setdefault(key, escape(variable.name))
                counts[key] += alike[names]
    if all(len(names) == 1 for names in examples):
        return {next(iter(found)) if len(found) == 1 else "x": ""}
    return {key: name for key, name in found.items() if 2 * counts[key] > len(files) or is_surely_a_label(key)}


def _within(files: str, variables: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{files}{FILES_END}{where}" if where else files for name, where in variables.items()}


def _as_pairs(families: Families) -> Proposals:
    with_classes = (_paired(families, place) for place in CLASS_PLACES)
    best = _paired(families, None)
    if best is None:
        examples = listing((files[0].source.name for files in families.files.values()), 4)
        raise SourceError(
            f"{examples} look like fields of the same samples, but their names do not pair up. Add what is missing, "
            "or say how they pair, as in --field 'x=images/{id}.npy' --field 'y=masks/{id}.npy'."
        )
    return Proposals(best, tuple(filter(None, with_classes))[:1])


def _quietly(families: Families) -> list[Proposal]:
    return list(filter(None, [_paired(families, None)]))


def _paired(families: Families, class_place: re.Pattern[str] | None) -> Proposal | None:
    variables: dict[str, dict[str, str]] = {}
    omissions = [
        Omission(file.source.name, file.source.size, False, escape(file.source.name)) for file in families.strays
    ]
    taken: list[str] = []
    for word, files in families.files.items():
        keyed = find_keyed_variables(files)
        inside = keyed.fields or _shared_variables(files)
        omissions += keyed.omissions
        variables[word] = {}
        for name, where in inside.items():
            clashes = name.lower() in map(str.lower, taken)
            wanted = word if len(inside) == 1 else f"{word}_{name}" if clashes else name
            taken.append(field_name(wanted, taken))
            variables[word][taken[-1]] = where

    templater = families.templater(taken)
    fields: dict[str, str] = {}
    placeholders = set()
    for word, files in families.files.items():
        names = [file.source.name for file in files]
        pattern = _with_class(templater, class_place, names, word) if class_place else templater.pattern(names, word)
        if pattern is None or (class_place and LABEL in taken):
            return None
        placeholders.add(frozenset(compile_pattern(pattern).names))
        fields |= _within(pattern, variables[word])
    if len(placeholders) > 1:  # or one file would silently serve many samples
        return None
    features = [f"{listing(word or 'the others' for word in families.files)} as fields of the same samples"]
    if class_place:
        features.append("classes from the files' names")
    return Proposal(tuple(features), fields, omissions=tuple(omissions))
