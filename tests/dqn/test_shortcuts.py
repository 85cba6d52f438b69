"""Each shortcut ends where the long way does, to the bit."""

import copy
import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lmc import LMCDQN, ULMCDQN, EpsilonDQN
from sb3_lmc.dqn import BaseDQN
from sb3_lmc.dqn.shell.single_env import SingleEnv
from tests.dqn.envs import RandomEnv, StrictEnv


class Succeeds(gym.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"is_success": outcome[1] > 0}


RUNS = {
    "one": (lambda: Succeeds(RandomEnv(start=2)), {}),
    "episodes": (RandomEnv, {"train_freq": (2, "episode"), "backend": "torch"}),
    "many": (lambda: make_vec_env(RandomEnv, 5), {}),
    "images": (lambda: make_vec_env(lambda: RandomEnv(spaces.Box(0, 255, (5, 4, 3), np.uint8)), 4), {}),
    "masked": (lambda: make_vec_env(StrictEnv, 2), {}),
    "normalised": (lambda: VecNormalize(make_vec_env(RandomEnv, 2)), {}),
    "dict": (lambda: RandomEnv(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,)))), {}),
}


def outcome(name, callback):
    make_env, settings = RUNS[name]
    policy = "MultiInputPolicy" if name == "dict" else "MlpPolicy"
    model = EpsilonDQN(policy, make_env(), seed=0, learning_starts=30, target_update_interval=20, **settings)
    model.set_logger(configure("log", ["csv"]))
    buffer = model.learn(200, callback, log_interval=3).replay_buffer
    model.logger.close()
    with open("log/progress.csv") as file:
        log = [
            {key: row[key] for key in row.keys() - {"time/fps", "time/time_elapsed"}} for row in csv.DictReader(file)
        ]
    batches = buffer.gather(np.arange(buffer.size() * buffer.n_envs)[None], first=True)
    stored = batches.read(batches.rows[batches.observations.ravel()]), batches.actions, batches.discounts, batches.masks
    return model.policy.parameters_to_vector(), log, stored, model._n_calls, model._episode_num


@pytest.mark.parametrize("name", RUNS)
def test_a_run_with_no_callback_is_the_run_of_sb3s_loop(name, monkeypatch):
    rollouts, collect = [], BaseDQN._collect_quickly
    monkeypatch.setattr(BaseDQN, "_collect_quickly", lambda *given: rollouts.append(1) or collect(*given))
    of_sb3 = outcome(name, lambda *_: True)
    assert not rollouts and len(of_sb3[1]) > 3
    np.testing.assert_equal(outcome(name, None), of_sb3)
    assert rollouts


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (EpsilonDQN, "_sample_action"),
        (DQN, "collect_rollouts"),
        (OffPolicyAlgorithm, "collect_rollouts"),
        (DummyVecEnv, "step_wait"),
    ],
)
def test_a_method_that_is_replaced_on_a_class_is_called(kind, method, monkeypatch):
    calls, earlier = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *given, **named: calls.append(1) or earlier(*given, **named))
    EpsilonDQN("MlpPolicy", make_vec_env(RandomEnv, 2), train_freq=1).learn(20)
    assert len(calls) == 10


@pytest.mark.parametrize("kind", [DQN, EpsilonDQN])
def test_rollouts_of_episodes_in_many_envs_are_refused_as_in_sb3(kind):
    with pytest.raises(AssertionError, match="only one env"):
        kind("MlpPolicy", make_vec_env(RandomEnv, 2), train_freq=(1, "episode")).learn(20)


def test_parameters_that_an_env_sets_count_from_the_next_update():
    class RollsBack(gym.Wrapper):
        def step(self, action):
            if model.num_timesteps == 20:
                self.earlier = copy.deepcopy(model.get_parameters())
            if model.num_timesteps == 40:
                model.set_parameters(self.earlier)
            return self.env.step(action)

    results = []
    for callback in (lambda *_: True, None):
        model = EpsilonDQN("MlpPolicy", RollsBack(RandomEnv()), seed=0, learning_starts=8, train_freq=4)
        results.append(model.learn(60, callback).policy.parameters_to_vector())
    np.testing.assert_array_equal(*results)


def test_many_envs_step_as_in_sb3s_dummy_vec_env():
    runs = []
    for kind in (SingleEnv, DummyVecEnv):
        envs = kind([RandomEnv, lambda: Succeeds(RandomEnv())])
        envs.seed(0)
        envs.reset()
        runs.append([envs.step(actions) for actions in np.random.default_rng(0).integers(3, size=(50, 2))])
    np.testing.assert_equal(*runs)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [(EpsilonDQN, {}), (LMCDQN, {}), (ULMCDQN, {}), (ULMCDQN, {"weight_decay": 0.1, "n_chains": 2})],
)
def test_skipping_the_rows_of_inactive_inputs_changes_no_weight(agent, settings):
    results = []
    for skips in (True, False):
        env = RandomEnv(spaces.MultiDiscrete([3, 300]))
        model = agent("MlpPolicy", env, input_code="auto", net_arch=[70], learning_starts=99, seed=0, **settings)
        learner = model.learn(40)._cache.learner
        learner.live = learner.live if skips else None
        model.train(3, 8)
        if skips and not settings:
            assert 0 < learner.live.mean() < 0.1
        with torch.no_grad():  # A row with no gradient moves by its moments.
            for moment in model.policy.optimizer.state[model.q_net.q_net.weights[0]].values():
                moment.view(-1)[-70:] += 1
        model.train(3, 8)
        results.append(model.policy.parameters_to_vector())
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("agent", [EpsilonDQN, LMCDQN, ULMCDQN])
def test_an_agent_does_not_take_its_own_updates_for_a_users_edits(agent, backend, monkeypatch):
    model = agent("MlpPolicy", RandomEnv(), backend=backend, learning_starts=16, warmup_updates=1000, seed=0).learn(48)
    model.train(1, 8)
    adopt, calls = BaseDQN._adopt_edits, []
    monkeypatch.setattr(BaseDQN, "_adopt_edits", lambda self: calls.append(adopt(self)))
    for _ in range(3):
        model.train(1, 8)
    assert not calls
    model.gamma = 0.5
    model.train(1, 8)
    assert calls
