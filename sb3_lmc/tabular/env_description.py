"""Which environment an agent's counts came from, so that its certificate isn't taken to be about another."""

import inspect
import sys
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_lmc.episodic.stepping import in_each_env
from sb3_lmc.persistence.env_state import layers_of
from sb3_lmc.tabular import wrappers
from sb3_lmc.tabular.env_attributes import HARMLESS, OPAQUE, attributes, digest


class Difference(NamedTuple):
    """A difference between two envs. It is `certain` if it affects their steps, and otherwise it only might."""

    certain: bool
    reason: str


def _name_one(env: gym.Env) -> str:
    inner = env.unwrapped
    names = wrappers.changer_names(env)
    return " in ".join([inner.spec.id if inner.spec else type(inner).__name__, *names[::-1]])


def env_name(env: VecEnv) -> str:
    """Each kind of env in a VecEnv, with any wrappers that may change it."""
    kinds = " and ".join(dict.fromkeys(in_each_env(env, _name_one)))
    return " in ".join(filter(None, [kinds, *wrappers.vector_changers(env)[::-1]]))


def _settings(layers: list[Any], prefix: str = "") -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {"read": {}, "unread": {}}
    for place, layer in enumerate(layers):
        for kind, digests in zip(found.values(), attributes(layer), strict=True):
            kind |= {f"{prefix}{place} {type(layer).__name__}.{name}": one for name, one in digests.items()}
    return found


def _describe_one(env: gym.Env, has_model: bool) -> dict[str, Any]:
    inner, changers = env.unwrapped, wrappers.changers(env)
    # Our own envs behave exactly as their models say, so comparing the models is enough.
    modelled = has_model and type(inner).__module__.startswith("sb3_lmc.")
    layers = [*changers, inner]
    found: dict[str, Any] = {
        "modelled": modelled,
        "class or wrappers": [type(layer).__name__ for layer in layers],
        "replaced methods": [wrappers.patched_methods(layer) for layer in layers],
        "arguments": None,
        **_settings([] if modelled else layers),
    }
    for place, layer in enumerate(changers):
        recorded = vars(layer).get("_saved_kwargs") or {}
        found["unread"] |= {f"{place} {type(layer).__name__}'s argument {k}": digest(v) for k, v in recorded.items()}
    if inner.spec is not None:
        parameters = inspect.signature(type(inner).__init__).parameters.values()
        given = {one.name: one.default for one in parameters if one.default is not one.empty} | inner.spec.kwargs
        found["arguments"] = digest({name: value for name, value in given.items() if name not in HARMLESS})
    return found


def describe(env: VecEnv, has_model: bool = False) -> dict[str, Any]:
    """Plain data that tell envs apart, as far as they can be without stepping them.

    :param has_model: Its model is trusted.
    """
    names = wrappers.vector_changers(env)
    outer = [layer for layer in layers_of(env) if isinstance(layer, VecEnvWrapper) and type(layer).__name__ in names]
    shared, envs = _settings(outer, "vector"), list[dict[str, Any]]()
    for one in in_each_env(env, _describe_one, has_model):
        one["class or wrappers"] = names + one["class or wrappers"]
        one |= {kind: one[kind] | digests for kind, digests in shared.items()}
        envs += [one] * (one not in envs)
    return {"name": env_name(env), "python": sys.implementation.cache_tag, "vector": names, "envs": envs}


def forget_what_moved(origin: dict[str, Any], now: dict[str, Any]) -> None:
    """Remove from `origin` the attributes that changed while its env ran. They are running state, and not settings."""
    for one in origin["envs"]:
        for kind in ("read", "unread"):
            one[kind] = {k: v for k, v in one[kind].items() if any(v == later[kind].get(k) for later in now["envs"])}


def _between(first: dict[str, Any], second: dict[str, Any], same_model: bool, same_python: bool) -> Difference | None:
    if same_model and first["modelled"] and second["modelled"]:
        return None
    found = [
        Difference(not same_model, f"they differ in {key}")
        for key in ("class or wrappers", "replaced methods", "arguments")
        if None not in (first[key], second[key]) and first[key] != second[key]
    ]
    if not same_python:
        # A function's bytecode differs from one Python to the next.
        found = [one for one in found if not one.reason.endswith("arguments")]
        return max([*found, Difference(False, "settings can't be compared across versions of Python")])
    # A description from an earlier release may list as unread an attribute that is now seen to be read.
    old, new = (one["read"] | one["unread"] for one in (first, second))
    for key in sorted(old.keys() & new.keys()):
        is_read = key in first["read"] or key in second["read"]
        if old[key] != new[key]:
            found.append(Difference(is_read, f"they differ in {key.partition(' ')[2]}"))
        elif is_read and old[key].endswith(OPAQUE):
            found.append(Difference(False, f"{key.partition(' ')[2]} can't be compared"))
    return max(found, key=lambda one: one.certain, default=None)


def _gravity(found: Difference | None) -> int:
    return -1 if found is None else found.certain


def difference(origin: dict[str, Any], current: dict[str, Any], same_model: bool) -> Difference | None:
    """The strongest reason why counts from `origin` may say nothing of the `current` env, if there is one.

    :param same_model: Both have trusted models, which are equal.
    """
    if origin["vector"] != current["vector"]:
        return Difference(True, "they differ in class or wrappers")
    if not (origin["envs"] and current["envs"]):
        return Difference(False, "this kind of VecEnv doesn't show its envs")
    same_python = origin["python"] == current["python"]
    pairs = [[_between(old, new, same_model, same_python) for new in current["envs"]] for old in origin["envs"]]
    # Each env on either side must match some env on the other.
    return max((min(line, key=_gravity) for line in (*pairs, *zip(*pairs, strict=True))), key=_gravity)


def mixture(origin: dict[str, Any], same_model: bool) -> str | None:
    """How the envs of one VecEnv differ, if they are known to."""
    found = (_between(origin["envs"][0], other, same_model, True) for other in origin["envs"][1:])
    return next((one.reason for one in found if one and one.certain), None)


def mismatch(origin: str, current: str, reason: str) -> str:
    """The message for an env that may not be the one that gave the counts."""
    return (
        f"The counts come from {origin}, and this env, {current}, may have another model: {reason}. Use the first "
        "env or start a new agent. If the two do behave alike, say so with `set_env(env, same_env=True)`."
    )
