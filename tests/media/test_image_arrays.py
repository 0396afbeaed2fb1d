"""Images that are stored as arrays. The bounds are lowered, so that a few KB count as large."""

import pytest
import tifffile
from PIL import Image

import zarrloader as zl
from tests.writing.test_large_samples import as_if_large, assert_rows, both_ways, volume  # noqa: F401
from zarrloader.sources import whole_files

STACK, SCENE = (9, 70, 83), (110, 90, 5)
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.fixture(autouse=True)
def small_bound(monkeypatch):
    monkeypatch.setattr(whole_files, "LARGE_TIFF_BYTES", 50_000)


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, **options)
    else:
        Image.fromarray(values).save(path, **options)
    return values


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        (STACK, {"byteorder": ">"}, (None, "y", "x")),
        (STACK, {"compression": "zlib", "predictor": True, "rowsperstrip": 32}, (None, "y", "x")),
        (STACK, {"tile": (32, 48), "photometric": "minisblack", "planarconfig": "separate"}, ("channel", "y", "x")),
        (STACK, {"tile": (4, 32, 32), "volumetric": True, "metadata": None}, ("z", "y", "x")),
        (SCENE, {"tile": (64, 32), "compression": "zlib", "byteorder": ">", **BANDS}, ("y", "x", "channel")),
        ((2, 5, 2, 60, 50), {"imagej": True, "metadata": {"axes": "TZCYX"}}, ("time", "z", "channel", "y", "x")),
        (
            (5, 2, 60, 50),
            {"ome": True, "compression": "zlib", "metadata": {"axes": "ZCYX"}},
            ("z", "channel", "y", "x"),
        ),
    ],
)
def test_a_large_tiff_is_an_array_with_its_axes(shape, options, axes, tmp_path):
    save(tmp_path / "raw/a.tif", volume(0, shape, "u2"), **options)
    repo = both_ways(lambda to: zl.ingest(tmp_path / "raw", to), tmp_path)
    assert (repo.fields["image"].shape, repo.fields["image"].axes) == (shape, axes)
    assert_rows(repo, [tifffile.imread(tmp_path / "raw/a.tif")])


def test_masks_and_small_files_follow_and_so_do_appends(tmp_path):
    scenes, masks = [], []
    for number, size in enumerate([SCENE[:2], SCENE[:2], (20, 30)]):
        scenes.append(save(tmp_path / f"raw/images/{number}.tif", volume(number, (*size, 5), "u2"), **BANDS))
        masks.append(save(tmp_path / f"raw/masks/{number}.png", volume(number, size, "u1")))
        if number:
            repo = zl.ingest(tmp_path / "raw", tmp_path / "out.zarr", append=True)
    assert (repo.fields["images"].shape, repo.fields["masks"].shape) == ((None, None, 5), (None, None))
    assert_rows(repo, scenes, "images")
    assert_rows(repo, masks, "masks")
    assert not repo.verify(sources=True)


def test_an_encoded_field_stays_so(tmp_path):
    stacks = [save(tmp_path / "raw/0.tif", volume(0, STACK, "u2"))]
    zl.ingest(tmp_path / "raw", tmp_path / "out.zarr", dtype={"image": "pixels"})
    stacks.append(save(tmp_path / "raw/1.tif", volume(1, STACK, "u2")))
    repo = zl.ingest(tmp_path / "raw", tmp_path / "out.zarr", append=True)
    assert repo.fields["image"].kind == "image"
    assert_rows(repo, stacks)


@pytest.mark.parametrize(("ending", "options"), [(".tif", {}), (".png", {})])
def test_an_ordinary_picture_is_an_array_only_if_asked(ending, options, tmp_path):
    picture = save(tmp_path / f"raw/a{ending}", volume(0, (200, 150, 3), "u1"), **options)
    assert zl.ingest(tmp_path / "raw", tmp_path / "encoded.zarr").fields["image"].kind == "image"
    repo = zl.ingest(tmp_path / "raw", tmp_path / "out.zarr", dtype={"image": "array"})
    assert (repo.fields["image"].kind, repo.fields["image"].axes) == ("number", ("y", "x", "channel"))
    assert_rows(repo, [picture])


def test_a_turned_picture_is_refused_as_an_array(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    save(tmp_path / "raw/a.jpg", volume(0, (20, 20, 3), "u1"), exif=exif)
    with pytest.raises(zl.ZarrloaderError, match=r"a\.jpg: EXIF data turns it"):
        zl.ingest(tmp_path / "raw", tmp_path / "out.zarr", dtype={"image": "array"})


def test_a_damaged_strip_is_named_or_skipped(tmp_path):
    stacks = [save(tmp_path / f"raw/{n}.tif", volume(n, STACK, "u2"), compression="zlib") for n in range(2)]
    with tifffile.TiffFile(tmp_path / "raw/1.tif") as tiff, open(tmp_path / "raw/1.tif", "r+b") as file:
        file.seek(tiff.pages[5].dataoffsets[0] + 100)
        file.write(bytes(50))
    with pytest.raises(zl.ZarrloaderError, match=r"1\.tif: the TIFF is damaged"):
        zl.ingest(tmp_path / "raw", tmp_path / "out.zarr")
    assert_rows(zl.ingest(tmp_path / "raw", tmp_path / "out.zarr", on_error="skip"), stacks[:1])
