"""Gives folders of NIfTI volumes the usual fields ``image``, ``mask`` and ``id``, whatever their files are called.

It recognises the folders of the Medical Segmentation Decathlon and of nnU-Net, and renames the fields of any other
proposal for volumes. ``arrangements`` calls it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess import words
from zarrloader.ingestion.guess.file_pairs import PAIRED
from zarrloader.ingestion.guess.levels import FOLDER
from zarrloader.ingestion.guess.pattern_maker import levels_of
from zarrloader.ingestion.guess.proposal import Proposal, field_name
from zarrloader.ingestion.guess.rules import LIKELY, SURE, GuessRule, always, decide
from zarrloader.ingestion.patterns import FILES_END, LABEL, OPTIONAL, SPLIT, compile_pattern, escape, file_patterns
from zarrloader.ingestion.plan.subjects import ID, SUBJECT, names_a_subject
from zarrloader.ingestion.plan.volumes import MASK, SHORT_SPLITS, difference_of_grids, names_a_mask
from zarrloader.sources.nifti import IMAGE
from zarrloader.text import listing

_ROLE_AND_SPLIT = re.compile(f"(images|labels)({'|'.join(SHORT_SPLITS)}|)")
_CASE_AND_CHANNEL = re.compile(r"(.+)_(00[0-9][0-9])")
_ANY, _ID = "{_}", f"{{{ID}}}"
#: The end of a pattern that matches both .nii and .nii.gz.
_EITHER_ENDING = f".nii{_ANY}{FILES_END}{IMAGE}"


@dataclass(frozen=True)
class SegmentationFolders:
    """The files in folders such as imagesTr and labelsTr. This is what the rules below look at."""

    images: Sequence[SourceFile]
    masks: Sequence[SourceFile]

    @cached_property
    def has_splits(self) -> bool:
        return all(map(_split, (*self.images, *self.masks)))

    @cached_property
    def channels(self) -> list[str]:
        """The channel numbers that the images' names end in, as in case_0000 and case_0001. Empty if they have none.

        A case's own number may look the same, so the masks' names or the grids must confirm them.
        """
        cases: dict[str, dict[str, SourceFile]] = {}
        for file in self.images:
            if not (found := _CASE_AND_CHANNEL.fullmatch(_stem(file))):
                return []
            cases.setdefault(found[1], {})[found[2]] = file
        if self.masks:
            are_channels = not cases.keys().isdisjoint(map(_stem, self.masks))
        else:
            on_one_grid = ("0000" in own and _are_on_one_grid(own.values()) for own in cases.values())
            are_channels = len(cases) > 1 and all(on_one_grid)
        return sorted({channel for own in cases.values() for channel in own}) if are_channels else []


_NO_TASK = "no task"
SEGMENTATION_FOLDERS: tuple[GuessRule[SegmentationFolders], ...] = (
    GuessRule(lambda task: not task.images, _NO_TASK, SURE, "no folder has images"),
    GuessRule(
        lambda task: task.channels and not task.masks, PAIRED, LIKELY, "they are numbered as nnU-Net's channels are"
    ),
    GuessRule(lambda task: task.channels, PAIRED, SURE, "the images have the masks' names and the number of a channel"),
    GuessRule(lambda task: task.has_splits, PAIRED, SURE, "they lie as in the Medical Segmentation Decathlon"),
    GuessRule(always, _NO_TASK, SURE, "the rules for any other files suffice"),
)


def pair_segmentation_folders(files: Sequence[SourceFile]) -> Proposal | None:
    """Propose fields for the folders of a Decathlon or of nnU-Net. None if the files lie otherwise."""
    roles: dict[str, list[SourceFile]] = {"images": [], "labels": []}
    for file in files:
        if found := _ROLE_AND_SPLIT.fullmatch(_folder(file)):
            roles[found[1]].append(file)
    is_flat = not any(map(_folder, files))
    task = SegmentationFolders(files if is_flat else roles["images"], roles["labels"])
    above = [file.source.name.split("/")[:-2] for file in (*task.images, *task.masks)]
    rule = decide(SEGMENTATION_FOLDERS, task)
    if rule.answer != PAIRED or len(set(map(len, above))) > 1:
        return None

    top = ""
    for number, level in enumerate(map(set, zip(*above))):
        top += f"{escape(*level)}/" if len(level) == 1 else f"{{{FOLDER}{number + 1}}}/"
    split = f"{{{SPLIT}}}" if task.has_splits else ""
    images = _ID if is_flat else f"{top}images{split}/{_ID}"
    fields = {IMAGE: images + "".join(f"_{channel}" for channel in task.channels) + _ending(task.images)}
    if len(task.channels) > 1:
        fields = {f"{IMAGE}_{int(each)}": f"{images}_{each}{_ending(task.images)}" for each in task.channels}
    if task.masks:
        # The mask is optional, since held-out images have none and may come in a later append. ``plan.volumes`` checks
        # that every training image has one.
        fields[MASK] = f"{top}labels{split}/{_ID}{_ending(task.masks)}" + OPTIONAL * task.has_splits
    phrases = (f"{listing(fields)} for each case",)
    return Proposal(phrases, fields, reasons=(rule.about("the volumes"),), required=tuple(fields))


def _folder(file: SourceFile) -> str:
    return ["", *levels_of(file.source.name)][-2]


def _split(file: SourceFile) -> str:
    found = _ROLE_AND_SPLIT.fullmatch(_folder(file))
    return found[2] if found else ""


def _stem(file: SourceFile) -> str:
    return levels_of(file.source.name)[-1]


def _ending(files: Sequence[SourceFile]) -> str:
    endings = {file.source.name.rpartition("/")[2].removeprefix(_stem(file)) for file in files}
    return escape(*endings) if len(endings) == 1 else _EITHER_ENDING


def _are_on_one_grid(files: Collection[SourceFile]) -> bool:
    first, *others = files
    return not any(difference_of_grids(first, other) for other in others)


def with_usual_names(proposal: Proposal, files: Sequence[SourceFile]) -> Proposal:
    """Rename a proposal's only input to ``image`` and its only mask to ``mask``, and add ``{id}`` for the case."""
    if len(file_patterns(proposal.fields)) < max(2, len(proposal.fields)):
        return proposal
    masks = list(filter(names_a_mask, proposal.fields))
    inputs = [name for name in proposal.fields if name not in masks]
    usual = {own[0]: name for name, own in ((IMAGE, inputs), (MASK, masks)) if masks and len(own) == 1}
    names = {name: usual.get(name) or field_name(name, usual.values()) for name in (*inputs, *masks)}
    patterns = _with_id([proposal.fields[name].removesuffix(OPTIONAL).partition(FILES_END)[0] for name in names], files)
    fields = {
        names[name]: re.sub(r"\.\{_\}$", _EITHER_ENDING, pattern) + OPTIONAL * proposal.fields[name].endswith(OPTIONAL)
        for name, pattern in zip(names, patterns)
    }
    return replace(proposal, fields=fields, required=tuple(fields))


