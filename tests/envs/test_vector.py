"""Every kind of vector env gives the transitions that its envs made, and nothing else."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack

from sb3_lmc import UCBVI, ULMCDQN, EpsilonDQN
from sb3_lmc.certificates import certify_gap, certify_value
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import as_vec_env


class Count(gym.Env):
    """It counts up to `length`, and each step pays its action plus 1. An even length ends as a time limit does."""

    observation_space, action_space = spaces.Discrete(12), spaces.Discrete(3)

    def __init__(self, length, masked=False):
        self.length = length
        if masked:
            self.action_masks = lambda: np.arange(3) != self.count % 3

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {}

    def step(self, action):
        assert not hasattr(self, "action_masks") or self.action_masks()[action]
        self.count += 1
        over = self.count == self.length
        return self.count, action + 1.0, over and self.length % 2 == 1, over and self.length % 2 == 0, {"n": self.count}


def counting(kind, rule, lengths, masked=False):
    makers = [lambda length=length: Count(length, masked) for length in lengths]
    if kind == "async":
        return AsyncVectorEnv(makers, autoreset_mode=rule)
    envs = SyncVectorEnv(makers, copy=False, autoreset_mode=rule)
    return envs if kind == "sync" else VectorWrapper(envs)


def check_replay(buffer, lengths):
    size = buffer.size()
    now, then = buffer.observations[:size].squeeze(), buffer.next_observations[:size].squeeze()
    dones, timeouts = (one[:size].squeeze().astype(bool) for one in (buffer.dones, buffer.timeouts))
    np.testing.assert_array_equal(then, now + 1)
    np.testing.assert_array_equal(buffer.rewards[:size], buffer.actions[:size, :, 0] + 1)
    np.testing.assert_array_equal(now[1:], then[:-1] * ~dones[:-1])
    assert set(then[dones]) == set(lengths)
    np.testing.assert_array_equal(timeouts, dones & (then % 2 == 0))


@pytest.mark.parametrize("rule", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "lengths"), [("sync", [1, 4]), ("wrapped", [1, 4, 11]), ("wrapped", [4]), ("async", [3, 4])]
)
def test_replay_holds_only_real_steps(kind, rule, lengths):
    masked = rule is not AutoresetMode.SAME_STEP or kind == "sync"
    model = EpsilonDQN("MlpPolicy", env := counting(kind, rule, lengths, masked), buffer_size=900, seed=0)
    model.learn(200 * len(lengths))
    env.close()
    assert model.use_action_masks == masked
    check_replay(model.replay_buffer, lengths)
    assert {episode["l"] for episode in model.ep_info_buffer} == set(lengths)
    # Hardly any transition is still waiting, although the envs reset at very different rates.
    resets = sum(200 / (length + 1) for length in lengths) if rule is AutoresetMode.NEXT_STEP else 0
    assert model.replay_buffer.size() * len(lengths) >= 200 * len(lengths) - resets - 40


@pytest.mark.filterwarnings("ignore::sb3_lmc.dqn.FreshEpisodeWarning")
@pytest.mark.parametrize("through_checkpoint", [False, True])
def test_waiting_transitions_outlast_a_reset(through_checkpoint, tmp_path):
    def envs():
        return counting("wrapped", AutoresetMode.NEXT_STEP, [1, 11], masked=True)

    # In 8 steps the first env makes 4 transitions, so the second's last 4 are still waiting.
    model = EpsilonDQN("MlpPolicy", envs(), buffer_size=100, n_steps=3, seed=0).learn(16)
    assert model.replay_buffer.size() == 4
    if through_checkpoint:
        model.save_checkpoint(tmp_path / "run")
        model = EpsilonDQN.load_checkpoint(tmp_path / "run", env=envs())
    buffer = model.learn(24, reset_num_timesteps=not through_checkpoint).replay_buffer
    assert buffer.next_observations[:10, 1].ravel().tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2]
    assert buffer.ends[7, 1] and buffer.timeouts[7, 1]


def test_an_env_that_is_written_as_a_batch():
    model = ULMCDQN("MlpPolicy", gym.make_vec("CartPole-v1", 4), seed=0).learn(600)
    buffer = model.replay_buffer
    assert buffer.rewards[: buffer.size()].min() == 1 and buffer.dones.sum() > 10
    returns, lengths = evaluate_policy(
        model, as_vec_env(gym.make_vec("CartPole-v1", 1)), 3, return_episode_rewards=True, warn=False
    )
    assert returns == lengths
    value = certify_value(lambda _: 0, gym.make_vec("CartPole-v1", 4), (0, 12), width=1, seed=0)
    assert value.low <= 9.35 <= value.high


@pytest.mark.parametrize("rule", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped"])
def test_certificates_count_no_reset_step(kind, rule):
    def envs():
        return counting(kind, rule, [3, 3])

    value = certify_value(lambda _: 1, envs(), (0, 9), width=1, horizon=3, seed=0)
    assert value.mean == 6
    agent = UCBVI("TabularPolicy", envs(), horizon=3, reward_range=(1, 3), seed=0).learn(3000)
    assert agent.predict(0, episode_start=np.ones(1, bool), deterministic=True)[0] == 2


def test_a_wrapper_around_a_vector_env_is_never_simulated_away():
    envs = gym.wrappers.vector.TransformReward(gym.make_vec("FrozenLake-v1", 2), lambda reward: 1 - reward)
    with pytest.raises(InputError, match="VectorAdapter may change"):
        certify_gap(lambda _: 0, envs, 0.1, horizon=5, reward_range=(0, 1), simulate=True)


def test_stacks_that_would_span_two_episodes_are_refused():
    with pytest.raises(InputError, match="SAME_STEP"):
        EpsilonDQN("MlpPolicy", VecFrameStack(as_vec_env(gym.make_vec("CartPole-v1", 2)), 2))


def test_gymnasiums_recorder_and_list_of_infos_leave_the_log_right():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(counting("sync", AutoresetMode.DISABLED, [3, 4]))
    model = EpsilonDQN("MlpPolicy", gym.wrappers.vector.DictInfoToList(envs), buffer_size=100).learn(80)
    assert {episode["l"] for episode in model.ep_info_buffer} == {3, 4}


class Bare(VecEnvWrapper):
    """Another library's adapter: it has only what SB3's DQN calls, and writes every observation into one array."""

    def __init__(self):
        self.inner, self.shown = DummyVecEnv([lambda: Count(3), lambda: Count(4)]), np.zeros(2, int)
        batch = type(
            "Batch", (), {name: getattr(self.inner, name) for name in ("num_envs", "observation_space", "action_space")}
        )()
        batch.unwrapped = batch
        super().__init__(batch)

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.inner, attr_name)] * 2

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * 2

    def reset(self):
        self.shown[:] = self.inner.reset()
        return self.shown

    def step_async(self, actions):
        self.inner.step_async(actions)

    def step_wait(self):
        self.shown[:], *rest = self.inner.step_wait()
        return self.shown, *rest


@pytest.mark.parametrize("callback", [None, lambda *_: True])
def test_an_adapter_with_few_methods_that_reuses_its_array(callback):
    with pytest.warns(UserWarning, match="no `seed` method"):
        model = EpsilonDQN("MlpPolicy", Bare(), buffer_size=400, seed=0).learn(200, callback)
    check_replay(model.replay_buffer, [3, 4])
    with pytest.raises(InputError, match="no `seed` method"):
        certify_value(model, Bare(), (0, 12), horizon=4)


def test_an_envpool_pool():
    envpool = pytest.importorskip("envpool")

    def replay(seed):
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=4, num_threads=1)
        return EpsilonDQN("MlpPolicy", pool, buffer_size=400, seed=seed).learn(400).replay_buffer

    first, again, other = replay(0), replay(0), replay(1)
    assert first.rewards.min() == 1 and np.abs(first.observations[1:][first.dones[:-1] > 0]).max() <= 0.05
    assert np.array_equal(first.observations, again.observations)
    assert not np.array_equal(first.observations[0], other.observations[0])
    value = certify_value(lambda _: 0, envpool.make_gymnasium("CartPole-v1", num_envs=4), (0, 12), width=1, seed=0)
    assert value.low <= 9.35 <= value.high
    with pytest.raises(InputError, match="no `seed` method"):
        certify_value(lambda _: 0, VectorWrapper(envpool.make_gymnasium("CartPole-v1", num_envs=2)), (0, 12))
    with pytest.raises(InputError, match="batch_size"):
        as_vec_env(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


def test_evaluate_policy_leaves_reset_steps_out_of_an_episodes_length():
    envs = as_vec_env(counting("wrapped", AutoresetMode.NEXT_STEP, [3, 4]))
    _, lengths = evaluate_policy(EpsilonDQN("MlpPolicy", envs), envs, 6, return_episode_rewards=True)
    assert sorted(lengths) == [3, 3, 3, 4, 4, 4]
