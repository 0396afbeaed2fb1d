"""How long a new process takes to answer, beside one that only imports NumPy."""

import subprocess
import sys
from functools import partial
from statistics import median

import numpy as np

import zarrloader as zl
from benchmarks.measure import table, timed

NUMPY, INFO = '`python -c "import numpy"`', "`zarrloader info`"


def run(work, repeats, report):
    path = work / "startup.zarr"
    rows = {"x": np.zeros((5000, 16), np.float32), "label": np.array(["a", "b"] * 2500)}
    zl.write(rows, path, overwrite=True).split({"train": 0.8, "test": 0.2}, stratify="label")
    opened = f"import zarrloader; repo = zarrloader.open({str(path)!r})"
    commands = {
        NUMPY: ["-c", "import numpy"],
        "`zarrloader --help`": ["-m", "zarrloader", "--help"],
        INFO: ["-m", "zarrloader", "info", path],
        "`zarrloader.open`": ["-c", opened],
        "The first batch": ["-c", f"{opened}; next(iter(repo.loader()))"],
    }
    runs = {name: [] for name in commands}
    for _ in range(3 * repeats):  # in turns, so that a busy moment slows all of them
        for name, arguments in commands.items():
            runs[name].append(timed(partial(subprocess.check_output, [sys.executable, *arguments])))
    seconds = {name: median(times) for name, times in runs.items()}
    report.target("start-up: zarrloader info against import numpy", seconds[INFO] / seconds[NUMPY], most=4)
    lines = [[name, f"{1000 * taken:,.0f}", f"{taken / seconds[NUMPY]:.1f}"] for name, taken in seconds.items()]
    report.section("Start-up", table(["In a new process", "ms", "Times NumPy's import"], lines))
