"""Notices what a user has done to an agent's objects: overridden methods, and modules that are replaced or hooked."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARIES = ("sb3_lmc.", "stable_baselines3.", "torch.")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_requires_grad = operator.attrgetter("requires_grad")
_tensor_hooks = operator.attrgetter("_backward_hooks"), operator.attrgetter("_post_accumulate_grad_hooks")


def overridden(owner: Any, *names: str) -> str | None:
    """The first of these methods that is a user's: a subclass's, or one that was set on the object."""
    for name in names:
        if (method := getattr(owner, name, None)) is not None:
            module = getattr(getattr(method, "__func__", None), "__globals__", {}).get("__name__", "")
            if not module.startswith(_LIBRARIES):
                return name
    return None


def module_hooks(modules: Iterable[nn.Module]) -> list[dict]:
    """Where torch keeps the hooks that run with these modules."""
    everywhere = [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]
    return everywhere + [getattr(module, name) for module in modules for name in _MODULE_HOOKS]


def optimizer_hooks(optimizer: torch.optim.Optimizer) -> list[dict]:
    """Where torch keeps the hooks that run with this optimizer's step."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return [_global_optimizer_pre_hooks, _global_optimizer_post_hooks, *own]


def gradient_state(tensors: list[Tensor]) -> tuple[list[bool], bool]:
    """Which of the tensors are trainable, and whether any has a hook on its gradient."""
    return list(map(_requires_grad, tensors)), any(map(_tensor_hooks[0], tensors)) or any(
        map(_tensor_hooks[1], tensors)
    )


class Watch:
    """Tells in a microsecond or two whether some containers and tensors are still as they were.

    :param counted: Dicts or lists that must keep their length.
    :param held: Dicts or lists that must keep the very same contents.
    :param tensors: These must keep their memory. An edit in place is no change.
    """

    def __init__(self, counted: list[Any], held: list[Any], tensors: list[Tensor]) -> None:
        self.empty = [one for one in (*counted, *held) if not one]
        self.counted = [one for one in (*counted, *held) if one]
        self.lengths = list(map(len, self.counted))
        self.views = [one.values() if isinstance(one, dict) else one for one in held if one]
        self.contents = list(itertools.chain.from_iterable(self.views))
        self.tensors, self.addresses = tensors, list(map(Tensor.data_ptr, tensors))

    @classmethod
    def of_modules(cls, modules: list[nn.Module]) -> "Watch":
        """It sees a layer, parameter, hook or method that is set on one of these modules."""
        members = [part for module in modules for part in (module._modules, module._parameters, module._buffers)]
        tensors = [t for module in modules for t in (*module.parameters(False), *module.buffers(False))]
        tensors = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        return cls([*map(vars, modules), *module_hooks(modules)], members, tensors)

    def changed(self) -> bool:
        return (
            any(self.empty)
            or list(map(len, self.counted)) != self.lengths
            or any(map(operator.is_not, itertools.chain.from_iterable(self.views), self.contents))
            or list(map(Tensor.data_ptr, self.tensors)) != self.addresses
        )
