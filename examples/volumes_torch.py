"""A Decathlon folder of NIfTI files, to a PyTorch segmenter whose predictions lie on the grids of the scans."""

import nibabel
import numpy as np
import torch
from torch import nn
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("volumes", __doc__, scale=0.2, side=48)

repo = zl.ingest(raw, path)
repo.split(folds=4, group="id")  # imagesTs stays the split test

size, fold = (16, 16, 16), "default-fold0"
patches = zl.Patches(size, per_row=64, prefer={"mask": 0.33})
train = repo.loader("train", 4, manifest=fold, fields=["image", "mask"], patch=patches).to_torch()

torch.manual_seed(0)
network = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 8, 1), nn.ReLU(), nn.Conv3d(8, 1, 1))
optimizer = torch.optim.Adam(network.parameters(), 0.01)


def logits(image):
    """The network sees a window of soft tissue, in Hounsfield units."""
    window = (torch.as_tensor(image).float().clamp(-50, 200) - 70) / 50
    return network(window[:, None])[:, 0]


for _ in range(epochs):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits(batch["image"]), batch["mask"].float()).backward()
        optimizer.step()


@torch.no_grad()
def predict(batch):
    return {"prediction": logits(batch["image"]).sigmoid().numpy()}


repo = repo.map(predict, batch_size=16, replace=True, fields="image", patch=zl.Patches(size, overlap=0.25))
out = path.parent / "predictions"
repo.export(out / "{id}.nii.gz", fields=["prediction"])

scores = []
for case in repo.read(repo.manifest(fold).rows("val"), fields="id")["id"]:
    predicted, truth = (nibabel.load(folder / f"{case}.nii.gz") for folder in (out, raw / "labelsTr"))
    assert predicted.shape == truth.shape and np.allclose(predicted.affine, truth.affine)
    found, organ = predicted.get_fdata() > 0.5, truth.get_fdata() > 0
    scores.append(2 * (found & organ).sum() / (found.sum() + organ.sum()))
print(f"Dice on {len(scores)} validation patients: {np.mean(scores):.3f}")
