"""Expands a sweep into runs, and checks that each env and agent can be built before any run starts."""

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Iterator

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import is_masking_supported

from sb3_lmc.common.checks import InputError
from sb3_lmc.experiments import keys
from sb3_lmc.experiments.solving import SolvedRule
from sb3_lmc.experiments.spec import AgentEntry, EnvEntry, SweepFile, canonical
from sb3_lmc.experiments.store import Record
from sb3_lmc.experiments.training import build, located, make_env, paths_in
from sb3_lmc.experiments.watching import watched
from sb3_lmc.zoo import configs
from sb3_lmc.zoo.algorithms import algorithm_class, zoo_name
from sb3_lmc.zoo.env_arguments import read_env_kwargs
from sb3_lmc.zoo.user_code import import_modules
from sb3_lmc.zoo.values import parameters_of, plain, settle_all, settle_calls


@contextlib.contextmanager
def _blame(key: str) -> Iterator[None]:
    """Report a failure as a mistake at one key of the sweep file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    except Exception as error:
        raise InputError(f"{key}: {type(error).__name__}: {error}") from error


def plan(sweep: SweepFile, folders: list[str]) -> tuple[Record, dict[str, Record]]:
    """The manifest, and every run's task by its key. Runs go seed by seed, so a partial sweep is balanced.

    :param folders: Where the user's own modules and files may lie.
    """
    with watched():
        imports = import_modules(sweep.imports, folders)
    envs, imports_of = [], []
    for index, env in enumerate(sweep.envs):
        with _blame(f"envs[{index}]"):
            imports_of.append(list(imports))
            with watched():
                env.id = _registered_id(env.id, folders, imports_of[-1])
                read_env_kwargs(env.id, dict.fromkeys(env.seed_kwargs))
                env.kwargs, env.wrappers = read_env_kwargs(env.id, env.kwargs), settle_calls(env.wrappers)
            with watched(paths_in({"env": _env_settings(env)}, folders)):
                envs.append(_checked_env(env, sweep, folders))
    labels = [env["label"] for env in envs]
    for label, count in Counter(labels).items():
        if count > 1:
            raise InputError(f"envs: two entries are both called {label!r}. Remove one, or give each a `name`.")

    cells: list[Record] = []
    templates = []
    for (index, env), (name, agent) in itertools.product(enumerate(sweep.envs), sweep.agents.items()):
        named = paths_in({"env": _env_settings(env), "params": [env.params, agent.params, agent.grid]}, folders)
        with _blame(f"agents.{name} on {labels[index]}"):
            with watched(named) as reads:
                import_modules(imports_of[index])
                agent.algo = zoo_name(agent.algo)
                grid = list(_settings(sweep, env, agent, folders))
            made_from = keys.made_from({**grid[0][1], "grid": agent.grid}, reads)
        # A worker may lack an env that was registered in a script or a notebook.
        shared = {"spec": cloudpickle.dumps(gym.spec(env.id)), "imports": imports_of[index], "folders": folders}
        shared |= {"modules": sorted(reads.modules), "uploads": reads.modules_used()}
        for setting, template in grid:
            cells.append({"env": index, "agent": name, "algo": agent.algo, "setting": setting, "runs": []})
            templates.append(({**template, "imports": sorted(imports), "made_from": made_from}, shared))

    tasks = {}
    for seed, (cell, (template, shared)) in itertools.product(sweep.seeds, list(zip(cells, templates, strict=True))):
        settings = {**template, "seed": seed}
        cell["runs"].append(key := keys.key_of(settings))
        tasks[key] = {"settings": settings, "checkpoint_freq": sweep.checkpoint_freq, **shared}
    return {"envs": envs, "seeds": sweep.seeds, "cells": cells}, tasks


def _registered_id(given: str, folders: list[str], imports: list[str]) -> str:
    """The id for ID, MODULE:ID or MODULE:CLASS. A class gets registered, and a module is added to `imports`."""
    source, _, name = given.rpartition(":")
    if source and given not in gym.registry:
        imports += import_modules([source], folders)
        if name not in gym.registry and callable(getattr(sys.modules[imports[-1]], name, None)):
            name = f"{imports[-1]}:{name}"
            gym.registry[name.replace(":", ".")] = EnvSpec(name.replace(":", "."), entry_point=name)
        given = name.replace(":", ".")
    configs.check_env_id(given)
    return given


def _env_settings(env: EnvEntry) -> Record:
    return {
        **env.model_dump(include={"id", "kwargs", "seed_kwargs", "wrappers"}),
        "registered": keys.registration(env.id),
    }


def _check_success_flag(env: gym.Env, max_steps: int) -> None:
    """Play one random episode, and give its end to the rule that would read every training episode's."""
    env.reset(seed=0)
    env.action_space.seed(0)
    masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
    for _ in range(max_steps):
        action = env.action_space.sample(np.asarray(masks(), np.int8)) if masks else env.action_space.sample()
        *_, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            SolvedRule(None, 1, None).add(0, info.get("is_success"))
            return


