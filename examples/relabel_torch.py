"""Store a model's embeddings beside the digits, correct ten labels, and train on the earlier labels again.

The digits are the UCI "Optical Recognition of Handwritten Digits" data of E. Alpaydin and C. Kaynak.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import zarrloader as zl

images, true_labels = load_digits(return_X_y=True)
spoilt = np.random.default_rng(0).choice(len(images), 10, replace=False)
labels = true_labels.copy()
labels[spoilt] = (labels[spoilt] + 5) % 10


def train(repo):
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU())
    model = torch.nn.Sequential(encoder, torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    dataset = repo.loader(batch_size=64).to_torch()
    for _ in range(4):
        for batch in dataset:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
    return model


def embed(batch):
    encoder, head = model
    embedding = encoder(torch.from_numpy(batch["x"]))
    loss = torch.nn.functional.cross_entropy(head(embedding), torch.from_numpy(batch["label"]), reduction="none")
    return {"embedding": embedding, "loss": loss}


def first_epoch(repo, ref):
    batches = list(repo.loader(manifest=ref, return_rows=True))
    return [np.concatenate([batch[key] for batch in batches]) for key in ("_row", "label")]


with tempfile.TemporaryDirectory() as folder:
    repo = zl.write({"x": images / 16, "label": labels}, Path(folder, "digits.zarr"), dtype={"x": "float32"})
    order, labels_at_first = first_epoch(repo, "default@1")

    model = train(repo)
    repo = repo.map(embed)
    print(f"embedding: {repo.fields['embedding'].shape[0]} values for each of {len(repo):,} rows")

    suspects = np.argsort(repo.read(slice(None), "loss")["loss"])[-10:]
    print(f"spoilt labels among the ten highest losses: {np.isin(suspects, spoilt).sum()}")
    repo = repo.add_fields({"label": true_labels[spoilt]}, rows=spoilt, replace=True)

    for ref in ("default@1", "default"):
        rows, found = first_epoch(repo, ref)
        print(f"{ref}: same order {np.array_equal(rows, order)}, labels changed: {(found != labels_at_first).sum()}")
