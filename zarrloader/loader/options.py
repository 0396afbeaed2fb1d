"""A loader's arguments, checked against the store and against each other."""

from __future__ import annotations

from collections.abc import Sequence

from zarrloader.errors import UsageError
from zarrloader.loader.batch_spec import BatchSpec
from zarrloader.loader.conversions import conversions_of
from zarrloader.loader.masks import warn_of_misplaced_masks
from zarrloader.loader.request import LoaderRequest
from zarrloader.loader.shaping import Shaping, forms_of, measured_fields, require_free_keys
from zarrloader.loader.standardising import Standardiser
from zarrloader.loader.supply import Resources
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store
from zarrloader.text import one_of, optional_number, parse_size, whole_number

_SIGNATURES = {
    "transform": "a batch and returns one",
    "sample_transform": "a sample and a random generator, and returns a sample",
    "augment": "a batch and a random generator, and returns a batch",
}


def batch_spec(request: LoaderRequest, store: Store) -> BatchSpec:
    for name, signature in _SIGNATURES.items():
        if getattr(request, name) is not None and not callable(getattr(request, name)):
            raise UsageError(f"{name} must be a function that takes {signature}.")
    if request.sparse and request.sample_transform:
        raise UsageError("sample_transform takes dense samples, so it cannot go with sparse=True. Use augment.")
    fields = _default_fields(store) if request.fields is None else store.pick(request.fields)
    shaping = _shaping(request, fields)
    spec = BatchSpec(
        tuple(fields),
        request.return_rows,
        request.sparse,
        whole_number(request.batch_size, "batch_size", 1) if request.last == "pad" else None,
        request.transform,
        needed=() if request.fields is None else tuple(field.name for field in fields),
        shaping=shaping,
        forms=forms_of(store, fields, shaping),
        sample_transform=request.sample_transform,
        augment=request.augment,
        conversions=conversions_of(store, fields, request.features, request.dtype),
        sequence=_sequence(request, fields),
    )
    if not spec.keys:
        raise UsageError("fields is empty, so batches would hold nothing. Name a field, or leave it out.")
    for function in (request.transform, request.sample_transform):
        if isinstance(function, Standardiser):
            function.require_columns(spec.conversion_of(function.field.name).columns)
    require_free_keys(spec.forms, fields, shaping.ragged)
    warn_of_misplaced_masks(store, fields, shaping.image_size is not None and request.sample_transform is None)
    return spec


def _sequence(request: LoaderRequest, fields: Sequence[Field]) -> int | None:
    if request.sequence is None:
        return None
    for field in fields:
        if field.layout == "ragged":
            raise UsageError(
                f"sequence cannot join rows of {field.name}, which differ in size. Leave it out of fields."
            )
        if field.layout == "sparse" and request.sparse:
            raise UsageError(f"sequence gives {field.name} three axes, so it cannot go with sparse=True.")
    return whole_number(request.sequence, "sequence", 1)


def _default_fields(store: Store) -> list[Field]:
    """Text and times only where there is nothing else."""
    return store.training_fields() or [field for field in store.fields.values() if field.name not in PROVENANCE]


def _shaping(request: LoaderRequest, fields: Sequence[Field]) -> Shaping:
    one_of(request.ragged, "ragged", ("pad", "flat", "list"))
    shaping = Shaping(
        request.ragged,
        optional_number(request.max_length, "max_length", 1),
        whole_number(request.pad_multiple, "pad_multiple", 1),
        optional_number(request.max_tokens, "max_tokens", 1),
        _image_size(request.image_size, fields),
        measured_fields(fields, request.image_size is not None),
    )
    for option in ("max_length", "max_tokens", "group_by_length"):
        if getattr(request, option) and not shaping.measured:
            raise UsageError(
                f"{option} needs a field whose samples differ in length, and the loader has none. Name one in fields. "
                "Text has no stored length: store its tokens, with repo.add_fields."
            )
    if shaping.ragged == "list" and shaping.pad_multiple > 1:
        raise UsageError('ragged="list" pads nothing, so it cannot go with pad_multiple.')
    return shaping


def _image_size(size: Sequence[int] | None, fields: Sequence[Field]) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise UsageError(f"image_size must be (height, width), not {size!r}.")
    if not any(field.kind == "image" for field in fields):
        raise UsageError("image_size needs a field of encoded images. Resize arrays in a sample_transform.")
    return whole_number(size[0], "image_size", 1), whole_number(size[1], "image_size", 1)


def resources(request: LoaderRequest, store: Store) -> Resources:
    one_of(request.io, "io", ("auto", "buffered", "direct"))
    if request.io == "direct" and (store.storage.remote or store.cached):
        raise UsageError('io="direct" is for files on a disk, not for a bucket or a cache_dir. Leave io out.')
    memory = None if request.memory is None else parse_size(request.memory, "memory")
    threads = optional_number(request.threads, "threads", 1)
    return Resources(threads, memory, request.io, whole_number(request.processes, "processes"))
