"""Combines the answers of the rules into proposals: ``--field`` patterns and ``--path-fields`` that could be used.

``guesser`` calls ``propose``. Either every file holds every field and the files are joined end to end, or the files
fall into families, such as images and masks, that each give their own fields. Proposals that go against a rule's answer
are returned too, further down the list, so that they can be offered as alternatives.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess import levels, words
from zarrloader.ingestion.guess.endings import pair_by_endings
from zarrloader.ingestion.guess.file_names import CLASSES, FILE_NAMES, SPLITS, FileNameFacts
from zarrloader.ingestion.guess.file_pairs import PAIRED, FileFamilies, find_families, may_be_absent
from zarrloader.ingestion.guess.pattern_maker import PatternMaker, levels_of, split_word_level
from zarrloader.ingestion.guess.proposal import Proposal, field_name
from zarrloader.ingestion.guess.repeated_variables import RepeatedVariables, find_repeats
from zarrloader.ingestion.guess.rules import SURE, UNSURE, decide
from zarrloader.ingestion.guess.split_variables import find_split_variables
from zarrloader.ingestion.guess.volumes import pair_segmentation_folders, with_usual_names
from zarrloader.ingestion.patterns import FILES_END, LABEL, OPTIONAL, SPLIT, compile_pattern, escape
from zarrloader.ingestion.plan.groups import whole_file
from zarrloader.ingestion.plan.matches import parse_field_options
from zarrloader.ingestion.plan.volumes import MASK, are_volumes
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.nifti import IMAGE
from zarrloader.tables.features import OTHER_NUMBERS
from zarrloader.text import listing

#: Adding this to a proposal marks it as going against one more of the rules' answers.
_OVERRULED = Proposal(overruled=1)


def propose(inventory: Inventory, recipe: Recipe) -> list[Proposal]:
    """Return the ways to read the sources, the likeliest first.

    If the fields were named, guess only splits and classes.
    """
    files = inventory.files
    if inventory.of_tables:
        return [pair_tables(files, recipe)]
    if recipe.fields:
        if not all(option.is_plain for option in parse_field_options(recipe.fields, inventory)):
            return [Proposal()]  # patterns say what the paths mean
        by_split = _by_split_names(files, recipe.fields, recipe)
        return [by_split] if by_split.fields else _class_folders(inventory, recipe)
    if by_endings := pair_by_endings(files):
        return [by_endings]
    if not are_volumes(files):
        return _by_families(inventory, recipe)
    if recipe.path_fields is None and (task := pair_segmentation_folders(files)):
        return [task]
    best, *rivals = (with_usual_names(proposal, files) for proposal in _by_families(inventory, recipe))
    return [best, *(rival for rival in rivals if MASK in rival.fields or MASK not in best.fields)]


def _by_families(inventory: Inventory, recipe: Recipe) -> list[Proposal]:
    """Propose pairing the files, and joining them end to end, in the order that the rules of ``file_pairs`` suggest."""
    files = inventory.files
    # If --path-fields has said what the folders mean, only the files' own names can tell families apart.
    found = [families for families in find_families(files) if recipe.path_fields is None or families.level == -1][:2]
    if not found or found[0].rule.answer != PAIRED:
        why = Proposal(reasons=tuple(each.reason for each in found[:1]))
        first = [proposal + why for proposal in _end_to_end(inventory, recipe)]
        others = [proposal for families in found for proposal in _paired(families, recipe)]
    else:
        first = [replace(each, unsure=found[0].rule.confidence is UNSURE) for each in _paired(found[0], recipe)]
        others = []
        if not first:
            raise _do_not_pair_up(found[0])
        if found[0].rule.confidence is not SURE:
            others = [*_end_to_end(inventory, recipe), *(each for rest in found[1:] for each in _paired(rest, recipe))]
        elif not found[0].overlap:
            others = list(_end_to_end(inventory, recipe))
    return sorted([*first, *(each + _OVERRULED for each in others)], key=lambda proposal: proposal.overruled)


def pair_tables(files: Sequence[SourceFile], recipe: Recipe) -> Proposal:
    """Pair tables of numbers that have no header, such as X_train.txt and y_train.txt.

    For any other tables the proposal is empty, and their columns become fields. This looks only at the tables' headers,
    because a table's variables are made afterwards, to fit the proposed fields.
    """
    if recipe.fields or not all(map(_is_a_bare_matrix, files)):
        return Proposal()
    found = find_families([file._replace(contents=replace(file.contents, variables=[])) for file in files])
    if not found or found[0].rule.answer != PAIRED or found[0].rule.confidence is UNSURE:
        return Proposal()
    families, variables = found[0], list[dict[str, str]]()
    for word, (first, *_) in families.files.items():
        columns = list(first.contents.table.columns if first.contents.table else ())
        variables.append({field_name(word, [*chain(*variables)]): OTHER_NUMBERS if columns[1:] else columns[0]})
    fields = _patterns(families, families.pattern_maker([*chain(*variables)]), variables)
    phrases = (f"{listing(fields)} as {PAIRED}",)
    return Proposal(phrases, fields, reasons=(families.reason,), required=tuple(fields)) if fields else Proposal()


def _is_a_bare_matrix(file: SourceFile) -> bool:
    """Whether a file is a table without a header that holds only numbers, or only one column of any type."""
    table = file.contents.table
    if table is None or table.has_header or not table.columns:
        return False
    return len(table.columns) == 1 or not any(cells.words for cells in table.columns.values())


def _end_to_end(inventory: Inventory, recipe: Recipe) -> Iterator[Proposal]:
    """Yield the proposals in which every file has every field."""
    files, by_folders = inventory.files, _class_folders(inventory, recipe)
    for repeats in find_repeats([files]):
        (inside,) = repeats.fields
        variables = inside or _shared_variables(files)
        plain = repeats.proposal + Proposal(fields=inside)
        if repeats.placeholders in ((), (SPLIT,)) and find_split_variables(files, store_has_splits=False):
            plain = Proposal(overruled=plain.overruled)  # X_train beside X_test needs no pattern
        elif SPLIT not in repeats.placeholders:
            plain = _by_split_names(files, variables, recipe, repeats.placeholders) + plain
        names_variables = any(FILES_END in where for where in plain.fields.values())
        interpretations = [plain] if names_variables else [plain + folders for folders in by_folders]
        if recipe.path_fields is None and len(files) > 1:
            interpretations = _with_file_names(
                interpretations, FileFamilies({"": list(files)}, None), [variables], repeats, recipe
            )
        yield from interpretations


def _paired(families: FileFamilies, recipe: Recipe) -> Iterator[Proposal]:
    """Yield the proposals in which each family of files gives its own fields."""
    names = families.quantities if len(set(families.quantities)) == len(families.files) else families.files
    phrase = f"{listing(name or 'the others' for name in names)} as {PAIRED}"
    for repeats in find_repeats(list(families.files.values())):
        variables = _name_paired_fields(families, repeats)
        maker = families.pattern_maker([*chain(*variables), *repeats.placeholders])
        # Dropping a family's only field would drop its files.
        required = tuple(name for own in variables if len(own) == 1 for name in own)
        repeats = repeats._replace(
            proposal=Proposal((phrase,), reasons=(families.reason, *maker.reasons), required=required)
            + repeats.proposal
        )
        if fields := _patterns(families, maker, variables):
            yield from _with_file_names(
                [Proposal(fields=fields) + repeats.proposal], families, variables, repeats, recipe
            )


def _with_file_names(
    plain: list[Proposal],
    families: FileFamilies,
    variables: list[dict[str, str]],
    repeats: RepeatedVariables,
    recipe: Recipe,
) -> list[Proposal]:
    """Add to the ``plain`` proposals those that take classes or splits from the files' own names."""
    taken, files = [*chain(*variables), *repeats.placeholders], next(iter(families.files.values()))
    maker, patterns = families.pattern_maker(taken, classes_in_names=True), " ".join(plain[0].fields.values())
    has_labels = recipe.labels or LABEL in taken or maker.folders or "{label}" in patterns or families.level == -1
    names = FileNameFacts([levels_of(file.source.name) for file in files], levels.are_media(files), bool(has_labels))
    rule = decide(FILE_NAMES, names)

    def interpretation(phrase: str, spelling: str | None, placeholder: str = LABEL) -> list[Proposal]:
        fields = _patterns(families, replace(maker, spelling=spelling), variables) if spelling else {}
        if not any("{label" in where.partition(FILES_END)[0].rpartition("/")[2] for where in fields.values()):
            return []
        fields = {name: where.replace("{label}", f"{{{placeholder}}}") for name, where in fields.items()}
        why = (rule.about("the files' names"),)
        return [repeats.proposal + Proposal((phrase,), fields, reasons=why, unsure=placeholder == SPLIT)]

    if rule.answer == CLASSES and (best := interpretation("classes from the files' names", names.class_pattern)):
        return [*best, *(each + _OVERRULED for each in plain)]
    others = []
    if rule.answer == SPLITS and "{split" not in patterns and SPLIT not in maker.folders.values():
        others = interpretation("the files' names as splits", maker.spelling, SPLIT)
    elif rule.confidence is not SURE and LABEL not in taken:
        others = interpretation("the parts of the files' names as fields", names.parts_pattern)
        is_glued = names.of_media and names.class_touches_number
        others += interpretation("classes from the files' names", names.class_pattern if is_glued else maker.spelling)
    return [*plain, *(each + _OVERRULED for each in others)]


