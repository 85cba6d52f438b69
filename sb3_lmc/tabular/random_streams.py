"""Independence of the envs' random streams. Random numbers that were used twice would count as new evidence."""

import collections
import copy
import functools
import math
import os
import pickle
import random
import sys
import types
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import has_attr
from sb3_lmc.episodic.stepping import Stepper, held_at, in_each_env
from sb3_lmc.persistence.env_state import layers_of

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LEAVES = (int, float, str, bytes, np.generic, np.ndarray, type, types.ModuleType, types.NoneType)
# The objects to look through in one env, nearest first, and the items to look at in one container.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 200
# The probe's episodes, their greatest length, and the chance that it refuses independent envs.
_ROUNDS, _STEPS, _FALSE_ALARM = 64, 16, 1e-9


def _names_in(code: types.CodeType) -> list[str]:
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return [*code.co_names, *(name for one in inner for name in _names_in(one))]


def _parts(value: Any, with_globals: bool) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item, _ in zip(items, range(_MOST_ITEMS), strict=False)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        named = _names_in(value.__code__) if with_globals else []
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, named)]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None) if with_globals else None]
    return list(getattr(value, "__dict__", {}).values())


def reachable(roots: list[Any], with_globals: bool = False) -> list[Any]:
    """The objects that these ones hold, directly or not, nearest first.

    :param with_globals: A function also holds the global variables that it names.
    """
    found, seen = list(roots), set(map(id, roots))
    for value in found:
        if not isinstance(value, GENERATORS) and len(found) < _MOST_OBJECTS:
            for part in _parts(value, with_globals):
                if not isinstance(part, _LEAVES) and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
    return found


def _reseed_one(env: gym.Env, index: int, seed: int, parent: int) -> None:
    rng, roots = np.random.default_rng([seed, index]), layers_of(env)
    if os.getpid() != parent:
        # Envs in one process share these generators, and so get different numbers. Workers have identical copies.
        homes = [home for layer in roots for home in (type(layer), sys.modules.get(type(layer).__module__)) if home]
        roots += [value for home in homes for value in vars(home).values() if isinstance(value, GENERATORS)]
        roots.append(torch.default_generator)
        random.seed(int(rng.integers(2**63)))
        np.random.seed(rng.integers(2**32, size=2))
    for generator in (one for one in reachable(roots) if isinstance(one, GENERATORS)):
        fresh = int(rng.integers(2**63))
        if isinstance(generator, torch.Generator):
            generator.manual_seed(fresh)
        elif isinstance(generator, random.Random):
            generator.seed(fresh)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(fresh).state
        else:
            generator.set_state(np.random.RandomState(type(generator._bit_generator)(fresh)).get_state(legacy=False))


def reseed(env: VecEnv, seed: int) -> None:
    """Give each env a stream of its own in the generators that `reset(seed=...)` doesn't reach.

    Those are the ones that it holds, and the global ones of a worker process.
    """
    for index in range(env.num_envs):
        in_each_env(env, _reseed_one, index, seed, os.getpid(), indices=[index])


def refuse_shared_streams(env: VecEnv) -> None:
    """Play the same actions again and again, and refuse envs that change from round to round, yet always agree."""
    masked = has_attr(env, "action_masks")
    if env.num_envs == 1 or (masked and not isinstance(env.action_space, gym.spaces.Discrete)):
        return
    stepper, space, rounds = Stepper(env), copy.deepcopy(env.action_space), collections.Counter[tuple[bytes, ...]]()
    with held_at(env, "allow_early_resets", True):
        for _ in range(_ROUNDS):
            if has_attr(env, "was_real_done"):
                env.env_method("set_wrapper_attr", "was_real_done", True)
            space.seed(0)
            stepper.show(env.reset())
            shown, story, over = stepper.observations, list[bytes](), False
            while True:
                if len(alike := set(map(pickle.dumps, shown))) > 1:
                    return
                story += alike
                if over or len(story) > _STEPS:
                    break
                mask = np.array(env.env_method("action_masks", indices=0)[0], np.int8) if masked else None
                shown = [transition[:4] for transition in stepper.step([space.sample(mask)] * env.num_envs)]
                over = any(shown[0][2:])
            rounds[tuple(story)] += 1
    # An independent env would be as likely to play these rounds in any other order. That gives the p-value.
    log_orders = math.lgamma(_ROUNDS + 1) - sum(math.lgamma(count + 1) for count in rounds.values())
    if (env.num_envs - 1) * log_orders > -math.log(_FALSE_ALARM):
        raise InputError(
            f"The {env.num_envs} envs all replay the same random numbers, so their episodes aren't independent. "
            "Draw from `self.np_random` after `super().reset(seed=seed)`, or use one env."
        )
