"""EDF files and a table of events, to a PyTorch classifier of the four seconds after each event."""

import pandas as pd
import torch
from torch import nn
from workloads import ELECTRODES, HERTZ, example_paths

import zarrloader as zl

raw, path, epochs = example_paths("recordings", __doc__, scale=0.05, minutes=8)

repo = zl.ingest(raw, path, ignore="events.csv")
repo.split({"train": 0.8, "test": 0.2}, group="subject")

events = pd.read_csv(raw / "events.csv")
events["time"] = pd.to_timedelta(events.pop("onset"), unit="s")
events["label"] = (events["label"] == "right").astype("int64")

stats = repo.stats("signal", split="train", keep="channel")
options = {"fields": ["signal"], "patch": zl.Patches({"time": 4 * HERTZ}, at=events), "transform": stats.standardise}
train, test = (repo.loader(split, 32, **options).to_torch() for split in ("train", "test"))


class BandPower(nn.Module):
    """Learns a few filters, and classifies by the power that each lets through on each channel."""

    def __init__(self, filters=4):
        super().__init__()
        self.filters = nn.Conv2d(1, filters, (50, 1), stride=(5, 1))
        self.classify = nn.Sequential(nn.Flatten(), nn.Linear(filters * len(ELECTRODES), 2))

    def forward(self, signal):
        power = self.filters(signal[:, None]).square().mean(dim=2).log()
        return self.classify(power - power.mean(dim=2, keepdim=True))  # subjects differ in their overall power


torch.manual_seed(0)
model = BandPower()
optimizer = torch.optim.Adam(model.parameters(), 0.02)

for _ in range(epochs):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["signal"]), batch["label"]).backward()
        optimizer.step()

with torch.no_grad():
    is_right = torch.cat([model(batch["signal"]).argmax(dim=1) == batch["label"] for batch in test])
print(f"accuracy on {len(is_right)} events of held-out subjects: {is_right.float().mean():.3f}")
