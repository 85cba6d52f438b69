"""Joined passes against separate ones, and bfloat16 against float32."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.dqn import policies as sb3

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN
from sb3_lmc.dqn import CnnPolicy, MultiInputPolicy
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.dqn.learners.torch.losses import Minibatch, td_loss
from tests.dqn.envs import RandomEnv

IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
SMALL = {"buffer_size": 100, "learning_starts": 8, "batch_size": 8, "train_freq": 4, "gradient_steps": 1, "seed": 0}
RULE = UpdateRule(feel_good=0.5)


@pytest.fixture(autouse=True)
def any_cpu(monkeypatch):
    monkeypatch.setattr("sb3_lmc.dqn.policy_factory.has_fast_bfloat16", lambda device: True)


@pytest.fixture
def passes(monkeypatch):
    """The rows and the dtype of each pass through a Nature CNN, seen at its last convolution without a hook."""
    seen, convolve = [], torch.nn.functional.conv2d

    def noting(images, weight, *args):
        output = convolve(images, weight, *args)
        if weight.shape[-1] == 3:
            seen.append((len(output), output.dtype))
        return output

    monkeypatch.setattr(torch.nn.functional, "conv2d", noting)
    return seen


def make(kind=LMCDQN, policy="CnnPolicy", **settings):
    return kind(policy, RandomEnv(IMAGE), **SMALL | {"device": "cpu"} | settings)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.q_net.parameters()).detach().clone()


@pytest.mark.parametrize("in_dict", [False, True])
def test_one_pass_over_distinct_first_observations_gives_sb3s_gradient(in_dict, passes):
    space = spaces.Dict({"image": IMAGE, "speed": spaces.Box(0, 1, (2,))}) if in_dict else IMAGE
    classes = (MultiInputPolicy, sb3.MultiInputPolicy) if in_dict else (CnnPolicy, sb3.CnnPolicy)
    torch.manual_seed(0)
    ours, theirs = (cls(space, spaces.Discrete(3), lambda _: 0.1).q_net for cls in classes)
    theirs.load_state_dict(ours.state_dict())
    current, starts = torch.randint(256, (2, 6, *IMAGE.shape), dtype=torch.uint8)
    firsts = starts[[2, 0, 2, 2, 1, 0]]
    if in_dict:  # One repeated image comes with another speed.
        speeds = torch.eye(2)[[0, 0, 0, 1, 0, 0]]
        current, firsts = {"image": current, "speed": torch.rand(6, 2)}, {"image": firsts, "speed": speeds}
    actions, targets, shares = torch.arange(6) % 3, torch.randn(1, 6), torch.rand(6)
    masks = torch.eye(3, dtype=torch.bool)[[0, 1, 2, 0, 1, 2]].logical_not()
    passes.clear()
    loss, first = td_loss(ours, Minibatch(current, actions, targets, firsts, masks, None, None, shares), RULE)
    assert passes == [(6 + 3 + in_dict, torch.float32)]
    expected = (theirs(current)[range(6), actions] - targets).square().mean()
    expected = expected - (theirs(firsts).masked_fill(~masks, -torch.inf).amax(1) * shares).mean()
    found, wanted = (
        torch.autograd.grad(y, list(q.parameters())) for y, q in ((loss - first, ours), (expected, theirs))
    )
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("period", "joined"), [(1, 2), (5, 3)])
def test_a_hook_sees_every_pass_and_training_ends_in_the_same_place(period, joined, passes):
    settings = {"feel_good": 0.1, "double_q": True, "target_update_gradient_steps": period, "bias_factor": 0}
    settings["tau"] = 1
    plain, hooked = (make(**settings, learning_rate=0.01, learning_starts=99).learn(30) for _ in range(2))
    hooked.q_net.features_extractor.register_forward_hook(lambda *_: None)
    start = weights(plain)
    for model, count in ((plain, joined), (hooked, 4)):
        passes.clear()
        model.train(3, 8)
        assert len(passes) == 3 * count
    assert {rows for rows, _ in passes} == {8}
    torch.testing.assert_close(weights(plain) - start, weights(hooked) - start, atol=1e-6, rtol=1e-3)


def test_bfloat16_takes_nearly_the_same_step_and_acts_in_float32(passes):
    steps, settings = {}, {"bias_factor": 0, "inverse_temperature": np.inf, "learning_rate": 0.01, "feel_good": 0.1}
    for precision in ("float32", "bfloat16"):
        model = make(**settings, learning_starts=99, precision=precision).learn(30)
        start = weights(model)
        passes.clear()
        model.train(1, 8)
        assert {dtype for _, dtype in passes} == {getattr(torch, precision)}
        steps[precision] = weights(model) - start
    assert 0 < (steps["bfloat16"] - steps["float32"]).norm() < 0.1 * steps["float32"].norm()
    passes.clear()
    model.predict(IMAGE.sample(), deterministic=True)
    assert passes == [(1, torch.float32)] and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("kind", "settings"), [(ULMCDQN, {"preset": "explore"}), (BootstrappedDQN, {"n_heads": 2})], ids=["W", "prior"]
)
def test_precision_reaches_every_network_and_follows_assignment_and_load(kind, settings, passes):
    def dtypes(model):
        passes.clear()
        model.learn(12)
        return {dtype for rows, dtype in passes if rows >= 8}

    model = make(kind, **settings, precision="bfloat16")
    assert dtypes(model) == {torch.bfloat16}
    model.save("model")
    model.precision = "float32"
    assert dtypes(model) == {torch.float32}
    assert dtypes(kind.load("model", RandomEnv(IMAGE), "cpu")) == {torch.bfloat16}
    assert dtypes(kind.load("model", RandomEnv(IMAGE), "cpu", precision="float32")) == {torch.float32}


def test_a_bfloat16_run_resumes_exactly():
    model = make(precision="bfloat16", feel_good=0.1).learn(16)
    model.save_checkpoint("run")
    resumed = LMCDQN.load_checkpoint("run", device="cpu")
    assert torch.equal(*(weights(one.learn(16, reset_num_timesteps=False)) for one in (model, resumed)))


def test_a_precision_that_would_not_help_gets_one_warning(monkeypatch):
    class Own(sb3.CnnPolicy):
        pass

    class Trains(LMCDQN):
        def train(self, gradient_steps, batch_size):
            DQN.train(self, gradient_steps, batch_size)

    def said(build):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            build().learn(4)
        return " ".join(str(one.message) for one in caught)

    assert said(lambda: make(precision="bfloat16")) == ""
    assert said(lambda: make(policy="MlpPolicy", precision="bfloat16")).count("no features extractor") == 1
    assert said(lambda: make(policy=Own, precision="bfloat16")).count("Q network of its own") == 1
    assert said(lambda: make(Trains, precision="bfloat16").learn(12)).count("`precision`") == 1
    monkeypatch.setattr("sb3_lmc.dqn.policy_factory.has_fast_bfloat16", lambda device: False)
    assert said(lambda: make(precision="bfloat16")).count("emulates bfloat16") == 1
