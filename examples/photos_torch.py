"""JPEGs in class folders, to a PyTorch classifier, with augmentation that is the same in every run."""

import torch
from torch import nn
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("photos", __doc__, scale=0.1)

repo = zl.ingest(raw, path)  # the files stay JPEGs, and the folders become the field label
repo.split({"train": 0.8, "test": 0.2}, stratify="label")


def crop_and_flip(sample, rng):
    top, left = rng.integers(9, size=2)
    image = sample["image"][top : top + 48, left : left + 48]
    return sample | {"image": image[:, ::-1] if rng.random() < 0.5 else image}


train = repo.loader("train", 16, image_size=(56, 56), sample_transform=crop_and_flip).to_torch()
test = repo.loader("test", 64, image_size=(48, 48)).to_torch()

torch.manual_seed(0)
features = nn.Sequential(nn.Conv2d(3, 32, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
model = nn.Sequential(features, nn.Linear(32, len(repo.categories("label"))))
optimizer = torch.optim.Adam(model.parameters(), 0.02)


def logits(batch):
    return model(batch["image"].permute(0, 3, 1, 2) / 64 - 2)


for _ in range(epochs):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(batch), batch["label"]).backward()
        optimizer.step()

with torch.no_grad():
    right = torch.cat([logits(batch).argmax(1) == batch["label"] for batch in test])
print(f"accuracy: {right.float().mean():.3f}")
