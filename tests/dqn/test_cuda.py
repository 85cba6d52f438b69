"""The path for GPUs: on stand-ins and on torch's `meta` device everywhere, and on a GPU where there is one."""

import contextlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import NatureCNN
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.dqn import MlpPolicy
from sb3_lmc.dqn.generators import global_seed
from sb3_lmc.dqn.learners import TorchLearner
from sb3_lmc.dqn.shell import checkpoints as checkpoint
from sb3_lmc.optim import LMC, ULMC, AdamLMC, AdamULMC
from tests.dqn.envs import RandomEnv

IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
SMALL = {"buffer_size": 100, "learning_starts": 8, "batch_size": 8, "train_freq": 4, "gradient_steps": 1, "seed": 0}
# The CPU's rows keep the tests themselves working where there is no GPU.
every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)


class Operators(TorchDispatchMode):
    """Collects the calls of torch's operators, but for those that only make a view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.calls.append(operator.__name__)
        return operator(*args, **kwargs or {})


class Dropping(NatureCNN):
    """Draws from its device's global generator, in acting too."""

    def forward(self, observations):
        return torch.nn.functional.dropout(super().forward(observations), 0.5)


def make(kind, device, **settings):
    return kind("CnnPolicy", RandomEnv(IMAGE), **SMALL | settings, device=device)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.q_net.parameters()).detach().cpu()


@pytest.fixture
def repeatable():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def two_gpus(monkeypatch):
    """The CPU's generators in place of those of two GPUs."""
    generators = (torch.Generator().manual_seed(1), torch.Generator().manual_seed(2))
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    return generators


def draw(generator):
    return torch.rand(3, generator=generator).tolist()


def test_an_update_seeds_each_gpus_generator_and_puts_it_back(two_gpus):
    with global_seed(7, numpy=False):
        assert list(map(draw, two_gpus)) == [draw(torch.Generator().manual_seed(7))] * 2
    assert list(map(draw, two_gpus)) == [draw(torch.Generator().manual_seed(seed)) for seed in (1, 2)]


def test_a_checkpoint_takes_its_gpus_generator_to_another_gpu(monkeypatch, request):
    model = make(LMCDQN, "cpu").learn(4)
    model.save_checkpoint("without")
    generators, find, gpu = request.getfixturevalue("two_gpus"), checkpoint._gpu_generator, "cuda:1"
    monkeypatch.setattr(checkpoint, "_gpu_generator", lambda _: find(torch.device(gpu)))
    monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
    draw(generators[1])
    model.save_checkpoint("with")
    expected, gpu = draw(generators[1]), "cuda:0"
    LMCDQN.load_checkpoint("without", device="cpu")
    assert draw(generators[0]) == draw(torch.Generator().manual_seed(1))
    LMCDQN.load_checkpoint("with", device="cpu")
    assert draw(generators[0]) == expected


def test_held_weights_are_uploaded_once_and_freed_with_their_episode():
    policy = MlpPolicy(spaces.Box(-1, 1, (5,)), spaces.Discrete(3), lambda _: 0.1)
    held = [TorchLearner(policy).snapshot() for _ in range(2)]
    learner = TorchLearner(policy.to("meta"))

    def uploads(snapshot):
        # A meta tensor has no values to read back, which is all that `values` has left to do by then.
        with Operators() as seen, contextlib.suppress(NotImplementedError):
            learner.values(np.zeros((1, 5), np.float32), snapshot)
        assert "addmm.default" in seen.calls
        return seen.calls.count("_to_copy.default") - uploads.others

    uploads.others = 0
    uploads.others = uploads(None)
    assert [uploads(held[env]) for env in (0, 1, 0, 1)] == [1, 1, 0, 0]
    held.pop()
    assert len(learner._uploaded) == 1


@pytest.mark.parametrize("kind", [LMC, ULMC, AdamLMC, AdamULMC])
def test_a_samplers_operator_calls_do_not_grow_with_its_tensors(kind, monkeypatch):
    generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: generator())  # the meta device has none

    def calls(count):
        tensors = [torch.ones(3, size + 1, device="meta", requires_grad=True) for size in range(count)]
        sampler = kind(tensors, weight_decay=0.1)
        sampler.track = True
        for tensor in tensors:
            tensor.grad = torch.ones_like(tensor)
        sampler.step()
        with Operators() as seen:
            sampler.step()
        return seen.calls

    assert calls(1) == calls(10)


