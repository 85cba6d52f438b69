"""The default preset of the Langevin agents, and the warnings of an agent that is stuck."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_lmc import LMCDQN, ULMCDQN, EpsilonDQN
from sb3_lmc.dqn import StuckWarning
from sb3_lmc.dqn.watchdog import Watchdog

POINTS = np.random.default_rng(0).uniform(-0.2, 0.2, (20, 4)).astype(np.float32)


def make(agent=ULMCDQN, env="CartPole-v1", **settings):
    return agent("MlpPolicy", env, **{"seed": 0, "learning_starts": 200, "buffer_size": 5000} | settings)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("factor", [2.0**10, 2.0**-10])
def test_the_rewards_scale_changes_q_by_that_factor_and_nothing_else(factor, backend):
    def values(factor, **settings):
        env = TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)
        return make(env=env, backend=backend, **settings).learn(260).q_values(POINTS) / factor

    np.testing.assert_array_equal(values(factor), values(1))
    assert not np.allclose(values(factor, rescale=False), values(1, rescale=False), rtol=0.1)


def test_the_observations_scale_and_offset_change_nothing():
    def values(factor, offset):
        box = spaces.Box(-np.inf, np.inf, (4,))
        env = TransformObservation(gym.make("CartPole-v1"), lambda observation: factor * observation + offset, box)
        return make(env=env).learn(260).q_values(factor * POINTS + offset)

    np.testing.assert_allclose(values(256, 1000), values(1, 0), atol=2e-3)


@pytest.mark.parametrize("agent", [LMCDQN, ULMCDQN])
def test_weights_pass_to_and_from_sb3s_dqn_with_their_values(agent):
    env = TransformReward(gym.make("CartPole-v1"), lambda reward: 64 * reward)
    theirs, ours = DQN("MlpPolicy", env, seed=1), make(agent, env, learning_rate=1e-11, inverse_temperature=np.inf)

    def values():
        return theirs.q_net(torch.tensor(POINTS)).detach().numpy()

    ours.policy.load_state_dict(theirs.policy.state_dict())
    np.testing.assert_allclose(ours.learn(220).q_values(POINTS), values(), atol=1e-3)
    trained = make(agent, env).learn(400)
    theirs.policy.load_state_dict(trained.policy.state_dict())
    np.testing.assert_allclose(trained.q_values(POINTS), values(), rtol=1e-5)


def test_a_hook_sees_observations_and_values_in_the_envs_units():
    model, largest = make(env=TransformReward(gym.make("CartPole-v1"), lambda reward: 1e3 * reward)), []
    model.q_net.register_forward_pre_hook(lambda _, inputs: largest.append(float(inputs[0][:, 2].abs().max())))
    model.learn(220)
    assert model._n_updates and max(largest) < 0.42  # the pole's angle


def test_the_target_network_stays_as_it_is_between_its_copies():
    model = make(target_update_interval=10**6).learn(220)
    before = model.q_net_target.parameters_to_vector()
    np.testing.assert_array_equal(
        model.learn(200, reset_num_timesteps=False).q_net_target.parameters_to_vector(), before
    )


def test_epsilon_follows_the_steps_and_not_the_length_of_the_run():
    whole = make(exploration_steps=1000, learning_starts=1000).learn(480)
    parts = make(exploration_steps=1000, learning_starts=1000).learn(160).learn(320, reset_num_timesteps=False)
    assert whole.exploration_rate == pytest.approx(1 - 0.95 * 0.48) == parts.exploration_rate


def test_another_optimizer_gets_the_same_scaling():
    def values(factor):
        env = TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)
        return make(env=env, policy_kwargs={"optimizer_class": torch.optim.Adam}).learn(220).q_values(POINTS) / factor

    np.testing.assert_array_equal(values(1024), values(1))


def test_it_learns_the_shortest_way_along_the_cliff():
    model = make(env="CliffWalking-v1", learning_starts=1000, buffer_size=30_000).learn(20_000)
    assert model.q_values(36).max() == pytest.approx(-(1 - 0.99**13) / 0.01, abs=2)


def stuck_warnings(model, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps).learn(steps, reset_num_timesteps=False)
    return [str(warning.message) for warning in caught if warning.category is StuckWarning]


@pytest.mark.parametrize("env", ["MountainCar-v0", "sb3_lmc/DeepSea20-v0"])
def test_an_agent_that_has_seen_no_reward_says_so_once(env):
    (message,) = stuck_warnings(make(EpsilonDQN, env), 2400)
    assert "never seen a reward" in message and 'preset="explore"' in message


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "sb3_lmc/NChain25-v0"])
def test_an_agent_that_is_learning_says_nothing(env):
    assert stuck_warnings(make(env=env, gradient_steps=2), 2400) == []


def test_a_dead_network_is_named():
    model = make(EpsilonDQN)
    model.q_net.q_net[2].bias.data[:] = -1e3
    (message,) = stuck_warnings(model, 2400)
    assert "has died" in message


@pytest.mark.parametrize(("earlier", "warns"), [(5.0, True), (1.0, False)])
def test_one_episode_repeated_is_named_unless_it_is_the_best_so_far(earlier, warns):
    model, watchdog = make(EpsilonDQN).learn(8), Watchdog()
    watchdog.note_episodes(30, [{"r": earlier, "l": 9}] * 30)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watchdog.check(model.replay_buffer, [{"r": 1.0, "l": 9}] * 30, POINTS, model.q_values(POINTS), False)
    assert ["repeats one episode" in str(warning.message) for warning in caught] == [True] * warns


def said_of(steps, lengths, looked_at=20_000):
    """The warnings for a replay of these (reward, terminated) steps, whose oldest is in its middle once it is full."""
    buffer, watchdog = ReplayBuffer(20_000, spaces.Discrete(2), spaces.Discrete(2), "cpu"), Watchdog()
    buffer.full = len(steps) == buffer.buffer_size
    buffer.pos = 15_000 if buffer.full else len(steps)
    buffer.rewards[: len(steps), 0], buffer.dones[: len(steps), 0] = np.roll(steps, buffer.pos, 0).T
    watchdog.is_due(looked_at, False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watchdog.check(buffer, [{"r": -one, "l": one} for one in lengths], POINTS, POINTS, False)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("lengths", [[], [10] * 100])
def test_reaching_the_end_of_costly_steps_is_a_goal_with_or_without_a_monitor(lengths):
    assert said_of(([(-1, 0)] * 9 + [(-1, 1)]) * 2000, lengths) == ""
    assert "never seen a reward above -1" in said_of([(-1, 0)] * 20_000, lengths)


@pytest.mark.parametrize(
    ("step", "end", "is_stuck"),
    [(-1, -1, True), (-1, 20, True), (0, 1, True), (0, -1, False), (1, 1, False), (-1, -100, False)],
)
def test_a_loop_is_named_if_the_end_that_it_misses_was_better(step, end, is_stuck):
    said = said_of(([(step, 0)] * 99 + [(end, 1)]) * 3 + [(step, 0)] * 19_700, [90, 100, 110])
    assert ("going round a loop" in said) == bool(said) == is_stuck


def test_a_loaded_models_short_replay_is_not_taken_for_the_whole_run():
    assert said_of([(0, 0)] * 1000, [], looked_at=100_000) == ""


def test_a_new_run_is_not_held_to_the_returns_of_the_last():
    watchdog = Watchdog()
    watchdog.note_episodes(30, [{"r": 5.0, "l": 9}] * 30)
    assert watchdog.is_due(20_000, False) and not watchdog.is_due(16, False)
    assert watchdog.best_mean == -np.inf
