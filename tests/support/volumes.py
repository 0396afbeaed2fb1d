"""NIfTI files, written and read by nibabel."""

import nibabel
import numpy as np

AFFINE = np.array([[0, -1.5, 0, 90], [1.25, 0, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])


def save(path, values, affine=AFFINE, kind=nibabel.Nifti1Image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(kind(values, affine, **{"dtype": values.dtype, **options}), path)
    return path


def values_in(path):
    values = np.asanyarray(nibabel.load(path).dataobj)
    return values.astype(values.dtype.newbyteorder("="))


def write_cases(folder, patterns, cases=range(3), one_grid=False, channels=()):
    """A file for each pattern and case. A pattern that begins with ! is a mask's."""
    for case in cases:
        shape, affine = ((5, 6, 7), AFFINE) if one_grid else ((5 + case % 2, 6, 7 + case), AFFINE.copy())
        affine[0, 3] = 90 if one_grid else case
        for number, pattern in enumerate(patterns):
            rng = np.random.default_rng([case, number])
            is_mask = pattern.startswith("!")
            values = rng.integers(0, 2, shape, "u1") if is_mask else rng.integers(0, 999, shape + channels, "i2")
            save(folder / pattern.lstrip("!").format(i=case, name="abcdefghij"[case] + "nn"), values, affine)
    return folder


DECATHLON = ["imagesTr/la_00{i}.nii.gz", "!labelsTr/la_00{i}.nii.gz", "imagesTs/la_01{i}.nii.gz"]
