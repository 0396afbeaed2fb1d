"""Decides what each folder level of the sources' paths means: splits, classes, subjects, or nothing.

A level is one depth of folders, so train/cat/1.jpg has the levels {train, test} and {cat, dog}. The rules give each
level a field name, just as ``--path-fields split/label`` would. ``read_folders`` then gives every file its values.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from string import digits
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.discover.kinds import as_folders, without_archive_ending
from zarrloader.ingestion.guess import words
from zarrloader.ingestion.guess.dated_files import are_dates, first_times
from zarrloader.ingestion.guess.rules import LIKELY, SURE, GuessRule
from zarrloader.ingestion.patterns import LABEL, OPTIONAL, SPLIT, SPLIT_NAMES
from zarrloader.ingestion.plan.interpretation import Reason
from zarrloader.ingestion.plan.subjects import SUBJECT, names_a_subject_or_session
from zarrloader.ingestion.recipe import MAIN, Recipe
from zarrloader.sources.edf.header import EDF
from zarrloader.sources.nifti import NIFTI
from zarrloader.sources.whole_files import AUDIO, IMAGE
from zarrloader.text import listing

#: In ``--path-fields``, "_" is a level that makes no field, and a final "..." makes the levels count from the top.
IGNORED, DEEPER = "_", "..."
FOLDER = "folder"
#: In a level with more folders than this, names such as train_station and test_tube are classes.
_MOST_SPLITS = 6


@dataclass
class FolderTree:
    """The folders that some files lie in. The rules fill in ``named``, one level at a time."""

    #: The distinct folders, each as the tuple of its levels.
    paths: Collection[tuple[str, ...]]
    of_media: bool = False
    of_tables: bool = False
    #: How many levels lie above the folders that were given as sources.
    source_depth: int = 0
    #: How many samples the files make, if that is known.
    samples: float = float("inf")
    #: Whether the files are recordings or scans, which people usually keep in a folder for each subject.
    of_subjects: bool = False
    #: The earliest time in each folder, if all the files have times.
    starts: Mapping[tuple[str, ...], float | None] = field(default_factory=dict)
    #: The field name that each level has been given so far, by the level's number from the top.
    named: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.levels = [FolderLevel(self, number, as_folders(set(each))) for number, each in enumerate(zip(*self.paths))]
        self.is_even = all(len(path) == len(self.levels) for path in self.paths)

    def place_of(self, name: str) -> int | None:
        """Return the number of the level that has been given this field name, if any."""
        return next((number for number, own in self.named.items() if own.removesuffix(OPTIONAL) == name), None)

    def name_levels(self, rules: Sequence[GuessRule[FolderLevel]], taken: Collection[str] = ()) -> tuple[Reason, ...]:
        """Apply the rules in order, and return the reasons. Each rule names the levels without a name that it applies
        to.

        A field name is given only once, and never one that is ``taken``. Only "_" and "folder" may be given several
        times.
        """
        reasons = []
        for rule in rules:
            name = rule.answer.removesuffix(OPTIONAL)
            for level in self.levels if self.is_even else [*self.levels, FolderLevel(self, len(self.levels), set())]:
                is_free = name in (IGNORED, FOLDER) or (self.place_of(name) is None and name not in taken)
                is_there = level.folders or name != rule.answer  # only an optional level may be absent
                if is_free and is_there and level.number not in self.named and rule.applies(level):
                    self.named[level.number] = rule.answer
                    answer = "no field" if name == IGNORED else f"the field {name}"
                    folders = {path[level.number] for path in self.paths if len(path) > level.number}
                    reasons.append(rule.about(f"folders {listing(sorted(folders), 4)}")._replace(answer=answer))
        return tuple(reasons)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the levels, as ``--path-fields`` would give them."""
        depth = max(len(self.levels), max(self.named, default=0) + 1)
        names = tuple(self.named.get(number, IGNORED) for number in range(depth))
        if set(names) == {IGNORED}:
            return ()
        return names if self.is_even and LABEL + OPTIONAL not in names else (*names, DEEPER)


class FolderLevel(NamedTuple):
    """One level of a tree, with the distinct folder names in it. This is what a rule looks at."""

    tree: FolderTree
    number: int
    folders: set[str]

    @property
    def varies(self) -> bool:
        return len(self.folders) > 1

    @property
    def is_worded(self) -> bool:
        """Whether the names differ in more than numbers. Classes mostly do, and subjects, sessions and dates do not."""
        return self.varies and not words.only_numbers_differ(self.folders)

    @property
    def folder_count(self) -> int:
        """How many folders the level has. Folders of one name under different parents count separately."""
        return len({path[: self.number + 1] for path in self.tree.paths})

    @property
    def recurs(self) -> bool:
        """Whether the same names appear under several parents, as classes do under each site."""
        return self.varies and self.number >= self.tree.source_depth and len(self.folders) < self.folder_count

    def depth_below(self, name: str) -> int:
        """Return how far this level lies below the level that has this field name, or 0 if it does not lie below it."""
        place = self.tree.place_of(name)
        return 0 if place is None else max(0, self.number - place)


