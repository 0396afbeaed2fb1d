"""The peak memory with which one sample of 4 GB is ingested, cut into patches and stitched together again."""

import shutil

import nibabel
import numpy as np
from isal import igzip

import zarrloader as zl
from benchmarks.measure import MB, in_child, own_memory, size_of, table, timed

#: A cube of float32 with this edge takes 4 GB.
SIDE, PATCH, BATCH = 1024, (96, 96, 96), 4
BOUND = 500 * MB


def _planes(side):
    """A noisy ball in empty space, as a scan is."""
    rng, squares = np.random.default_rng(0), np.linspace(-1, 1, side, dtype=np.float32) ** 2
    noise = rng.integers(1, 16, (2 * side, side)).astype(np.float32)
    for number, height in enumerate(squares):
        yield noise[number : number + side] * (squares[:, None] + squares + height < 0.5)


def _save_npy(folder, side):
    with open(folder / "image.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (side,) * 3})
        for plane in _planes(side):
            file.write(plane.tobytes())


def _save_nifti(folder, side):
    """A second, small scan makes the field ragged."""
    for name, edge in (("large", side), ("small", 100)):
        header = nibabel.Nifti1Header()
        header.set_data_shape((edge,) * 3)
        with igzip.open(folder / f"{name}.nii.gz", "wb", 1) as file:
            header.write_to(file)
            for plane in _planes(edge):
                file.write(plane.tobytes())


CASES = {".npy, of one shape": _save_npy, ".nii.gz, ragged": _save_nifti}


def ingest(source, path):
    return timed(lambda: zl.ingest(source, path, sample_axis="none")), own_memory()


def patches(source, path):
    with zl.open(path).loader("all", BATCH, patch=PATCH) as loader:
        return timed(lambda: sum(1 for _ in loader)), own_memory()


def stitch(source, path):
    repo = zl.open(path)
    field = next(iter(repo.fields))
    seconds = timed(lambda: repo.map(lambda batch: {"result": batch[field]}, patch=PATCH, batch_size=BATCH))
    return seconds, own_memory()


STEPS = {"ingest": ingest, "an epoch of patches": patches, "map with patch": stitch}


def run(work, repeats, report, side=SIDE):
    folder, lines = work / "large_sample", []
    for title, save in CASES.items():
        shutil.rmtree(folder, ignore_errors=True)
        (source := folder / "raw").mkdir(parents=True)
        save(source, side)
        line = [title, f"{size_of(source) / MB:,.0f}"]
        for name, step in STEPS.items():
            seconds, peak = in_child(step, source, folder / "store.zarr")
            line.append(f"{peak / MB:,.0f} MB, {seconds:.0f} s")
            report.target(f"the peak of {name} against 500 MB: {title}", peak / BOUND, most=1)
        lines.append(line)
    shutil.rmtree(folder)
    report.section(f"One sample of {side**3 * 4 / MB:,.0f} MB", table(["Source", "MB on disk", *STEPS], lines))
