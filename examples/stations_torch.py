"""Hourly readings in CSV files, to a PyTorch model that forecasts the next hour from the last 24."""

import torch
from torch import nn
from workloads import READINGS, example_paths

import zarrloader as zl

raw, path, epochs = example_paths("stations", __doc__, scale=0.05)

repo = zl.ingest(raw, path, fields={"x": "*", "station": "station"})
repo.split({"train": 0.8, "test": 0.2}, ordered=True, group="station")  # each station's last fifth is test

stats = repo.stats("x", split="train")
options = {"sequence": 25, "series": "station", "dtype": {"x": "float32"}, "transform": stats.standardise}
train, test = (repo.loader(split, **options).to_torch() for split in ("train", "test"))

torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(24 * READINGS, READINGS))
optimizer = torch.optim.Adam(model.parameters(), 0.005)

for _ in range(epochs):
    for batch in train:
        past, future = batch["x"][:, :-1], batch["x"][:, -1]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(past), future).backward()
        optimizer.step()

with torch.no_grad():
    x = torch.cat([batch["x"] for batch in test])
    error, if_unchanged = (nn.functional.mse_loss(guess, x[:, -1]) for guess in (model(x[:, :-1]), x[:, -2]))
print(f"error against forecasting no change: {error / if_unchanged:.3f}")
