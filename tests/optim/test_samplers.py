"""What the samplers compute: hand-worked steps, stationary laws, and the kernel against the torch path."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import solve_discrete_lyapunov

from sb3_lmc.optim import LMC, ULMC, AdamLMC, AdamULMC, prior_step
from sb3_lmc.optim.kernels import adam_step

RULES = {
    "lmc": (LMC, {}),
    "euler": (ULMC, {"friction": 1.5, "integrator": "euler"}),
    "semi_implicit": (ULMC, {"friction": 1.5}),
    "adam_lmc": (AdamLMC, {}),
    "momentum": (AdamULMC, {"friction": 1.5, "noise_on": "momentum"}),
    "weights": (AdamULMC, {"friction": 1.5, "noise_on": "weights"}),
}
every_rule = pytest.mark.parametrize("rule", RULES)
both_paths = pytest.mark.parametrize("fused", [True, False], ids=["fused", "torch"])


def build(rule, weights, fused=True, **settings):
    cls, own = RULES[rule]
    sampler = cls([weights], **{"lr": 0.05, "inverse_temperature": 4, "seed": 0, **own, **settings})
    sampler.fused = fused
    return sampler


def descend(sampler, weights, steps):
    """Steps on the loss Σ w²."""
    for _ in range(steps):
        weights.grad = 2 * weights.detach()
        sampler.step()


def exact_variance(rule, lr=0.05, beta=4, friction=1.5):
    """Each rule is linear on Σ w²: x ← A x + b z for x = (w, P). Solve for its stationary covariance."""
    keep, size = 1 - friction * lr, math.sqrt(2 * friction * lr / beta)
    semi_implicit = [[1 - 2 * lr**2, -lr * keep], [2 * lr, keep]]
    matrix, noise = {
        "lmc": ([[1 - 2 * lr]], [math.sqrt(2 * lr / beta)]),
        "euler": ([[1, lr], [-2 * lr, keep]], [0, size]),
        "momentum": (semi_implicit, [-lr * size, size]),
        "weights": (semi_implicit, [size, 0]),
    }[{"adam_lmc": "lmc", "semi_implicit": "momentum"}.get(rule, rule)]
    return solve_discrete_lyapunov(np.array(matrix), np.outer(noise, noise))[0, 0]


def test_exact_variances_are_the_known_ones():
    variances = [exact_variance(rule) for rule in ("lmc", "euler", "momentum", "weights")]
    assert variances == pytest.approx([0.131579, 0.134102, 0.125163, 0.522188], abs=1e-6)


@every_rule
@both_paths
def test_stationary_variance(rule, fused):
    weights = torch.zeros(100_000, requires_grad=True)
    sampler = build(rule, weights, fused, **({"bias_factor": 0} if "Adam" in RULES[rule][0].__name__ else {}))
    descend(sampler, weights, 150)
    variances = []
    for _ in range(30):
        descend(sampler, weights, 20)
        variances.append(weights.detach().square().mean().item())
    assert np.mean(variances) == pytest.approx(exact_variance(rule), rel=0.004)


@both_paths
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        # η = 1/2, γη = 3/4, w = 1. With weight decay 1 the two gradients are g = 2 + w and g = 4 + w.
        ("lmc", [-0.5, -2.25]),
        ("euler", [1.0, 0.25]),  # P = -3/2
        ("semi_implicit", [0.25, -1.0]),  # P = 3/2, then 3/8 + 17/8
        # Step 1: m = 3/2, v = 9/4, D = 3 + 2 (3/2) / (3/2 + 1/2) = 9/2.
        ("adam_lmc", [-1.25, -1.25 - (2.75 + 2 * 2.125 / (math.sqrt(27 / 16 + 2.75**2 / 4) + 0.5)) / 2]),
        ("momentum", [-0.125, -0.40625 - (3.875 + 2 * 2.6875 / (math.sqrt(27 / 16 + 3.875**2 / 4) + 0.5)) / 4]),
    ],
)
def test_two_hand_worked_steps(rule, expected, fused):
    weights = torch.ones(1, requires_grad=True)
    adam = {"bias_factor": 2, "betas": (0.5, 0.75), "eps": 0.5} if "Adam" in RULES[rule][0].__name__ else {}
    sampler = build(rule, weights, fused, lr=0.5, inverse_temperature=math.inf, weight_decay=1, **adam)
    for gradient, value in zip((2.0, 4.0), expected, strict=True):
        weights.grad = torch.tensor([gradient])
        sampler.step()
        assert weights.item() == pytest.approx(value, rel=1e-6)
        assert weights.grad.item() == gradient


LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "transposed": lambda tensor: tensor.view(35, 33).T,
    "with_gaps": lambda tensor: tensor[:, ::2],
    "scalar": lambda tensor: tensor[0, 0, 0, 0],
}


@every_rule
@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernel_equals_torch_path_with_noise_and_prior(rule, layout):
    results = []
    for fused in (True, False):
        weights = LAYOUTS[layout](torch.linspace(-1, 1, 1155).view(5, 7, 3, 11)).requires_grad_()
        sampler = build(rule, weights, fused, weight_decay=0.1, prior_scale=2, prior_rate=0.01)
        sampler.track = True
        for _ in range(20):
            weights.grad = (weights.detach() - 0.3).contiguous()
            sampler.step()
        assert set(sampler.state[weights]) == set(sampler.state_names)
        results.append((weights, sampler.state[weights], torch.tensor(sampler.noise_to_drift())))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@both_paths
def test_noise_to_drift(fused):
    weights = torch.zeros(100_000, requires_grad=True)
    weights.grad = torch.full_like(weights, 3.0)
    sampler = build("lmc", weights, fused)
    sampler.step()
    assert math.isnan(sampler.noise_to_drift())
    sampler.track = True
    sampler.step()
    assert sampler.noise_to_drift() == pytest.approx(math.sqrt(2 * 0.05 / 4) / (0.05 * 3), rel=0.01)
    sampler.param_groups[0]["inverse_temperature"] = math.inf
    sampler.step()
    assert sampler.noise_to_drift() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_prior_step_keeps_its_variance(dtype):
    weights = torch.full((200_000,), 5.0, dtype=dtype)
    for step in range(60):
        prior_step(weights, 0.2, 1.5, key=4, counter=step * weights.numel())
    assert weights.square().mean().item() == pytest.approx(1.5**2 / (1 - 0.1), rel=0.01)


def test_adam_kernel_equals_torch():
    rng = np.random.default_rng(0)
    weights, mean, square = rng.normal(size=77).astype("f4"), np.zeros(77, "f4"), np.zeros(77, "f4")
    reference = torch.tensor(weights, requires_grad=True)
    adam = torch.optim.Adam([reference], lr=0.01, betas=(0.8, 0.99), eps=1e-3)
    for step in range(1, 51):
        gradient = (rng.normal(size=77) * np.logspace(-5, 1, 77)).astype("f4")
        reference.grad = torch.tensor(gradient)
        adam.step()
        adam_step(weights, gradient, mean, square, weights.size, np.array([0.01, 0.8, 0.99, 1e-3]), step)
    np.testing.assert_allclose(weights, reference.detach(), atol=2e-6)


def test_decaying_state_is_never_denormal_and_nan_is_not_hidden():
    weights = torch.ones(2, requires_grad=True)
    sampler = build("momentum", weights, inverse_temperature=math.inf, betas=(0.5, 0.5), friction=10)
    weights.grad = torch.tensor([1.0, math.nan])
    for _ in range(160):
        sampler.step()
        weights.grad.zero_()
        for state in sampler.state[weights].values():
            assert state[0] == 0 or state[0].abs() >= torch.finfo().tiny
    assert all(state[0] == 0 and state[1].isnan() for state in sampler.state[weights].values())
    assert weights[1].isnan()
