import warnings
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from sb3_lmc.common.checks import InputError
from sb3_lmc.episodic.algorithm import EpisodicAlgorithm
from sb3_lmc.episodic.policy import EpisodicPolicy
from sb3_lmc.episodic.states import StateIndex, split_batch
from sb3_lmc.mdp.encodings import KINDS


class Alternating(EpisodicPolicy):
    def _actions(self, steps, states, deterministic):
        return steps % 2


class Recorder(EpisodicAlgorithm):
    """The smallest agent: it always plays action 1, and keeps its episodes."""

    policy_aliases: ClassVar = {"Policy": Alternating}

    def __init__(self, policy, env, _init_setup_model=True, **kwargs):
        super().__init__(policy, env, **kwargs)
        if _init_setup_model:
            self._setup_model()

    def _setup_agent(self):
        self.policy = self.policy_class(self.observation_space, self.action_space, self.horizon, self.state_index)
        self.episodes, self.returns = [], np.zeros(0)

    def _explore(self, episode):
        return 1

    def _learn_from(self, episode):
        self.episodes.append(episode)
        self.returns = np.append(self.returns, sum(episode.rewards))

    def _get_state(self):
        return {"returns": self.returns}

    def _set_state(self, state):
        self.returns = state["returns"]

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "episodes", "returns"]


def chain(**kwargs):
    return gym.make("sb3_lmc/NChain-v0", n=4, **kwargs)


@pytest.mark.parametrize("observation", KINDS)
@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_whole_trajectories_arrive_decoded(observation, wrap):
    model = Recorder("Policy", wrap(make_vec_env(lambda: chain(observation=observation), 2))).learn(48)
    assert model.horizon == 12
    assert [episode.slot for episode in model.episodes] == [0, 1, 0, 1]
    for episode in model.episodes:
        assert (episode.states, sum(episode.rewards), episode.terminated) == ([1, 2] + [3] * 11, 10, True)


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_a_shorter_horizon_resets_the_env(wrap):
    model = Recorder("Policy", wrap(make_vec_env(chain, 2)), horizon=3).learn(12)
    assert [episode.states for episode in model.episodes] == [[1, 2, 3, 3]] * 4
    assert [info["r"] for info in model.ep_info_buffer] == [1] * 4


def test_a_second_learn_continues_or_hands_over_the_running_episode():
    model = Recorder("Policy", chain()).learn(5).learn(9, reset_num_timesteps=False).learn(12)
    assert [len(episode.actions) for episode in model.episodes] == [12, 2, 12]


def test_continuous_observations_arrive_as_they_are():
    episode = Recorder("Policy", "CartPole-v1", seed=0).learn(30).episodes[0]
    assert episode.terminated
    np.testing.assert_array_equal(episode.states[0], gym.make("CartPole-v1").reset(seed=0)[0])
    assert abs(episode.states[-1][2]) > 0.2


def test_callbacks_see_episodes_and_can_stop():
    model = Recorder("Policy", chain()).learn(1000, StopTrainingOnMaxEpisodes(3), progress_bar=True)
    assert (model.num_timesteps, len(model.episodes)) == (36, 3)


def test_predict_carries_the_step():
    model = Recorder("Policy", chain(observation="index"))
    actions, state = model.predict(np.array([1, 1]))
    actions, state = model.predict(np.array([1, 1]), state, np.array([True, False]))
    assert actions.tolist() == [0, 1] and state[0].tolist() == [1, 2]
    with warnings.catch_warnings(action="error"):
        assert evaluate_policy(model, model.env, 2)[0] == 0
        assert model.predict(1)[0].shape == ()
    with pytest.warns(UserWarning, match="depends on the step"):
        model.predict(1)
    with pytest.raises(InputError, match=r"state = None .*\n.*action, state = model.predict"):
        model.predict(1, deterministic=True)
    assert model.predict(1, episode_start=True, deterministic=True)[1][0].tolist() == [1]


def test_a_loaded_model_decodes_without_an_env_and_keeps_its_generator():
    env = chain(observation="random_code", mapping_seed=5)
    model = Recorder("Policy", env, seed=1).learn(24)
    model.rng.random()
    model.save("model")
    loaded = Recorder.load("model")
    assert loaded.returns.tolist() == [10, 10]
    assert loaded.state_index.state_of(env.reset()[0]) == 1
    assert loaded.rng.random() == model.rng.random()
    with pytest.raises(InputError, match="no environment"):
        loaded.learn(1)


def test_a_loaded_model_does_not_replay_the_same_random_numbers():
    first = Recorder("Policy", "FrozenLake-v1", seed=0).learn(200)
    first.save("model")
    paths = [
        [episode.states for episode in model.episodes]
        for model in (first, *(Recorder.load("model", gym.make("FrozenLake-v1")).learn(200) for _ in range(2)))
    ]
    assert paths[0] != paths[1] == paths[2]


@pytest.mark.parametrize(
    ("space", "size"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), 6),
        (spaces.MultiBinary(3), 8),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])]), 12),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3, start=1)), 6),
    ],
)
def test_finite_spaces_are_numbered_one_to_one(space, size):
    index = StateIndex.of(space)
    observations = [index.observation_of(state) for state in range(index.n_states)]
    assert all(observation in space for observation in observations)
    assert [index.state_of(split_batch(space, one)[0][0]) for one in observations] == list(range(size))


def test_states_are_numbered_as_numpy_ravels():
    assert StateIndex.of(spaces.MultiDiscrete([4, 5])).state_of([2, 3]) == np.ravel_multi_index((2, 3), (4, 5))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Recorder("Policy", "CliffWalking-v1"), "Give `horizon`"),
        (lambda: Recorder("Policy", chain(), horizon=13), "by step 12"),
        (lambda: Recorder("Policy", "Pendulum-v1"), "Discrete action space"),
        (lambda: Recorder("MlpPolicy", chain()), "must be one of 'Policy'"),
        (lambda: Recorder("Policy", chain()).predict(np.array([0, 1, 0, 1])), "thermometer encoding"),
        (lambda: Recorder("Policy", chain(observation="index")).predict(4), "outside the observation space"),
        (lambda: Recorder("Policy", chain()).predict(chain().reset()), "observation alone"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
