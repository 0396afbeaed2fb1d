"""Print the dependencies of the core and of the extras that the core tests use, each at its lowest declared version."""

import tomllib
from pathlib import Path

EXTRAS = ("anndata", "http", "gcs", "s3", "dask", "plot", "audio", "tiff", "nifti", "edf")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = project["dependencies"] + [requirement for name in EXTRAS for requirement in extras[name]]
print(*sorted({requirement.partition(";")[0].replace(">=", "==") for requirement in requirements}))
