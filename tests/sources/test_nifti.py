import gzip
import sys

import nibabel
import numpy as np
import pytest

import zarrloader as zl
from tests.support import flip, same_bits
from tests.support.volumes import AFFINE, save, values_in
from zarrloader.errors import SourceError

VALUES = np.random.default_rng(0).integers(0, 100, (4, 5, 6)).astype("i2")


def only_row(path, **options):
    repo = zl.ingest(path, f"{path}.zarr", **options)
    assert len(repo) == 1
    return repo, {name: values[0] for name, values in repo.read([0]).items()}


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("a.nii", VALUES, {}),
        ("a.nii.gz", VALUES.astype("f8"), {"kind": nibabel.Nifti2Image}),
        ("a.nii.bz2", VALUES.astype("c8"), {}),
        ("a.NII.GZ", VALUES, {"header": nibabel.Nifti1Header(endianness=">")}),
        ("a.nii.gz", VALUES / 7, {"dtype": "i2"}),
        ("a.nii.gz", VALUES[0], {}),
        ("a.nii.gz", VALUES[..., None], {}),
        ("a.nii.gz", VALUES.reshape(4, 5, 2, 1, 3), {}),
        ("a.nii", VALUES, {"affine": None}),
    ],
)
def test_values_and_affines_are_nibabels(tmp_path, name, values, options):
    path = save(tmp_path / name, values, **options)
    repo, row = only_row(path)
    same_bits(row["image"], values_in(path))
    same_bits(row["affine"], nibabel.load(path).affine)
    assert repo.fields["image"].axes == ("x", "y", "z", "t", "u")[: values.ndim]


def test_colours_are_a_last_axis(tmp_path):
    colours = VALUES.astype("u1").reshape(4, 5, 2, 3)
    repo, row = only_row(save(tmp_path / "a.nii.gz", colours.view([(name, "u1") for name in "RGB"])[..., 0]))
    same_bits(row["image"], colours)
    assert repo.fields["image"].axes == ("x", "y", "z", "channel")


@pytest.mark.parametrize("sform_code", [0, 2])
def test_the_sform_counts_before_the_qform(tmp_path, sform_code):
    image = nibabel.Nifti1Image(VALUES, None)
    image.set_qform(AFFINE, 1), image.set_sform(np.diag([3, 3, 3, 1]), sform_code)
    nibabel.save(image, tmp_path / "a.nii")
    expected = np.diag([3, 3, 3, 1]) if sform_code else AFFINE
    assert np.allclose(only_row(tmp_path / "a.nii")[1]["affine"], expected, 0, 1e-6)


def test_without_decoding_a_scaled_file_keeps_its_numbers(tmp_path):
    path = save(tmp_path / "a.nii.gz", VALUES / 7, dtype="i2")
    repo, row = only_row(path, decode=False)
    same_bits(row["image"], nibabel.load(path).dataobj.get_unscaled())
    assert repo.to_xarray().image.attrs["scale_factor"] == nibabel.load(path).dataobj.slope


def test_files_may_differ_in_type_scale_and_a_last_axis_of_one(tmp_path):
    forms = [(VALUES[..., None], "u1"), (VALUES / 7, "i2"), (VALUES * 1e3 + 0.5, "i2"), (VALUES / 3, "f4")]
    paths = [save(tmp_path / f"in/{n}.nii.gz", values, dtype=dtype) for n, (values, dtype) in enumerate(forms)]
    repo = zl.ingest(tmp_path / "in", tmp_path / "a")
    same_bits(repo.read(range(4))["image"], np.stack([nibabel.load(p).get_fdata().reshape(4, 5, 6) for p in paths]))
    assert repo.fields["image"].axes == ("x", "y", "z")
    with pytest.raises(SourceError, match="stands for different values"):
        zl.ingest(tmp_path / "in", tmp_path / "b", decode=False)


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: data,
        lambda data: gzip.compress(data[:352]) + gzip.compress(data[352:400]) + gzip.compress(data[400:]) + bytes(9),
        lambda data: gzip.compress(data + bytes(50_000)),
    ],
    ids=["unpacked by a browser", "in several streams", "with bytes to spare"],
)
def test_gzip_as_others_write_it(tmp_path, pack):
    (tmp_path / "a.nii.gz").write_bytes(pack(nibabel.Nifti1Image(VALUES, AFFINE).to_bytes()))
    same_bits(only_row(tmp_path / "a.nii.gz")[1]["image"], VALUES)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("b.nii", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("b.nii", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("b.nii", lambda path: flip(path, 71, 64)),
        ("b.nii.gz", lambda path: path.write_bytes(path.read_bytes()[:-30])),
        ("b.nii.gz", lambda path: path.write_bytes(path.read_bytes()[:-3])),
        ("b.nii.gz", lambda path: path.write_bytes(path.read_bytes()[:30])),
        ("b.nii.gz", lambda path: flip(path, -6)),
    ],
)
def test_a_damaged_file_is_named_or_skipped(tmp_path, name, spoil):
    save(tmp_path / "in/a.nii.gz", VALUES), spoil(save(tmp_path / "in" / name, VALUES))
    with pytest.raises(SourceError, match=f"{name}.*(damaged|truncated)"):
        zl.ingest(tmp_path / "in", tmp_path / "a")
    assert len(zl.ingest(tmp_path / "in", tmp_path / "a", on_error="skip")) == 1


def test_an_unpacked_copy_is_no_second_sample(tmp_path):
    save(tmp_path / "in/a.nii.gz", VALUES), save(tmp_path / "in/a.nii", VALUES), save(tmp_path / "in/b.nii.gz", -VALUES)
    assert zl.ingest(tmp_path / "in", tmp_path / "a").read([0, 1])["source_file"].tolist() == ["a.nii", "b.nii.gz"]


@pytest.mark.parametrize("source", ["in", "in/a.img", "in/a.hdr"])
def test_pairs_are_refused_by_name(tmp_path, source):
    save(tmp_path / "in/a.img", VALUES, kind=nibabel.Nifti1Pair)
    with pytest.raises(SourceError, match=r"\.hdr and \.img pair, as NIfTI.*nibabel.save"):
        zl.ingest(tmp_path / source, tmp_path / "a")


def test_the_extra_is_named(tmp_path, monkeypatch):
    path = save(tmp_path / "a.nii.gz", VALUES)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(zl.ZarrloaderError, match=r"zarrloader\[nifti\]"):
        zl.ingest(path, tmp_path / "a")
