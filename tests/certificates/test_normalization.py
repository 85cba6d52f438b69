"""A model gets the statistics that it was trained with, or is refused."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import A2C, DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lmc import EpsilonDQN, cli
from sb3_lmc.certificates import certify_gap, certify_log, certify_value
from sb3_lmc.common.checks import InputError


class Thermostat(gym.Env):
    """Pays 1 for saying whether the temperature is above 300, for two steps."""

    observation_space, action_space, horizon = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2), 2

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.shown = 0, self.np_random.choice(np.float32([[290], [310]]))
        return self.shown, {}

    def step(self, action):
        self.steps += 1
        return self.shown.copy(), float(action == (self.shown[0] > 300)), self.steps == 2, False, {}


def trained(algorithm, env, steps=101):
    """A model whose action is the sign of its first input."""
    settings = {"n_steps": steps} if algorithm is A2C else {"learning_starts": 10**6, "train_freq": 1}
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": []}, seed=0, **settings).learn(steps)
    layer = model.policy.action_net if algorithm is A2C else model.q_net.q_net[0]
    with torch.no_grad():
        layer.bias[:], layer.weight[:] = 0, 0
        layer.weight[1, 0] = 1
    return model


def score(model, env=None, **settings):
    return certify_value(model, env or Thermostat(), (0, 2), max_episodes=20, seed=0, **settings).mean


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_a_saved_model_needs_its_statistics(algorithm):
    env = VecNormalize(DummyVecEnv([Thermostat]))
    model = trained(algorithm, env)
    model.save("model")
    loaded = algorithm.load("model")
    with pytest.raises(InputError, match="was trained in a VecNormalize"):
        score(loaded)
    assert (
        score(loaded, vec_normalize=env) == score(loaded, env) == score(model) == 2 > score(loaded, vec_normalize=False)
    )
    assert score(model, VecNormalize(DummyVecEnv([Thermostat]))) == 2


@pytest.mark.parametrize(("algorithm", "steps"), [(A2C, 10), (DQN, 10), (DQN, 11), (EpsilonDQN, 11)])
def test_a_model_that_saw_raw_observations_is_not_refused(algorithm, steps):
    settings = {} if algorithm is A2C else {"train_freq": 1, "buffer_size": 100}
    model = algorithm("MlpPolicy", Thermostat(), seed=0, **settings).learn(steps)
    model.save("model")
    assert score(algorithm.load("model")) == score(model)


class Draws(Thermostat):
    """Each temperature is a new draw, so a normalised one looks like the raw one that might have come next."""

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.float32([self.np_random.normal(1)])
        return self.shown, {}

    def step(self, action):
        reward, self.steps = float(action == (self.shown[0] > 1)), self.steps + 1
        self.shown = np.float32([self.np_random.normal(1)])
        return self.shown, reward, self.steps == 2, False, {}


@pytest.mark.parametrize("way", ["alike", "loaded with an env", "new statistics"])
def test_an_off_policy_file_that_cannot_show_what_it_saw_is_refused(way):
    task = Draws if way == "alike" else Thermostat
    env = VecNormalize(DummyVecEnv([task]))
    trained(DQN, env).save("model")
    loaded = DQN.load("model", task() if way == "loaded with an env" else None)
    with pytest.raises(InputError, match=r"doesn't show whether|VecNormalize is new"):
        score(loaded, VecNormalize(DummyVecEnv([task])) if way == "new statistics" else task())
    assert score(loaded, task(), vec_normalize=env) > 1.8 > score(loaded, task(), vec_normalize=False)


@pytest.mark.parametrize(("algorithm", "env_id"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1"), (DQN, "FrozenLake-v1")])
def test_an_off_policy_file_is_taken_as_raw_where_statistics_would_have_shown(algorithm, env_id):
    model = algorithm("MlpPolicy", env_id, learning_starts=999, buffer_size=9, policy_kwargs={"net_arch": []}, seed=0)
    model.learn(50).save("model")
    result = certify_value(algorithm.load("model"), env_id, (-20, 1), max_episodes=1, horizon=1, seed=0)
    assert "the policy sees raw observations" in result.assumptions


def test_the_gap_is_of_the_model_with_its_statistics():
    def river():
        return gym.make("sb3_lmc/RiverSwim3-v0", observation="one_hot")

    env = VecNormalize(DummyVecEnv([river]))
    model = trained(DQN, env)
    with torch.no_grad():
        model.q_net.q_net[0].weight[1, 0] = -1
    model.save("model")
    with pytest.raises(InputError, match="was trained in a VecNormalize"):
        certify_gap(DQN.load("model"), river(), 9, simulate=True)
    # Raw, the first input is never below 0, and the model would always take action 0.
    assert certify_gap(DQN.load("model"), river(), 9, simulate=True, vec_normalize=env).table[0].tolist() == [0, 1, 1]


def test_the_command_finds_the_statistics_that_were_saved_with_a_model(monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Thermostat-v0", gym.envs.registration.EnvSpec("Thermostat-v0", Thermostat))
    env = VecNormalize(DummyVecEnv([Thermostat]))
    model = trained(A2C, env)
    Path("run/Thermostat-v0").mkdir(parents=True)
    Path("run/Thermostat-v0/config.yml").touch()
    for name in ("Thermostat-v0", "rl_model_100_steps", "best_model"):
        model.save(f"run/{name}")
    for name in ("Thermostat-v0/vecnormalize", "rl_model_vecnormalize_100_steps"):
        env.save(f"run/{name}.pkl")

    def command(name):
        return cli.main(
            f"certify Thermostat-v0 --model run/{name} --return-range 0 2 --max-episodes 20 --out {name}".split()
        )

    for name in ("Thermostat-v0", "rl_model_100_steps.zip"):
        assert command(name) == 0 and json.loads(Path(name, "certificate.json").read_bytes())["mean"] == 2
    assert command("best_model") == 2 and "may be from another step" in capsys.readouterr().err


def test_an_off_policy_model_is_found_out_where_normalised_observations_look_like_raw_ones():
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    SAC("MlpPolicy", env, learning_starts=999, buffer_size=9, policy_kwargs={"net_arch": []}, seed=0).learn(9).save(
        "sac"
    )
    model = SAC.load("sac")
    # Both are inside the space and a small step apart, but the second is not on the unit circle.
    model._last_original_obs, model._last_obs = np.float32([[[0.6, 0.8, 1]], [[0.5, 0.7, 1]]])
    with pytest.raises(InputError, match="was trained in a VecNormalize"):
        certify_value(model, "Pendulum-v1", (-20, 0), max_episodes=1, horizon=1, seed=0)


def test_a_log_is_not_judged_for_a_model_that_cannot_show_what_it_saw():
    def counter():
        space = gym.spaces.Box(0, 15, (1,), np.int64)
        return gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), lambda state: np.array([state]), space)

    trained(DQN, counter()).save("model")
    log = pd.DataFrame({"state": [(1,)] * 20, "action": 1, "reward": 1})
    assert certify_log(log, 1, (0, 1), policy=DQN.load("model")).policy.action(0, (1,)) == 1
    with pytest.raises(InputError, match="Load it without an env"):
        certify_log(log, 1, (0, 1), policy=DQN.load("model", counter()))
