"""What release 0.1.1 offered still works, and what it stored still opens."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from stable_baselines3.common import monitor

import sb3_lmc
from sb3_lmc.cli import main
from sb3_lmc.common.checks import number
from sb3_lmc.dqn.recipes import Recipe
from sb3_lmc.dqn.settings import PartSettings, setting
from sb3_lmc.experiments import load_results, sweep
from tests.releases import cases

FOLDER = Path(__file__).parent / "0.1.1"
with np.load(FOLDER / "expected.npz") as archive:
    EXPECTED = dict(archive)
# Another kind of CPU rounds differently. On the kind that wrote the fixtures, SAME_CPU=1 asks for every bit.
TOLERANCE = 0 if os.environ.get("SAME_CPU") else 2e-4


def assert_as_recorded(actual, name):
    np.testing.assert_allclose(actual, EXPECTED[name], atol=TOLERANCE, rtol=TOLERANCE)


@pytest.mark.parametrize(("run", "backend"), cases.ON_ENGINES)
def test_a_seeded_run_ends_with_the_recorded_weights(run, backend):
    assert_as_recorded(cases.fingerprint(cases.build(run, backend).learn(cases.TOTAL)), f"{run}/{backend}")


@dataclasses.dataclass(frozen=True)
class LaterSettings(PartSettings):
    later: float = setting(0.0, number, "A setting that no released file has.")


def with_a_new_setting(agent):
    class Later(agent):
        recipe: ClassVar = type(agent.recipe).__new__(type(agent.recipe))
        presets: ClassVar = {name: values | {"later": 5.0} for name, values in agent.presets.items()}

    assert isinstance(Later.recipe, Recipe)
    Later.recipe.kinds = (*agent.recipe.kinds, LaterSettings)
    return Later


@pytest.mark.filterwarnings("error::sb3_lmc.dqn.FreshEpisodeWarning", "error:The weights were loaded")
@pytest.mark.parametrize("new_setting", [False, True])
@pytest.mark.parametrize("run", cases.STORED)
def test_a_model_its_replay_and_its_checkpoint_open_and_train_on(run, new_setting):
    agent, make_env, _ = cases.RUNS[run]
    agent = with_a_new_setting(agent) if new_setting else agent
    model = agent.load(FOLDER / f"{run}.zip", make_env())
    assert_as_recorded(model.member_q_values(cases.probes(model)), f"{run}/values")
    model.load_replay_buffer(FOLDER / f"{run}.pkl", truncate_last_traj=False)
    buffer, updates = model.replay_buffer, model._n_updates
    observations = buffer.next_observations["observation"] if run == "her" else buffer.next_observations
    np.testing.assert_array_equal(observations[: buffer.size()], EXPECTED[f"{run}/observations"])
    np.testing.assert_array_equal(buffer.rewards[: buffer.size()], EXPECTED[f"{run}/rewards"])
    assert model.learn(64, reset_num_timesteps=False)._n_updates > updates

    resumed = agent.load_checkpoint(FOLDER / f"{run}.ckpt")
    assert resumed.num_timesteps == cases.STOP
    resumed.learn(resumed.remaining_timesteps, reset_num_timesteps=False)
    assert_as_recorded(cases.fingerprint(resumed), f"{run}/resumed")
    if new_setting:
        assert (
            model.later,
            resumed.later,
            agent("MultiInputPolicy" if run == "her" else "MlpPolicy", make_env()).later,
        ) == (0, 0, 5)


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("[A-Z]*.zip")) if "DQN" not in path.stem])
def test_a_tabular_or_linear_model_opens_and_trains_on(name):
    model = getattr(sb3_lmc, name).load(FOLDER / name, cases.tiny_problem())
    np.testing.assert_array_equal(cases.decisions(model), EXPECTED[f"{name}/decisions"])
    assert model.learn(30, reset_num_timesteps=False).num_timesteps == 90


def test_a_sweep_is_read_and_reused():
    shutil.copytree(FOLDER / "sweep", "sweep")
    assert [[run.regret for run in cell.runs] for cell in load_results("sweep")] == EXPECTED["sweep/regrets"].tolist()
    status = sweep(cases.SWEEP, "sweep", progress=False)
    assert (status.ran, status.reused) == (0, 4)


def test_a_stopped_run_resumes():
    shutil.copytree(FOLDER / "stopped_run", "run")
    # These logs run on past the checkpoint, to the end of the unbroken run.
    episodes = list(monitor.load_results("run").r)
    assert main(["train", "--resume", "run"]) == 0
    assert sb3_lmc.LMCDQN.load("run/CartPole-v1.zip").num_timesteps == 80
    assert list(monitor.load_results("run").r) == episodes
    assert list(np.load("run/evaluations.npz")["timesteps"]) == [30, 60]


def test_a_policy_that_was_pickled_whole_predicts():
    policy = torch.load(FOLDER / "whole_policy.pt", weights_only=False)
    np.testing.assert_array_equal(
        policy.predict(cases.probes(policy))[0], EXPECTED["head-masks/values"].mean(0).argmax(1)
    )
