"""The loaders whose states are in ``fixtures/states-2``, as a program of that time made them."""

import zarrloader as zl
from tests.support import PROJECT

FIXTURE = PROJECT / "tests/fixtures/states-2"

#: By name: the repository, the split and the options.
LOADERS = {
    "limit": ("written", "train", {"limit": 40}),
    "limit-in-store-order": ("written", "test", {"limit": 30}),
    "balance": ("written", "train", {"balance": "label"}),
    "balance-with-nan": ("written", "train", {"balance": "grade", "limit": 100}),
    "groups": ("written", "train", {"sequence": 5, "stride": 3}),
    "gaps": ("written", "train", {"sequence": 4, "stride": 2, "series": "station"}),
    "period": ("written", "train", {"where": "time<=2020-01-17"}),
    "predict": ("written", "predict", {}),
    "files": ("files", "all", {"sequence": 6}),
    "irregular": ("irregular", "all", {"sequence": 3}),
}
MIXES = {"mix": ("limit", "balance", "predict"), "mix-of-sequences": ("groups", "groups-held-out")}
_SOURCES = LOADERS | {"groups-held-out": ("written", "predict", {"sequence": 5})}


def loader_for(name, **more):
    if name in MIXES:
        return zl.mix({source: loader_for(source, **more) for source in MIXES[name]})
    store, split, options = _SOURCES[name]
    return zl.open(FIXTURE / f"{store}.zarr").loader(split, 16, fields="x", return_rows=True, **options | more)
