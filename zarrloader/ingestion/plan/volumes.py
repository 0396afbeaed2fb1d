"""The checks for NIfTI volumes, each of which is one sample.

Paired volumes must lie on one grid, training images must have their masks, and one field must not mix masks with
images, or one kind of scan with another. The guess uses the tests of names and grids here too.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from zarrloader.arrays import Shape, common_shape
from zarrloader.errors import DamagedSource, SourceError
from zarrloader.ingestion.discover.ignoring import ignoring
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import FILES_END, OPTIONAL, SPLIT, files_part
from zarrloader.ingestion.plan.expressions import WHOLE
from zarrloader.ingestion.plan.interpretation import CohortChoices, Interpretation
from zarrloader.ingestion.plan.selection import ByExpression
from zarrloader.ingestion.plan.subjects import ID, SUBJECT, names_in
from zarrloader.ingestion.plan.taken import taken_in
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.nifti import AFFINE, IMAGE, NIFTI, SPATIAL_AXES, grid_of
from zarrloader.store.schema import SOURCE_FILE, Field
from zarrloader.store.store import Store
from zarrloader.text import TRAINING_NAMES, format_shape, listing

MASK = "mask"
#: The splits that the endings of a Decathlon's folders stand for, as in imagesTr.
SHORT_SPLITS = {"Tr": "train", "Va": "val", "Val": "val", "Ts": "test"}
#: Two grids are the same if no voxel is shifted by more than this share of its size. That allows for rounding, since
#: headers keep affines as float32, and rotations as quaternions.
_MOST_SHIFT = 0.01
#: Finds a word for a mask, also at the end of a longer word, as in brainmask and dseg.
_MASK_WORD = re.compile(
    r"(?i:(?<!un)label|mask|seg|segmentation|annotation|truth|(?<![a-z])(?:lbl|gt|roi|annot))s?(?![a-z])"
)
_KIND_OF_SCAN = re.compile(r"(?i:t[12](?:w|ce|gd|c|n|f)?|flair|pdw?|dwi|adc|swi|bold|ct|pet)")


def are_volumes(files: Sequence[SourceFile]) -> bool:
    return all(file.contents.format == NIFTI for file in files)


def is_of_volumes(interpretation: Interpretation) -> bool:
    return interpretation.cohorts[0].example.contents.format == NIFTI


def has_spatial_axes(axes: Sequence[str | None]) -> bool:
    """Whether these are the axes of a volume or of a picture, which has only the first two spatial axes."""
    return tuple(axes[:2]) == SPATIAL_AXES[:2]


def names_a_mask(name: str) -> bool:
    return bool(_MASK_WORD.search(name))


def kind_of_scan(name: str) -> str:
    """Return the kind of scan in a name, such as T1w in sub-01_T1w, or an empty text."""
    return next(filter(_KIND_OF_SCAN.fullmatch, reversed(re.split(r"[\W_]", name))), "")


def shape_for(shape: Shape, stored: Field | None, some_lack_it: bool, spatial: Collection[int] = (0, 1, 2)) -> Shape:
    """Return the shape for a field of volumes or images, with None for the axes that may vary.

    Once any sample differs or is missing, all the ``spatial`` axes may vary. Otherwise an append of each new size would
    have to rewrite the field.
    """
    if stored and len(stored.shape) == len(shape):
        shape = common_shape([shape, stored.shape])
    if None not in shape and not some_lack_it:
        return shape
    return tuple(None if axis in spatial else size for axis, size in enumerate(shape))


def with_equal_axes(interpretation: Interpretation, base: Store | None) -> Interpretation:
    """Drop a last axis of length 1 from volumes if other volumes of the field lack it.

    Some programs save x, y, z, 1.
    """
    if not is_of_volumes(interpretation):
        return interpretation
    fewest = {name: len(field.shape) for name, field in base.fields.items()} if base else {}
    for cohort in interpretation.cohorts:
        for key, choice in cohort.choices.items():
            fewest[key] = min(len(choice.sample_shape), fewest.get(key, len(choice.sample_shape)))

    def trimmed(cohort: CohortChoices) -> CohortChoices:
        choices = dict(cohort.choices)
        for key, choice in cohort.choices.items():
            further, example = choice.sample_shape[fewest[key] :], choice.example
            if set(further) == {1} and choice.axis is None and not example.pick:
                selector = ByExpression(f"{example.variable.name}[...{', 0' * len(further)}]")
                choices[key] = replace(choice, selector=selector, example=selector.select(cohort.example))
        return replace(cohort, choices=choices)

    cohorts = {cohort: trimmed(cohort) for cohort in interpretation.cohorts}
    return replace(interpretation, groups=tuple((group, cohorts[cohort]) for group, cohort in interpretation.groups))


def check_volumes(interpretation: Interpretation, request: IngestRequest, base: Store | None) -> None:
    """Check a guess about volumes: training images need masks, and a field holds only one kind of volume.

    Nothing is checked if the user named the fields or the folder levels, in this call or in the first ingest.
    """
    if not is_of_volumes(interpretation):
        return
    asked = (base.sources().get("options") or {}).get("recipe", {}) if base else request.recipe.to_record()
    if asked.get("fields") or asked.get("path_fields") is not None:
        return
    if MASK in interpretation.recipe.fields:
        _require_masks_for_training(interpretation, request, base)
    elif not interpretation.recipe.pairs_files:
        _refuse_masks_as_samples(interpretation, request, base)
        _refuse_several_kinds_of_scans(interpretation, request, base)


def _require_masks_for_training(interpretation: Interpretation, request: IngestRequest, base: Store | None) -> None:
    for group, cohort in interpretation.groups:
        split = (group.placeholders or {}).get(SPLIT, "train")
        if MASK in cohort.choices or SHORT_SPLITS.get(split, split).lower() not in TRAINING_NAMES:
            continue
        if request.skip_damaged:
            raise DamagedSource(group.source.url, "it has no mask")
        lines = [f"{group.source.url} has no mask. Add it, or go on", "  without such images:"]
        lines.append(f"    {replace(request, skip_damaged=True).command()}")
        if base is None:
            lines += [
                "  with empty masks:",
                f"    {request.with_recipe(fields=interpretation.recipe.fields).command()}",
            ]
        raise SourceError("\n".join(lines))


def _refuse_masks_as_samples(interpretation: Interpretation, request: IngestRequest, base: Store | None) -> None:
    # A folder above all the files may have such a word too, so only paths with more of them than others are masks.
    stored = base.categories(SOURCE_FILE)[:1].tolist() if base else []
    counts = {
        name: len(_MASK_WORD.findall(name)) for name in (*stored, *(each.name for each in interpretation.sources))
    }
    fewest = min(counts.values())
    if masks := [source for source in interpretation.sources if counts[source.name] > fewest]:
        images = [source for source in interpretation.sources if counts[source.name] == fewest]
        raise SourceError(
            f"These files are named like masks, but pair with no image: {listing((each.name for each in masks), 3)}. "
            "Say how they pair, as in --field 'image=scans/{id}.nii.gz' --field 'mask=masks/{id}.nii.gz'. If they are "
            "samples, pass --field image=image. To go on without them:\n    "
            + ignoring(masks, images, request).command()
        )


def _refuse_several_kinds_of_scans(interpretation: Interpretation, request: IngestRequest, base: Store | None) -> None:
    """Stop if one field would mix a subject's kinds of scans, such as T1w and bold in a BIDS folder."""
    stored = base.categories(SOURCE_FILE).tolist() if base else []
    paths = [*stored, *(source.name for source in interpretation.sources)]
    named = names_in(paths)
    kinds = dict(zip(paths, map(kind_of_scan, named[ID])))
    scans = {(subject, kinds[path]) for subject, path in zip(named[SUBJECT], paths) if subject and kinds[path]}
    if len(scans) == len({subject for subject, _ in scans}):
        return
    found = sorted({kind for _, kind in scans})
    lines = [
        f"Subjects have several kinds of scans ({listing(found)}), which do not belong in one field. Say how they "
        f"pair, as in --field '{found[0]}=...' --field '{found[1]}=...' with patterns. If they are samples, pass "
        "--field image=image. Or go on"
    ]
    for kind in found:
        if all(kinds[path] == kind for path in stored):
            ignored = {_glob_of_kind(path, own) for path, own in kinds.items() if own != kind}
            command = request.with_recipe(ignore=(*request.recipe.ignore, *sorted(ignored))).command()
            lines += [f"  with only {kind}:", f"    {command}"]
    raise SourceError("\n".join(lines) if lines[1:] else f"{lines[0]} with another repository.")


