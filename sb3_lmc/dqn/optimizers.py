"""Keeps a policy's optimizer in step with its network, with the agent's settings, and with saved files."""

import collections
import copy
import inspect
import math
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.dqn.policies import DQNPolicy
from torch.optim import Optimizer

from sb3_lmc.common.checks import InputError, number
from sb3_lmc.dqn.configuration import Configuration, Values, fields_of
from sb3_lmc.dqn.settings import MomentumSettings, SamplerSettings
from sb3_lmc.networks.any_network import trainable
from sb3_lmc.networks.stored_weights import current_weights
from sb3_lmc.optim import Sampler
from sb3_lmc.optim.base import LATER_OPTIONS
from sb3_lmc.optim.tensors import derive_key

# Torch adds options of this kind from one version to the next, and fills them in when it loads.
_OPTIONAL = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}


def _held(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_unstable(group: dict[str, Any]) -> bool:
    """Whether a sampler's momentum grows at each step."""
    return group.get("lr_scale", "paper") == "paper" and group["lr"] * group.get("friction", 0) >= 2


def _is_sb3s_default(policy: DQNPolicy) -> bool:
    """Whether a policy built the optimizer that SB3's does, and not one that its author chose."""
    optimizer, parameters = policy.optimizer, list(policy.q_net.parameters())
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1:
        return False
    plain = torch.optim.Adam(parameters, lr=optimizer.defaults["lr"]).defaults
    return optimizer.defaults == plain and list(map(id, _held(optimizer))) == list(map(id, parameters))


def follow_network(policy: DQNPolicy, own: bool) -> None:
    """Give the agent's `own` optimizer the weights that are new or unfrozen. Warn if a user's optimizer lacks them."""
    optimizer, parameters = policy.optimizer, list(policy.q_net.parameters())
    held, present = set(_held(optimizer)), set(policy.parameters())
    if not any(p.requires_grad and p not in held for p in parameters):
        return
    if not own:
        if held - present:
            warnings.warn(
                "The Q network has weights that `policy.optimizer` doesn't hold, so they won't be trained. "
                "After replacing a layer or a network, make a new optimizer.",
                stacklevel=2,
            )
        return
    first, *others = optimizer.param_groups
    elsewhere = {parameter for group in others for parameter in group["params"]}
    kept = [p for p in parameters if p not in elsewhere and (p.requires_grad or p in held)]
    first["params"] = kept + [p for p in first["params"] if p in present and p not in set(parameters)]
    for gone in held - set(_held(optimizer)):
        optimizer.state.pop(gone, None)


def describe(policy: DQNPolicy) -> dict[str, Any]:
    """The optimizer's class, and the names of each group's weights: what its `state_dict` leaves out."""
    kind, names = type(policy.optimizer), {weight: name for name, weight in policy.named_parameters()}
    groups = [[names.get(weight) for weight in group["params"]] for group in policy.optimizer.param_groups]
    return {"class": f"{kind.__module__}:{kind.__qualname__}", "groups": groups}


def rebuild(policy: DQNPolicy, description: dict[str, Any], state: dict[str, Any]) -> None:
    """Give the policy the optimizer that it was saved with, if its class and its weights can be found."""
    weights = dict(policy.named_parameters())
    if description == describe(policy) or not all(name in weights for group in description["groups"] for name in group):
        return
    groups = [{"params": [weights[name] for name in group]} for group in description["groups"]]
    if description["class"] == describe(policy)["class"] and len(groups) == len(policy.optimizer.param_groups) == 1:
        policy.optimizer.param_groups[0].update(groups[0])
        return
    try:
        kind = pkgutil.resolve_name(description["class"])
        taken = inspect.signature(kind).parameters.keys() - {"params"}
        policy.optimizer = kind(groups, **{k: value for k, value in state["param_groups"][0].items() if k in taken})
    except (ImportError, AttributeError, ValueError, TypeError):
        return  # `usable_state` says that the optimizer starts afresh


def usable_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` if this kind of optimizer saved it for weights like these, and else an empty one."""
    saved, present = state["param_groups"], optimizer.param_groups
    fits = [len(group["params"]) for group in saved] == [len(group["params"]) for group in present]
    for group in saved:
        fits &= optimizer.defaults.keys() - _OPTIONAL - LATER_OPTIONS.keys() <= group.keys()
        fits &= ("noise_key" in group) == isinstance(optimizer, Sampler)
        fits &= "noise_key" not in group or group.keys() - {"initial_lr", "lr_scale"} <= present[0].keys()
    if fits:
        return copy.deepcopy(state)
    warnings.warn(
        f"The weights were loaded, but the saved optimizer's state doesn't fit this {type(optimizer).__name__}, "
        "which starts afresh.",
        stacklevel=3,
    )
    return {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}


def check_weights(module: Any, given: dict[str, Any], exact_match: bool) -> None:
    """Refuse weights that don't fit, before torch has loaded a part of them."""
    own = module.state_dict()
    # An encoder's table has as many rows as it has found levels.
    shared = [name for name in given if torch.is_tensor(own.get(name)) and not name.endswith("encoder.table")]
    wrong = [
        name for name in shared if not torch.nn.parameter.is_lazy(own[name]) and own[name].shape != given[name].shape
    ]
    if wrong or (exact_match and own.keys() != given.keys()):
        raise UnfitWeightsError(
            f"These weights don't fit this network, as at {(wrong or sorted(own.keys() ^ given.keys()))[0]!r}. "
            "Give the `net_arch` that they were trained with. The weights of SB3's DQN need one chain, no `dueling` "
            'and no prior network. For a CNN they also need `input_code="none"`.'
        )
    if unknown := sorted(given.keys() - own.keys()):
        warnings.warn(
            f"This network has no place for {len(unknown)} of the weights, such as {unknown[0]!r}.", stacklevel=3
        )


class UnfitWeightsError(InputError, RuntimeError):
    """The weights don't fit the network. This is also a `RuntimeError`, as torch's own error for that is."""


def _layers_of(policy: DQNPolicy) -> list[str]:
    """The kinds of torch's own layers in the Q network, which a file's weights don't show."""
    kinds = map(type, policy.q_net.modules())
    return [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.nn.modules.")]


def structure_of(policy: DQNPolicy) -> dict[str, Any]:
    """What a policy's `state_dict` and its optimizer's leave out."""
    return {"optimizer": describe(policy), "layers": _layers_of(policy)}


def usable_parameters(
    wrapper: DQNPolicy, given: dict[str, Any], exact_match: bool, structure: dict[str, Any] | None, gamma: float
) -> dict[str, Any]:
    """What `set_parameters` was given, as a dict that will load whole.

    :param wrapper: The policy, perhaps inside `torch.compile`'s wrapper.
    :param gamma: The discount factor, which weights of earlier formats need.
    :param structure: What `structure_of` gave as the parameters were saved, if that is known.
    """
    parameters, policy = dict(given), getattr(wrapper, "_orig_mod", wrapper)
    if structure and structure["layers"] not in (None, _layers_of(policy)):
        warnings.warn(
            "The saved network had layers that were replaced after it was built, and the loaded one has them as built. "
            "Replace them again, or build them in a subclass of the policy.",
            stacklevel=2,
        )
    if "policy" in parameters:
        parameters["policy"] = weights = current_weights(parameters["policy"], policy.observation_space, gamma)
        check_weights(policy, weights, exact_match)
        if policy is not wrapper:
            parameters["policy"] = collections.OrderedDict((f"_orig_mod.{name}", one) for name, one in weights.items())
            metadata = getattr(weights, "_metadata", {})
            parameters["policy"]._metadata = {f"_orig_mod.{name}": one for name, one in metadata.items()}
    if "policy.optimizer" in parameters:
        if structure and structure["optimizer"]:
            rebuild(policy, structure["optimizer"], parameters["policy.optimizer"])
        parameters["policy.optimizer"] = usable_state(policy.optimizer, parameters["policy.optimizer"])
    return parameters


class OptimizerLink:
    """Gives a policy the agent's optimizer, writes the settings into it, and reads back a user's edits to it.

    :param kind: The class of the agent's sampler, or None if it has Adam.
    :param policy_kwargs: The user's. An `optimizer_class` among them replaces the agent's.
    :param warn: Called with each warning.
    :ivar names: The settings that the sampler takes, beside its step size.
    :ivar own: The optimizer that the agent or `policy_kwargs` chose, and that may be given new weights.
    """

    def __init__(
        self, kind: type[Sampler] | None, settings: Configuration, policy_kwargs: Values, warn: Callable[[str], None]
    ) -> None:
        self.is_named, self.options = "optimizer_class" in policy_kwargs, policy_kwargs.get("optimizer_kwargs") or {}
        self.kind, self.warn = None if self.is_named else kind, warn
        taken = {} if kind is None else inspect.signature(kind).parameters
        passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        names = [name for name in fields_of(SamplerSettings, MomentumSettings) if name in settings.values]
        self.names = [name for name in names if passes_on or name in taken or name == "lr_scale"]
        self.written: Values = {}
        self.own: Optimizer | None = None

    def make(self, parameters: list[torch.nn.Parameter], rate: float, seed: int, settings: Configuration) -> Optimizer:
        """A new sampler, with the settings as they are at the start of a run, or Adam."""
        if self.kind is None:
            return torch.optim.Adam(parameters, lr=rate, **self.options)
        if self.options:
            raise InputError(
                "A Langevin agent takes its sampler's settings as arguments of its own, such as `eps=`. "
                "Move them out of `optimizer_kwargs`, or give an `optimizer_class` too."
            )
        values = {name: settings.at(name, 1) for name in self.names if name != "lr_scale"}
        return self.kind(parameters, lr=rate, seed=seed, **values)

    def install(self, policy: DQNPolicy, make: Callable[[list[torch.nn.Parameter]], Optimizer]) -> None:
        """Put what `make` gives in place of a new policy's optimizer, unless the user has chosen that one."""
        if self.is_named:
            self.own = policy.optimizer
        elif _is_sb3s_default(policy):
            self.own = policy.optimizer = make(list(trainable(policy.q_net).values()))
        elif self.kind or self.options:
            self.warn(
                f"{type(policy).__name__} builds an optimizer of its own, which replaces the agent's and ignores its "
                "settings. To train with the agent's, leave the policy's optimizer as SB3 makes it."
            )

    def group(self, optimizer: Optimizer) -> dict[str, Any]:
        """The param group that the settings are for. An empty dict, if the optimizer is not the agent's sampler."""
        return optimizer.param_groups[0] if type(optimizer) is self.kind else {}

    def edits(self, optimizer: Optimizer) -> Values:
        """The settings that a user has changed in the param group since `write`."""
        group = self.group(optimizer)
        return {
            name: group[name]
            for name, old in self.written.items()
            if group.get(name, old) is not old and not np.array_equal(group[name], old)
        }

    def write(self, optimizer: Optimizer, settings: Configuration, remaining: float) -> None:
        """Give the sampler the settings' values for when this share of the run is left."""
        self.written = {name: settings.at(name, remaining) for name in self.names}
        self.group(optimizer).update(self.written)
        # `learning_rate` goes to every group of any sampler, and must mean the same in each.
        for group in optimizer.param_groups if isinstance(optimizer, Sampler) and self.kind else ():
            group["lr_scale"] = self.written["lr_scale"]

    def set_rate(self, optimizer: Optimizer, rate: Any) -> None:
        """Give every group the learning rate that a schedule has returned."""
        rate = rate if type(rate) is float and 0 <= rate < math.inf else number("learning_rate", rate, at_least=0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        if is_unstable(group):
            self.warn(
                "`learning_rate` times `friction` is 2 or more, so the momentum grows at each step and training will "
                "diverge. Lower one of them until their product is below 1."
            )

    def restart_noise(self, optimizer: Optimizer, seed: int) -> None:
        """Start the sampler's noise from this seed."""
        self.group(optimizer)["noise_key"] = derive_key(seed)
