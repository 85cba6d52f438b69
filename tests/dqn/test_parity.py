"""The two engines make the same updates and choose the same actions, for every option."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from tests.dqn.envs import RandomEnv, StrictEnv
from tests.dqn.grouping import grouped

ENVS = {
    "box": RandomEnv,
    "masked": StrictEnv,
    "one_hot": lambda: RandomEnv(one_hot=True),
    "discrete": lambda: RandomEnv(spaces.Discrete(7, start=2), start=-1),
    "multi": lambda: RandomEnv(spaces.MultiDiscrete([3, 4])),
    "dict": lambda: RandomEnv(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2, 2)))),
    "factored": lambda: gym.wrappers.TransformAction(RandomEnv(), lambda a: int(a.sum() > 0), spaces.Box(-1, 1, (4,))),
    "normalised": lambda: VecNormalize(DummyVecEnv([RandomEnv] * 2)),
}
TANH = {"policy_kwargs": {"activation_fn": torch.nn.Tanh}}
CHAINS = {"n_chains": 3, "prior_scale": 1.5}
OPTIONS = [
    (LMCDQN, "box", {}),
    (LMCDQN, "box", {"feel_good": 0.3, "double_q": True, "n_steps": 3}),
    (LMCDQN, "box", {"loss": "huber", "max_grad_norm": 0.1, "weight_decay": 0.1, "bias_factor": 0}),
    (LMCDQN, "box", {"net_arch": [], "dueling": True}),
    (LMCDQN, "box", {"net_arch": [7, 9, 5], "tau": 0.3, **TANH}),
    (LMCDQN, "box", {"inverse_temperature": 1e4}),
    (LMCDQN, "box", {"n_chains": 3, "feel_good": 0.3, "target_update_gradient_steps": 1}),
    (LMCDQN, "box", {"n_chains": 2, "units_per_action": True, "dueling": True, "prior_scale": 1}),
    (LMCDQN, "masked", {"feel_good": 0.3, "dueling": True}),
    (LMCDQN, "masked", {"double_q": True, "n_steps": 2, "even_replay": True}),
    (LMCDQN, "one_hot", {"feel_good": 0.3}),
    (LMCDQN, "one_hot", {"n_chains": 2}),
    (LMCDQN, "discrete", {"feel_good": 0.3}),
    (LMCDQN, "multi", {}),
    (LMCDQN, "dict", {"feel_good": 0.3, "n_steps": 2}),
    (LMCDQN, "normalised", {"feel_good": 0.3, "n_steps": 3}),
    (LMCDQN, "box", {"input_code": "tiles", "net_arch": [4]}),
    (LMCDQN, "box", CHAINS),
    (LMCDQN, "masked", CHAINS | {"feel_good": 0.3, "loss": "huber", "dueling": True, "units_per_action": True}),
    (LMCDQN, "one_hot", CHAINS | {"units_per_action": True, "input_code": "tiles", "net_arch": [12]}),
    (LMCDQN, "dict", CHAINS | {"input_code": "tiles", "net_arch": [16], "feel_good": 0.1}),
    (ULMCDQN, "box", {"noise_on": "weights", "feel_good": 0.3}),
    (ULMCDQN, "box", {"noise_on": "momentum", "inverse_temperature": 1e4}),
    (EpsilonDQN, "box", {"loss": "huber", "max_grad_norm": 0.5}),
    (EpsilonDQN, "masked", {"dueling": True, "double_q": True}),
    (BootstrappedDQN, "masked", {"n_heads": 3, "mask_probability": 0.5, "double_q": True}),
    (BootstrappedDQN, "one_hot", {"n_heads": 3, "shared_torso": True, "dueling": True}),
    (NoisyDQN, "masked", {"double_q": True, "dueling": True}),
    (NoisyDQN, "one_hot", {"target_update_gradient_steps": 1}),
    (LMCDQN, "box", {"layer_norm": True, "n_chains": 2, "net_arch": [19, 8], "max_grad_norm": 0.1}),
    (LMCDQN, "dict", {"input_code": "auto", "normalize_rewards": True, "best_share": 0.25}),
    (LMCDQN, "masked", {"advantage_learning": 0.5, "n_steps": 2}),
    (LMCDQN, "factored", {"advantage_learning": 0.5, "feel_good": 0.3, "double_q": True, "action_bins": [2, 5, 3, 4]}),
    (ULMCDQN, "factored", {"dueling": True, "n_chains": 2, "n_steps": 3, "max_grad_norm": 0.5}),
]


def make(algorithm, env, options, backend, **more):
    settings = {"preset": "paper", "net_arch": [12, 8], "target_update_gradient_steps": 7, "batch_size": 16}
    if issubclass(algorithm, LMCDQN | ULMCDQN):
        settings |= {"learning_rate": 1e-3, "inverse_temperature": math.inf}
    policy = "MultiInputPolicy" if env == "dict" else "MlpPolicy"
    return algorithm(policy, ENVS[env](), seed=1, backend=backend, **grouped(settings | options | more))


def weights(model):
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize(("algorithm", "env", "options"), OPTIONS)
def test_weights_agree_after_100_updates(algorithm, env, options):
    results = []
    for backend in ("torch", "numba"):
        model = make(algorithm, env, options, backend, learning_starts=1000, random_warmup=True).learn(120)
        before = weights(model)
        for _ in range(4):
            model.train(25, 16)
        assert model.active_backend == backend
        results.append((weights(model), model.logger.name_to_value))
    (reference, logged), (compiled, compiled_logged) = results
    assert np.abs(reference - before).max() > 1e-3
    assert np.abs(compiled - reference).max() < 1e-4
    for key in ("train/loss", "train/feel_good"):
        assert compiled_logged[key] == pytest.approx(logged[key], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("resample", ["step", "episode"])
@pytest.mark.parametrize(("algorithm", "env", "options"), [OPTIONS[i] for i in (7, 12, 15, 20, 25, 27)])
def test_both_engines_take_the_same_actions(algorithm, env, options, resample):
    settings = {"resample": resample, "gradient_steps": 2, "learning_starts": 0}
    reference, compiled = (make(algorithm, env, options, b, **settings).learn(80) for b in ("torch", "numba"))
    np.testing.assert_array_equal(compiled.replay_buffer.actions[:80], reference.replay_buffer.actions[:80])
