"""Put together what the recognisers find in folders, file names and variable names.

A reading answers three questions: which files are fields of the same samples, which variables are rows,
and whether the files' own names hold classes. The best has the likeliest answer to each.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.file_families import Families, Support, find_families
from zarrloader.ingestion.guess.folders import name_levels
from zarrloader.ingestion.guess.keyed_variables import KeyedVariables, find_keyed_variables
from zarrloader.ingestion.guess.nested_classes import find_nested_classes
from zarrloader.ingestion.guess.proposal import Omission, Proposal, Proposals, field_name
from zarrloader.ingestion.guess.shared_keys import find_shared_keys
from zarrloader.ingestion.guess.split_variables import find_split_variables
from zarrloader.ingestion.guess.templates import Templater, levels_of, partly_split_level, split_word_level, split_words
from zarrloader.ingestion.guess.words import describes_features, is_surely_a_label, only_numbers_differ
from zarrloader.ingestion.patterns import FILES_END, compile_pattern, escape
from zarrloader.ingestion.plan.groups import whole_file
from zarrloader.ingestion.plan.matches import resolve_targets
from zarrloader.ingestion.plan.reading import LABEL, SPLIT
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.text import listing

_MOST_DOUBTS = 3
_MOST_PAIRINGS = 2


class _Variant(NamedTuple):
    #: How many questions it answers otherwise than the likeliest way.
    departures: int
    proposal: Proposal


def recognise(inventory: Inventory, recipe: Recipe) -> Proposals:
    """Ways to read the sources. Fields that were named are kept, and only splits and classes are looked for."""
    if inventory.of_tables:  # their columns are fields, and their paths are read along with the folders
        return Proposals()
    if recipe.fields:
        return _for_named_fields(inventory, recipe)
    if by_keys := find_shared_keys(inventory.files):
        return Proposals(by_keys)

    found = find_families(inventory.files)
    if recipe.path_fields is not None:  # the folders' meaning was given, so they are no fields
        found = [families for families in found if not families.in_folders]
    best, *others = _ranked(_ways_to_read(found, inventory, recipe))
    pairing_is_tied = bool(found) and found[0].support is Support.TIED
    return Proposals(best, tuple(others), tied=pairing_is_tied or any(other.insists for other in others))


def _for_named_fields(inventory: Inventory, recipe: Recipe) -> Proposals:
    if not all(target.is_plain for target in resolve_targets(recipe.fields, inventory)):
        return Proposals()  # patterns say what the paths mean
    by_split = _by_split_names(inventory.files, recipe.fields, recipe)
    if by_split.fields:
        return Proposals(by_split)
    return find_nested_classes(inventory, recipe) or Proposals()


def _ways_to_read(found: list[Families], inventory: Inventory, recipe: Recipe) -> list[list[_Variant]]:
    """The variants of each pairing, and those of the files end to end. The likeliest way comes first."""
    support = found[0].support if found else Support.POSSIBLE
    worth_trying = found[:1] if support is Support.SURE else found[:_MOST_PAIRINGS]
    pairings = [list(_paired_variants(families)) for families in worth_trying]
    if support is Support.POSSIBLE:
        return [list(_end_to_end_variants(inventory, recipe)), *pairings]

    likeliest, *others = pairings
    if not likeliest:
        raise _do_not_pair_up(found[0])
    if support is Support.SURE and found[0].overlap:
        return [likeliest]
    return [likeliest, list(_end_to_end_variants(inventory, recipe)), *others]


def _ranked(ways: list[list[_Variant]]) -> list[Proposal]:
    """By their departures. Taking any way but the first is one more."""
    first, *others = ways
    variants = first + [_Variant(each.departures + 1, each.proposal) for way in others for each in way]
    return [variant.proposal for variant in sorted(variants, key=lambda variant: variant.departures)]


def _keyed_variants(families: Sequence[Sequence[SourceFile]]) -> Iterator[tuple[int, KeyedVariables]]:
    likeliest = find_keyed_variables(families)
    yield 0, likeliest
    doubts = range(min(likeliest.doubts + 1, _MOST_DOUBTS) if likeliest.doubts else 0)  # one answer may raise another
    seen = [likeliest.fields]
    for count in (1, 2):
        for overruled in combinations(doubts, count):
            keyed = find_keyed_variables(families, overruled)
            if keyed.fields not in seen:
                seen.append(keyed.fields)
                yield count, keyed


def _end_to_end_variants(inventory: Inventory, recipe: Recipe) -> Iterator[_Variant]:
    """The readings in which every file has every field."""
    files = inventory.files
    nested = find_nested_classes(inventory, recipe)
    for departures, keyed in _keyed_variants([files]):
        proposal = _one_family(files, keyed, recipe)
        if nested and not any(FILES_END in where for where in proposal.fields.values()):
            for further, folders in ((0, nested.best), *((1, other) for other in nested.others)):
                features = (*proposal.features, *folders.features)
                yield _Variant(
                    departures + further, replace(proposal, features=features, path_fields=folders.path_fields)
                )
        else:
            yield _Variant(departures, proposal)
        if recipe.path_fields is None and (named := _from_file_names(files, keyed)):
            yield _Variant(departures + 1, named)


def _one_family(files: Sequence[SourceFile], keyed: KeyedVariables, recipe: Recipe) -> Proposal:
    (fields,) = keyed.fields
    if keyed.placeholders == (SPLIT,) and find_split_variables(files, store_has_splits=False):
        return Proposal()  # X_train beside X_test needs no pattern
    in_files = Proposal((keyed.description,), fields, omissions=keyed.omissions) if fields else Proposal()
    if SPLIT in keyed.placeholders or (not fields and find_split_variables(files, store_has_splits=False)):
        return in_files
    by_split = _by_split_names(files, fields or _shared_variables(files), recipe, keyed.placeholders)
    if not by_split.fields:
        return in_files
    return replace(
        by_split, features=(*by_split.features, *in_files.features), omissions=(*by_split.omissions, *keyed.omissions)
    )


def _by_split_names(
    files: Sequence[SourceFile], variables: Mapping[str, str], recipe: Recipe, placeholders: Sequence[str] = ()
) -> Proposal:
    """Splits that are part of a name, as in train_1.npz and test_set/a.npz. Empty if there are none."""
    folders = {tuple(file.source.name.split("/")[:-1]) for file in files}
    if recipe.path_fields is not None or SPLIT in (*variables, *name_levels(list(map(set, zip(*folders))))):
        return Proposal()
    strays = [file.source for file in files if describes_features(levels_of(file.source.name)[-1])]  # mean.npy
    names = [file.source.name for file in files if file.source not in strays]
    paths = [levels_of(name) for name in names]
    if len({len(path) for path in paths}) != 1:
        return Proposal()
    level = split_word_level(paths)
    if level is None or len(words := split_words({path[level] for path in paths})) < 2:
        return Proposal()
    pattern = Templater.for_paths(paths, None, [*variables, *placeholders]).pattern(names)
    if pattern is None:
        return Proposal()
    if strays:  # beside another placeholder, {split} matches only the known names
        pattern = re.sub(r"\{split\}(?!\{)", "{split}{_}", pattern)
    omissions = tuple(map(_left_out, strays))
    features = (f"the splits {listing(sorted(words))} from the names",)
    return Proposal(features, _within(pattern, variables), omissions=omissions)


def _from_file_names(files: Sequence[SourceFile], keyed: KeyedVariables) -> Proposal | None:
    """Classes or splits that the files' own names may hold."""
    names = [file.source.name for file in files]
    own_names = {name.rpartition("/")[2] for name in names}
    if only_numbers_differ(own_names) and "class" not in own_names.pop().lower():
        return None
    variables = keyed.fields[0] or _shared_variables(files)
    templater = Templater.for_paths([levels_of(name) for name in names], None, [*variables, *keyed.placeholders], True)
    pattern = templater.pattern(names) if len(files) > 1 else None
    if pattern is None or "{label}" not in pattern.rpartition("/")[2]:
        return None
    inside = (keyed.description,) if keyed.fields[0] else ()
    if partly_split_level([levels_of(name)[-1:] for name in names]) is not None and "{split}" not in pattern:
        # Joining these files would mix rows that their names keep apart.
        return Proposal(
            ("the files' names as splits", *inside),
            _within(pattern.replace("{label}", "{split}"), variables),
            insists=SPLIT not in keyed.placeholders,
        )
    if LABEL in (*keyed.placeholders, *variables):
        return None
    return Proposal(("classes from the files' names", *inside), _within(pattern, variables))


