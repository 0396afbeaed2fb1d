import shutil

import nibabel
import numpy as np
import pytest
from typer.testing import CliRunner

import zarrloader as zl
from tests.support import same_bits
from tests.support.volumes import AFFINE, DECATHLON, save, values_in, write_cases
from zarrloader.cli import app
from zarrloader.errors import StorageError, UsageError


@pytest.fixture
def task(tmp_path):
    return write_cases(tmp_path / "task", DECATHLON, range(2))


def with_results(repo, **functions):
    images = repo.read(slice(None))["image"]
    results = {name: [function(image) for image in images] for name, function in functions.items()}
    return repo.add_fields(results, rows=slice(None), replace=True)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_results_lie_on_the_grids_of_their_sources(tmp_path, task, ending):
    forms = {
        "flags": (lambda x: x > 500, lambda x: (x > 500).astype("u1")),
        "classes": (lambda x: x.astype("i8"), lambda x: x.astype("i4")),
        "large": (lambda x: x.astype("i8") << 32, lambda x: x.astype("i8") << 32),
        "half": (lambda x: x.astype("f2"), lambda x: x.astype("f4")),
        "scores": (lambda x: np.stack([x, -x]), lambda x: np.stack([x, -x], -1)),
    }
    repo = with_results(zl.ingest(task, tmp_path / "repo"), **{name: form[0] for name, form in forms.items()})
    for name, (_, in_file) in forms.items():
        repo.export(f"{tmp_path}/{name}/{{id}}{ending}", fields=[name])
        for source in task.glob("images*/*"):
            path = tmp_path / name / source.name.replace(".nii.gz", ending)
            same_bits(values_in(path), in_file(values_in(source)))
            header = nibabel.load(path).header
            same_bits(header.get_sform(), nibabel.load(source).affine)
            assert np.allclose(header.get_qform(), header.get_sform(), atol=1e-5)
    assert (header["qform_code"], header["sform_code"], header.get_xyzt_units()[0]) == (2, 2, "mm")


def test_names_tell_the_channels_where_sizes_do_not(tmp_path):
    cube = np.arange(8, dtype="i2").reshape(2, 2, 2)
    repo = zl.ingest(save(tmp_path / "a.nii", cube), tmp_path / "repo")
    axes = ("class", "x", "y", "z")
    repo = repo.map(lambda batch: {"scores": (axes, np.stack([batch["image"], -batch["image"]], 1))})
    repo.export(tmp_path / "scores.nii", fields="scores")
    same_bits(values_in(tmp_path / "scores.nii"), np.stack([cube, -cube], -1))


def test_the_space_the_unit_a_shear_and_a_scale_come_back(tmp_path):
    image = nibabel.Nifti1Image(np.linspace(0, 1, 24).reshape(2, 3, 4), None, dtype="i2")
    image.set_sform(AFFINE + np.eye(4, k=2) * [0, 0, 0.5, 0], "mni"), image.header.set_xyzt_units("micron")
    nibabel.save(image, tmp_path / "a.nii")
    zl.ingest(tmp_path / "a.nii", tmp_path / "repo", decode=False).export(tmp_path / "b.nii.gz", fields="image")
    source, export = nibabel.load(tmp_path / "a.nii"), nibabel.load(tmp_path / "b.nii.gz")
    same_bits(export.get_fdata(), source.get_fdata()), same_bits(export.affine, source.affine)
    header = export.header
    assert (header["qform_code"], header["sform_code"], header.get_xyzt_units()[0]) == (0, 4, "micron")


def test_rows_without_a_value_get_no_file(tmp_path):
    repo = zl.ingest(write_cases(tmp_path / "task", DECATHLON, range(2), one_grid=True), tmp_path / "repo")
    repo = repo.map(lambda batch: {"score": batch["image"] / 2}, "test", fields="image")
    for name, cases in {"mask": ["la_000", "la_001"], "score": ["la_010", "la_011"]}.items():
        command = ["export", str(tmp_path / "repo"), f"{tmp_path}/{name}/{{id}}.nii", "--field", name]
        assert CliRunner().invoke(app, command).exit_code == 0
        assert sorted(path.stem for path in (tmp_path / name).iterdir()) == cases
    with pytest.raises(UsageError, match="None of these rows has a value of mask"):
        repo.export(tmp_path / "{id}.nii", "test", "mask")


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_exports_replace_each_other_and_are_no_samples(tmp_path, task, ending):
    pattern, path = f"{task}/out/{{id}}{ending}", task / f"out/la_010{ending}"
    for factor in (1, 1, 2):
        repo = with_results(zl.ingest(task, tmp_path / "repo"), result=lambda image, factor=factor: image * factor)
        repo.export(pattern, fields="result")
    same_bits(values_in(path), 2 * values_in(task / "imagesTs/la_010.nii.gz"))
    assert len(zl.ingest(task, tmp_path / "again")) == len(zl.ingest(task / "out", tmp_path / "of exports")) == 4

    export = nibabel.load(shutil.copy(path, tmp_path))
    save(path, values_in(path) + 1, export.affine, header=export.header)
    with pytest.raises(StorageError, match="holds something else"):
        repo.export(pattern, fields="result")


def test_what_cannot_be_placed_is_refused(tmp_path, task):
    repo = with_results(zl.ingest(task, tmp_path / "repo"), coarse=lambda image: image[::2])
    bare = zl.write({"image": np.ones((2, 3, 3, 3))}, tmp_path / "bare")
    for store, name, field, cause in [
        (repo, "{id}.nii", "coarse", "it is 3 x 6 x 7 in row 0, and the affine is that of image, which is 5 x 6 x 7"),
        (repo, "{id}.nii", "split", "it is no volume"),
        (repo, "all.nii", "image", "a file of its own"),
        (bare, "{_row}.nii", "image", "no field affine"),
    ]:
        with pytest.raises(UsageError, match=cause):
            store.export(tmp_path / "out" / name, fields=field)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("are_large", [False, True])
def test_a_mask_of_some_rows_keeps_its_type(tmp_path, monkeypatch, are_large):
    if are_large:
        monkeypatch.setattr("zarrloader.rows.streamed.MOST_HELD_BYTES", 1 << 20)
    images = np.random.default_rng(0).random((2, *[72 if are_large else 4] * 3))
    repo = zl.write({"image": images, "affine": np.stack([np.eye(4)] * 2), "site": [0, 1]}, tmp_path / "repo")
    repo = repo.map(lambda batch: {"mask": (batch["image"] > 0.5).astype("u1")}, where="site=1")
    repo.export(f"{tmp_path}/{{_row}}.nii", fields="mask")
    same_bits(values_in(tmp_path / "1.nii"), (images[1] > 0.5).astype("u1"))
    repo.manifest().exclude(rows=[0])
    zl.open(repo.path).export(tmp_path / "mask.npy", fields="mask")
    same_bits(np.load(tmp_path / "mask.npy"), (images[1:] > 0.5).astype("u1"))