def _with_id(patterns: list[str], files: Sequence[SourceFile]) -> list[str]:
    """Put ``{id}`` into the patterns: for a folder if each case has its own, and otherwise in the files' names."""
    first = compile_pattern(patterns[0])
    paths = [levels_of(file.source.name) for file in files if first.match(file.source.name) is not None]
    for level, folders in zip(first.text.split("/")[:-1], zip(*paths)):
        has_held_out = f"{{{SPLIT}}}" in level and any(map(words.is_held_out, folders))
        if "{" not in level or level == f"{{{SPLIT}}}" or has_held_out:
            continue
        if len(set(folders)) == len(folders):
            return [pattern.replace(f"{level}/", f"{_ID}/", 1) for pattern in patterns]
        # Neither patient001 nor sub-ab is a class.
        if level == f"{{{LABEL}}}" and (words.only_numbers_differ(folders) or all(map(names_a_subject, folders))):
            patterns = [pattern.replace(level, f"{{{SUBJECT}}}") for pattern in patterns]
    return _with_id_in_names(patterns)


def _with_id_in_names(patterns: list[str]) -> list[str]:
    """Put ``{id}`` for the beginning that a case's files share, or else for the number in volume-3
    and segmentation-3.
    """
    stems = [pattern.rpartition("/")[2].removesuffix(f".{_ANY}") for pattern in patterns]
    before, varying, _ = os.path.commonprefix(stems).rpartition(_ANY)
    if not varying or "{" in before.replace(_ANY, ""):
        before = ""
        if any(stem.count(_ANY) != 1 for stem in stems):
            return patterns
    parts = (pattern.rpartition("/") for pattern in patterns)
    return [folder + slash + name.replace(before + _ANY, _ID, 1) for folder, slash, name in parts]
