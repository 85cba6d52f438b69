"""Keeps a policy's optimizer in step with its network, with the agent's settings, and with saved files."""

import copy
import inspect
import operator
import pkgutil
import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from sb3_lmc.common.checks import InputError
from sb3_lmc.optim import Sampler

# Torch adds options of this kind from one version to the next, and fills them in when it loads.
_OPTIONAL = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}


def _held(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_sb3s_default(policy: Any) -> bool:
    """Whether a policy built the optimizer that SB3's does, and not one that its author chose."""
    optimizer, parameters = policy.optimizer, list(policy.q_net.parameters())
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1:
        return False
    plain = torch.optim.Adam(parameters, lr=optimizer.defaults["lr"]).defaults
    return optimizer.defaults == plain and list(map(id, _held(optimizer))) == list(map(id, parameters))


def follow_network(policy: Any, own: bool) -> None:
    """Give the agent's `own` optimizer the weights that are new or thawed. Warn if a user's has lost its network."""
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


def describe(policy: Any) -> dict[str, Any]:
    """The optimizer's class, and the names of each group's weights: what its `state_dict` leaves out."""
    kind, names = type(policy.optimizer), {weight: name for name, weight in policy.named_parameters()}
    groups = [[names.get(weight) for weight in group["params"]] for group in policy.optimizer.param_groups]
    return {"class": f"{kind.__module__}:{kind.__qualname__}", "groups": groups}


def rebuild(policy: Any, description: dict[str, Any], state: dict[str, Any]) -> None:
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
        fits &= optimizer.defaults.keys() - _OPTIONAL <= group.keys()
        fits &= ("noise_key" in group) == isinstance(optimizer, Sampler)
        fits &= "noise_key" not in group or group.keys() - {"initial_lr"} <= present[0].keys()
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
    shared = [name for name in given if name in own and torch.is_tensor(own[name])]
    wrong = [
        name for name in shared if not torch.nn.parameter.is_lazy(own[name]) and own[name].shape != given[name].shape
    ]
    if wrong or (exact_match and own.keys() != given.keys()):
        raise UnfitWeightsError(
            f"These weights don't fit this network, as at {(wrong or sorted(own.keys() ^ given.keys()))[0]!r}. "
            "Give the `net_arch` that they were trained with. Those of SB3's DQN need one chain, "
            "and no `dueling` or prior."
        )
    if unknown := sorted(given.keys() - own.keys()):
        warnings.warn(
            f"This network has no place for {len(unknown)} of the weights, such as {unknown[0]!r}.", stacklevel=3
        )


class UnfitWeightsError(InputError, RuntimeError):
    """It is a `RuntimeError` too, as torch's own is."""


class SamplerLink:
    """Writes the agent's settings into its sampler, and notices a user's edits to the sampler itself.

    :param names: The settings that the sampler takes.
    """

    def __init__(self, names: list[str]) -> None:
        self.names, self.read = names, operator.itemgetter(*names, *names[:1])  # always a tuple
        self.written: tuple | None = None

    def edits(self, group: dict[str, Any]) -> dict[str, Any]:
        """The settings in a param group that are no longer what was written."""
        if self.written is None or (now := self.read(group)) == self.written:
            return {}
        return {name: new for name, new, old in zip(self.names, now, self.written, strict=False) if new != old}

    def write(self, optimizer: Optimizer, values: dict[str, Any]) -> None:
        optimizer.param_groups[0].update(values)
        self.written = self.read(values)