@every_device
def test_an_update_makes_about_as_many_operator_calls_as_sb3s(device):
    def calls(kind, **settings):
        model = make(kind, device, **settings).learn(12)
        model.policy.optimizer.fused = False
        with Operators() as seen:
            model.train(1, 8)
        return len(seen.calls)

    unscaled = calls(ULMCDQN, double_q=False, rescale=False)
    assert unscaled < 1.3 * calls(DQN, policy_kwargs={"optimizer_kwargs": {"foreach": True}})
    assert calls(ULMCDQN, double_q=False) <= unscaled + 12  # the encoder's and the value scale's, in each pass


@every_device
@pytest.mark.parametrize("kind", [LMC, ULMC, AdamLMC, AdamULMC])
def test_one_step_for_all_tensors_equals_the_kernels_on_each(kind, device):
    results = []
    for place, fused in (("cpu", True), (device, False)):
        shapes = [(2, 3, 4, 5), (7,), (), (6, 2)]
        tensors = [torch.arange(1.0, 1 + np.prod(shape)).view(shape).sin().to(place) for shape in shapes]
        tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
        # Only the CPU has the kernels' noise.
        noise = {"inverse_temperature": 4, "prior_rate": 0.01} if device == "cpu" else {"inverse_temperature": np.inf}
        sampler = kind(tensors, 0.05, weight_decay=0.1, seed=0, prior_scale=2, **noise)
        sampler.fused, sampler.track = fused, True
        for _ in range(5):
            for tensor in tensors:
                tensor.grad = tensor - 0.3
            sampler.step()
        results.append([*(tensor.cpu() for tensor in tensors), torch.tensor(sampler.noise_to_drift())])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@every_device
def test_the_noise_has_its_variance_and_differs_between_tensors_and_steps(device):
    tensors = [torch.zeros(50_000, device=device) for _ in range(2)]
    sampler, moves = LMC(tensors, 0.5, 4, seed=0), []
    sampler.fused = False
    for _ in range(2):
        for tensor in tensors:
            tensor.grad = torch.zeros_like(tensor.zero_())
        sampler.step()
        moves += [tensor.cpu().clone() for tensor in tensors]
    torch.testing.assert_close(torch.stack(moves).cov(), torch.eye(4) / 4, atol=0.01, rtol=0)


@every_device
def test_an_update_equals_one_through_the_networks_own_layers_on_the_cpu(device, repeatable):
    settings = {"inverse_temperature": np.inf, "bias_factor": 0, "learning_rate": 0.01, "feel_good": 0.1}
    reference, model = (make(LMCDQN, place, **settings, learning_starts=99).learn(30) for place in ("cpu", device))
    reference.q_net.features_extractor.register_forward_hook(lambda *_: None)
    start = weights(reference)
    for one in (reference, model):
        one.train(2, 8)
    assert (weights(model) - weights(reference)).norm() < 1e-3 * (weights(reference) - start).norm()


RUNS = {
    "dropout": (ULMCDQN, {"policy_kwargs": {"features_extractor_class": Dropping}}),
    "held": (LMCDQN, {"resample": "episode", "feel_good": 0.1, "prioritized_replay": True}),
    "explore": (ULMCDQN, {"preset": "explore"}),
    "heads": (BootstrappedDQN, {"n_heads": 2}),
    "noisy": (NoisyDQN, {}),
    "bfloat16": (EpsilonDQN, {"precision": "bfloat16"}),
}


@every_device
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.filterwarnings("ignore:.*emulates bfloat16")
def test_a_resumed_run_ends_where_the_whole_one_does(run, device, repeatable):
    kind, settings = RUNS[run]
    model = make(kind, device, **settings).learn(12)
    model.save_checkpoint("run")
    halfway, whole = weights(model), weights(model.learn(12, reset_num_timesteps=False))
    resumed = kind.load_checkpoint("run", device=device).learn(12, reset_num_timesteps=False)
    assert next(resumed.q_net.parameters()).device.type == device
    assert torch.equal(weights(resumed), whole) and not torch.equal(halfway, whole)
    assert torch.equal(weights(kind.load_checkpoint("run", device="cpu")), halfway)
