"""One rank of a gloo run in which a row's weight counts the times that the row was trained on."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import zarrloader as zl

path, folder, world, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
loader = zl.open(path).loader("train", 20, return_rows=True)  # before the group exists
dist.init_process_group("gloo", f"file://{folder}/group{world}", rank=rank, world_size=world)
model, resumed_at = torch.nn.Embedding.from_pretrained(torch.zeros(1200, 1), freeze=False), 0
if (folder / "checkpoint.pt").exists():
    checkpoint = torch.load(folder / "checkpoint.pt")
    model.load_state_dict(checkpoint["model"])
    loader.load_state_dict(checkpoint["loader"])
    resumed_at = checkpoint["loader"]["position"]
parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), world)


def save():
    if rank == 0:
        checkpoint = {"model": model.state_dict(), "loader": loader.state_dict(), "resumed_at": resumed_at}
        torch.save(checkpoint, folder / "checkpoint.pt")


for step, batch in enumerate(loader.to_torch(), 1):
    optimizer.zero_grad()
    (-parallel(batch["_row"]).sum()).backward()
    optimizer.step()
    if step % 4 == 0:
        save()
    if step == 10 and rank == 1 and "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
save()
dist.destroy_process_group()
