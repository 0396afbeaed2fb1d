"""Run the benchmarks, and print the results as Markdown tables, each ratio beside its target."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.data import BATCH
from benchmarks.measure import PROJECT, table
from tests.support import loopback

PARTS = [
    *("loading", "disk", "larger", "training", "memory", "planning", "tokens", "photos", "stations", "subsets"),
    *("ranks", "sorted_classes", "startup", "weather", "volumes", "large_sample"),
    *("ingesting", "mapping", "exporting", "tables", "pairing", "auditing", "growth", "scaling", "buckets", "quality"),
]


class Report:
    def __init__(self):
        self.sections, self.targets = [], []

    def section(self, title, text):
        self.sections.append(f"### {title}\n\n{text}")
        print(self.sections[-1], file=sys.stderr, flush=True)

    def target(self, name, value, least=None, most=None):
        met = value >= least if most is None else value <= most
        bound = f"≥ {least}" if most is None else f"≤ {most}"
        self.targets.append([name, f"{value:.2f}", bound, "met" if met else "**missed**"])
        print(*self.targets[-1], file=sys.stderr, flush=True)

    def __str__(self):
        return "\n\n".join(
            [f"### Targets\n\n{table(['In one run', 'Measured', 'Target', ''], self.targets)}", *self.sections]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}, or a workload to load")
    parser.add_argument(
        "--work", type=Path, default=PROJECT / "scratch/bench", help="holds about 20 GB, and more for a while"
    )
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    loopback.confine()
    args.work.mkdir(parents=True, exist_ok=True)
    report = Report()
    for part in args.parts or PARTS:
        module, only = ("loading", [[part]]) if part in BATCH else (part, [])
        import_module(f"benchmarks.{module}").run(args.work.resolve(), args.repeats, report, *only)
    print(report)
