"""Train on scikit-learn's digits, saved as one file a class, and compare with a shuffle in memory.

The digits are the UCI "Optical Recognition of Handwritten Digits" data of E. Alpaydin and C. Kaynak.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import zarrloader as zl


def accuracy(one_epoch, test):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(25):
        for batch in one_epoch():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
    return (model(test["x"]).argmax(1) == test["label"]).float().mean().item()


with tempfile.TemporaryDirectory() as folder:
    images, labels = load_digits(return_X_y=True)
    for digit in range(10):
        np.savez(Path(folder, f"digit_{digit}.npz"), x=images[labels == digit] / 16, label=labels[labels == digit])
    repo = zl.ingest(folder, Path(folder, "digits.zarr"), dtype={"x": "float32"})
    manifest = repo.split({"train": 0.8, "test": 0.2}, stratify="label")

    def in_memory(split):
        return {
            name: torch.from_numpy(values) for name, values in repo.read(manifest.rows(split), ["x", "label"]).items()
        }

    def shuffled_in_memory():
        for rows in torch.randperm(len(train["x"])).split(32):
            yield {name: values[rows] for name, values in train.items()}

    train, test = in_memory("train"), in_memory("test")
    with repo.loader("train", batch_size=32) as loader:
        dataset = loader.to_torch()
        print(f"accuracy from the loader: {accuracy(lambda: dataset, test):.3f}")
    print(f"accuracy from a shuffle in memory: {accuracy(shuffled_in_memory, test):.3f}")
