"""What form samples of different sizes take in a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zarrloader.arrays import Shape
from zarrloader.errors import UsageError
from zarrloader.media import Content, images
from zarrloader.store.schema import Field, content_of
from zarrloader.store.sizes import LENGTH, OFFSETS, SHAPE, decoded, first_image
from zarrloader.store.store import Store

RaggedAs = Literal["pad", "flat", "list"]


@dataclass(frozen=True)
class Shaping:
    """The loader's arguments of these names, checked."""

    ragged: RaggedAs = "pad"
    max_length: int | None = None
    pad_multiple: int = 1
    max_tokens: int | None = None
    image_size: tuple[int, int] | None = None
    #: The fields whose lengths count, for ``max_length``, ``max_tokens`` and ``group_by_length``.
    measured: tuple[str, ...] = ()
    #: Padding beyond what is needed, by which an adapter can tell the axes that vary.
    spare: int = 0

    def size_for(self, longest: int) -> int:
        """Of an axis that varies."""
        return -(-longest // self.pad_multiple) * self.pad_multiple + self.spare

    def most_length(self, name: str) -> int | None:
        return self.max_length if name in self.measured else None


class Form(NamedTuple):
    """The samples under one key of a batch."""

    name: str
    #: Once they are decoded.
    shape: Shape
    content: Content | None = None
    #: How many values they then have, on average.
    mean_values: float = 0

    @property
    def is_image(self) -> bool:
        return self.content not in (None, "bytes", "audio")

    @property
    def varies_only_at_first(self) -> bool:
        return None not in self.shape[1:]

    def size_keys(self, ragged: RaggedAs) -> list[str]:
        """The keys beside ``name`` that tell each row's size."""
        varying = self.shape.count(None)
        if ragged == "list" or self.content == "bytes" or not varying:
            return []
        if ragged == "flat":
            endings = [OFFSETS] if self.varies_only_at_first else [OFFSETS, SHAPE]
        elif varying == 1:
            endings = [LENGTH]
        else:
            endings = [LENGTH, SHAPE] if self.content == "audio" else [SHAPE]
        return [self.name + ending for ending in endings]


def forms_of(store: Store, fields: Sequence[Field], shaping: Shaping) -> tuple[Form, ...]:
    return tuple(_form_of(store, field, shaping) for field in fields if field.layout == "ragged")


def _form_of(store: Store, field: Field, shaping: Shaping) -> Form:
    shape, mean_values = decoded(store, field)
    if field.kind == "image" and shaping.image_size:
        height, width = shaping.image_size
        shape, mean_values = _resized(store, field, shape, height, width), height * width * 3
    return Form(field.name, shape, content_of(field), mean_values)


def _resized(store: Store, field: Field, shape: Shape, height: int, width: int) -> Shape:
    if field.decoding != "pixels" or len(shape) == 2:
        return height, width, *shape[2:]
    if not shape:
        return ()
    # A shape does not tell bands from pages, so the first image is asked.
    plane = images.plane_axes(first_image(store, field), field.variant or field.decoding)
    sizes = dict(zip(plane, (height, width)))
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def measured_fields(fields: Sequence[Field], has_image_size: bool) -> tuple[str, ...]:
    """The sequences and sounds. Only where there are none does an image's height or a count of bytes serve."""
    ragged = [field for field in fields if field.layout == "ragged" and not (field.kind == "image" and has_image_size)]
    sequences = [field for field in ragged if field.kind not in ("image", "bytes")]
    return tuple(field.name for field in sequences or ragged)


def require_free_keys(forms: Sequence[Form], fields: Sequence[Field], ragged: RaggedAs) -> None:
    names = {field.name for field in fields}
    for form in forms:
        for key in names.intersection(form.size_keys(ragged)):
            raise UsageError(
                f"Batches tell the sizes of {form.name} in {key!r}, and a field has that name too. "
                "Leave that field out with fields=[...]."
            )