def _checked_env(env: EnvEntry, sweep: SweepFile, folders: list[str]) -> Record:
    """What the report needs to know of an env."""
    with make_env(located(_env_settings(env), folders), sweep.seeds[0]) as made:
        if env.stop_when_solved and env.solved_return is None:
            _check_success_flag(made, sweep.max_eval_steps)
    spec = gym.spec(env.id)
    wrappers = [(name if isinstance(name, str) else next(iter(name))).rpartition(".")[2] for name in env.wrappers]
    words = [env.id, *(f"{name}={value}" for name, value in env.kwargs.items()), *wrappers]
    numbers = {name: value for name, value in spec.kwargs.items() if type(value) in (int, float)}
    return {
        **env.model_dump(),
        "params": plain(env.params),
        "label": env.name or " ".join(words),
        "reward_threshold": None if env.wrappers or spec.reward_threshold is None else float(spec.reward_threshold),
        # Ids with one constructor, such as NChain25-v0 and NChain50-v0, are plotted against their arguments.
        "family": spec.entry_point if isinstance(spec.entry_point, str) and numbers else env.id,
        "arguments": {**numbers, **env.kwargs},
    }


def _settings(
    sweep: SweepFile, env: EnvEntry, agent: AgentEntry, folders: list[str]
) -> Iterator[tuple[Record, Record]]:
    """Each point of an agent's grid, with all that decides a run's result but the seed."""
    algorithm = algorithm_class(agent.algo)
    given = {**env.params, **agent.params}
    for name in {"n_timesteps", "env_kwargs"}.intersection([*given, *agent.grid]):
        raise InputError(f"`{name}` belongs to the env. Use `timesteps` or `kwargs` in its entry.")
    config = configs.packaged_config(agent.algo)
    entry = config.get(configs.entry_name(config, env.id, env.kwargs) or "", {})
    env_settings = _env_settings(env)
    env_settings["kwargs"] = {**entry.get("env_kwargs", {}), **env.kwargs}
    rule = env.model_dump(include={"solved_return", "solved_share", "solved_window", "solved_from"})
    common = {
        "env": env_settings,
        **agent.model_dump(include={"algo", "train"}),
        **env.model_dump(include={"timesteps", "episodes"}),
        **sweep.model_dump(include={"eval_freq", "n_eval_episodes", "max_eval_steps"}),
        **env.model_dump(include={"n_eval_episodes"}, exclude_none=True),
        "stop_when": rule if env.stop_when_solved else None,
    }
    seen: set[tuple[str, str]] = set()
    parameters = parameters_of(algorithm)
    for values in itertools.product(*agent.grid.values()):
        setting = settle_all(dict(zip(agent.grid, values, strict=True)), parameters)
        params = configs.overlay(agent.algo, entry, {**given, **dict(zip(agent.grid, values, strict=True))})
        params |= {} if env.wrappers else configs.minigrid_wrapper(agent.algo, env.id, params)
        template = {**common, "params": {k: v for k, v in params.items() if k not in ("n_timesteps", "env_kwargs")}}
        first_run = {**template, "env": located(env_settings, folders), "seed": sweep.seeds[0]}
        # Building once per grid value finds a bad value, at a cost that grows with the file and not with the grid.
        choices = {(name, canonical(value)) for name, value in setting.items()}
        if choices - seen or not seen:
            seen |= choices
            model, evaluation_env, _ = build(first_run)
            with contextlib.closing(model.env), contextlib.closing(evaluation_env):
                # MaskablePPO itself notices only when it starts to train.
                if isinstance(model, MaskablePPO) and not is_masking_supported(evaluation_env):
                    raise InputError("The env has no `action_masks()`. Add a wrapper that has, or use `ppo`.")
        yield setting, template
