"""The four samplers. In their equations g is the gradient of the loss L, weight decay included, η is `lr`, β is
`inverse_temperature`, γ is `friction`, and z is fresh standard normal noise.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from sb3_lmc.optim.base import Sampler
from sb3_lmc.optim.rule import EULER, NOISE_ON_WEIGHTS, SEMI_IMPLICIT


class LMC(Sampler):
    """Langevin Monte Carlo. As η goes to 0 it samples the density proportional to exp(-β L).

        w ← w - η g + sqrt(2η/β) z

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param lr: The step size η.
    :param inverse_temperature: β. Larger means less noise, and `math.inf` none.
    :param weight_decay: Adds `weight_decay * w` to the gradient.
    :param seed: Fixes the noise. By default it is drawn once from torch's global generator.
    :param prior_scale: The standard deviation p of a normal prior on the weights.
    :param prior_rate: With κ above 0, each step ends with w ← w - κ w + sqrt(2κ) p z, whatever η and β are.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        inverse_temperature: float = 1e8,
        weight_decay: float = 0.0,
        seed: int | None = None,
        prior_scale: float | None = None,
        prior_rate: float = 0.0,
    ) -> None:
        super().__init__(params, seed, lr, inverse_temperature, weight_decay, prior_scale, prior_rate)


class ULMC(Sampler):
    """Underdamped Langevin Monte Carlo, with a momentum P. As η goes to 0, w samples exp(-β L).

        semi_implicit   P ← (1 - γη) P + η g + sqrt(2γη/β) z;   w ← w - η P
        euler           w ← w + η P;   P ← (1 - γη) P - η g + sqrt(2γη/β) z

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param lr: The step size η.
    :param inverse_temperature: β. Larger means less noise, and `math.inf` none.
    :param weight_decay: Adds `weight_decay * w` to the gradient.
    :param seed: Fixes the noise. By default it is drawn once from torch's global generator.
    :param prior_scale: The standard deviation of a normal prior on the weights.
    :param prior_rate: The rate of a step on that prior, as in `LMC`.
    :param friction: γ. The momentum remembers about 1/(γη) steps.
    :param integrator: "semi_implicit", or "euler", which has more bias and needs smaller steps.
    """

    state_names = ("momentum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        inverse_temperature: float = 1e8,
        weight_decay: float = 0.0,
        seed: int | None = None,
        prior_scale: float | None = None,
        prior_rate: float = 0.0,
        friction: float = 1.0,
        integrator: str = "semi_implicit",
    ) -> None:
        own = {"friction": friction, "integrator": integrator}
        super().__init__(params, seed, lr, inverse_temperature, weight_decay, prior_scale, prior_rate, **own)

    def _dynamics(self, group: Mapping[str, Any]) -> int:
        return EULER if group["integrator"] == "euler" else SEMI_IMPLICIT


class AdamLMC(Sampler):
    """LMC with Adam's direction added to the gradient. With a above 0 it does not sample exp(-β L) exactly.

        m ← b1 m + (1 - b1) g;   v ← b2 v + (1 - b2) g²;   D = g + a m / (sqrt(v) + eps)
        w ← w - η D + sqrt(2η/β) z

    There is no bias correction.

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param lr: The step size η.
    :param inverse_temperature: β. Larger means less noise, and `math.inf` none.
    :param weight_decay: Adds `weight_decay * w` to the gradient.
    :param seed: Fixes the noise. By default it is drawn once from torch's global generator.
    :param prior_scale: The standard deviation of a normal prior on the weights.
    :param prior_rate: The rate of a step on that prior, as in `LMC`.
    :param bias_factor: a. At 0 this is `LMC`.
    :param betas: The decay rates (b1, b2).
    :param eps: Keeps the division finite.
    :param data_size: N, if L is a mean over N data points. The noise's variance is divided by N, so that the target
        is exp(-β N L). Change it in `param_groups` as the data grow.
    :param precondition_noise: Multiply the noise's variance by G = 1 + a / (sqrt(v) + eps), as the gradient is. The
        target then holds for any a, while v changes slowly. `eps` bounds G for a weight that gets no gradient.
    """

    state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        inverse_temperature: float = 1e8,
        weight_decay: float = 0.0,
        seed: int | None = None,
        prior_scale: float | None = None,
        prior_rate: float = 0.0,
        bias_factor: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        data_size: float = 1.0,
        precondition_noise: bool = False,
    ) -> None:
        own = {"bias_factor": bias_factor, "betas": betas, "eps": eps}
        own |= {"data_size": data_size, "precondition_noise": precondition_noise}
        super().__init__(params, seed, lr, inverse_temperature, weight_decay, prior_scale, prior_rate, **own)


class AdamULMC(Sampler):
    """ULMC driven by the D of `AdamLMC`. With a above 0 it does not sample exp(-β L) exactly.

        momentum   P ← (1 - γη) P + η D + sqrt(2γη/β) z;   w ← w - η P
        weights    P ← (1 - γη) P + η D;   w ← w - η P + sqrt(2γη/β) z

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param lr: The step size η.
    :param inverse_temperature: β. Larger means less noise, and `math.inf` none.
    :param weight_decay: Adds `weight_decay * w` to the gradient.
    :param seed: Fixes the noise. By default it is drawn once from torch's global generator.
    :param prior_scale: The standard deviation of a normal prior on the weights.
    :param prior_rate: The rate of a step on that prior, as in `LMC`.
    :param friction: γ. The momentum remembers about 1/(γη) steps.
    :param bias_factor: a, the weight of Adam's direction in D.
    :param betas: The decay rates of Adam's moments.
    :param eps: Keeps D's division finite.
    :param noise_on: "momentum" is the published algorithm. "weights" is the code behind the published results, and
        does not sample exp(-β L) even at a = 0. Tuned values don't carry over between the two.
    :param data_size: N, if L is a mean over N data points. The noise's variance is divided by N, so that the target
        is exp(-β N L). Change it in `param_groups` as the data grow.
    :param precondition_noise: Multiply the noise's variance by G = 1 + a / (sqrt(v) + eps), as the gradient is. The
        target then holds for any a, while v changes slowly. `eps` bounds G for a weight that gets no gradient.
    """

    state_names = ("exp_avg", "exp_avg_sq", "momentum")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        inverse_temperature: float = 1e8,
        weight_decay: float = 0.0,
        seed: int | None = None,
        prior_scale: float | None = None,
        prior_rate: float = 0.0,
        friction: float = 1.0,
        bias_factor: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        noise_on: str = "momentum",
        data_size: float = 1.0,
        precondition_noise: bool = False,
    ) -> None:
        own = {"friction": friction, "bias_factor": bias_factor, "betas": betas, "eps": eps, "noise_on": noise_on}
        own |= {"data_size": data_size, "precondition_noise": precondition_noise}
        super().__init__(params, seed, lr, inverse_temperature, weight_decay, prior_scale, prior_rate, **own)

    def _dynamics(self, group: Mapping[str, Any]) -> int:
        return NOISE_ON_WEIGHTS if group["noise_on"] == "weights" else SEMI_IMPLICIT