def is_split_level(folders: set[str]) -> bool:
    """Whether these folder names are splits.

    A single split's name among others is a class, as train is beside bus and car. Beside query and gallery it is a
    split.
    """
    known = {folder for folder in folders if folder.lower() in SPLIT_NAMES}
    if known == folders or len(known) > 1:
        return True
    others = [folder for folder in folders if not words.split_words([folder])]
    beside_others = len(words.split_words(folders)) > 1 or all(map(words.names_a_rare_split, others))
    return 0 < len(others) < len(folders) <= _MOST_SPLITS and beside_others


def _all_mention_splits(level: FolderLevel) -> bool:
    """Whether all names contain a split's name, as train_set does, and no pattern will pick that word out.

    Arrays and pictures that lie at one depth get such a pattern, so this applies only to tables and uneven trees.
    """
    has_no_pattern = level.tree.of_tables or not level.tree.is_even
    mentioned = [words.split_words([folder]) for folder in level.folders]
    return has_no_pattern and all(mentioned) and len(words.split_words(level.folders)) > 1


def _is_repeated_below(level: FolderLevel) -> bool:
    below = [each.folders for each in level.tree.levels[level.number + 1 : level.number + 2]]
    return below == [level.folders] and (is_split_level(level.folders) or _all_mention_splits(level))


def _has_classes_in_some_splits(level: FolderLevel) -> bool:
    """Whether only held-out splits lack class folders, as with train/cat and train/dog beside test or test/images."""
    split = level.number - level.depth_below(SPLIT)
    between = level.tree.levels[split + 1 : level.number]
    if split == level.number or not all(map(_only_say_what_files_are, between)):
        return False
    classes: dict[str, set[str]] = {}
    for path in level.tree.paths:
        classes.setdefault(path[split], set()).add(_class_or_none(path, level.number))
    lacking = [split for split, own in classes.items() if own == {""}]
    labelled = [own for own in classes.values() if own != {""}]
    are_classes = all("" not in own and len(own) > 1 and not words.name_input_and_target(own) for own in labelled)
    return bool(lacking and labelled) and are_classes and all(map(words.is_held_out, lacking))


def _class_or_none(path: Sequence[str], number: int) -> str:
    return path[number] if number < len(path) and not words.names_no_class(path[number]) else ""


def _are_folds(level: FolderLevel) -> bool:
    return level.tree.of_media and all(re.fullmatch(r"fold[-_ ]?\d+", each, re.IGNORECASE) for each in level.folders)


def _only_say_what_files_are(level: FolderLevel) -> bool:
    return level.tree.of_media and not level.varies and all(map(words.names_no_class, level.folders))


def _number_the_classes(level: FolderLevel) -> bool:
    """Whether folders of media are named like id10001, or are 0 and 1 under several parents."""
    are_ids = level.varies and all(re.fullmatch(r"id\d+", folder) for folder in level.folders)
    return level.tree.of_media and (are_ids or (level.recurs and level.folders == {"0", "1"}))


def _alone_varies(level: FolderLevel) -> bool:
    unnamed = [each.number for each in level.tree.levels if each.varies and each.number not in level.tree.named]
    return unnamed == [level.number]


def _are_initials(level: FolderLevel) -> bool:
    """As in a/abbey and b/bakery."""
    pairs = (path[level.number : level.number + 2] for path in level.tree.paths)
    return level.varies and all(
        len(pair) == 2 and len(pair[1]) > 1 and pair[0] == pair[1][0].strip(digits) for pair in pairs
    )


def _repeat_the_splits(level: FolderLevel) -> bool:
    """As in train/train and test1/test1."""
    pairs = (path[level.number - 1 : level.number + 1] for path in level.tree.paths)
    return level.number > 0 and all(pair[0] == pair[1] and words.split_words(pair) for pair in pairs)


def _are_periods(level: FolderLevel) -> bool:
    return bool(level.tree.starts) and are_dates(level.tree.starts, level.number)


def _name_subjects(level: FolderLevel) -> bool:
    """Such a level makes no field here. ``plan.subjects`` finds the subject in the whole path, file name included."""
    return level.tree.of_subjects and all(map(names_a_subject_or_session, level.folders))


def _number_subjects(level: FolderLevel) -> bool:
    """Whether folders of recordings are numbered like 001 or rat01. Classes seldom have leading zeros."""
    is_padded = any(re.fullmatch(r"(?!class)\D*0\d+", folder.lower()) for folder in level.folders)
    return level.tree.of_subjects and level.varies and not level.is_worded and is_padded


