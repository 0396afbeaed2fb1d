import os
import socket
import subprocess
import sys
import time

import pytest

from tests.support import PROJECT

pytestmark = pytest.mark.frameworks


def run_pair(folder, module, *arguments, **variables):
    """Each process gets its number as the last argument. One that fails would leave the other waiting."""
    logs = [folder / f"{number}.log" for number in range(2)]
    pair = []
    try:
        for number, log in enumerate(logs):
            command = [sys.executable, "-m", f"tests.adapters.{module}", *map(str, arguments), str(number)]
            with log.open("w") as output:
                pair.append(
                    subprocess.Popen(command, cwd=PROJECT, env=os.environ | variables, stdout=output, stderr=output)
                )
        while None in (statuses := [process.poll() for process in pair]) and not any(statuses):
            time.sleep(0.1)
    finally:
        for process in pair:
            process.kill()
            process.wait()
    assert statuses == [0, 0], "\n\n".join(log.read_text()[-3000:] for log in logs)


def test_torch_meshes_lightning_and_trainer(built, odd, tmp_path):
    run_pair(tmp_path, "torch_rank", built[0].path, odd.path, tmp_path, OMP_NUM_THREADS="1")


def test_jax_shardings_and_keras_distributions(built, odd, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    # gRPC would reach even 127.0.0.1 through a proxy.
    run_pair(tmp_path, "jax_process", built[0].path, odd.path, address, no_grpc_proxy="127.0.0.1", **variables)
