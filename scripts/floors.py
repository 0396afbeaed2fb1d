"""Print each core dependency pinned to the lowest version that pyproject.toml allows."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
print(*(requirement.partition(";")[0].replace(">=", "==") for requirement in project["dependencies"]))
