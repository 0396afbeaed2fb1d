"""Checks a loader's arguments against each other and against the store, and builds its ``Chain``.

``Repository.loader`` calls ``open_chain``. Mixes and datasets use some of the same steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zarrloader.batches.masks import warn_of_misplaced_masks
from zarrloader.batches.mix_fields import mixed_origin_axes, mixed_statics
from zarrloader.batches.source import Conversion, StoreSource, static_values
from zarrloader.batches.spec import Batch, BatchSpec, RaggedAs, RandomTransform, ShapingOptions
from zarrloader.errors import UsageError
from zarrloader.loader.batch_keys import conversions_by_key, named_fields
from zarrloader.loader.chain import Chain, batch_fields
from zarrloader.loader.order import GroupedByLength, OrderStage
from zarrloader.loader.split_order import OrderOptions, SplitOrder
from zarrloader.loader.weights import checked_weights
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.split_view import SplitView, default_split
from zarrloader.order.steps import Last
from zarrloader.reading.setup import ResourceOptions
from zarrloader.samples.base import SampleOptions, Samples
from zarrloader.samples.offsets import OffsetSamples
from zarrloader.samples.patches import PatchSamples
from zarrloader.samples.sequences import SequenceSamples
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import one_of, optional_number, parse_size, whole_number

#: The kinds of sample other than the single row, by the option that asks for each.
KINDS: Mapping[str, type[Samples]] = {"sequence": SequenceSamples, "offsets": OffsetSamples, "patch": PatchSamples}

_SIGNATURES = {
    "transform": "a batch and returns one",
    "sample_transform": "a sample and a random generator, and returns a sample",
    "augment": "a batch and a random generator, and returns a batch",
}


@dataclass(frozen=True, kw_only=True)
class LoaderRequest(SampleOptions):
    """The arguments of ``Repository.loader``, unchecked."""

    split: str | None = None
    batch_size: int = 256
    seed: int | None = None
    last: Last = "keep"
    return_rows: bool = False
    sparse: bool = False
    balance: str | None = None
    weights: Any = None
    features: Mapping[str, Any] | None = None
    dtype: Mapping[str, Any] | None = None
    categories: Mapping[str, Any] | None = None
    ragged: RaggedAs = "pad"
    max_length: int | None = None
    pad_multiple: int = 1
    group_by_length: bool = False
    max_tokens: int | None = None
    image_size: Sequence[int] | None = None
    sample_transform: RandomTransform | None = None
    transform: Callable[[Batch], Batch] | None = None
    augment: RandomTransform | None = None
    rank: int | None = None
    world_size: int | None = None
    threads: int | None = None
    processes: int = 0
    memory: int | str | None = None
    io: str = "auto"


def refuse_pairs_without_meaning(request: LoaderRequest, with_new_axis: Iterable[Field]) -> None:
    """Refuse options that cannot go together. Every pair that is not named here must work.

    ``with_new_axis`` has the fields that would get an axis for the several rows of a sample.
    """
    drawn_by = [option for option in ("balance", "weights") if getattr(request, option) is not None]
    kinds = [option for option in KINDS if getattr(request, option) is not None]
    has_several_rows = kinds not in ([], ["patch"])
    sparse = [field.name for field in with_new_axis if field.layout == "sparse" and request.sparse]
    way_on = " For patches of several rows, leave patch out and cut them in a sample_transform." * ("patch" in kinds)
    refusals = {
        "balance and weights both say how often a row is drawn. Give one of them.": len(drawn_by) > 1,
        f"With {''.join(drawn_by)}, rows are drawn at random, so it cannot go with shuffle=False.": (
            drawn_by and request.shuffle is not None and not request.shuffle
        ),
        f"{' and '.join(kinds)} are different kinds of sample. Give one of them.{way_on}": len(kinds) > 1,
        "stride, series, time and gaps need sequence or offsets, which give a sample several rows.": (
            not has_several_rows and (request.stride != 1 or request.series is not None or request.time or request.gaps)
        ),
        f"{''.join(kinds)} gives {''.join(sparse[:1])} three axes, so it cannot go with sparse=True.": (
            has_several_rows and sparse
        ),
        "patch cuts images as they are stored, so it cannot go with image_size. Resize in a sample_transform.": (
            request.patch is not None and request.image_size is not None
        ),
        "sample_transform takes dense samples, so it cannot go with sparse=True. Use augment.": (
            request.sparse and request.sample_transform
        ),
        'ragged="list" pads nothing, so it cannot go with pad_multiple.': (
            request.ragged == "list" and request.pad_multiple != 1
        ),
    }
    for message in (message for message, applies in refusals.items() if applies):
        raise UsageError(message)


def open_source(manifest: CommittedManifest, request: LoaderRequest) -> StoreSource:
    """Choose the samples, the keys and the conversions for one split."""
    store = manifest.store
    kind = next((kind for option, kind in KINDS.items() if getattr(request, option) is not None), Samples)
    own = {key: store.field(name) for key, name in kind.own_keys(request).items()}
    others, statics = named_fields(store, request.fields, own, kind.listed_keys(request))
    fields = list(dict.fromkeys((own | others).values()))
    refuse_pairs_without_meaning(request, own.values() or fields)
    split = SplitView(manifest, default_split(manifest) if request.split is None else request.split)
    samples = kind(split, replace(request, fields=(*others, *statics)))
    by_key = own | others | dict(samples.own_fields)
    conversions = conversions_by_key(store, statics | by_key, [request.features, request.dtype, request.categories])
    whole = (name for name in statics if name not in by_key)
    values = {name: static_values(store, name, conversions.get(name, Conversion())) for name in whole}
    source = StoreSource(samples, tuple(by_key), conversions, values)
    if any(field.kind == "image" for field in fields):
        warn_of_misplaced_masks(store, fields, request.image_size is not None and request.sample_transform is None)
    return source


def open_chain(manifest: CommittedManifest, request: LoaderRequest) -> Chain:
    source = open_source(manifest, request)
    named = tuple(source.samples.own_keys(request)) if request.fields is None else source.names
    spec = batch_spec(request, {"": source}, named)
    if not isinstance(request.balance, str | None):
        raise UsageError(
            f"balance must be the name of one field, not {request.balance!r}. "
            "To balance combinations, store them with repo.add_fields."
        )
    weights = None if request.weights is None else checked_weights(request.weights, source.samples)
    is_drawn = request.balance is not None or weights is not None
    shuffle = True if is_drawn else None if request.shuffle is None else bool(request.shuffle)
    options = OrderOptions(shuffle, request.balance, weights, spec.needed)
    order = SplitOrder(source.samples, options, optional_number(request.seed, "seed"))
    return chain_of(request, {"": source}, [_resources(request, manifest.store)], order, spec)


def chain_of(
    request: LoaderRequest,
    sources: Mapping[str, StoreSource],
    resources: Sequence[ResourceOptions],
    order: OrderStage,
    spec: BatchSpec,
) -> Chain:
    """Add the grouping by length and the batching to an order. Plain loaders and mixes share this last step."""
    one_of(request.last, "last", ("keep", "drop", "pad"))
    if request.group_by_length:
        order = GroupedByLength(order, spec.shaping.measure)
    return Chain(sources, resources, order, spec, whole_number(request.batch_size, "batch_size", 1), request.last)


def batch_spec(request: LoaderRequest, sources: Mapping[str, StoreSource], needed: tuple[str, ...]) -> BatchSpec:
    """Describe the batches that the request asks for. ``needed`` has the fields that the user named."""
    for name, signature in _SIGNATURES.items():
        if getattr(request, name) is not None and not callable(getattr(request, name)):
            raise UsageError(f"{name} must be a function that takes {signature}.")
    first = next(iter(sources.values()))
    shaping = _shaping(request, list(map(first.field_in_batch, first.fields)))
    spec = BatchSpec(
        *batch_fields(sources, first.names, shaping.image_size, request.sparse),
        needed=needed,
        statics=mixed_statics(sources),
        return_rows=request.return_rows,
        origin_axes=mixed_origin_axes(sources) if request.return_rows else 0,
        sparse=request.sparse,
        pad_to=whole_number(request.batch_size, "batch_size", 1) if request.last == "pad" else None,
        shaping=shaping,
        **{name: getattr(request, name) for name in _SIGNATURES},
    )
    if not spec.keys:
        raise UsageError("fields names nothing that has rows, so batches would be empty. Name a field.")
    for form in spec.forms:
        for key in set(first.names).intersection(form.size_keys(shaping.ragged)):
            raise UsageError(
                f"Batches tell the sizes of {form.name} in {key!r}, and a field has that name too. "
                "Leave that field out with fields=[...]."
            )
    return spec


def _shaping(request: LoaderRequest, fields: Sequence[Field]) -> ShapingOptions:
    one_of(request.ragged, "ragged", ("pad", "flat", "list"))
    size = _image_size(request.image_size, fields)
    ragged = [field for field in fields if field.layout == "ragged" and not (field.kind == "image" and size)]
    # Only where there are no sequences or sounds does an image's height or a count of bytes serve as a length.
    measured = [field for field in ragged if field.kind not in ("image", "bytes")] or ragged
    for option in ("max_length", "max_tokens", "group_by_length"):
        if getattr(request, option) and not measured:
            raise UsageError(
                f"{option} needs a field whose samples differ in length, and the loader has none. Name one in fields. "
                "Text has no stored length: store its tokens, with repo.add_fields."
            )
    return ShapingOptions(
        request.ragged,
        optional_number(request.max_length, "max_length", 1),
        whole_number(request.pad_multiple, "pad_multiple", 1),
        optional_number(request.max_tokens, "max_tokens", 1),
        size,
        tuple(field.name for field in measured),
    )


def _image_size(size: Sequence[int] | None, fields: Sequence[Field]) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise UsageError(f"image_size must be (height, width), not {size!r}.")
    if not any(field.kind == "image" for field in fields):
        raise UsageError("image_size needs a field of encoded images. Resize arrays in a sample_transform.")
    return whole_number(size[0], "image_size", 1), whole_number(size[1], "image_size", 1)


def _resources(request: LoaderRequest, store: Store) -> ResourceOptions:
    one_of(request.io, "io", ("auto", "buffered", "direct"))
    if request.io == "direct" and (store.storage.remote or store.cached):
        raise UsageError('io="direct" is for files on a disk, not for a bucket or a cache_dir. Leave io out.')
    memory = None if request.memory is None else parse_size(request.memory, "memory")
    threads = optional_number(request.threads, "threads", 1)
    return ResourceOptions(threads, memory, request.io, whole_number(request.processes, "processes"))
