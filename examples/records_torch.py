""".npy files that hold rows and then their labels, to a small PyTorch model at full speed."""

import torch
from workloads import example_paths

import zarrloader as zl

raw, path, epochs = example_paths("records", __doc__, scale=0.25)

repo = zl.ingest(raw, path)  # each file's first array is x, and its second is y
repo.split({"train": 0.9, "test": 0.1})

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(345, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
train, test = (repo.loader(split, 256).to_torch(device) for split in ("train", "test"))

for _ in range(epochs):
    for batch in train:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"]), batch["y"][:, 1:]).backward()
        optimizer.step()

with torch.no_grad():
    error = sum((model(batch["x"]) - batch["y"][:, 1:]).square().sum() for batch in test)
print(f"unexplained variance: {error / sum(batch['y'][:, 1:].square().sum() for batch in test):.3f}")
