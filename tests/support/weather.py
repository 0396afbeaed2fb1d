import numpy as np
import pandas as pd
import xarray as xr

LEVELS = [250, 500, 850]


def weather(seed=0):
    """There are as many latitudes as levels, so that a shape alone does not tell them apart."""
    rng = np.random.default_rng(seed)
    heights = np.array([100_000, 55_000, 14_000])[:, None, None] + rng.normal(0, 3000, (24, 3, 3, 5))
    variables = {
        "z": (("time", "level", "lat", "lon"), heights.astype("f4")),
        "t2m": (("time", "lat", "lon"), rng.normal(280, 15, (24, 3, 5)).astype("f4")),
        "orography": (("lat", "lon"), rng.uniform(0, 2000, (3, 5)).astype("f4")),
    }
    times = pd.date_range("2019-01-01", periods=24, freq="6h")
    return xr.Dataset(variables, {"time": times, "level": LEVELS, "lat": np.array([0.3, 0.2, 0.1], "f4")})
