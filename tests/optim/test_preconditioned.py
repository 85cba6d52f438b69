"""The samplers that are calibrated to the amount of data, against the exact posterior of a linear regression."""

import numpy as np
import pytest
import scipy.linalg
import torch

from sb3_lmc.common.checks import InputError
from sb3_lmc.optim import AdamLMC, AdamULMC, PreconditionedLMC, PreconditionedULMC

NOISE, PRIOR, CHAINS = 0.5, 3.0, 8000


def regression(size):
    """Two weights share all the data. One row in all touches the third, and none the fourth."""
    rng, inputs = np.random.default_rng(0), np.zeros((size, 4))
    inputs[1:, :2], inputs[0, 2] = rng.normal(size=(size - 1, 2)) @ [[1, 0.5], [0, 1]], 1
    targets = inputs @ [1, -2, 0.5, 0] + NOISE * rng.normal(size=size)
    return inputs.T @ inputs / NOISE**2, inputs.T @ targets / NOISE**2, abs(inputs).T @ abs(inputs).sum(1) / NOISE**2


@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize(("kind", "options"), [(PreconditionedLMC, {"lr": 1.0}), (PreconditionedULMC, {"lr": 0.4})])
def test_the_draws_are_the_posteriors_but_for_the_known_bias(kind, options, size):
    hessian, pull, bound = regression(size)
    weights = torch.zeros(CHAINS, 4, dtype=torch.float64, requires_grad=True)
    sampler = kind([weights], prior_scale=PRIOR, prior_rate=0.5, seed=0, **options)
    for _ in range(150):
        weights.grad = weights.detach() @ torch.tensor(hessian) - torch.tensor(pull)
        sampler.step(curvatures=[torch.tensor(bound).expand(CHAINS, 4)])
    precision, draws = hessian + np.eye(4) / PRIOR**2, weights.detach().numpy()
    exact = np.linalg.inv(precision)
    assert (np.abs(draws.mean(0) - exact @ pull) < 0.05 * exact.diagonal() ** 0.5).all()
    assert draws.var(0)[2:] == pytest.approx(exact.diagonal()[2:], rel=0.05)  # no bias, even after one datum
    # The shared weights and their velocities follow a linear recurrence, whose stationary covariance is known.
    mu, total = sampler.defaults["momentum"], bound[:2] + PRIOR**-2
    share = options["lr"] * (1 - mu) * (bound[:2] + 0.5 / PRIOR**2) / total
    force, eye = (share / total)[:, None] * precision[:2, :2], np.eye(2)
    kicks = np.diag(share * (1 - mu) * (2 + 2 * mu - share) / (1 + mu) / total)
    step = np.block([[eye - force, mu * eye], [-force, mu * eye]])
    biased = scipy.linalg.solve_discrete_lyapunov(step, np.tile(kicks, (2, 2))).diagonal()[:2]
    assert draws.var(0)[:2] == pytest.approx(biased, rel=0.05)
    assert ((1 - options["lr"] / 2 <= biased / exact.diagonal()[:2]) & (biased <= exact.diagonal()[:2])).all()


def test_a_step_needs_the_curvatures():
    with pytest.raises(InputError, match="curvatures="):
        PreconditionedLMC([torch.zeros(3, requires_grad=True)]).step()


@pytest.mark.parametrize(("kind", "options"), [(AdamLMC, {"lr": 2e-5}), (AdamULMC, {"lr": 1e-3, "friction": 100})])
def test_adams_samplers_reach_the_posterior_of_a_mean_loss_only_with_both_options(kind, options):
    def variance(**more):
        """Of a weight whose mean loss over 400 data has the curvature 4. Its posterior's is 1/1600."""
        weights = torch.randn(2000, generator=torch.Generator().manual_seed(0)).div(40).requires_grad_()
        sampler = kind([weights], inverse_temperature=1, bias_factor=30, betas=(0, 0.9999), seed=0, **options | more)
        sampler.state[weights]["exp_avg_sq"] = torch.full((2000,), 0.01)  # as after a long run
        for _ in range(300):
            weights.grad = 4 * weights.detach()
            sampler.step()
        return 1600 * weights.var().item()

    assert variance(data_size=400, precondition_noise=True) == pytest.approx(1, rel=0.12)
    assert variance(data_size=400) < 0.1
    assert variance(precondition_noise=True) > 10
