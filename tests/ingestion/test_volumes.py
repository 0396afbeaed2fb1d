"""NIfTI volumes: how images pair with masks, and the checks of their grids."""

import json
import re
import shlex
import shutil
import tarfile

import nibabel
import numpy as np
import pytest
from typer.testing import CliRunner

import zarrloader as zl
from tests.support import same_bits
from tests.support.volumes import AFFINE, DECATHLON, save, values_in, write_cases
from zarrloader.cli import app
from zarrloader.errors import SourceError


def run_printed(error, containing):
    (command,) = (each for each in re.findall(r"zarrloader (ingest .*)", str(error)) if containing in each)
    assert CliRunner().invoke(app, shlex.split(command)).exit_code == 0


def assert_rows_are_files(repo, folder, fields):
    """``fields`` has each field's file, by the row's id. A row without a file has an empty array."""
    assert {*repo.fields} - {"split", "source_file", "source_row"} == {*fields, "affine", "id"}
    rows = repo.read(slice(None))
    for row, case in enumerate(rows["id"]):
        for name, pattern in fields.items():
            if paths := list(folder.glob(pattern.format(case))):
                same_bits(rows[name][row], values_in(*paths))
                same_bits(rows["affine"][row], nibabel.load(*paths).affine)
            else:
                assert name == "mask" and rows[name][row].size == 0


OF_DECATHLON = {"image": "images*/{}.nii.gz", "mask": "labelsTr/{}.nii.gz"}


@pytest.mark.parametrize(("one_grid", "channels", "packed"), [(False, (4,), True), (True, (), False)])
def test_a_decathlon_needs_no_option(tmp_path, one_grid, channels, packed):
    source = task = write_cases(tmp_path / "Task02_Heart", DECATHLON, range(5), one_grid, channels)
    cases = [{"image": f"./imagesTr/la_00{i}.nii.gz", "label": f"./labelsTr/la_00{i}.nii.gz"} for i in range(5)]
    described = {"numTraining": 5, "training": cases, "test": [f"./imagesTs/la_01{i}.nii.gz" for i in range(5)]}
    (task / "dataset.json").write_text(json.dumps(described, indent=1))
    for name in ("._dataset.json", "._imagesTr", "imagesTr/._la_000.nii.gz"):
        (task / name).write_bytes(b"\0\x05\x16\x07")
    if packed:
        with tarfile.open(source := tmp_path / "Task02_Heart.tar", "w") as tar:
            tar.add(task, task.name)
    for _ in range(2):
        repo = zl.ingest(source, tmp_path / "repo")
        repo.split(folds=5, group="id")
    assert_rows_are_files(repo, task, OF_DECATHLON)
    assert repo.fields["image"].axes[:3] == repo.fields["mask"].axes == ("x", "y", "z")
    assert repo.fields["mask"].dtype == "u1"
    assert repo.manifest("default-fold0").splits == {"train": 4, "val": 1, "test": 5}
    assert repo.read(repo.manifest("default-fold0").rows("test"))["id"].tolist() == [f"la_01{i}" for i in range(5)]


def test_a_decathlon_in_a_bucket(tmp_path, gcs):
    task = write_cases(tmp_path / "in", DECATHLON)
    for path in task.glob("*/*"):
        gcs.put(f"task/{path.relative_to(task)}", path.read_bytes())
    assert_rows_are_files(zl.ingest("gs://bucket/task", tmp_path / "repo"), task, OF_DECATHLON)