def _glob_of_kind(path: str, kind: str) -> str:
    """Return a glob such as *_bold.nii.gz, or the file's own name if it begins with its kind."""
    name = path.rpartition("/")[2]
    before, _, after = name.rpartition(kind) if kind else ("", "", name)
    return "*" * bool(before) + glob.escape(before[-1:] + kind + after)


def difference_of_grids(one: SourceFile, other: SourceFile) -> str | None:
    """Say how the grids of two volumes differ, in words for a message. None if their voxels lie in the same places."""
    (shape, affine), (other_shape, other_affine) = grid_of(one.contents), grid_of(other.contents)
    if shape != other_shape:
        return f"their shapes are {format_shape(shape)} and {format_shape(other_shape)}"
    if np.array_equal(affine, other_affine, equal_nan=True):
        return None
    corners = np.array(list(product(*((0, size) for size in shape), [1]))).T
    shift = np.linalg.norm((affine - other_affine) @ corners, axis=0).max()
    if shift <= _MOST_SHIFT * np.linalg.norm(affine[:3, :3], axis=0).min():
        return None
    return f"their affines are {affine[:3].round(3).tolist()} and {other_affine[:3].round(3).tolist()}"


def require_valid_affines(interpretation: Interpretation, inventory: Inventory, request: IngestRequest) -> None:
    """Check that the affine which is stored for a row is right for each of the row's volumes.

    A volume whose own affine is stored as a field may lie on another grid.
    """
    files = {file.source.url: file for file in inventory.files if file.contents.format == NIFTI}
    for group, cohort in interpretation.groups if files else ():
        taken = [each for each in taken_in(group, cohort) if each.source.url in files]
        located = {each.source.url for each in taken if each.variable.path == AFFINE}
        volumes = [each for each in taken if each.variable.path == IMAGE]
        for each in volumes:
            pick = cohort.choices[each.field].example.pick[: len(SPATIAL_AXES)]
            if each.axis is None and any(index != WHOLE for index in pick):
                raise SourceError(
                    f"The index of {each.field} cuts x, y or z of {each.source.url}, so its affine would be wrong. "
                    "Ingest the whole volumes, and cut them with the loader's patch or transform."
                )
            first = files[volumes[0].source.url]
            if each.source.url not in located and (how := difference_of_grids(first, files[each.source.url])):
                raise SourceError(
                    f"{first.source.url} and {each.source.url} lie on different grids: {how}. Put the second on the "
                    "grid of the first, as nibabel.processing.resample_from_to does, with order=0 for a mask. Or leave "
                    f"both out with --ignore.{_keeping_both_grids(each.field, interpretation, request)}"
                )


def _keeping_both_grids(field: str, interpretation: Interpretation, request: IngestRequest) -> str:
    """Return the end of an error message, with the command that stores the field's own affine too."""
    fields = interpretation.recipe.fields
    if field == MASK or not (pattern := files_part(fields.get(field, ""))):
        return ""
    own_affine = pattern.text + FILES_END + AFFINE + OPTIONAL * fields[field].endswith(OPTIONAL)
    command = request.with_recipe(fields={**fields, f"{field}_{AFFINE}": own_affine}).command()
    return f" If they are meant to differ, store both affines:\n    {command}"
