"""Digests of the settings that an env or a wrapper holds, without the state that changes as it runs.

The two are told apart by reading the layer's code: what a step or a reset can write is running state.
"""

import argparse
import collections
import dis
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc.episodic.stepping import is_ours
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular.known_model import fingerprint
from sb3_lmc.tabular.random_streams import GENERATORS

# Marks the digest of a value whose contents can't be inspected.
OPAQUE = "opaque"
# These don't change an env's transitions or rewards. The horizon is checked separately.
HARMLESS = {"render_mode", "horizon", "max_episode_steps", "observation"}
_PLUMBING = {"env", "venv", "spec", "_cached_spec", "metadata", "_metadata", "class_attributes", "num_envs"}
_PLUMBING |= {"_np_random", "_np_random_seed", "_seeds", "_options", "reset_infos", "_saved_kwargs"}
_PLUMBING |= {"_ezpickle_args", "_ezpickle_kwargs"}
_ENTRIES = ("step", "reset", "step_async", "step_wait")
_STORES = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popleft", "remove"}
_MUTATORS |= {"discard", "clear", "fill", "put", "write"}
# The functions of these packages read no setting of a user's env, and their many names would hide some.
_LIBRARIES = {"gymnasium", "numpy", "scipy", "stable_baselines3", "torch", *sys.stdlib_module_names}
# How far into one setting to look.
_MOST_DEPTH, _MOST_PARTS = 8, 50_000


@functools.lru_cache(4096)
def _uses(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that some code mentions, and those among them that it assigns to or changes in place."""
    named, written = {*code.co_names, *code.co_freevars}, set[str]()
    # In `self.counts[a] += 1` and `self.log.append(a)`, the write begins at the same column as what it writes to.
    chains: dict[Any, str] = {}
    for one in dis.get_instructions(code):
        place = one.positions and (one.positions.lineno, one.positions.col_offset)
        loads = one.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF", "LOAD_GLOBAL")
        if one.opname in _STORES or (loads and one.argval in _MUTATORS):
            written |= {name for name in (one.argval, chains.get(place)) if isinstance(name, str)}
        elif loads:
            chains[place] = one.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            named, written = named | _uses(inner)[0], written | _uses(inner)[1]
    return frozenset(named), frozenset(written)


def _helpers(function: types.FunctionType, names: Collection[str]) -> list[types.FunctionType]:
    """The module-level functions that `function` may call by these `names`, apart from those of `_LIBRARIES`."""
    found = [function.__globals__.get(name) for name in names]
    found += [vars(one).get(name) for one in found if isinstance(one, types.ModuleType) for name in names]
    functions = (one for one in found if isinstance(one, types.FunctionType))
    return [one for one in functions if str(one.__module__).partition(".")[0] not in _LIBRARIES]


def _reach(kind: type, entries: Iterable[str]) -> tuple[set[str], set[str]]:
    """`_uses` for some methods of a class, and for all the other methods and helper functions that they lead to."""

    def methods(names: Iterable[str]) -> list[types.FunctionType]:
        members = (vars(base)[name] for name in names for base in kind.__mro__ if name in vars(base))
        functions = (getattr(member, "fget", None) or getattr(member, "func", member) for member in members)
        both = (one for function in functions for one in (function, getattr(function, "__wrapped__", None)))
        return [one for one in both if isinstance(one, types.FunctionType)]

    named, written = set(entries), set[str]()
    waiting = methods(named)
    for function in waiting:
        mentioned, changed = _uses(function.__code__)
        waiting += [one for one in (*methods(mentioned - named), *_helpers(function, mentioned)) if one not in waiting]
        named, written = named | mentioned, written | changed
    return named, written


def _function(value: types.FunctionType) -> list[Any]:
    named, written = _uses(value.__code__)
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells if name not in written and cell != types.CellType()}
    held |= {name: one for name in named - written if isinstance(one := value.__globals__.get(name), int | float | str)}
    return [value.__code__, value.__defaults__, value.__kwdefaults__, held]


def _holds_settings(value: Any) -> bool:
    """The standard library's objects, such as loggers and files, hold the state of the process instead."""
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return hasattr(value, "__dict__") and (
        not standard or isinstance(value, types.SimpleNamespace | argparse.Namespace)
    )


def _plain(value: Any, tally: collections.Counter[str], within: tuple[int, ...] = ()) -> Any:
    """A setting as data that are the same in every process. `tally` counts its parts, and those that are opaque."""
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    if isinstance(value, FiniteMDP):
        return fingerprint(value)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.size > 1000 and not value.dtype.hasobject:
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        return _plain(value.tolist(), tally, within)
    if isinstance(value, gym.Space | enum.Enum | range | slice | complex | os.PathLike):
        return str(value)
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return value.__name__
    if isinstance(value, (gym.Env, VecEnv, *GENERATORS)) or id(value) in within:
        return type(value).__name__

    def inner(part: Any) -> Any:
        return _plain(part, tally, (*within, id(value)))

    tally["parts"] += 1
    if len(within) < _MOST_DEPTH and tally["parts"] < _MOST_PARTS:
        if isinstance(value, dict):
            return sorted((str(key), repr(inner(part))) for key, part in value.items())
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(part)) for part in value)
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return inner([value.__func__, value.__self__])
        if isinstance(value, types.FunctionType):
            return list(map(inner, _function(value)))
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, inner(value.co_consts)]
        if _holds_settings(value):
            written = _reach(type(value), [name for name in dir(type(value)) if not name.endswith("init__")])[1]
            return [type(value).__name__, inner({k: v for k, v in vars(value).items() if k not in written})]
    tally[OPAQUE] += 1
    return type(value).__name__


def digest(value: Any) -> str:
    """A short text that tells values apart. It ends in `OPAQUE` if two different ones may share it."""
    tally = collections.Counter[str]()
    return hashlib.sha256(repr(_plain(value, tally)).encode()).hexdigest()[:16] + OPAQUE * bool(tally[OPAQUE])


def attributes(layer: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Digests of a layer's lasting attributes: those that its steps and resets are seen to read, and the others."""
    if type(layer).__module__.startswith("gymnasium.wrappers") and "_saved_kwargs" in vars(layer):
        # These record their arguments, and fill buffers in ways that their code doesn't show.
        current = {name: vars(layer).get(name, value) for name, value in layer._saved_kwargs.items()}
        return {name: digest(value) for name, value in current.items() if name != "env"}, {}
    named, written = _reach(type(layer), _ENTRIES)
    # In someone else's env, an attribute named `horizon` may mean anything.
    harmless = HARMLESS if is_ours(layer) else HARMLESS - {"horizon"}
    lasting = {name: digest(value) for name, value in vars(layer).items() if name not in written | harmless | _PLUMBING}
    return {k: v for k, v in lasting.items() if k in named}, {k: v for k, v in lasting.items() if k not in named}