BRATS = {name: f"{{0}}/{{0}}?{name}.nii.gz" for name in ("t1c", "t2f")} | {"mask": "{0}/{0}?seg.nii.gz"}
LAYOUTS = {
    "one channel": (
        ["imagesTr/c{i}_0000.nii.gz", "!labelsTr/c{i}.nii.gz", "imagesTs/d{i}_0000.nii.gz"],
        OF_DECATHLON | {"image": "images*/{}_0000.nii.gz"},
    ),
    "two channels": (
        ["imagesTr/c{i}_0000.nii.gz", "imagesTr/c{i}_0001.nii.gz", "!labelsTr/c{i}.nii.gz"],
        {"image_0": "*/{}_0000.nii.gz", "image_1": "*/{}_0001.nii.gz", "mask": "labelsTr/{}.nii.gz"},
    ),
    "cases numbered like channels": (["imagesTr/c_000{i}.nii.gz", "!labelsTr/c_000{i}.nii.gz"], OF_DECATHLON),
    "KiTS": (
        ["case_0000{i}/imaging.nii.gz", "!case_0000{i}/segmentation.nii.gz"],
        {"image": "{}/imaging.nii.gz", "mask": "{}/segmentation.nii.gz"},
    ),
    "BraTS 2020": ([f"B20_Training_{{i}}/B20_Training_{{i}}_{n}.nii.gz" for n in ("t1c", "t2f", "seg")], BRATS),
    "BraTS 2023": ([f"B-GLI-0{{i}}-000/B-GLI-0{{i}}-000-{n}.nii.gz" for n in ("t1c", "t2f", "seg")], BRATS),
    "folders": (["images/{name}.nii", "!labels/{name}.nii.gz"], {"image": "images/{}.nii", "mask": "labels/{}.*"}),
    "LiTS": (["volume-{i}.nii", "!segmentation-{i}.nii"], {"image": "volume-{}.nii", "mask": "segmentation-{}.nii"}),
    "a suffix": (["{name}.nii.gz", "!{name}_brainmask.nii.gz"], {"image": "{}.nii.gz", "mask": "{}_brainmask.*"}),
    "capitals": (["images/{name}.NII.GZ", "!masks/{name}.nii"], {"image": "images/{}.*", "mask": "masks/{}.*"}),
    "only a digit tells": (["c{i}/t1.nii", "c{i}/t2.nii"], {"t1": "{}/t1.nii", "t2": "{}/t2.nii"}),
    "only the grids tell": (["a/{name}.nii", "b/{name}.nii"], {"a": "a/{}.nii", "b": "b/{}.nii"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_folders_need_no_option(tmp_path, layout):
    patterns, fields = LAYOUTS[layout]
    repo = zl.ingest(write_cases(tmp_path / "in", patterns), tmp_path / "repo")
    assert len(repo) == (6 if layout == "one channel" else 3)
    assert_rows_are_files(repo, tmp_path / "in", fields)


@pytest.mark.parametrize("patterns", [["c{i}/a.nii", "c{i}/b.nii"], ["a/{i}.nii", "!b/{i}.nii"]])
def test_unnamed_masks_are_found_on_a_template_too(tmp_path, patterns):
    repo = zl.ingest(write_cases(tmp_path / "in", patterns, one_grid=True), tmp_path / "repo")
    assert len(repo) == 3 and list(repo.fields)[:2] == ["a", "b"]


def test_class_folders_stay_classes(tmp_path):
    repo = zl.ingest(write_cases(tmp_path / "in", ["AD/{i}.nii", "CN/{i}.nii"], one_grid=True), tmp_path / "repo")
    assert repo.read(slice(None))["label"].tolist() == ["AD"] * 3 + ["CN"] * 3


@pytest.mark.parametrize(
    ("patterns", "subjects"),
    [
        (["sub-0{i}/anat/sub-0{i}_T1w.nii"], ["sub-00", "sub-01"]),
        ([f"sub-{{i}}/ses-{n}/anat/sub-{{i}}_ses-{n}_T1w.nii" for n in "12"], ["sub-0", "sub-0", "sub-1", "sub-1"]),
        ([f"sub-{{i}}_ses-{n}{end}.nii" for n in "12" for end in ("", "_seg")], ["sub-0", "sub-0", "sub-1", "sub-1"]),
        ([f"sub-{{name}}/ses-{n}/T{k}w.nii" for n in "12" for k in "12"], ["sub-ann", "sub-ann", "sub-bnn", "sub-bnn"]),
        (["case_00{i}/imaging.nii"], ["case_000", "case_001"]),
    ],
)
def test_subjects_get_a_field_and_are_no_classes(tmp_path, patterns, subjects):
    repo = zl.ingest(write_cases(tmp_path / "in", patterns, range(2)), tmp_path / "repo")
    assert repo.read(slice(None))["subject"].tolist() == subjects
    assert "label" not in repo.fields


def test_kinds_of_scans_do_not_share_a_field(tmp_path):
    folder = write_cases(tmp_path / "in", ["sub-{i}/anat/sub-{i}_T1w.nii"])
    zl.ingest(folder, tmp_path / "earlier")
    write_cases(folder, [f"sub-{{i}}/func/sub-{{i}}_run-{run}_bold.nii" for run in "12"], channels=(4,))
    for to in ("earlier", "repo"):
        with pytest.raises(SourceError, match=r"several kinds of scans \(T1w, bold\)") as stop:
            zl.ingest(folder, tmp_path / to, append=True)
    run_printed(stop.value, "--ignore '*_bold.nii'")
    assert zl.open(tmp_path / "repo").read(slice(None))["id"].tolist() == [f"sub-{i}_T1w" for i in range(3)]


def test_masks_without_partners_do_not_become_samples(tmp_path):
    folder = write_cases(tmp_path / "in", ["sub-{i}/anat/sub-{i}_T1w.nii.gz"])
    zl.ingest(folder, tmp_path / "earlier")
    write_cases(folder, ["!derivatives/sub-{i}/anat/sub-{i}_dseg.nii.gz"])
    for to in ("earlier", "repo"):
        with pytest.raises(SourceError, match="named like masks.*sub-0_dseg") as stop:
            zl.ingest(folder, tmp_path / to, append=True)
    run_printed(stop.value, "--ignore")
    assert len(zl.open(tmp_path / "repo")) == 3


def test_a_training_image_without_its_mask_stops_the_run(tmp_path):
    task = write_cases(tmp_path / "in", DECATHLON)
    zl.ingest(task, tmp_path / "earlier")
    write_cases(task, DECATHLON[:1], [3])
    with pytest.raises(SourceError, match="la_003.nii.gz has no mask"):
        zl.ingest(task, tmp_path / "earlier", append=True)
    with pytest.raises(SourceError, match="la_003.nii.gz has no mask") as stop:
        zl.ingest(task, tmp_path / "repo")
    for words, training_rows in (("--on-error skip", 3), ("--field", 4)):
        run_printed(stop.value, words)
        assert zl.open(tmp_path / "repo").manifest().splits == {"train": training_rows, "test": 3}
        shutil.rmtree(tmp_path / "repo")


FLIPPED = AFFINE @ np.array([[-1, 0, 0, 4], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("shape", "affine"),
    [((5, 6, 8), AFFINE), ((5, 6, 7), FLIPPED), ((5, 6, 7), AFFINE + 0.05 * np.eye(4, k=3)), ((5, 6, 7), None)],
)
def test_a_mask_on_another_grid_stops_the_run(tmp_path, shape, affine):
    task = write_cases(tmp_path / "in", DECATHLON, one_grid=True)
    save(task / "labelsTr/la_001.nii.gz", np.ones(shape, "u1"), affine)
    with pytest.raises(SourceError, match="imagesTr/la_001.nii.gz and .*labelsTr/la_001.nii.gz lie on different"):
        zl.ingest(task, tmp_path / "repo")


def test_a_qform_and_an_sform_of_one_oblique_grid_agree(tmp_path):
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(3.1, 0.1, 0.2) * 0.7, [-171.3, 250.9, -1203.7])
    values = np.ones((512, 4, 4), "u1")
    save(tmp_path / "in/imagesTr/a.nii.gz", values, affine)
    mask = nibabel.Nifti1Image(values, None)
    mask.set_qform(affine, 1)
    nibabel.save(mask, save(tmp_path / "in/labelsTr/a.nii.gz", values))
    assert "mask" in zl.ingest(tmp_path / "in", tmp_path / "repo").fields


def test_inputs_on_grids_of_their_own_keep_both_affines(tmp_path):
    folder = write_cases(tmp_path / "in", ["ct/{i}.nii", "pet/{i}.nii"])
    save(folder / "pet/1.nii", np.ones((2, 2, 2), "i2"), FLIPPED)
    with pytest.raises(SourceError, match="different grids") as stop:
        zl.ingest(folder, tmp_path / "repo")
    run_printed(stop.value, "pet_affine")
    rows = zl.open(tmp_path / "repo").read([1])
    same_bits(rows["pet_affine"][0], FLIPPED), same_bits(rows["affine"][0], nibabel.load(folder / "ct/1.nii").affine)


@pytest.mark.parametrize("later", [DECATHLON[:2], DECATHLON[2:]], ids=["another shape", "no masks"])
def test_volumes_of_one_shape_can_be_followed_by_others(tmp_path, later):
    task = write_cases(tmp_path / "in", DECATHLON[:2], one_grid=True)
    assert zl.ingest(task, tmp_path / "repo", append=True).fields["mask"].shape == (5, 6, 7)
    write_cases(task, later, [4, 5])
    for _ in range(2):
        repo = zl.ingest(task, tmp_path / "repo", append=True)
    assert len(repo) == 5 and repo.fields["image"].axes == repo.fields["mask"].axes == ("x", "y", "z")
    assert_rows_are_files(repo, task, OF_DECATHLON)
    assert repo.verify(sources=True) == []
    assert next(iter(repo.loader("train", 3, manifest="default@1")))["image"].shape == (3, 5, 6, 7)


def test_a_copy_is_still_known_once_the_shapes_differ(tmp_path):
    folder = write_cases(tmp_path / "in", ["s{i}.nii"], one_grid=True)
    zl.ingest(folder, tmp_path / "repo")
    zl.ingest(write_cases(folder, ["s{i}.nii"], [4]), tmp_path / "repo", append=True)
    shutil.copy(folder / "s1.nii", folder / "s8.nii"), shutil.copy(folder / "s4.nii", folder / "s9.nii")
    repo = zl.ingest(folder, tmp_path / "repo", append=True)
    assert repo.read(slice(None))["id"].tolist() == ["s0", "s1", "s2", "s4"]


def test_slices_as_rows_each_get_the_whole_affine(tmp_path):
    path = save(tmp_path / "a.nii", np.arange(24, dtype="i2").reshape(2, 3, 4))
    same_bits(zl.ingest(path, tmp_path / "a", sample_axis=2).read(range(4))["affine"], np.stack([AFFINE] * 4))
    with pytest.raises(SourceError, match="its affine would be wrong"):
        zl.ingest(path, tmp_path / "b", fields={"image": "image[1:]"})
