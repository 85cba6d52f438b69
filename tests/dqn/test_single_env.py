import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_lmc import EpsilonDQN
from sb3_lmc.dqn.shell.single_env import SingleEnv


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "sb3_lmc/DeepSea10-v0"])
def test_it_steps_as_sb3s_dummy_vec_env_does(name):
    ours = EpsilonDQN._wrap_env(gym.make(name, max_episode_steps=12), monitor_wrapper=False)
    theirs = EpsilonDQN._wrap_env(DummyVecEnv([lambda: gym.make(name, max_episode_steps=12)]))
    assert (type(ours), type(theirs)) == (SingleEnv, DummyVecEnv)
    runs = []
    for env in (ours, theirs):
        env.seed(0)
        env.reset()
        runs.append([env.step(action) for action in np.random.default_rng(0).integers(2, size=(200, 1))])
    np.testing.assert_equal(*runs)
    assert [part.dtype for part in runs[0][0][:3]] == [part.dtype for part in runs[1][0][:3]]
