"""Works out the fields of a repository that is joined from several, and refuses fields that do not agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT, common_shape, fits
from zarrloader.casting import common_dtype
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.agreement import described
from zarrloader.ingestion.plan.appending import may_be_lacking, stored_spec, type_when_lacking
from zarrloader.store.schema import PROVENANCE
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.specs import FieldSpec, TextAs


def join_fields(stores: Sequence[Store], base: Store | None) -> tuple[list[FieldSpec], list[str]]:
    """The joined fields, without ``source_file`` and ``source_row``, and any notices. An append keeps its types."""
    everyone = [base, *stores] if base else list(stores)
    names = dict.fromkeys(name for store in everyone for name in store.fields if name not in PROVENANCE)
    specs, notices = [], []
    for name in names:
        first, *others = (store for store in everyone if name in store.fields)
        if base is not None and first is not base:
            raise SourceError(
                f"{first.storage.url} has the field {name}, and {base.storage.url} does not. "
                "Give it to the old rows first with add_fields, or join both in a new place."
            )
        own = spec = stored_spec(first, first.fields[name])
        for other in others:
            spec = _joined(spec, stored_spec(other, other.fields[name]), first, other, keeps_shape=base is not None)
        for lacking in (store for store in stores if name not in store.fields):
            lack = f"{lacking.storage.url} has only {listing(lacking.fields)}"
            may_be_lacking(first, first.fields[name], lack)
            if own.dtype != (needed := type_when_lacking(first.fields[name])):
                if base is not None:
                    raise SourceError(
                        f"{base.storage.url} has the field {name}, and {lack}. {own.dtype} has no missing value, so "
                        "give it to those rows first with add_fields, or join both in a new place."
                    )
                spec = replace(spec, dtype=np.result_type(spec.dtype, needed))
            notices.append(f"{lacking.storage.url} lacks {name}, so its rows get missing values.")
        specs.append(replace(spec, dtype=own.dtype) if base else spec)
    _require_same_meanings(everyone)
    return specs, notices


def _joined(ours: FieldSpec, theirs: FieldSpec, first: Store, other: Store, keeps_shape: bool) -> FieldSpec:
    dtype = common_dtype(ours.dtype, theirs.dtype)
    may_vary = (ours.is_ragged or theirs.is_ragged) and len(ours.shape) == len(theirs.shape)
    shape = common_shape([ours.shape, theirs.shape]) if may_vary else ours.shape
    fit = fits(theirs.shape, shape) and (shape == ours.shape or not keeps_shape)
    are_pixels = {ours.content, theirs.content} == {"pixels", "pillow"}
    if are_pixels and not keeps_shape:
        ours = replace(ours, content="pixels")
    if dtype is None or not fit or (ours.content != theirs.content and not are_pixels):
        raise SourceError(
            f"{ours.name} is {described(ours)} in {first.storage.url}, and "
            f"{described(theirs)} in {other.storage.url}. Make them agree."
        )
    if may_vary:
        mean_values = max(ours.mean_values, theirs.mean_values)
        return replace(ours, shape=shape, dtype=dtype, mean_values=mean_values, features=None, source_nonzeros=None)
    if ours.features and theirs.features and ours.features != theirs.features:
        raise SourceError(
            f"{ours.name} has other features in {other.storage.url} than in {first.storage.url}, or another order "
            "of them. Ingest the original files together, with --features."
        )
    nonzeros = [spec.source_nonzeros for spec in (ours, theirs)]
    is_category = dtype == TEXT and TextAs.CATEGORY in (ours.text_as, theirs.text_as)
    return replace(
        ours,
        dtype=dtype,
        text_as=TextAs.CATEGORY if is_category else ours.text_as,
        categories=tuple(dict.fromkeys([*ours.categories, *theirs.categories])),
        features=ours.features or theirs.features,
        source_nonzeros=None if None in nonzeros else float(np.mean(np.array(nonzeros))),
    )


def _require_same_meanings(stores: Sequence[Store]) -> None:
    """Raise if a stored number would mean different things in two stores that were ingested with ``--no-decode``."""
    first: dict[str, tuple[Store, object]] = {}
    for store in stores:
        for name, recorded in store.sources().get("conventions", {}).get("fields", {}).items():
            grid = [coordinates and coordinates[0] for _, coordinates in recorded["axes"]]
            grid += sorted(values[0] for _, _, values in recorded.get("auxiliary", ()))
            meaning = recorded["packing"][0], recorded["timing"][0], recorded["units"], grid
            earlier, theirs = first.setdefault(name, (store, meaning))
            if theirs != meaning:
                raise SourceError(
                    f"The files of {earlier.storage.url} and {store.storage.url} declared other scales, units or "
                    f"coordinates for {name or 'the main field'}. Ingest those files together, without --no-decode."
                )