def _shared_variables(files: Sequence[SourceFile]) -> dict[str, str]:
    """By default name, the variables that most files have, and any label. A lone one needs no name."""
    listed = [tuple(variable.name for variable in file.contents.variables) for file in files]
    alike, examples = Counter(listed), dict(zip(listed, files))
    found: dict[str, str] = {}
    counts: Counter[str] = Counter()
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


def _paired_variants(families: Families) -> Iterator[_Variant]:
    for departures, keyed in _keyed_variants(list(families.files.values())):
        plain = _paired(families, keyed, classes_in_names=False)
        if plain:
            yield _Variant(departures, plain)
            with_classes = _paired(families, keyed, classes_in_names=True)
            if with_classes and with_classes.fields != plain.fields:
                yield _Variant(departures + 1, with_classes)


def _paired(families: Families, keyed: KeyedVariables, classes_in_names: bool) -> Proposal | None:
    """Each family of files as its own fields. None if no patterns say that."""
    variables = _name_paired_fields(families, keyed)
    taken = [*(name for own in variables for name in own), *keyed.placeholders]
    if classes_in_names and LABEL in taken:
        return None
    patterns = _patterns_that_pair(families, taken, classes_in_names)
    if patterns is None:
        return None

    fields: dict[str, str] = {}
    for pattern, own in zip(patterns, variables):
        fields |= _within(pattern, own)
    features = [f"{listing(word or 'the others' for word in families.files)} as fields of the same samples"]
    if any(keyed.fields):
        features.append(keyed.description)
    if classes_in_names:
        features.append("classes from the files' names")
    strays = [_left_out(file.source) for file in families.strays]
    # Dropping a family's only field would drop its files.
    required = tuple(name for own in variables if len(own) == 1 for name in own)
    return Proposal(tuple(features), fields, omissions=(*strays, *keyed.omissions), required=required)


