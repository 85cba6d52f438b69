"""Single updates against hand-worked cases and plain transcriptions, on both engines."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.dqn.actors import layer_noise
from tests.dqn.envs import RandomEnv, StrictEnv

pytestmark = pytest.mark.parametrize("backend", ["torch", "numba"])

# A linear Q: one row of weights for each of three actions. At the observations below, Q is
#   FIRST (1, 1): (3, -1, 4);   NOW (1, 0): (1, 0, 2);   NEXT (0, 2): online (4, -2, 4.5), target (2, 6, 1).
ONLINE, TARGET = [[1, 2], [0, -1], [1.75, 2.25]], [[0, 1], [0, 3], [0, 0.5]]
FIRST, NOW, NEXT = [1, 1], [1, 0], [0, 2]


def one_transition(algorithm, backend, masks=(None, None, None), **settings):
    """A model whose replay holds NOW, action 0, reward 1, NEXT, from an episode that began at FIRST."""
    if algorithm is not EpsilonDQN:
        settings = {"learning_rate": 0.1, "inverse_temperature": math.inf, "bias_factor": 0} | settings
    env = RandomEnv(spaces.Box(-9, 9, (2,)))
    model = algorithm(
        "MlpPolicy", env, preset="paper", net_arch=[], buffer_size=1, gamma=0.5, backend=backend, **settings
    )
    for network, weight in ((model.q_net, ONLINE), (model.q_net_target, TARGET)):
        network.q_net[0].load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(3)})
    masks = [None if mask is None else np.array([mask], bool) for mask in masks]
    for step, pair in enumerate(((FIRST, NOW), (NOW, NEXT))):
        observations = np.array(pair, np.float32)[:, None]
        model.replay_buffer.add(*observations, np.zeros(1, int), np.ones(1), np.zeros(1, bool), [{}], *masks[step:][:2])
    return model


def change(model):
    model.train(1, 4)
    return model.q_net.q_net[0].weight.detach().numpy() - ONLINE


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # y = 1 + 0.5 * 6 = 4 and Q = 1, so the gradient is 2 (1 - 4) NOW.
        ({}, [[0.6, 0], [0, 0], [0, 0]]),
        # The online network picks action 2, so y = 1.5.
        ({"double_q": True}, [[0.1, 0], [0, 0], [0, 0]]),
        ({"loss": "huber"}, [[0.1, 0], [0, 0], [0, 0]]),
        # Action 2 is best at FIRST, and gains 0.1 * 0.5 * FIRST.
        ({"feel_good": 0.5}, [[0.6, 0], [0, 0], [0.05, 0.05]]),
        # With the bias, the gradient's norm is 6 sqrt(2).
        ({"max_grad_norm": math.sqrt(2)}, [[0.1, 0], [0, 0], [0, 0]]),
        # m = 0.1 g and v = 0.001 g², with no bias correction.
        ({"bias_factor": 2}, [[0.6 + 0.2 * 0.1 / math.sqrt(0.001), 0], [0, 0], [0, 0]]),
        # Action 1 is illegal at NEXT, so y = 2. Action 2 is illegal at FIRST, so action 0 gains.
        ({"feel_good": 0.5, "masks": ([1, 1, 0], [1, 1, 1], [1, 0, 1])}, [[0.25, 0.05], [0, 0], [0, 0]]),
    ],
)
def test_one_lmc_update_by_hand(backend, settings, expected):
    np.testing.assert_allclose(change(one_transition(LMCDQN, backend, **settings)), expected, atol=1e-5)


def test_one_ulmc_update_by_hand(backend):
    # P = 0.1 * -6, and w moves by -0.1 P.
    np.testing.assert_allclose(change(one_transition(ULMCDQN, backend))[0], [0.06, 0], atol=1e-6)


@pytest.mark.parametrize("double_q", [False, True])
def test_a_huge_value_of_a_masked_action_changes_nothing(backend, double_q):
    changes = []
    for value in (0, 1e30):
        model = one_transition(LMCDQN, backend, ([1, 0, 1],) * 3, double_q=double_q, feel_good=0.5)
        for network in (model.q_net, model.q_net_target):
            network.q_net[0].bias.data[1] = value
        changes.append(change(model))
    np.testing.assert_array_equal(*changes)


def test_epsilon_dqn_makes_the_updates_of_sb3(backend):
    ours = EpsilonDQN("MlpPolicy", RandomEnv(), learning_rate=1e-3, learning_starts=999, seed=0, backend=backend)
    theirs = DQN("MlpPolicy", RandomEnv(), learning_rate=1e-3, buffer_size=1, device="cpu")
    theirs.set_logger(Logger(None, []))
    theirs.policy.load_state_dict(ours.learn(200).policy.state_dict())
    theirs.replay_buffer = ours.replay_buffer
    for model in (ours, theirs):
        ours.replay_buffer.rng = np.random.default_rng(0)
        for _ in range(30):
            model.train(1, 32)
    np.testing.assert_allclose(ours.policy.parameters_to_vector(), theirs.policy.parameters_to_vector(), atol=1e-5)


def test_heads_skip_the_transitions_that_are_masked_from_them(backend):
    settings = {"n_heads": 8, "mask_probability": 0.5, "buffer_size": 1, "learning_starts": 99, "net_arch": [4]}
    model = BootstrappedDQN("MlpPolicy", RandomEnv(), seed=0, backend=backend, **settings).learn(16)
    before, prior = model.member_q_values(np.ones(5)), model.q_net.prior.parameters_to_vector()
    model.train(5, 4)
    moved = (model.member_q_values(np.ones(5)) != before).any((1, 2))
    assert 0 < moved.sum() < 8
    np.testing.assert_array_equal(moved, model._trainer.parts["masks"].masks[0])
    np.testing.assert_array_equal(model.q_net.prior.parameters_to_vector(), prior)


def test_noisy_layers_have_the_variance_of_factorised_noise(backend):
    model = NoisyDQN("MlpPolicy", RandomEnv(), net_arch=[], sigma=2, seed=0, backend=backend).learn(0)
    ones, rng = np.ones((1, 5), np.float32), np.random.default_rng(0)
    values = np.array([model._acting_learner().values(ones, None, noise) for noise in layer_noise(rng, 3000, 8)])
    # Each factor f has E f² = E|z| = sqrt(2/π). Five weights get two factors and the bias one, all times 2/sqrt(5).
    square = math.sqrt(2 / math.pi)
    assert values.var(0).mean() == pytest.approx(4 / 5 * (5 * square**2 + square), rel=0.06)
    np.testing.assert_allclose(values.mean(0)[0], model.q_values(ones), atol=0.12)


@pytest.mark.parametrize("algorithm", [LMCDQN, ULMCDQN, EpsilonDQN, BootstrappedDQN, NoisyDQN])
def test_an_env_that_raises_on_illegal_actions_survives(backend, algorithm):
    from sb3_contrib.common.maskable.evaluation import evaluate_policy
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(lambda: StrictEnv(start=4), n_envs=2)
    model = algorithm("MlpPolicy", env, learning_starts=50, exploration_final_eps=0.3, dueling=True, backend=backend)
    buffer = model.learn(300).replay_buffer
    for deterministic in (False, True):
        evaluate_policy(model, env, 4, deterministic)
    bootstraps = (buffer.dones == buffer.timeouts)[: buffer.size()]
    assert buffer.timeouts.any()
    stored = buffer.masks[: buffer.size(), :, 0]
    np.testing.assert_array_equal(stored[bootstraps], buffer.next_observations[: buffer.size(), :, :3][bootstraps])
    with pytest.raises(ValueError, match="Pass `action_masks=`"):
        model.predict(env.reset())
