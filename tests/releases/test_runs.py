"""The sweeps and the stopped `train` runs that earlier releases stored still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common import monitor

from sb3_lmc import LMCDQN
from sb3_lmc.cli import main
from sb3_lmc.experiments import load_results, report, sweep
from tests.releases import record_runs

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "runs"), [("0.1.1/sweep", 4), ("0.1.1/sweep_of_defaults", 6), ("0.2.0/sweep", 8), ("0.3.0/sweep", 8)]
)
def test_a_stored_sweep_opens_in_a_report(name, runs):
    shutil.copytree(HERE / name, "out")
    found = [run for cell in load_results("out") for run in cell.runs]
    assert [run.version for run in found] == [name.partition("/")[0]] * runs
    for run in found:
        stored = json.loads(Path(f"out/runs/{run.key}.json").read_bytes())["evaluations"]
        assert (list(run.timesteps), list(run.returns)) == (stored["timesteps"], stored["returns"])
    assert sum(row["seeds"] for row in report("out", quiet=True)) == runs


def test_a_sweep_into_a_stored_folder_makes_its_runs_again_and_keeps_the_earlier_ones():
    shutil.copytree(HERE / "0.2.0/sweep", "out")
    before = [[run.score for run in cell.runs] for cell in load_results("out")]
    Path("map.txt").write_text(record_runs.MAP)
    status = sweep(record_runs.SWEEP, "out", progress=False)
    assert (status.ran, status.reused) == (8, 0)
    Path("out/earlier_sweep_1.json").replace("out/sweep.json")
    assert [[run.score for run in cell.runs] for cell in load_results("out")] == before


@pytest.mark.parametrize("release", ["0.1.1", "0.2.0", "0.3.0"])
def test_a_stopped_run_resumes(release):
    shutil.copytree(HERE / release / "stopped_run", "run")
    # These logs run on past the checkpoint, to the end of the unbroken run.
    episodes = list(monitor.load_results("run").r)
    assert main(["train", "--resume", "run"]) == 0
    assert LMCDQN.load("run/CartPole-v1.zip").num_timesteps == 80
    assert list(monitor.load_results("run").r) == episodes
    assert list(np.load("run/evaluations.npz")["timesteps"]) == [30, 60]
