"""The same results wherever runs execute, and whatever gets killed on the way."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from sb3_lmc.experiments import executors, sweep

# Starts a Dask program that cannot reach past this machine, and that leaves a mark if it tries.
DASK_ON_LOOPBACK = """
import runpy, sys

LOOPBACK = ("127.0.0.1", "::1")

def guard(event, args):
    if event in ("socket.connect", "socket.bind") and isinstance(args[1], tuple) and args[1][0] not in LOOPBACK:
        open("left-loopback", "a").write(repr(args[1]))
        raise OSError("not loopback")

sys.addaudithook(guard)
runpy.run_module("distributed.cli." + sys.argv.pop(1), run_name="__main__")
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def started(*arguments, **options):
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def reference(probe):
    sweep(probe.file, "reference", jobs=1)
    probe.forget()
    results = probe.results("reference")
    assert len({json.dumps(result["evaluations"]) for result in results.values()}) == 4
    return results


def test_two_jobs_match_one_even_when_a_worker_dies(probe, reference):
    (probe.control / "die2").touch()
    status = sweep(probe.file, "out", jobs=2)
    assert (status.ran, status.failed) == (4, ())
    assert probe.results("out") == reference
    assert probe.starts() == [0, 1, 2, 2, 3]


def test_our_agents_do_not_depend_on_the_process_or_on_the_runs_before_them(probe):
    agents = {name: {"algo": name} for name in ("fg_ulmcdqn", "bootstrapped_dqn", "noisy_dqn", "lsvi_ase", "ucbvi")}
    envs = {"id": "sb3_lmc/NChain-v0", "kwargs": {"n": 4}}
    contents = {"envs": envs, "agents": agents, "seeds": 2, "timesteps": 200, "eval_freq": 20}
    assert sweep(contents, "one", jobs=1).ran == sweep({**contents, "seeds": [1, 0]}, "two", jobs=2).ran == 10
    one, two = probe.results("one"), probe.results("two")
    assert one == two
    assert len({json.dumps(run["training"]) for run in one.values()}) > 5


def test_dask_workers_match_one_job_even_when_one_dies(probe, reference, tmp_path, monkeypatch):
    # This is how Dask finds a route, by default to a public address.
    monkeypatch.setattr(
        "distributed.utils._get_ip", lambda host, *_, **__: host if host == "127.0.0.1" else pytest.fail(host)
    )
    # The cluster's folder holds neither the user's module nor the results.
    cluster = tmp_path / "cluster"
    cluster.mkdir()
    common = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    common += ("--scheduler-file", "scheduler.json")
    worker = ("dask_worker", *common, "--no-nanny", "--nthreads", "1", "--local-directory", ".")
    with contextlib.ExitStack() as stack:
        stack.enter_context(started("-c", DASK_ON_LOOPBACK, "dask_scheduler", *common, "--port", "0", cwd=cluster))
        workers = [stack.enter_context(started("-c", DASK_ON_LOOPBACK, *worker, cwd=cluster)) for _ in range(2)]
        contact = cluster / "scheduler.json"
        wait_until(lambda: contact.exists() and contact.read_text().endswith("}"))
        (probe.control / "die2").touch()
        address = json.loads(contact.read_text())["address"]
        status = sweep(probe.file, "out", scheduler=address)
        # The workers' libraries are the ones that count, and this process may have others.
        with monkeypatch.context() as patch:
            patch.setattr("sb3_lmc.experiments.inputs._version", lambda _: "0")
            assert sweep(probe.file, "out", scheduler=address).reused == 4
        assert sorted(process.poll() is None for process in workers) == [False, True]
    assert (status.ran, status.failed) == (4, ())
    assert probe.results("out") == reference
    assert probe.starts() == [0, 1, 2, 2, 3]
    assert not (cluster / "left-loopback").exists()


def test_a_sweep_killed_halfway_repeats_no_finished_run(probe, reference):
    (probe.control / "hang2").touch()
    with started("-m", "sb3_lmc", "sweep", str(probe.file), "--out", "out"):
        wait_until(lambda: probe.starts() == [0, 1, 2])
    (probe.control / "hang2").unlink()
    probe.forget()
    status = sweep(probe.file, "out")
    assert (status.ran, status.reused) == (2, 2)
    assert probe.starts() == [2, 3]
    assert probe.results("out") == reference


def test_a_run_that_kills_every_worker_is_recorded_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(executors, "attempt", lambda task: os._exit(9) if task["fatal"] else task)
    records = dict(executors.in_local_workers({"a": {"fatal": True}, "b": {"fatal": False}}, jobs=2))
    assert "TerminatedWorkerError" in records["a"]["traceback"]
    assert records["b"] == {"fatal": False}


@pytest.mark.parametrize(("device", "seen"), [("auto", ["3", "5", "5"]), ("cuda:1", ["3,5"] * 3)])
def test_workers_share_the_gpus_unless_a_run_names_one(device, seen, monkeypatch):
    def attempt(task):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        if task["seed"] == 1 and not os.path.exists("died"):
            Path("died").touch()
            os._exit(9)  # Its successor must take its GPU, and not the next in turn.
        Path(f"{task['seed']}.started").touch()
        while task["seed"] == 0 and len(list(Path().glob("*.started"))) < 3:
            time.sleep(0.05)
        return {"gpu": gpu}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(executors, "attempt", attempt)
    tasks = {str(seed): {"seed": seed, "settings": {"params": {"device": device}}} for seed in range(3)}
    records = dict(executors.in_local_workers(tasks, jobs=2))
    assert [records[key]["gpu"] for key in tasks] == seen


def test_workers_end_when_the_sweep_is_killed():
    script = """
import os, pathlib, time
from sb3_lmc.experiments import executors
executors.attempt = lambda task: (pathlib.Path(f"{os.getpid()}.pid").touch(), time.sleep(600))
list(executors.in_local_workers({"a": {}}, jobs=2))
"""
    with started("-c", script):
        wait_until(lambda: list(Path().glob("*.pid")))
        worker = psutil.Process(int(next(Path().glob("*.pid")).stem))
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
