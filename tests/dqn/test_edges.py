"""Settings that meet each other, and mistakes that would otherwise pass in silence or come late."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lmc import LMCDQN, EpsilonDQN
from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.common.checks import DivergenceError, InputError
from tests.dqn.envs import RandomEnv
from tests.dqn.grouping import grouped

DEEP = {"preset": "deep", "n_chains": 2}
EAGER = {"learning_starts": 0, "train_freq": 4, "gradient_steps": 1, "batch_size": 8}


def make(env=None, policy="MlpPolicy", algorithm=LMCDQN, **settings):
    return algorithm(policy, RandomEnv() if env is None else env, **grouped({"seed": 0, "buffer_size": 200} | settings))


def weights(model):
    return model.q_net.parameters_to_vector()


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_the_id_of_an_env_that_takes_no_render_mode(monkeypatch):
    monkeypatch.setitem(gym.registry, "Plain-v0", gym.envs.registration.EnvSpec("Plain-v0", RandomEnv))
    assert make("Plain-v0").n_actions == 3


def test_a_subclass_of_discrete_is_discrete():
    env = RandomEnv()
    env.action_space = type("Named", (spaces.Discrete,), {})(4)
    assert make(env).n_actions == 4


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_tiles_refuse_what_they_cannot_place(backend, value):
    env = gym.wrappers.TransformObservation(RandomEnv(), lambda o: np.float32([*o[:4], value]), None)
    with pytest.raises(InputError, match="NaN or huge"):
        make(env, backend=backend, **DEEP).learn(8)


def test_a_chain_that_diverges_names_its_step_size():
    with pytest.raises(DivergenceError, match=r"`learning_rate` is 1.*rewards"):
        make(gym.wrappers.TransformReward(RandomEnv(), lambda _: np.nan), **DEEP).learn(8)


def test_tiles_warn_of_normalised_observations_only():
    with pytest.warns(UserWarning, match="norm_obs=False"):
        make(VecNormalize(DummyVecEnv([RandomEnv])), **DEEP).learn(4)
    with warnings.catch_warnings(action="error"):
        make(VecNormalize(DummyVecEnv([RandomEnv]), norm_obs=False), **DEEP).learn(4)


def test_the_deep_preset_waits_for_her_to_have_an_episode():
    model = make(BitFlippingEnv(12, max_steps=12), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **DEEP)
    model.learn(16).train(1, 8)
    assert model._n_updates == 1


def test_a_subclass_of_our_buffer_keeps_the_presets_values():
    own = type("Own", (EpisodeReplayBuffer,), {})
    assert make(replay_buffer_class=own).n_steps == make().n_steps > 1
    deep = make(replay_buffer_class=own, **DEEP).learn(8)
    assert deep._trainer.posterior.counts.problem().times.sum() == 8


def test_overrides_given_to_load_win_over_the_saved_settings_that_replace_them():
    make(target_update_gradient_steps=1, tau=1, n_chains=2, rescale=False, **EAGER).learn(8).save("model")
    model = LMCDQN.load("model", RandomEnv(), target_update_interval=12)
    before = weights(model)
    assert not np.array_equal(weights(model.learn(8)), before)
    target = model.get_parameters()["policy"]["q_net_target.q_net.weights.0"].flatten()
    np.testing.assert_array_equal(target, before[: len(target)])


def test_settings_that_go_unused_are_named():
    with pytest.warns(UserWarning, match="exact gradients .* ignores `weight_decay`"):
        make(weight_decay=0.1, **DEEP).save("model")
    with pytest.warns(UserWarning, match="exact gradients .* ignores `batch_size`"):
        LMCDQN.load("model", batch_size=7)
    with pytest.warns(UserWarning, match="`optimizer_class` .* ignores `inverse_temperature`"):
        make(inverse_temperature=1, policy_kwargs={"optimizer_class": torch.optim.SGD})


def test_a_schedule_that_leaves_its_range_is_refused():
    with pytest.raises(InputError, match=r"`inverse_temperature\(0.0\)` must be greater than 0"):
        make(inverse_temperature=lambda remaining: 1e8 * remaining)
    model = make(algorithm=EpsilonDQN, learning_rate=lambda remaining: abs(remaining - 0.5) - 0.1, **EAGER)
    with pytest.raises(InputError, match="`learning_rate` must be at least 0"):
        model.learn(8)


def test_an_optimizer_that_is_swapped_in_takes_over():
    def swap(variables, _):
        model = variables["self"]
        if model.num_timesteps == 6:
            model.policy.optimizer = torch.optim.RMSprop(model.q_net.parameters())
            model.predict(np.zeros(5))
        return True

    model = make(**EAGER)
    model.set_logger(configure(".", ["csv"]))
    model.learn(16, swap, log_interval=1)
    assert model.active_backend == "torch"
    assert [state["step"] for state in model.policy.optimizer.state.values()] == [3] * 6


def test_a_trained_model_pickles_as_sb3s_does():
    model = make(**EAGER).learn(8)
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(*(weights(one.learn(8, reset_num_timesteps=False)) for one in (model, twin)))


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (600,)), spaces.Dict(a=spaces.Box(0, 1, (600,)))])
def test_even_replay_finds_the_repeats_in_replay_that_was_filled_without_it(space):
    env = RandomEnv(space)
    codes = np.eye(3, 600, dtype=np.float32)  # too large for plain replay to look up
    wrap = (lambda code: {"a": code}) if isinstance(space, spaces.Dict) else (lambda code: code)
    env.observe = lambda: wrap(codes[env.np_random.integers(3)])
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    plain = make(env, policy, buffer_size=90).learn(128)
    plain.save_replay_buffer("replay")
    deep = make(env, policy, even_replay=True)
    deep.load_replay_buffer("replay")
    buffer = deep.replay_buffer
    np.testing.assert_equal(buffer.observations, plain.replay_buffer.observations)
    np.testing.assert_equal(buffer.next_observations, plain.replay_buffer.next_observations)
    assert len(buffer.pairs) == 9
    deep.learn(100)
    buffer.end_episodes()
    counts = np.bincount(buffer.rows.ravel(), minlength=len(buffer.store.references))
    assert buffer.store.references == counts.tolist()
