"""What the samplers share: settings, state, the stream of noise and the step."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from sb3_lmc.common.checks import InputError, choice, flag, integer, number
from sb3_lmc.optim.rule import OVERDAMPED, Rule
from sb3_lmc.optim.tensors import derive_key, fused_step, prior_step, torch_step, working_dtype

# With `lr` on Adam's scale, each step loses `friction` times this fraction of the momentum, whatever `lr` is.
FRICTION_STEP = 1e-3


def decay_rates(name: str, value: Any) -> tuple[float, float]:
    """Check Adam's `betas`, and give them as plain floats."""
    if np.shape(value) != (2,):
        raise InputError(f"`{name}` must be a pair such as (0.9, 0.999), not {value!r}.")
    rates = number(name, value[0], at_least=0, below=1), number(name, value[1], at_least=0, below=1)
    # An agent would take a new tuple in its sampler's param group for a user's edit, at every step.
    return value if type(value) is tuple and all(map(operator.is_, rates, value)) else rates


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": partial(number, at_least=0),
    "inverse_temperature": partial(number, above=0, allow_inf=True),
    "weight_decay": partial(number, at_least=0),
    "prior_scale": lambda name, value: None if value is None else number(name, value, at_least=0),
    "prior_rate": partial(number, at_least=0, at_most=1),
    "friction": partial(number, at_least=0),
    "integrator": partial(choice, options=("semi_implicit", "euler")),
    "noise_on": partial(choice, options=("momentum", "weights")),
    "bias_factor": partial(number, at_least=0),
    "betas": decay_rates,
    "eps": partial(number, above=0),
    "data_size": partial(number, above=0),
    "precondition_noise": flag,
}
LATER_OPTIONS = {"data_size": 1.0, "precondition_noise": False}  # The values for an older state that lacks them.


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The sampler settings among `settings`, as plain Python values."""
    return {name: _CHECKS[name](name, value) for name, value in settings.items() if name in _CHECKS}


class Sampler(torch.optim.Optimizer):
    """The base class of the Langevin samplers.

    Each param group has its own stream of noise, held in the group as the ints `noise_key` and `noise_counter`, so it
    is saved by `state_dict` and untouched by any other generator.

    A group with `"lr_scale": "adam"` takes its `lr` on Adam's scale: the weights drift by `lr` times Adam's direction.
    The step size is then s = `lr` / max(`bias_factor`, 1). With momentum, each step loses the share
    k = `friction` / 1000 of it whatever `lr` is, so the equations have η = sqrt(k s) and γ = k / η.
    These samplers have no curvature bound, so under `"curvature"` an `lr` of 1 stands for 1e-3 on Adam's scale.

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param seed: Fixes the noise. With None it is drawn once from torch's global generator.
    :param lr: The step size.
    :param inverse_temperature: β. Larger means less noise, and `math.inf` none.
    :param weight_decay: Adds `weight_decay * w` to the gradient.
    :param prior_scale: The standard deviation of a normal prior on the weights, or None.
    :param prior_rate: The rate of a Langevin step on that prior, after each step.
    :param own: A subclass's further settings.
    :ivar state_names: The tensors that this sampler keeps for each parameter.
    :ivar track: If true, `step` adds to `sums`, which `noise_to_drift` needs.
    :ivar sums: Σ drift² and Σ noise² on the CPU since `noise_to_drift` was last called.
    :ivar fused: Set it to False to use plain torch even where the CPU kernel applies.
    """

    state_names: tuple[str, ...] = ()

    def __init__(
        self,
        params: ParamsT,
        seed: int | None,
        lr: float,
        inverse_temperature: float,
        weight_decay: float,
        prior_scale: float | None,
        prior_rate: float,
        **own: Any,
    ) -> None:
        defaults = {"lr": lr, "inverse_temperature": inverse_temperature, "weight_decay": weight_decay}
        prior = {"prior_scale": prior_scale, "prior_rate": prior_rate}
        # Without a seed, draw one as a layer draws its weights, so that `torch.manual_seed` fixes the run.
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else integer("seed", seed)
        self._first_key = derive_key(seed)
        self.track = False
        self.fused = True
        self.sums = np.zeros(2)
        self._device_sums: dict[torch.device, torch.Tensor] = {}
        super().__init__(params, _checked(defaults | prior | own))

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_first_key", "track", "fused", "sums", "_device_sums")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with a stream of noise of its own.

        :param param_group: `params`, and any settings that differ from the sampler's.
        """
        key = derive_key(self.param_groups[-1]["noise_key"]) if self.param_groups else self._first_key
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._check(group)
        if not all(parameter.is_floating_point() for parameter in group["params"]):
            raise InputError("A sampler needs real floating-point parameters. Leave the others out of `params`.")
        group.setdefault("noise_key", key)
        group.setdefault("noise_counter", 0)
        self.param_groups.append(group)

    @staticmethod
    def _check(group: dict[str, Any]) -> None:
        group.update(_checked(group))
        if group["prior_rate"] and group["prior_scale"] is None:
            raise InputError("`prior_rate` needs a `prior_scale`: the standard deviation of the prior.")

    def state_dict(self) -> dict[str, Any]:
        """As in torch. NumPy scalars from a schedule become Python numbers, since `torch.load` would refuse them."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update({name: value.item() for name, value in group.items() if isinstance(value, np.generic)})
            group.update(_checked(group))
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the settings, the state and the position in the noise.

        :param state_dict: What `state_dict` of a sampler of this class gave.
        """
        for group in state_dict["param_groups"]:
            if (group.keys() ^ self.defaults.keys()) & _CHECKS.keys() - LATER_OPTIONS.keys():
                raise InputError(
                    f"This state was not saved by {type(self).__name__}. Load it into the class that saved it."
                )
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group.update({name: old for name, old in LATER_OPTIONS.items() if name in self.defaults.keys() - group})
        # torch has rounded the state of half-precision parameters to their dtype.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                for name, tensor in state_dict["state"].get(index, {}).items():
                    self.state[parameter][name] = tensor.to(parameter.device, working_dtype(parameter), copy=True)

    def _dynamics(self, group: Mapping[str, Any]) -> int:
        return OVERDAMPED

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        has_momentum = "momentum" in self.state_names
        lr, friction = group["lr"], group["friction"] if has_momentum else 1.0
        if (scale := group.get("lr_scale")) in ("adam", "curvature"):
            lr *= FRICTION_STEP if scale == "curvature" else 1
            lr /= max(group.get("bias_factor", 0.0), 1.0)
            if has_momentum:
                damping = friction * FRICTION_STEP
                lr = math.sqrt(damping * lr)
                friction = damping / lr if lr else 0.0
        beta1, beta2 = group.get("betas", (0.0, 0.0))
        return Rule(
            dynamics=self._dynamics(group),
            preconditioned="exp_avg" in self.state_names,
            lr=lr,
            noise_size=math.sqrt(2 * friction * lr / (group["inverse_temperature"] * group.get("data_size", 1))),
            keep=1 - friction * lr,
            weight_decay=group["weight_decay"],
            bias_factor=group.get("bias_factor", 0.0),
            beta1=beta1,
            beta2=beta2,
            eps=group.get("eps", 0.0),
            preconditions_noise=group.get("precondition_noise", False),
        )

    def kernel_settings(self, group: Mapping[str, Any]) -> np.ndarray:
        """A group's current settings, as the vector that `kernels.sampler_step` takes. The prior is not in it.

        :param group: One of `param_groups`.
        """
        return np.array(self._rule(group), dtype=np.float64)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move every parameter that has a gradient, and return the closure's loss if there is one.

        :param closure: Computes the loss and its gradients, before the step.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._check(group)
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        rule, settings, key = self._rule(group), self.kernel_settings(group), group["noise_key"]
        sums = self.sums if self.track else self.sums[:0]
        # The tensors that the kernel can't take, by device and dtype; and each one's position in the prior's noise.
        unfused: dict[tuple, list[tuple]] = {}
        priors = []
        for weights in group["params"]:
            if weights.grad is None:
                continue
            # Noise reaches every weight, so a sparse gradient saves nothing.
            gradient = weights.grad.to_dense() if weights.grad.is_sparse else weights.grad
            state, counter = self.state[weights], group["noise_counter"]
            for name in self.state_names:
                if name not in state:
                    state[name] = torch.zeros_like(weights, dtype=working_dtype(weights))
            is_fused = self.fused and not rule.preconditions_noise
            if not (is_fused and fused_step(weights, gradient, state, settings, key, counter, sums)):
                unfused.setdefault((weights.device, weights.dtype), []).append((weights, gradient, state, counter))
            group["noise_counter"] += weights.numel()
            if group["prior_rate"]:
                priors.append((weights, group["noise_counter"]))
                group["noise_counter"] += weights.numel()
        for alike in unfused.values():
            tensors, gradients, states, counters = map(list, zip(*alike, strict=True))
            drift, noise = torch_step(tensors, gradients, states, rule, key, counters)
            if self.track:
                self._add_to_sums(drift, noise)
        for weights, counter in priors:
            prior_step(weights, group["prior_rate"], group["prior_scale"], key, counter)

    def _add_to_sums(self, drift: Sequence[torch.Tensor], noise: Sequence[torch.Tensor]) -> None:
        norms = torch._foreach_norm([*drift, *noise])
        if not noise:
            norms = (*norms, *[norms[0].new_zeros(())] * len(drift))
        squares = torch.stack(norms).view(2, -1).square().sum(1)
        if squares.is_cpu:
            self.sums += squares.numpy()
        else:
            self._device_sums[squares.device] = squares + self._device_sums.get(squares.device, 0.0)

    def noise_to_drift(self) -> float:
        """sqrt(Σ noise² / Σ drift²) over the tracked steps since the last call. This waits for an accelerator.

        It is NaN if nothing moved, and infinite if only the noise did.
        """
        drift, noise = sum((sums.cpu().numpy() for sums in self._device_sums.values()), self.sums).tolist()
        self.sums[:] = 0
        self._device_sums.clear()
        return math.sqrt(noise / drift) if drift else math.inf if noise else math.nan
