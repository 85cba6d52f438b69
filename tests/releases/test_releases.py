"""The models, replay files and checkpoints that each release stored open whole, and train on."""

import dataclasses
import functools
import io
import zipfile
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

import sb3_lmc
from sb3_lmc.dqn import MlpPolicy
from sb3_lmc.dqn.recipes import Recipe
from sb3_lmc.dqn.settings import PartSettings
from sb3_lmc.networks.any_network import as_learned
from tests.releases import cases

ROOT = Path(__file__).parent
STORED = [(release, run) for release, runs in cases.RUNS.items() for run in runs]


@functools.cache
def expected(release):
    with np.load(ROOT / release / "expected.npz") as archive:
        return dict(archive)


def assert_as_recorded(actual, release, name, part=...):
    # Another kind of CPU rounds differently.
    np.testing.assert_allclose(actual[part], expected(release)[name][part], atol=2e-4, rtol=2e-4)


def learned_values(model, observations, release):
    """Before 0.3.0, Q was given with the wider gaps of advantage learning."""
    with as_learned(*[model.q_net] * (release in ("0.1.1", "0.2.0"))):
        return model.member_q_values(observations)


def model_file(release, run):
    if (path := ROOT / release / f"{run}.zip").exists():
        return path
    with zipfile.ZipFile(path.with_suffix(".ckpt")) as checkpoint:
        return io.BytesIO(checkpoint.read("model.zip"))


@pytest.mark.filterwarnings("error::sb3_lmc.dqn.FreshEpisodeWarning", "error:The weights were loaded")
@pytest.mark.parametrize(("release", "run"), STORED)
def test_a_model_its_replay_and_its_checkpoint_open_and_train_on(release, run):
    agent, make_env, *_ = cases.RUNS[release][run]
    model = agent.load(model_file(release, run), make_env())
    # Two probes are far outside the range that this model has seen, where today's encoder clips.
    inside = [0, 1, 3, 4, 6, 7] if run == "explore-reals" else slice(None)
    assert_as_recorded(
        learned_values(model, cases.probes(model), release), release, f"{run}/values", (slice(None), inside)
    )
    model.load_replay_buffer(ROOT / release / f"{run}.pkl", truncate_last_traj=False)
    buffer, updates = model.replay_buffer, model._n_updates
    observations = buffer.next_observations
    observations = list(observations.values())[-1] if isinstance(observations, dict) else observations
    np.testing.assert_array_equal(observations[: buffer.size()], expected(release)[f"{run}/observations"])
    np.testing.assert_array_equal(buffer.rewards[: buffer.size()], expected(release)[f"{run}/rewards"])
    if f"{run}/stored values" in expected(release):
        assert_as_recorded(learned_values(model, cases.stored(model), release), release, f"{run}/stored values")
    assert model.learn(64, reset_num_timesteps=False)._n_updates > updates

    resumed = agent.load_checkpoint(ROOT / release / f"{run}.ckpt")
    assert (resumed.num_timesteps, resumed.remaining_timesteps) == (cases.STOP, cases.TOTAL - cases.STOP)
    assert resumed.learn(resumed.remaining_timesteps, reset_num_timesteps=False)._n_updates > updates
    resumed.save("again")
    probes = cases.probes(resumed)
    np.testing.assert_array_equal(agent.load("again", make_env()).q_values(probes), resumed.q_values(probes))


@dataclasses.dataclass(frozen=True)
class LaterSettings(PartSettings):
    later: float = 0.0


def test_a_setting_that_a_file_lacks_gets_its_fields_default_and_not_the_presets():
    class Later(sb3_lmc.EpsilonDQN):
        recipe: ClassVar = Recipe(LaterSettings)
        presets: ClassVar = {"default": sb3_lmc.EpsilonDQN.presets["default"] | {"later": 5.0}}

    assert Later.load(ROOT / "0.1.1/EpsilonDQN-default.zip").later == 0
    assert Later("MlpPolicy", "CartPole-v1").later == 5


def test_a_finished_explorer_and_its_policy_file_play_as_they_did():
    observations, values = (expected("0.2.0")[f"averaged/{name}"] for name in ("observations", "values"))
    model = sb3_lmc.ULMCDQN.load(ROOT / "0.2.0/averaged.zip")
    np.testing.assert_array_equal(model.q_values(observations).argmax(1), values.argmax(1))
    policy = MlpPolicy.load(ROOT / "0.2.0/averaged_policy.pt")
    np.testing.assert_array_equal(policy.predict(observations)[0], values.argmax(1))


@pytest.mark.parametrize("release", cases.RUNS)
@pytest.mark.parametrize("name", cases.OTHER_FAMILIES)
def test_a_tabular_or_linear_model_opens_and_trains_on(release, name):
    model = getattr(sb3_lmc, name).load(ROOT / release / name, cases.tiny_problem())
    np.testing.assert_array_equal(cases.decisions(model), expected(release)[f"{name}/decisions"])
    assert model.learn(30, reset_num_timesteps=False).num_timesteps == 90


def test_a_policy_that_was_pickled_whole_predicts():
    policy = torch.load(ROOT / "0.1.1/whole_policy.pt", weights_only=False)
    np.testing.assert_array_equal(
        policy.predict(cases.probes(policy))[0], expected("0.1.1")["head-masks/values"].mean(0).argmax(1)
    )
