"""NetCDF files for each variable and year, to a PyTorch forecaster whose predictions open in xarray."""

import numpy as np
import torch
import xarray as xr
from torch import nn
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("weather", __doc__, scale=0.03)

repo = zl.ingest(raw, path)
repo.split(holdout="time=2019")

# Two steps of two variables go in, and the temperature in 6 and in 24 hours comes out.
past = {"t2m": ("t2m", ["-6h", "0h"]), "z": ("z", ["-6h", "0h"])}
leads = ["6h", "24h"]
levels = {"z": {"level": [500, 850]}}
stats = repo.stats(["t2m", "z", "orography"], keep="level", features=levels)
options = {"fields": ["orography"], "features": levels, "transform": stats.standardise}
train = repo.loader("train", 16, offsets=past | {"target": ("t2m", leads)}, **options).to_torch()

torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(7, 12, 3, padding=1, padding_mode="circular"),
    nn.GELU(),
    nn.Conv2d(12, len(leads), 3, padding=1, padding_mode="circular"),
)
optimizer = torch.optim.Adam(network.parameters(), 0.01)


def forecast(batch):
    """The network learns the change from now."""
    t2m, z, orography = (torch.as_tensor(batch[key], dtype=torch.float32) for key in ("t2m", "z", "orography"))
    return t2m[:, -1:] + network(torch.cat([t2m, z.flatten(1, 2), orography.expand(len(t2m), 1, -1, -1)], dim=1))


for _ in range(epochs):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.mse_loss(forecast(batch), batch["target"].float()).backward()
        optimizer.step()


@torch.no_grad()
def predict(batch):
    kelvin = stats["t2m"].restore(forecast(batch)).numpy()
    lead = np.array([6, 24], "m8[h]")
    return {"forecast": xr.DataArray(kelvin, {"lead": lead}, ("sample", "lead", "lat", "lon"), attrs={"units": "K"})}


repo = repo.map(predict, "test", 16, replace=True, offsets=past, **options)

test = repo.to_xarray("test")
day_ahead = test.forecast.sel(lead="24h")
truth = test.t2m.shift(sample=-4)  # 2019 has no gap, so that is a day later
error, if_unchanged = (float(((guess - truth) ** 2).mean()) for guess in (day_ahead, test.t2m))
london = day_ahead.sel(time="2019-01-02T12").sel(lat=51.5, lon=0, method="nearest")
print(f"a day after 2019-01-02 12:00 at {float(london.lat):.1f} N: {float(london):.1f} {london.attrs['units']}")
print(f"error against forecasting no change: {error / if_unchanged:.3f}")