def _class_folders(inventory: Inventory, recipe: Recipe) -> list[Proposal]:
    """Propose which folder level holds the classes, if several levels vary and the rules have left that open."""
    tree = levels.tree_of(inventory.files, inventory.anchors)
    reasons, plain = tree.name_levels(levels.LEVELS), dict(tree.named)
    unnamed = [level for level in tree.levels if level.varies and level.number not in plain]
    if recipe.path_fields is not None or not tree.is_even or not unnamed:
        return [Proposal()]
    plain |= {level.number: levels.IGNORED for level in unnamed if all(words.split_words([x]) for x in level.folders)}
    tree.named, unnamed = dict(plain), [level for level in unnamed if level.number not in plain]
    is_open = not recipe.labels and recipe.axes.get(MAIN) is None and _could_be_samples(inventory.files)
    chosen = tree.name_levels(levels.AMONG_SEVERAL) if is_open else ()
    likeliest = tree.place_of(LABEL)
    proposals = [] if chosen else [Proposal()]
    for level in sorted(unnamed, key=lambda level: level.number != likeliest):
        tree.named = {number: name for number, name in plain.items() if LABEL not in name} | {level.number: LABEL}
        why = (*reasons, *chosen, *tree.name_levels(levels.BELOW_CLASSES))
        phrase = f"folders such as {', '.join(sorted(level.folders)[:2])} as classes"
        proposals.append(Proposal((phrase,), path_fields=tree.fields, reasons=why, overruled=min(1, len(proposals))))
    return [*proposals, Proposal(path_fields=(), overruled=1)] if chosen else proposals


