"""Distributed training that can stop at any step and resume on any number of ranks.

    torchrun --nproc-per-node 2 examples/torchrun_checkpoints.py data.zarr checkpoint.pt

The repository needs a float32 field x, a field y, and the splits train and test: records_torch.py makes one.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import zarrloader as zl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repo")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
repo = zl.open(args.repo)
loader = repo.loader("train", 128)  # each rank finds its own share
model = torch.nn.Linear(*repo.fields["x"].shape, *repo.fields["y"].shape).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)


def save():
    if dist.get_rank() == 0:  # the loader's state is the same on every rank
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{args.checkpoint}.tmp")
        os.replace(f"{args.checkpoint}.tmp", args.checkpoint)


parallel, batches = torch.nn.parallel.DistributedDataParallel(model), loader.to_torch(device)
for epoch in range(loader.epoch, args.epochs):
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(batch["x"]), batch["y"]).backward()
        optimizer.step()
        if step % 100 == 0:
            save()
    save()

    # Padding gives every rank the same steps, and its mask makes the sum exact.
    totals = torch.zeros(2, device=device)
    with torch.no_grad():
        for batch in repo.loader("test", 128, last="pad").to_torch(device):
            errors = (model(batch["x"]) - batch["y"]).square().mean(1)
            totals += torch.stack([errors[batch["_valid"]].sum(), batch["_valid"].sum()])
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: test loss {totals[0] / totals[1]:.3f} over {totals[1]:.0f} rows")
dist.destroy_process_group()
