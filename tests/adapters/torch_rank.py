"""One of two gloo ranks. Starting them takes longest, so this pair runs every scenario."""

import gc
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import zarrloader as zl
from tests.adapters import lightning_runs, trainer_runs
from tests.support import rows_of

repo, odd, folder, rank = zl.open(sys.argv[1]), zl.open(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
warnings.simplefilter("ignore")
warnings.simplefilter("error", zl.ZarrloaderWarning)
torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
os.environ.update({name: str(value) for name, value in torchrun.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
gc.freeze()  # or the Trainer's collections go through all that was imported, on every run


def check_device_meshes():
    order = repo.manifest().order("train", 0).tolist()
    for shape, expected in [((1, 2), order), ((2, 1), order[rank::2])]:
        data = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))["data"]
        loader = repo.loader("train", 64, return_rows=True, rank=data.get_local_rank(), world_size=data.size())
        assert rows_of(loader.to_torch()) == expected


def check_lightning():
    def ddp():
        return {"devices": 2, "strategy": DDPStrategy(cluster_environment=TorchElasticEnvironment())}

    for wrap in ("bare", "wrapped"):
        runs = lightning_runs.Runs(repo, folder / f"lightning-{wrap}", wrap, rank, 2, ddp)
        runs.check_fit_and_resumes()
        runs.check_test_and_predict()
    runs.check_runs_that_max_steps_ended()


def check_lightnings_tensor_parallelism():
    class Model(lightning_runs.Model):
        def configure_model(self):
            pass

    def tensor_parallel():
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        return {"devices": 2, "strategy": strategy, "plugins": [TorchElasticEnvironment()]}

    for wrap in ("bare", "closure"):
        runs = lightning_runs.Runs(repo, folder / "tensor-parallel", wrap, 0, 1, tensor_parallel)
        assert runs.fit(model=Model(), max_epochs=1).trained == runs.steps[:5]


def check_trainer():
    for wrap in ("bare", "wrapped"):
        runs = trainer_runs.Runs(repo, folder / f"trainer-{wrap}", wrap, rank, 2)
        assert runs.trainer().args.world_size == 2
        runs.check_training_and_resumes()
    runs.check_evaluation(odd)

    trainer = runs.trainer()
    trainer.model._tp_size = 2
    with pytest.raises(zl.ZarrloaderError, match="device mesh's data axis"):
        trainer.get_train_dataloader()


def check_accelerate_is_kept_from_sharding_again():
    def loader(**options):
        return repo.loader("train", return_rows=True, **options)

    # Without dispatching, both ranks read, so both are refused and neither waits for the other.
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    for dataset in [
        loader().to_torch(),
        lightning_runs.Wrapper(loader(rank=rank, world_size=2).to_torch()),
        lightning_runs.in_closure(loader()),
    ]:
        with pytest.raises(zl.ZarrloaderError, match="Accelerate would shard it again"):
            next(iter(accelerator.prepare(DataLoader(dataset, collate_fn=lambda batches: batches[0]))))
    for _ in accelerator.prepare(DataLoader(range(2))):  # other data is no reason to refuse
        assert len(rows_of(loader().to_torch())) == 480


check_device_meshes()
check_lightning()
check_lightnings_tensor_parallelism()
check_trainer()
check_accelerate_is_kept_from_sharding_again()
dist.destroy_process_group()
