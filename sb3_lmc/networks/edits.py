"""The one detector of a user's edits to a network, an optimizer, a replay buffer or an agent.

A shortcut, such as the compiled learner, is right only for objects that are as we built them. `overridden` and
`first_edit` say whether they are. A `Watch` says quickly whether the answer may have changed since it was asked.
"""

import itertools
import operator
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_LIBRARIES = ("sb3_lmc.", "stable_baselines3.", "torch.", "gymnasium.")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_METHODS = ("forward", "features", "extract_features", "_compiled_call_impl")
_gradient_options = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def overridden(owner: object, *names: str) -> str | None:
    """The first of these methods that a user has replaced: in a subclass, on a library's class, or on the object."""
    kind, own = (owner, {}) if isinstance(owner, type) else (type(owner), vars(owner))
    for name in names:
        if own.get(name) is not None:
            return name
        # A decorator keeps the `__module__` of the function that it wraps, but has globals of its own.
        if (method := getattr(kind, name, None)) is not None and not (
            getattr(method, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)
            and method.__module__.startswith(_LIBRARIES)
        ):
            return name
    return None


def _hooks(thing: nn.Module | Optimizer) -> list[dict]:
    """Where torch keeps the hooks that run with a module, or with an optimizer's step."""
    if isinstance(thing, Optimizer):
        return [vars(thing).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return [vars(thing)[name] for name in _MODULE_HOOKS]


def _global_hooks() -> list[dict]:
    of_modules = [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]
    return [*of_modules, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def first_edit(things: Iterable[nn.Module | Optimizer | Tensor]) -> str | None:
    """In words, the first hook, replaced method or frozen weight on these objects, or None if they have none."""
    if any(_global_hooks()):
        return "torch has a global hook"
    for thing in things:
        if isinstance(thing, Tensor):
            trains, *hooks = _gradient_options(thing)
            if not trains or any(hooks):
                return "a gradient has a hook" if trains else "some weights are frozen"
        elif any(_hooks(thing)):
            return f"a {type(thing).__name__} has a hook"
        elif name := overridden(thing, *(("step", "zero_grad") if isinstance(thing, Optimizer) else _MODULE_METHODS)):
            return f"a {type(thing).__name__} has `{name}` replaced"
    return None


class Watch:
    """Tells in microseconds whether any of some objects has been edited. New values inside a tensor are no edit.

    :param things: Modules are watched with their layers, tensors and hooks, optimizers with their groups, state and
        hooks, and parameters for being frozen or hooked. A dict must keep its contents, and any other object its
        number of attributes.
    :param entries: Pairs of a dict, such as an object's `vars`, and the keys whose values must stay.
    """

    def __init__(self, *things: object, entries: Iterable[tuple[Mapping[str, Any], Iterable[str]]] = ()) -> None:
        self.counted: list[Any] = []
        self.views: list[Any] = []
        self.tensors: list[Tensor] = []
        self.parameters: list[Tensor] = []
        for thing in things:
            self._add(thing)
        self.readers = []
        for mapping, keys in entries:
            self.counted.append(mapping)  # Its length is compared first, so that a deleted key is not read.
            if present := [key for key in keys if key in mapping]:
                self.readers.append((mapping, read := operator.itemgetter(*present, present[0]), read(mapping)))
        self.empty = [one for one in self.counted if not one]
        self.counted = [one for one in self.counted if one]
        self.lengths, self.contents = list(map(len, self.counted)), list(itertools.chain(*self.views))
        self.addresses, self.options = list(map(Tensor.data_ptr, self.tensors)), self._options()

    def _hold(self, *containers: Any) -> None:
        self.counted += containers
        self.views += [one.values() if isinstance(one, dict) else one for one in containers if one]

    def _add(self, thing: object) -> None:
        if isinstance(thing, nn.Module):
            for module in thing.modules():
                self.counted += [vars(module), *_hooks(module)]
                self._hold(module._modules, module._parameters, module._buffers)
            self.counted += _global_hooks()
            self.tensors += [t for t in (*thing.parameters(), *thing.buffers()) if not nn.parameter.is_lazy(t)]
        elif isinstance(thing, Optimizer):
            self.counted += [vars(thing), *_hooks(thing)]
            self._hold(thing.param_groups, *(group["params"] for group in thing.param_groups))
        elif isinstance(thing, nn.Parameter):
            self.parameters.append(thing)
        elif isinstance(thing, Tensor):
            self.tensors.append(thing)
        elif isinstance(thing, dict):
            self._hold(thing)
        elif thing is not None:
            self.counted.append(vars(thing))

    def _options(self) -> list[tuple[bool, bool]]:
        return [(trains, bool(hooks or late)) for trains, hooks, late in map(_gradient_options, self.parameters)]

    def changed(self) -> bool:
        if any(self.empty) or list(map(len, self.counted)) != self.lengths:
            return True
        for mapping, read, values in self.readers:
            if any(map(operator.is_not, read(mapping), values)):
                return True
        if self.views and any(map(operator.is_not, itertools.chain(*self.views), self.contents)):
            return True
        if self.tensors and list(map(Tensor.data_ptr, self.tensors)) != self.addresses:
            return True
        return bool(self.parameters) and self._options() != self.options


def checksums(network: nn.Module, entries: int | None = None) -> dict[str, int]:
    """A number for each parameter, which changes when its values do.

    :param entries: Read only about this many of each, evenly spaced. Reading all takes as long as an update.
    """
    found = {}
    for name, weight in network.named_parameters():
        values = weight.detach().flatten()[:: weight.numel() // entries | 1 if entries else 1]
        found[name] = zlib.crc32(
            (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True).tobytes()
        )
    return found
