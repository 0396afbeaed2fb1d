"""Which of Slurm's variables count as ranks."""

import os
import subprocess

import pytest

from zarrloader.loader.ranks import detect

FIRST_OF_FOUR = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
FROM_A_SHELL = {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": "1"}
PMI = {"PMI_RANK": "0", "PMI_SIZE": "4"}


@pytest.fixture
def ranks(monkeypatch):
    def with_variables(variables):
        monkeypatch.setattr(os, "environ", FIRST_OF_FOUR | variables)
        return detect()[:2]

    return with_variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_JOB_NAME": "train.sh"}, (0, 4)),
        ({"SLURM_JOB_NAME": "bash"}, (0, 1)),
        ({"SLURM_JOB_NAME": "interactive"}, (0, 1)),
        ({"SLURM_JOB_NAME": "mine", "SLURM_PTY_PORT": "1"}, (0, 1)),
        ({"SLURM_JOB_NAME": "mine", "SLURM_STEP_ID": "4294967290"}, (0, 1)),
        (FROM_A_SHELL | {"SLURM_PROCID": "2"}, (2, 4)),
        (FROM_A_SHELL | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),
        (FROM_A_SHELL | PMI, (0, 1)),
        (FROM_A_SHELL | PMI | {"MPI_LOCALNRANKS": "4"}, (0, 4)),
    ],
)
def test_an_interactive_shell_is_one_rank(ranks, variables, expected):
    assert ranks(variables) == expected


@pytest.mark.skipif(not os.path.exists("/proc/self/cmdline"), reason="needs /proc")
@pytest.mark.parametrize(
    ("command", "variables", "world_size"),
    [
        (["sh", "-s"], {"SLURM_JOB_NAME": "mine"}, 1),
        (["sh", "-c", "cat; true"], FROM_A_SHELL, 4),
        (["cat"], FROM_A_SHELL, 4),
    ],
)
def test_the_tasks_command_outweighs_what_it_has_inherited(ranks, command, variables, world_size):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as task:
        task.stdin.write(b"echo started\n")
        task.stdout.readline()
        assert ranks(variables | {"SLURM_TASK_PID": str(task.pid)}) == (0, world_size)