def _could_be_samples(files: Sequence[SourceFile]) -> bool:
    """Whether all files have the same shapes, and nothing in them points to a sample axis."""
    shapes = {tuple(variable.data.shape for variable in file.contents.variables) for file in files}
    variables = files[0].contents.variables
    lengths = [variable.data.shape[0] for variable in variables if variable.data.shape[:1] not in ((), (1,))]
    share_a_count = len(set(lengths)) < len(lengths)
    return len(shapes) == 1 and not share_a_count and all(variable.axis is None for variable in variables)


def _by_split_names(
    files: Sequence[SourceFile], variables: Mapping[str, str], recipe: Recipe, placeholders: Sequence[str] = ()
) -> Proposal:
    """Propose a pattern for splits that are part of a name, as in train_1.npz.

    The proposal is empty if there are none.
    """
    in_folders = any(levels.is_split_level(level.folders) for level in levels.tree_of(files).levels)
    if recipe.path_fields is not None or SPLIT in variables or in_folders:
        return Proposal()
    kept = [file for file in files if not words.describes_features(levels_of(file.source.name)[-1])]
    paths = [levels_of(file.source.name) for file in kept]
    level = split_word_level(paths) if len(set(map(len, paths))) == 1 else None
    splits = set() if level is None else words.split_words({path[level] for path in paths})
    maker = PatternMaker.of({"": kept}, None, [*variables, *placeholders]) if len(splits) > 1 else None
    if maker is None or (pattern := maker.pattern([file.source.name for file in kept])) is None:
        return Proposal()
    # Next to another placeholder, {split} matches only known split names, so the pattern skips mean.npy.
    if len(kept) < len(files):
        pattern = re.sub(r"\{split\}(?!\{)", "{split}{_}", pattern)
    phrases = (f"the splits {listing(sorted(splits))} from the names",)
    return Proposal(phrases, _with_files_pattern(pattern, variables), reasons=maker.reasons)


