"""Run the README's bash and python blocks with the installed package, in an empty folder outside the checkout."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import zarrloader
from zarrloader import kernel

PROJECT = Path(__file__).resolve().parents[1]

if Path(zarrloader.__file__).resolve().parents[1] == PROJECT:
    sys.exit("zarrloader was imported from the checkout. Run this script where a built package is installed.")
if not kernel.COMPILED:
    sys.exit(f"The package in {Path(zarrloader.__file__).parent} has no compiled kernel.")

blocks = re.findall(r"^```(python|bash)\n(.*?)^```", (PROJECT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
if "python" not in dict(blocks):
    sys.exit("The README has no python block to run.")

settings = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "data").mkdir()
    for number in range(4):
        x = np.random.default_rng(number).standard_normal((300, 16), np.float32)
        np.savez(Path(folder, "data", f"part_{number}.npz"), x=x, label=np.full(len(x), f"class {number}"))
    # One process runs them all, since a python block may use the names of an earlier one.
    shell = "__import__('subprocess').run(['bash', '-euc', {!r}], check=True)"
    script = "\n".join(code if kind == "python" else shell.format(code) for kind, code in blocks)
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=settings, check=True)
print(f"The README runs with {Path(zarrloader.__file__).parent}")
