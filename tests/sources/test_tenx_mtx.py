"""10x folders, with matrices that SciPy writes."""

import gzip
import io
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import zarrloader as zl
from tests.sources.test_fuzz import ROUNDS, mutate
from tests.support import everything, same_bits, small_ingest

COUNTS = np.random.default_rng(0).poisson(0.4, (120, 40)).astype("i4")
GENES = [f"g{i}" for i in range(40)]


def write_tenx(folder, counts=COUNTS, version=3, prefix="", transposed=False):
    out = io.BytesIO()
    scipy.io.mmwrite(out, scipy.sparse.coo_matrix(counts if transposed else counts.T), comment="metadata_json: {}")
    kind = "\tGene Expression" if version == 3 else ""
    files = {
        "matrix.mtx": out.getvalue(),
        "barcodes.tsv": "".join(f"c{i}-1\n" for i in range(len(counts))).encode(),
        "features.tsv" if version == 3 else "genes.tsv": "".join(f"E{g}\t{g}{kind}\n" for g in GENES).encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        if version == 3:
            name, data = f"{name}.gz", gzip.compress(data)
        (folder / (prefix + name)).write_bytes(data)
    return folder


@pytest.mark.parametrize("options", [{}, {"version": 2}, {"transposed": True}, {"counts": COUNTS / 3}])
def test_cells_become_rows(tmp_path, options):
    repo = small_ingest(write_tenx(tmp_path / "data", **options), tmp_path / "r", memory=100_000)
    same_bits(everything(repo, "x"), options.get("counts", COUNTS))
    assert everything(repo, "barcodes").tolist() == [f"c{i}-1" for i in range(120)]
    assert repo.feature_names("x") == GENES and repo.verify(sources=True) == []


@pytest.mark.parametrize("form", ["folder", "glob", "files", "tar", "zip", "bucket"])
def test_samples_with_prefixes(tmp_path, load, gcs, form):
    write_tenx(tmp_path / "data", COUNTS[:50], prefix="GSM1_liver_")
    folder = write_tenx(tmp_path / "data", COUNTS[50:], prefix="GSM2.")
    for path in folder.iterdir():
        gcs.put(f"raw/{path.name}", path.read_bytes())
    sources = {
        "folder": folder,
        "glob": folder / "*.mtx.gz",
        "files": list(folder.iterdir()),
        "bucket": "gs://bucket/raw",
    }
    found = load(sources.get(form) or shutil.make_archive(tmp_path / "GSE_RAW", form, folder))
    same_bits(found["x"], COUNTS)
    assert found["barcodes"][50] == "c0-1" and load.repo.verify(sources=True) == []


def test_samples_in_folders_and_changed_barcodes(tmp_path, load):
    write_tenx(tmp_path / "data/a", COUNTS[:50], version=2), write_tenx(tmp_path / "data/b", COUNTS[50:])
    found = load(tmp_path / "data")
    same_bits(found["x"], COUNTS)
    assert found["sample_id"].tolist() == ["a"] * 50 + ["b"] * 70
    (tmp_path / "data/a/barcodes.tsv").write_text("other\n" * 50)
    assert "barcodes" in load.repo.verify(sources=True)[0]


def test_what_does_not_fit_together_stops_the_run(tmp_path, refused):
    write_tenx(tmp_path / "outs/raw_feature_bc_matrix"), write_tenx(tmp_path / "outs/filtered_feature_bc_matrix")
    refused(tmp_path / "outs", "empty droplets")
    write_tenx(tmp_path / "data/a")
    folder = write_tenx(tmp_path / "data/b", version=2)
    whole = (folder / "matrix.mtx").read_bytes()
    (folder / "matrix.mtx").write_bytes(whole[: whole.rindex(b"\n", 0, -1) + 1])
    refused(folder, "entries", "claims")
    (folder / "matrix.mtx").write_bytes(whole[:-1] + b".5\n")
    refused(folder, "integer")
    (folder / "barcodes.tsv").write_text("c\n")
    refused(folder, "barcodes.tsv has 1")
    (folder / "barcodes.tsv").unlink()
    refused(tmp_path / "data", "b/matrix.mtx", "barcodes.tsv")


def test_mutated_matrices(tmp_path):
    folder, rng = write_tenx(tmp_path / "data", COUNTS[:3], version=2), random.Random(0)
    original = (folder / "matrix.mtx").read_bytes()
    for _ in range(ROUNDS):
        (folder / "matrix.mtx").write_bytes(mutate(original, rng))
        with suppress(zl.ZarrloaderError):
            zl.inspect(folder)


def test_the_genes_keep_their_identifiers_and_types(tmp_path, load):
    load(write_tenx(tmp_path))
    view = load.repo.to_xarray()
    assert view.gene_ids.values.tolist() == [f"E{gene}" for gene in GENES]
    assert set(view.feature_types.values) == {"Gene Expression"}