def _shared_variables(files: Sequence[SourceFile]) -> dict[str, str]:
    """Return the variables that most files have, and any labels, as ``--field`` values by field name.

    If every file has just one variable, the value is empty, because a pattern for the files then suffices.
    """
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
    return {key: name for key, name in found.items() if 2 * counts[key] > len(files) or words.is_surely_a_label(key)}


def _with_files_pattern(files: str, variables: Mapping[str, str], ending: str = "") -> dict[str, str]:
    """Put the pattern ``files`` before each variable, to make whole ``--field`` values."""
    return {name: (f"{files}{FILES_END}{where}" if where else files) + ending for name, where in variables.items()}


def _patterns(families: FileFamilies, maker: PatternMaker, variables: list[dict[str, str]]) -> dict[str, str]:
    """Return the ``--field`` values for each family's ``variables``.

    Empty if no patterns match and pair all the files.
    """
    texts = families.patterns(maker)
    patterns = [compile_pattern(text) for text in dict.fromkeys(texts) if text]
    placeholders = [set(pattern.names) for pattern in patterns]
    are_unlike = any(placeholders[0] - {SPLIT} != own != placeholders[0] for own in placeholders)
    if len(patterns) < len(texts) or (are_unlike and not (families.spelt and families.share_a_period)):
        return {}
    keys, fields = families.keys(texts), dict[str, str]()
    missed = (name for own in keys for name, key in own.items() if name == key)
    if any(all(pattern.match(name) is None for pattern in patterns) for name in missed):
        return {}
    samples = Counter(keys[0].values())
    for pattern, inside, files, own_keys in zip(patterns, variables, families.files.values(), keys):
        present = set(own_keys.values())
        if pattern.names != patterns[0].names and any(samples[key] > 1 for key in present):
            return {}  # one file would silently serve several samples
        lacking, having = ([name for name, key in keys[0].items() if (key in present) is has] for has in (False, True))
        fields |= _with_files_pattern(
            pattern.text, inside, OPTIONAL if fields and may_be_absent(files, lacking, having) else ""
        )
    return fields


def _name_paired_fields(families: FileFamilies, repeats: RepeatedVariables) -> list[dict[str, str]]:
    """Return each family's variables by field name. If a family has only one, the field is named after the family."""
    taken, named = list(repeats.placeholders), []
    shared = os.path.commonprefix([word.split("_")[:-1] for word in families.files])
    for number, (word, files) in enumerate(families.files.items()):
        word = "_".join(word.split("_")[len(shared) :])
        inside, own = repeats.fields[number] or _shared_variables(files), {}
        if on_a_grid := any(variable.is_coordinate for variable in files[0].contents.variables):
            quantity = families.quantities[number : number + 1]  # each family repeats the other variables
            inside = {name: where for name, where in inside.items() if name not in taken or name in quantity}
        for name, where in inside.items():
            if name.lower() in map(str.lower, taken) and (len(inside) > 1 or on_a_grid):
                name = f"{word}_{name}"
            elif len(inside) == 1 and not on_a_grid:
                name = word or name
            taken.append(field_name(name, taken))
            own[taken[-1]] = where
        named.append(own)
    return named


def _do_not_pair_up(families: FileFamilies) -> SourceError:
    examples = listing((f"{files[0].source.name} (1 of {len(files):,})" for files in families.files.values()), 4)
    x, y, ending = (IMAGE, MASK, ".nii.gz") if families.of_volumes else ("x", "y", ".npy")
    return SourceError(
        f"{examples} look like fields of the same samples, but their names do not pair up. Add what is missing, "
        "leave out the odd ones with --ignore, or say how they pair, as in "
        f"--field '{x}=images/{{id}}{ending}' --field '{y}=masks/{{id}}{ending}'. "
        "If these are class folders, pass --path-fields label."
    )
