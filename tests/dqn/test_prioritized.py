"""Prioritized replay against its formula, and against uniform replay on a needle in a haystack."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.prioritized import updates_to_learn
from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.buffers.selectors import PrioritizedSelector
from sb3_lmc.common.checks import InputError
from tests.dqn.envs import RandomEnv, StrictEnv

AGENTS = [LMCDQN, ULMCDQN, EpsilonDQN, BootstrappedDQN, NoisyDQN]
SMALL = {"prioritized_replay": True, "batch_size": 8, "buffer_size": 60, "learning_starts": 10, "seed": 0}


def test_frequencies_and_weights_follow_the_formula():
    selector = PrioritizedSelector(capacity=7, exponent=0.5)
    selector.importance_exponent = 0.8
    selector.stored(0, np.zeros(4), np.zeros(4))
    selector.report(np.arange(4), np.array([1, -4, 0.25, 9]))
    selector.stored(4, np.zeros(1), np.zeros(1))  # it gets the largest priority so far
    chances = np.array([1, 2, 0.5, 3, 3]) / 9.5
    slots = selector.choose(np.random.default_rng(0), 5, (1, 200_000))
    assert np.bincount(slots[0]) / slots.size == pytest.approx(chances, abs=0.003)
    weights = (5 * chances[[[0, 1, 3], [2, 4, 0]]]) ** -0.8
    expected = weights / weights.max(1, keepdims=True)
    assert selector.weights(np.array([[0, 1, 3], [2, 4, 0]])) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_priority_is_the_error_of_the_n_step_target(backend):
    env = make_vec_env(RandomEnv, 2)
    model = EpsilonDQN("MlpPolicy", env, n_steps=3, learning_rate=0, backend=backend, **SMALL).learn(80)
    model.train(200, 32)
    batches = model.replay_buffer.gather(np.arange(60)[None])
    now, following = (model.q_values(batches.read(batches.rows[numbers[0]])) for numbers in batches.observations)
    errors = now[np.arange(60), batches.actions[0]] - batches.returns[0] - batches.discounts[0] * following.max(1)
    assert model.replay_buffer.selector.priorities == pytest.approx(np.abs(errors), abs=1e-4)


@pytest.mark.parametrize(("agent", "more"), [*((a, {}) for a in AGENTS), (LMCDQN, {"preset": "deep", "n_chains": 2})])
def test_with_masks_and_several_envs_it_resumes_exactly_and_both_learners_agree(agent, more):
    def start(backend):
        settings = {
            "importance_exponent": LinearSchedule(0.4, 1, 1),
            "n_steps": 3,
            "train_freq": 2,
            "gradient_steps": 2,
        }
        settings |= {"feel_good": 0.1} if agent in (LMCDQN, ULMCDQN) else {}
        return agent("MlpPolicy", make_vec_env(StrictEnv, 2), backend=backend, **SMALL | settings | more)

    whole, reference = (start(backend).learn(80) for backend in ("numba", "torch"))
    start("numba").learn(80, lambda variables, _: variables["self"].num_timesteps < 50).save_checkpoint("middle")
    resumed = agent.load_checkpoint("middle").learn(30, reset_num_timesteps=False)
    np.testing.assert_array_equal(resumed.q_net.parameters_to_vector(), whole.q_net.parameters_to_vector())
    priorities = [model.replay_buffer.selector.priorities for model in (whole, reference)]
    assert priorities[0].std() > 0.1
    np.testing.assert_allclose(*priorities, rtol=0.02, atol=0.02)


def test_it_takes_over_a_replay_that_was_filled_without_it():
    EpsilonDQN("MlpPolicy", RandomEnv(), buffer_size=60).learn(40).save_replay_buffer("replay")
    model = EpsilonDQN("MlpPolicy", RandomEnv(), **SMALL)
    model.load_replay_buffer("replay")
    assert set(model.replay_buffer.draw(1, 2000).slots.flat) == set(range(40))


def test_what_it_cannot_be_combined_with_is_refused():
    with pytest.raises(InputError, match="Give only one"):
        LMCDQN("MlpPolicy", RandomEnv(spaces.Discrete(2)), even_replay=True, **SMALL)
    with pytest.raises(InputError, match="`prioritized_replay` needs the agent's own"):
        LMCDQN("MultiInputPolicy", BitFlippingEnv(3), replay_buffer_class=HerReplayBuffer, **SMALL)


def test_it_finds_the_needle_in_fewer_updates():
    uniform, prioritized = ([updates_to_learn(on, seed, size=11) for seed in range(3)] for on in (False, True))
    assert max(prioritized) < min(uniform)