#: These rules recognise levels that are not classes. They run before the rules that pick a level for the classes.
_NO_CLASSES: tuple[GuessRule[FolderLevel], ...] = (
    GuessRule(_are_periods, IGNORED, SURE, "they are the dates of the files' times"),
    GuessRule(_name_subjects, IGNORED, SURE, "they are named as subjects or sessions"),
    GuessRule(_number_subjects, SUBJECT, LIKELY, "they are numbered as subjects are"),
    GuessRule(_are_initials, IGNORED, SURE, "they are the initials of the folders below"),
    GuessRule(_repeat_the_splits, IGNORED, SURE, "they repeat the splits' names"),
    GuessRule(_are_folds, "fold", SURE, "they are named as folds"),
    GuessRule(_only_say_what_files_are, IGNORED, SURE, "the name only says what the files are"),
)
#: The rules that are applied first.
LEVELS: tuple[GuessRule[FolderLevel], ...] = (
    GuessRule(_is_repeated_below, IGNORED, SURE, "each holds a folder of its own name, as an unpacked archive does"),
    GuessRule(lambda level: is_split_level(level.folders), SPLIT, SURE, "they are named as splits"),
    GuessRule(_all_mention_splits, SPLIT, LIKELY, "their names mention splits"),
    GuessRule(_has_classes_in_some_splits, LABEL + OPTIONAL, LIKELY, "only held-out splits lack class folders"),
    *_NO_CLASSES,
    GuessRule(
        lambda level: level.varies and level.depth_below(SPLIT), LABEL, LIKELY, "they vary first below the splits"
    ),
    GuessRule(
        lambda level: level.tree.is_even and level.depth_below(SPLIT) == 1, LABEL, LIKELY, "it lies below the splits"
    ),
    GuessRule(_alone_varies, LABEL, LIKELY, "no other level varies"),
    GuessRule(
        lambda level: level.varies and not level.tree.is_even, LABEL, LIKELY, "they are the first level that varies"
    ),
)
#: These pick the level of classes if several levels still vary after ``LEVELS``, and each file could be one sample.
AMONG_SEVERAL: tuple[GuessRule[FolderLevel], ...] = (
    GuessRule(lambda level: level.tree.source_depth and level.recurs, LABEL, LIKELY, "they recur in the sources"),
    GuessRule(
        lambda level: level.varies and "class" in " ".join(level.folders).lower(), LABEL, LIKELY, "they say class"
    ),
    GuessRule(lambda level: level.is_worded and level.recurs, LABEL, LIKELY, "they are words that recur"),
    GuessRule(_number_the_classes, LABEL, LIKELY, "they are 0 and 1 in each folder, or the ids of speakers or faces"),
    GuessRule(lambda level: level.is_worded, LABEL, LIKELY, "they are words and not numbers"),
)
#: These are applied once the level of classes has been picked among several.
BELOW_CLASSES: tuple[GuessRule[FolderLevel], ...] = (
    GuessRule(lambda level: level.varies and level.depth_below(LABEL), SUBJECT, LIKELY, "they vary below the classes"),
)
#: The rules for making a pattern. There, every level that varies needs a placeholder, since files pair by them.
IN_PATTERNS: tuple[GuessRule[FolderLevel], ...] = (
    *_NO_CLASSES,
    GuessRule(lambda level: level.is_worded, LABEL, LIKELY, "they are words and not numbers"),
    GuessRule(
        lambda level: level.varies and level.folder_count < level.tree.samples,
        LABEL,
        LIKELY,
        "each holds several samples",
    ),
    GuessRule(lambda level: level.varies, FOLDER, SURE, "they tell the samples apart"),
)


class FolderFields(NamedTuple):
    """The fields that come from folder names."""

    #: The value of ``--path-fields``: a name for each of the last levels, or for the first ones if it ends in "...".
    levels: tuple[str, ...]
    #: For each level that is a field, the folder of every source in turn.
    values: dict[str, list[str]]
    notices: list[str]
    reasons: tuple[Reason, ...] = ()


def are_media(files: Sequence[SourceFile]) -> bool:
    """Whether any of the files is an image, a sound or a volume."""
    return any(file.contents.format in (IMAGE, AUDIO, NIFTI) for file in files)


def tree_of(files: Sequence[SourceFile], anchors: Sequence[str] = ()) -> FolderTree:
    source_depth = min((anchor.count("/") for anchor in anchors if anchor), default=0)
    paths = {tuple(file.source.name.split("/")[:-1]) for file in files}
    of_tables, of_subjects = all(file.contents.table for file in files), files[0].contents.format in (EDF, NIFTI)
    return FolderTree(
        paths, are_media(files), of_tables, source_depth, of_subjects=of_subjects, starts=first_times(files)
    )


