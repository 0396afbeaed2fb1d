"""Documents of any length in Parquet, to a PyTorch sequence model, in batches of at most 8,192 tokens."""

import torch
from torch import nn
from workloads import CLASSES, VOCABULARY, example_paths

import zarrloader as zl

raw, path, epochs = example_paths("tokens", __doc__, scale=0.02)

repo = zl.ingest(raw, path)  # the column of lists becomes a ragged field
repo.split({"train": 0.9, "test": 0.1}, stratify="label")

batching = {"max_tokens": 8192, "max_length": 1024, "group_by_length": True, "pad_multiple": 16}
train, test = (repo.loader(split, **batching).to_torch() for split in ("train", "test"))

torch.manual_seed(0)
embed, convolve, classify = nn.Embedding(VOCABULARY, 16), nn.Conv1d(16, 32, 3, padding=1), nn.Linear(32, CLASSES)
optimizer = torch.optim.Adam(nn.ModuleList([embed, convolve, classify]).parameters(), 0.02)


def logits(batch):
    tokens, lengths = batch["tokens"].long(), batch["tokens_length"]
    is_real = torch.arange(tokens.shape[1]) < lengths[:, None]
    hidden = convolve(embed(tokens).mT).relu() * is_real[:, None]
    return classify(hidden.sum(2) / lengths[:, None])


real = padded = 0
for _ in range(epochs):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(batch), batch["label"]).backward()
        optimizer.step()
        real, padded = real + batch["tokens_length"].sum(), padded + batch["tokens"].numel()

with torch.no_grad():
    right = torch.cat([logits(batch).argmax(1) == batch["label"] for batch in test])
print(f"{len(train)} steps an epoch, with {1 - real / padded:.0%} padding")
print(f"accuracy: {right.float().mean():.3f}")
