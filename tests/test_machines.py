"""Containers, consoles without UTF-8, clones without symlinks, numba turned off, and huge files."""

import io
import os
import shutil
import subprocess
import sys
import tracemalloc
import types
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from sb3_lmc import LMCDQN
from sb3_lmc.cli import main
from sb3_lmc.common import memory
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.finite import RiverSwim
from sb3_lmc.experiments import executors, report, sweep
from sb3_lmc.optim.noise import fill_normal

ROOT = Path(__file__).parent.parent
VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
VERSION_2 = ("memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize(
    ("membership", "limited", "names"),
    [
        ("0::/", "", VERSION_2),
        ("0::/slurm/job_7/step_0", "slurm/job_7", VERSION_2),
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/", "memory/slurm/job_7", VERSION_1),
        ("4:memory:/docker/as/the/host/sees/it", "memory", VERSION_1),
    ],
)
def test_free_memory_is_what_the_tightest_control_group_leaves(membership, limited, names, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    group = Path("sys/fs/cgroup", limited)
    files = {"proc/self/cgroup": membership, "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max"}
    files |= {group / names[0]: "9000", group / names[1]: "4000", group / "memory.stat": f"anon 7\n{names[2]} 300"}
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text + "\n")
    assert memory.available_memory() == 5300


def test_a_run_on_a_dask_worker_keeps_within_its_limit(monkeypatch):
    limit = types.SimpleNamespace(memory_limit=psutil.Process().memory_info().rss + 10**8)
    dask = types.SimpleNamespace(get_worker=lambda: types.SimpleNamespace(memory_manager=limit))
    monkeypatch.setitem(sys.modules, "distributed", dask)
    monkeypatch.setattr(executors, "attempt", lambda _: memory.available_memory())
    assert executors.attempt_on_dask({}) == pytest.approx(10**8, rel=0.1)
    assert memory.available_memory() > 2 * 10**8


def huge(name, start=b""):
    """2 GB that take no room on most disks."""
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(2 * 10**9)
    return name


def huge_archive(member):
    """A checkpoint whose directory gives one member as 2 GB."""
    with zipfile.ZipFile("huge.ckpt", "w") as archive:
        for name in ("checkpoint.json", "replay.pkl"):
            archive.writestr(name, "{}")
        archive.getinfo(member).file_size = 2 * 10**9
    return "huge.ckpt"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: gym.make("sb3_lmc/GridWorld-v0", map_file=huge("map.txt", b"S..G")), "up to 300 rows"),
        (lambda: sweep(huge("sweep.yml", b"seeds: 1"), "out"), "larger than 1,000,000 bytes"),
        (lambda: LMCDQN.load_checkpoint(huge("run.ckpt", b"PK\x03\x04")), "not a checkpoint"),
        (lambda: LMCDQN.load_checkpoint(huge_archive("replay.pkl")), r"needs 2.0 GB, and 0.[45] GB of memory is free"),
        (lambda: LMCDQN.load_checkpoint(huge_archive("checkpoint.json")), "of memory is free"),
    ],
)
def test_a_file_of_2_gb_is_refused_within_a_memory_cap(use, message):
    tracemalloc.start()
    try:
        with (
            memory.process_limit(psutil.Process().memory_info().rss + 5 * 10**8),
            pytest.raises(InputError, match=message),
        ):
            use()
        assert tracemalloc.get_traced_memory()[1] < 5 * 10**7
    finally:
        tracemalloc.stop()
        for path in Path().glob("*.*"):
            path.unlink()


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_console_without_utf8_gets_every_name(encoding, monkeypatch):
    agents = {"ε-greedy": {"algo": "ucbvi"}}
    sweep({"envs": "sb3_lmc/RiverSwim3-v0", "agents": agents, "seeds": 1, "episodes": 1}, "out", progress=False)
    monkeypatch.setattr("sb3_lmc.experiments.plots.draw", lambda *_: ({}, []))
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    report("out")
    assert b"\\u03b5-greedy" in console.buffer.getvalue()
    assert "ε-greedy" in Path("out/summary.csv").read_text(encoding="utf-8")
    monkeypatch.setitem(gym.registry, "Any-v0", gym.envs.registration.EnvSpec("Any-v0", lambda tag: RiverSwim()))
    assert main(["train", "--algo", "ucbvi", "--env", "Any-v0", "-n", "6", "--env-kwargs", "tag:ε"]) == 0
    assert b"{'tag': '\\u03b5'}" in console.buffer.getvalue()


WITHOUT_NUMBA = """
import numpy, sb3_lmc.zoo_configs
from sb3_lmc import LMCDQN, UCBVI
from sb3_lmc.optim.noise import fill_normal

assert "clone" in sb3_lmc.zoo_configs.__file__ and "clone" in sb3_lmc.envs.__file__
model = LMCDQN("MlpPolicy", "sb3_lmc/NChain25-v0", learning_starts=20, seed=0).learn(64)
assert model.active_backend == "torch" and model._n_updates and model.policy.parameters_to_vector().std() < 1
assert UCBVI("TabularPolicy", "sb3_lmc/RiverSwim3-v0").learn(60).counts.sum() == 60
fill_normal(normals := numpy.empty(100, "f4"), 7, 3)
numpy.save("normals", normals)
"""


def test_a_clone_without_symlinks_trains_with_numba_turned_off():
    shutil.copytree(ROOT / "sb3_lmc", "clone/sb3_lmc", ignore=shutil.ignore_patterns("envs", "zoo_configs", "*.nb?"))
    for name in ("envs", "zoo_configs"):
        shutil.copytree(ROOT / name, f"clone/{name}")
        Path("clone/sb3_lmc", name).write_text(f"../{name}")
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(Path("clone").absolute())}
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", WITHOUT_NUMBA], env=variables, check=True)
    fill_normal(normals := np.empty(100, "f4"), 7, 3)
    np.testing.assert_allclose(np.load("normals.npy"), normals, atol=1e-5)
