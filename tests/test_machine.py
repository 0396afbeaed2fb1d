"""Limits on a machine of 64 cores and 100 GB, whose /proc and control groups are files in a folder."""

import math
import os

import pytest

from zarrloader import machine

GB = 1 << 30
VERSION_2 = ["30 20 0:26 / HERE/all rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"]


def version_1(root):
    kinds = ("cpuset", "cpu,cpuacct", "memory")
    return [f"30 20 0:26 {root} HERE/{kind} rw - cgroup cgroup rw,{kind}" for kind in kinds]


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    def set_up(groups="", mounts=(), files=None, **variables):
        mounted = "\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts]).replace("HERE", str(tmp_path))
        proc = {"self/cgroup": groups, "self/mountinfo": mounted, "meminfo": f"MemAvailable:  {100 << 20} kB"}
        for name, text in (proc | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(machine, "_cpu_quota", machine._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return set_up


GROUPS = {
    "no limit": ("0::/", VERSION_2, {"all/cpu.max": "max 100000", "all/memory.max": "max"}, 64, 100),
    "a container": ("0::/", VERSION_2, {"all/cpu.max": "250000 100000", "all/memory.max": 8 * GB}, 3, 8),
    "part of a core": ("0::/", VERSION_2, {"all/cpu.max": "10000 100000", "all/memory.high": GB}, 1, 1),
    "more than the machine has": ("0::/", VERSION_2, {"all/cpu.max": "99 1", "all/memory.max": 999 * GB}, 64, 100),
    "limits further up": (
        "0::/job/step/task",
        VERSION_2,
        {
            "all/job/cpu.max": "400000 100000",
            "all/job/memory.max": 16 * GB,
            "all/job/memory.stat": f"anon {6 * GB}\nfile {9 * GB}\nanon_thp {GB}",
            "all/job/step/task/cpu.max": "800000 100000",
            "all/job/step/task/memory.max": "max",
            "all/job/other/memory.max": GB,
        },
        4,
        10,
    ),
    "version 1, nested": (
        "4:memory:/job/step\n3:cpu,cpuacct:/job\n2:cpuset:/\n0::/",
        version_1("/") + VERSION_2,
        {
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
            "cpu,cpuacct/job/cpu.cfs_quota_us": 300_000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 50_000,
            "memory/job/memory.limit_in_bytes": 12 * GB,
            "memory/job/memory.stat": f"rss {GB}\ntotal_rss {2 * GB}\ntotal_rss_huge {GB}",
            "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
        },
        6,
        10,
    ),
    "version 1, in a container": (
        "4:memory:/docker/a1/inner\n3:cpu,cpuacct:/docker/a1",
        version_1("/docker/a1"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 200_000,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
            "memory/inner/memory.limit_in_bytes": 4 * GB,
        },
        2,
        4,
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_control_groups_limit_cores_and_memory(set_up, name):
    *system, cores, gigabytes = GROUPS[name]
    set_up(*system)
    assert machine.usable_cores() == cores
    assert machine.free_memory() == gigabytes * GB


def test_a_system_without_proc_has_no_limits(set_up):
    assert machine.usable_cores() == 64
    assert machine.free_memory() == math.inf


@pytest.mark.parametrize(
    ("variables", "cores", "gigabytes"),
    [
        ({"CPUS_ON_NODE": 6, "MEM_PER_NODE": 8192}, 6, 8),
        ({"CPUS_ON_NODE": 6, "MEM_PER_CPU": 2048}, 6, 12),
        ({"CPUS_ON_NODE": "", "MEM_PER_NODE": 0}, 64, 100),
    ],
)
def test_slurm_limits_cores_and_memory(set_up, variables, cores, gigabytes):
    set_up(**variables)
    assert machine.usable_cores() == cores
    assert machine.free_memory() == gigabytes * GB


@pytest.mark.parametrize(
    ("variables", "affinity", "world_size", "cores"),
    [
        ({}, 64, 4, 16),
        ({}, 64, 128, 8),
        ({"STEP_NUM_TASKS": 16, "CPUS_PER_TASK": 6}, 6, 16, 6),  # each task is a rank, and is bound to its cores
        ({"STEP_NUM_TASKS": 16, "CPUS_PER_TASK": 6}, 64, 16, 6),  # or is not bound
        ({"STEP_NUM_TASKS": 4, "CPUS_PER_TASK": 32}, 32, 16, 8),  # each task runs torchrun
        ({"CPUS_PER_TASK": 8, "CPUS_ON_NODE": 32}, 64, 4, 8),  # the batch script does
    ],
)
def test_ranks_share_the_cores(set_up, monkeypatch, variables, affinity, world_size, cores):
    set_up(**variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    assert machine.cores_of_a_rank(world_size) == cores