def _patterns_that_pair(families: Families, taken: Sequence[str], classes_in_names: bool) -> list[str] | None:
    """One for each family's files, with placeholders whose names are not ``taken``."""
    paths = [levels_of(file.source.name) for files in families.files.values() for file in files]
    templater = Templater.for_paths(paths, families.level, taken, classes_in_names)
    templater = replace(templater, number_by_number=families.number_by_number)
    patterns = []
    for word, files in families.files.items():
        pattern = templater.pattern([file.source.name for file in files], word)
        if pattern is None:
            return None
        patterns.append(pattern)

    # With fewer placeholders, one file would silently serve many samples.
    same_placeholders = len({frozenset(compile_pattern(pattern).names) for pattern in patterns}) == 1
    all_differ = len(set(patterns)) == len(patterns)
    return patterns if same_placeholders and all_differ else None


def _left_out(source: Source) -> Omission:
    return Omission(source.name, source.size, is_label=False, where=escape(source.name))


def _name_paired_fields(families: Families, keyed: KeyedVariables) -> list[dict[str, str]]:
    """For each family, its fields' variables. A family with one field gives it its name."""
    taken = list(keyed.placeholders)
    named = []
    shared = os.path.commonprefix([word.split("_")[:-1] for word in families.files])
    for (word, files), patterns in zip(families.files.items(), keyed.fields):
        word = "_".join(word.split("_")[len(shared) :])
        inside, own = patterns or _shared_variables(files), {}
        if any(variable.is_coordinate for variable in files[0].contents.variables):
            inside = {name: where for name, where in inside.items() if name not in taken}  # each file repeats them
            word = ""
        for name, where in inside.items():
            if len(inside) == 1:
                name = word or name
            elif name.lower() in map(str.lower, taken):
                name = f"{word}_{name}"
            taken.append(field_name(name, taken))
            own[taken[-1]] = where
        named.append(own)
    return named


def _do_not_pair_up(families: Families) -> SourceError:
    examples = listing((f"{files[0].source.name} (1 of {len(files):,})" for files in families.files.values()), 4)
    return SourceError(
        f"{examples} look like fields of the same samples, but their names do not pair up. Add what is missing, "
        "or say how they pair, as in --field 'x=images/{id}.npy' --field 'y=masks/{id}.npy'. "
        "If these are class folders, pass --path-fields label."
    )