def read_folders(files: Sequence[SourceFile], recipe: Recipe, anchors: Sequence[str]) -> FolderFields:
    """Return the fields from folders, as the recipe names them, or as the rules guess if it does not."""
    folders = _guess_folders(files, recipe) if recipe.path_fields is None else FolderFields(recipe.path_fields, {}, [])
    if not folders.levels:
        return folders
    names = [file.source.name for file in files]
    if folders.levels[-1] == DEEPER:
        names = [_below_anchor(name, anchors) for name in names]
    elif recipe.path_fields is not None:
        # Given levels are looked up in the whole URL, since they may lie above the root, as when one file is appended.
        names = [file.source.url.rpartition("://")[2].lstrip("/") for file in files]
    return folders._replace(values=_values(names, folders.levels))


def _below_anchor(name: str, anchors: Sequence[str]) -> str:
    rests = [name.removeprefix(anchor) for anchor in anchors if name.startswith(anchor)]
    return max((rest for rest in rests if not rest.startswith("../")), key=len, default=name)


def _guess_folders(files: Sequence[SourceFile], recipe: Recipe) -> FolderFields:
    """Apply the rules. Raise ``UnevenDepths`` if files lie at different depths and the rules cannot explain that."""
    tree = tree_of(files)
    reasons = tree.name_levels(LEVELS)
    notices = [f"F{each.about[1:]} become {each.answer}." for each in reasons if each.answer != "no field"]
    if tree.is_even:
        if any(level.varies and level.number not in tree.named for level in tree.levels):
            notices.append("Some folder levels make no field. Name them with --path-fields, as in site/label.")
        return FolderFields(tree.fields, {}, notices, reasons)

    has_splits = any(folder.lower() in SPLIT_NAMES for path in tree.paths for folder in path)
    said_to_be_batches = recipe.axes.get(MAIN, 0) is not None and bool(recipe.axes)
    if tree.place_of(LABEL) is not None and (SPLIT in tree.fields or not (has_splits or said_to_be_batches)):
        return FolderFields(tree.fields, {}, notices, reasons)
    depths = {file.source.name.count("/"): file.source.name for file in reversed(files)}
    pair = f"{depths[min(depths)]} and {depths[max(depths)]}"
    if recipe.axes and not has_splits:
        return FolderFields((), {}, [f"Folder names make no fields, because {pair} lie at different depths."])
    ways: dict[str, tuple[str, ...]] = {"no fields from the folders": ()}
    if (split := tree.place_of(SPLIT)) is not None:
        top = tree.fields[: split + 1]
        has_classes = any(_class_or_none(path, split + 1) for path in tree.paths)
        ways = {"classes where there are any": (*top, LABEL + OPTIONAL, DEEPER)} if has_classes else {}
        ways["only the splits"] = (*top, DEEPER)
    has_masks = words.name_input_and_target({path[-1] for path in tree.paths if len(path) > len(tree.levels)})
    raise UnevenDepths(
        f"{pair} lie at different depths, so it is not clear which folders are splits or classes. Move the odd file, "
        "narrow the source to a glob such as 'data/*/*/*', or name the top levels, as in --path-fields split/... "
        "To make no fields of folders, pass --path-fields none.",
        {} if has_masks else ways,
    )


class UnevenDepths(SourceError):
    """Files lie at different depths. ``ways`` maps a description to each value of ``--path-fields`` that would work."""

    def __init__(self, message: str, ways: Mapping[str, tuple[str, ...]] | None = None) -> None:
        super().__init__(message)
        self.ways = ways or {}


def _values(paths: list[str], levels: tuple[str, ...]) -> dict[str, list[str]]:
    """Return, for each named level, the folder name that every path has there."""
    from_top = levels[-1] == DEEPER
    named = levels[:-1] if from_top else levels
    needed = sum(not (from_top and level.endswith(OPTIONAL)) for level in named)
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        if (folder := path.rpartition("/")[0]) in by_folder:
            continue
        # macOS and Linux spell an accented letter differently.
        above = [unicodedata.normalize("NFC", without_archive_ending(each)) for each in path.split("/")[:-1]]
        if len(above) < needed:
            raise SourceError(
                f"{path} has {len(above)} folder level(s), and the path fields {'/'.join(levels)} need "
                f"{needed}. Move the file, or change --path-fields."
            )
        own = above if from_top else above[len(above) - len(named) :]
        by_folder[folder] = [
            _class_or_none(own, number) if level.endswith(OPTIONAL) or number >= len(own) else own[number]
            for number, level in enumerate(named)
        ]
    cells = [by_folder[path.rpartition("/")[0]] for path in paths]
    return {
        level.removesuffix(OPTIONAL): [own[n] for own in cells] for n, level in enumerate(named) if level != IGNORED
    }
