"""TIFFs have the values and axes that tifffile gives."""

import io
import json
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

import zarrloader as zl
from tests.support import everything, same_bits
from tests.support.uneven import encoded, picture, same_samples, save_files
from zarrloader.media import content_of_image, images
from zarrloader.media.errors import NotRead
from zarrloader.store import catalogue

BANDS = {"photometric": "minisblack"}


def values(shape, dtype="u2"):
    return (np.random.default_rng(0).random(shape) * 100 - (0 if dtype[0] == "u" else 50)).astype(int).astype(dtype)


def tiff(*arrays, **options):
    file = io.BytesIO()
    opening = {key: options.pop(key) for key in ("imagej", "ome", "bigtiff", "byteorder") if key in options}
    with tifffile.TiffWriter(file, **opening) as writer:
        for array in arrays:
            writer.write(array, **options)
    return file.getvalue()


def pyramid(array, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(array, metadata=None, **options)
        writer.write(array[::2, ::2], subfiletype=1, metadata=None, **options)
    return file.getvalue()


KINDS = {
    "big-endian floats": tiff(values((6, 8), "f4"), byteorder=">", compression="zlib"),
    "doubles": tiff(values((6, 8), "f8")),
    "signed bytes": tiff(values((6, 8), "i1")),
    "complex": tiff(values((6, 8), "c8")),
    "flags": tiff(values((6, 8)) > 50),
    "white is zero": tiff(values((6, 8), "u1"), photometric="miniswhite"),
    "bands last": tiff(values((6, 8, 13)), planarconfig="contig", **BANDS),
    "bands first": tiff(values((5, 6, 8), "u1"), planarconfig="separate", **BANDS),
    "deep colour": tiff(values((6, 8, 3)), compression="lzw", bigtiff=True),
    "pages": tiff(values((5, 6, 8), "u1")),
    "one directory": tiff(values((5, 6, 8)), imagej=True, truncate=True, metadata={"axes": "ZYX"}),
    "four axes": tiff(values((5, 2, 6, 8)), imagej=True, metadata={"axes": "ZCYX"}),
    "five axes": tiff(values((2, 5, 2, 6, 8)), ome=True, metadata={"axes": "TZCYX"}),
    "pyramid": pyramid(values((6, 8))),
    "turned by a tag": tiff(values((6, 8)), extratags=[(274, "H", 1, 6)]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_axes_are_tifffiles(tmp_path, kind):
    data = KINDS[kind]
    expected = tifffile.imread(io.BytesIO(data))
    repo = zl.write({"image": [None, data]}, tmp_path / "r")
    assert repo.fields["image"].decoding == "pixels"
    same_bits(repo[1]["image"], expected)
    (batch,) = repo.loader(shuffle=False, image_size=(12, 16))
    down = expected.shape.index(6)
    same_bits(batch["image"][1], expected.repeat(2, down).repeat(2, down + 1))


@pytest.mark.parametrize("kind", ["flags", "bands last", "five axes"])
def test_a_folder_is_appended_to_verified_and_reported(tmp_path, kind):
    zl.ingest(save_files(tmp_path / "d", {"0.tif": KINDS[kind]}), tmp_path / "r")
    repo = zl.ingest(
        save_files(tmp_path / "d", {"1.tif": KINDS[kind] + b"\0"}), tmp_path / "r", append=True, force=True
    )
    expected = tifffile.imread(io.BytesIO(KINDS[kind]))
    same_bits(next(iter(repo.loader(shuffle=False)))["image"][-1], expected)
    assert repo.verify(sources=True) == [] and np.max(repo.stats("image").max) == expected.max()
    repo.report(tmp_path / "report.html")


@pytest.mark.parametrize(
    "data",
    [encoded(picture(0), "TIFF", compression="tiff_lzw"), tiff(picture(0)), pyramid(picture(0))],
    ids=["Pillow's", "tifffile's", "pyramid"],
)
def test_ordinary_pictures_are_rgb(data):
    assert content_of_image(data) == "rgb"
    same_bits(images.decode(data, "rgb"), picture(0))


def test_pages_that_were_written_one_by_one_are_all_kept():
    planes = values((3, 6, 8))
    same_bits(images.decode(tiff(*planes), "pixels"), planes)
    with pytest.raises(NotRead, match="several images of different sizes"):
        images.decode(tiff(planes[0], planes[1, :4]), "pixels")


def test_one_file_of_an_ome_set_gives_its_own_planes():
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    description = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:0">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="8" SizeY="6" '
        f'SizeZ="2" SizeC="1" SizeT="1"><Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
    )
    same_bits(images.decode(tiff(values((6, 8)), description=description, metadata=None), "pixels"), values((6, 8)))


@pytest.mark.parametrize("kind", ["pages", "one directory", "four axes", "five axes", "big-endian floats"])
def test_a_cut_file_is_refused_or_still_has_every_value(kind, caplog):
    data = KINDS[kind]
    whole, refusals = images.decode(data, "pixels"), 0
    for length in range(8, len(data), len(data) // 40):
        try:
            same_bits(images.decode(data[:length], "pixels"), whole)
        except ValueError:
            refusals += 1
    assert refusals > 20 and not caplog.records


def test_without_the_extra_lzw_is_read_and_rare_codecs_are_named(monkeypatch):
    common, rare = (tiff(values((6, 8)), compression=codec) for codec in ("lzw", "jpeg2000"))
    monkeypatch.setattr(tifffile.tifffile, "imagecodecs", object())
    monkeypatch.setattr(tifffile.TIFF.DECOMPRESSORS, "_codecs", {})
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    same_bits(images.decode(common, "pixels"), values((6, 8)))
    with pytest.raises(zl.ZarrloaderError, match=r"zarrloader\[tiff\]"):
        images.decode(rare, "pixels")


def test_a_healthy_file_that_is_not_read_can_be_stored_as_bytes(tmp_path, load):
    data = tiff(values((6, 8)), values((4, 8)))
    with pytest.raises(zl.ZarrloaderError, match="file of its own") as error:
        load(save_files(tmp_path, {"a.tif": data}))
    assert "damaged" not in str(error.value) and "Replace" not in str(error.value)
    assert load(tmp_path, dtype={"image": "bytes"})["image"][0] == data


def test_a_field_of_format_2_keeps_pillows_values_and_takes_appends(tmp_path, monkeypatch):
    flags, encode = KINDS["flags"], catalogue._encode_field
    with monkeypatch.context() as patch:  # which recorded no variant
        patch.setattr(
            catalogue, "_encode_field", lambda field: {k: v for k, v in encode(field).items() if k != "variant"}
        )
        zl.write({"mask": [flags]}, tmp_path / "r")
    repo = zl.write({"mask": [flags + b"\0"]}, tmp_path / "r", append=True)
    assert repo.fields["mask"].decoding == "pixels" and json.dumps(repo.info())
    same_samples(everything(repo, "mask"), [np.array(Image.open(io.BytesIO(flags))).astype("u1")] * 2)
    new = zl.write({"mask": [flags + bytes(2)]}, tmp_path / "new")
    joined = zl.ingest([repo.path, new.path], tmp_path / "joined")
    (mixed,) = zl.mix({"old": repo.loader(), "new": new.loader()}, batch_size=3)
    for masks in (everything(joined, "mask"), mixed["mask"]):
        same_samples(masks, [tifffile.imread(io.BytesIO(flags))] * 3)
    for kind in ("big-endian floats", "one directory", "deep colour"):
        with pytest.raises(zl.ZarrloaderError, match="overwrite=True"):
            zl.write({"mask": [KINDS[kind]]}, tmp_path / "r", append=True)
