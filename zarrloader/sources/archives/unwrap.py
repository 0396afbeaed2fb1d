"""Prepares an archive's member or a compressed file for reading: finds its bytes, measures them and checks them.

This takes one pass over the source. Later reads may stop before its end, so they could not check its checksum.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from isal import isal_zlib

from zarrloader.errors import DamagedSource, UnreadSource
from zarrloader.sources.archives.zips import ENTRY_HEADER, ENTRY_MAGIC
from zarrloader.sources.file import DamageReporter, Source
from zarrloader.sources.nifti import GZIPPED_ENDING
from zarrloader.sources.packing.layers import (
    COMPRESSED_ENDINGS,
    SIGNATURE_BYTES,
    TOO_LARGE_UNPACKED,
    Layer,
    coding_of,
    decoded_blocks,
    most_unpacked,
)


def unwrapped(source: Source) -> Source:
    """Return the source with its ``layers`` complete. Raises ``DamagedSource`` if the source cannot be read."""
    if source.refusal:
        raise type(source.refusal)(source.url, source.refusal.cause)
    name = (source.inside or source.key).lower()
    is_compressed = name.endswith(COMPRESSED_ENDINGS) and not name.endswith(GZIPPED_ENDING)
    if source.unwrapped or not (source.layers or source.partners or is_compressed):
        return source
    with DamageReporter(source):
        if source.layers and source.layers[0].crc32 is not None:
            source = _with_checked_zip_entry(source)
        if is_compressed:
            source = _with_compression(source)
    try:
        partners = tuple(map(unwrapped, source.partners))
    except DamagedSource as error:  # --on-error skip leaves out the source, so the error must name it
        raise type(error)(source.url, f"it needs {error.url}, and {error.cause}") from error
    return replace(source, partners=partners, unwrapped=True)


def _with_checked_zip_entry(source: Source) -> Source:
    """Move the layer from the entry's header to its data, and check the data's size and checksum."""
    (listed,) = source.layers
    archive = replace(source, layers=())
    with closing(archive.open()) as reader:
        magic, name_size, extra_size = ENTRY_HEADER.unpack(reader.read(listed.offset, ENTRY_HEADER.size))
    if magic != ENTRY_MAGIC:
        raise DamagedSource(source.url, "it is not where the archive's directory says")
    layer = listed._replace(offset=listed.offset + ENTRY_HEADER.size + name_size + extra_size)
    if measure_layer(archive, layer) != layer:
        raise DamagedSource(source.url, "it fails the archive's checksum, so it is damaged")
    return replace(source, layers=(layer,))


def _with_compression(source: Source) -> Source:
    """Add the layer that decompresses a .gz, .bz2 or .xz file."""
    with closing(source.open()) as reader:
        coding = coding_of(reader.read(0, min(source.size, SIGNATURE_BYTES)))
    if coding == "plain":  # browsers unpack a download and keep its name
        return source
    return replace(source, layers=(*source.layers, measure_layer(source, Layer(coding, 0, source.size, 0))))


def measure_layer(beneath: Source, layer: Layer) -> Layer:
    """Decode a layer, and return it with its real size. If the layer has a checksum, that is computed afresh too."""
    # Compression inside compression must not multiply the limit.
    most = most_unpacked(min(each.stored for each in (*beneath.layers, layer)))
    size = crc32 = 0
    with closing(beneath.open()) as reader:
        for block in decoded_blocks(reader, layer, beneath.storage.remote):
            size += len(block)
            if size > most:
                raise UnreadSource(beneath.url, TOO_LARGE_UNPACKED)
            if layer.crc32 is not None:
                crc32 = isal_zlib.crc32(block, crc32)
    return layer._replace(size=size, crc32=None if layer.crc32 is None else crc32)
