"""Finds an algorithm's zoo entry, its packaged hyperparameters for an env, and applies the user's overrides."""

import difflib
import functools
import importlib
import inspect
import re
import runpy
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

from sb3_lmc import zoo_configs
from sb3_lmc.common.checks import InputError, flag, integer, known_names, number, require_extra, suggest
from sb3_lmc.dqn import BaseDQN
from sb3_lmc.dqn.configuration import refuse_nested, replaced
from sb3_lmc.persistence.saving import setting_names
from sb3_lmc.zoo.algorithms import OURS, algorithm_class
from sb3_lmc.zoo.env_arguments import env_creator
from sb3_lmc.zoo.values import parameters_of, settle, settle_calls
from sb3_lmc.zoo.yaml_files import MAX_BYTES, read_words, read_yaml

RL_ZOO_FOLDER = Path(rl_zoo3.__file__).parent / "hyperparams"
# What rl-zoo takes out of an entry before the rest reaches the algorithm.
ZOO_KEYS = {
    *("n_timesteps", "n_envs", "normalize", "frame_stack", "callback", "noise_type", "noise_std"),
    *("env_kwargs", "env_wrapper", "vec_env_wrapper", "monitor_kwargs"),
}
_ZOO_PARAMETERS = {
    name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind)
    for name, kind in {"n_timesteps": int, "n_envs": int, "frame_stack": int, "normalize": bool | str | dict}.items()
}
# Arguments that the launcher or the sweep passes itself.
_RESERVED = {"env", "seed", "verbose", "tensorboard_log"}


def packaged_path(algo: str) -> Path:
    """Where the config of one of our algorithms, or of rl-zoo's, is installed."""
    folder = Path(zoo_configs.__file__).parent if algo in OURS else RL_ZOO_FOLDER
    return folder / f"{algo}.yml"


@functools.cache
def packaged_config(algo: str) -> dict[str, Any]:
    """The entries of that config, by env id. Shared between calls, so copy before changing."""
    path = packaged_path(algo)
    config = read_yaml(path) if ":" not in algo and path.is_file() else {}
    if algo == "ppo_lstm":
        # rl-zoo's own default names a policy that this algorithm does not have.
        config["default"]["policy"] = "MlpLstmPolicy"
    return config


def read_config(source: str) -> dict[str, Any]:
    """What rl-zoo's `-conf` accepts: a YAML file, or a Python file or module that defines `hyperparams`."""
    if source.lower().endswith((".yml", ".yaml")):
        return read_words(source)
    if source.endswith(".py") and Path(source).stat().st_size > MAX_BYTES:
        raise InputError(f"{source} is larger than {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except ModuleNotFoundError as error:
        raise InputError(f"Config {source!r} is not a .yml or .py file, and importing failed: {error}.") from error
    if "hyperparams" not in names:
        raise InputError(f"Config {source!r} must define a dict called `hyperparams`, with an entry for each env.")
    return names["hyperparams"]


def check_entry_names(source: str, config: Mapping[str, Any], env_id: str) -> None:
    """Point out a key that nearly names the entry for an env, and so would be passed over for another."""

    def letters(name: Any) -> str:
        return re.sub(r"[\W_]", "", str(name)).lower()

    for wanted in (env_id, *["atari"] * ExperimentManager.is_atari(env_id), "default"):
        if wanted in config:
            return
        for key in config:
            if letters(key) == letters(wanted) and key not in gym.registry:
                raise InputError(f"{source} has an entry {key!r}. Did you mean {wanted!r}?")
            like = difflib.SequenceMatcher(None, letters(key), letters(wanted)).ratio() >= 0.85
            # Registered ids are other envs, unless they differ only in their version.
            same_env = str(key).rpartition("-v")[0] == wanted.rpartition("-v")[0] != ""
            if same_env or (key not in gym.registry and (like or letters(wanted.rpartition("/")[2]) == letters(key))):
                warnings.warn(f"{source} has no entry {wanted!r}, and its entry {key!r} is not used.", stacklevel=2)


def check_env_id(env_id: str) -> None:
    """Refuse an id that is not registered, with the nearest ones or the extra that would register it."""
    if env_id.startswith("ALE/") or "NoFrameskip-" in env_id:
        require_extra("atari", "ale_py", "cv2")
    if env_id in gym.registry:
        return
    if env_id.startswith("dm_control/"):
        require_extra("control", "shimmy", "dm_control")
    if env_id.startswith("bsuite/"):
        require_extra("bsuite", "shimmy", "bsuite")
    advice = suggest(env_id, gym.registry)
    if not advice.startswith("Did you mean"):
        advice = "`gymnasium.pprint_registry()` lists the ids."
    raise InputError(
        f"Unknown env {env_id!r}. {advice} An env from another package needs its module in `--gym-packages`, "
        "or in a sweep's `imports`."
    )


def env_arguments(env_id: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All that an env is built with: its constructor's defaults, then its registered arguments, then `kwargs`."""
    spec = gym.spec(env_id)
    defaults = {name: p.default for name, p in parameters_of(env_creator(env_id)).items() if p.default is not p.empty}
    return {**defaults, "max_episode_steps": spec.max_episode_steps, **spec.kwargs, **kwargs, "render_mode": None}


def _equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def entry_name(config: Mapping[str, Any], env_id: str, kwargs: Mapping[str, Any], siblings: bool = True) -> str | None:
    """The name of the entry for an env: its own id, or else `atari` or `default`.

    :param siblings: Prefer an entry under another id that builds the same env with the same arguments.
    """
    names = [env_id]
    if ExperimentManager.is_atari(env_id):
        names.append("atari")
    elif siblings and (kwargs or env_id not in config):
        entry_point = gym.spec(env_id).entry_point
        akin = [name for name in config if name in gym.registry and gym.spec(name).entry_point == entry_point]
        same = [name for name in akin if _equal(env_arguments(name, {}), env_arguments(env_id, kwargs))]
        names = [env_id] if env_id in same else same + names
    return next((name for name in [*names, "default"] if name in config), None)


def check_setting_names(algo: str, names: Collection[str]) -> None:
    """Refuse a name that neither the algorithm nor rl-zoo takes from an entry."""
    for name in _RESERVED.intersection(names):
        raise InputError(f"`{name}` is not a setting here: it comes from the command line, or from the sweep.")
    known_names(f"{algo} setting", names, (setting_names(algorithm_class(algo)) | ZOO_KEYS) - _RESERVED)


def check_policy_kwargs(algo: str, settings: Mapping[str, Any]) -> None:
    """Refuse a name that the policy does not take. rl-zoo must have evaluated `policy_kwargs` by now."""
    policy, options = settings.get("policy"), settings.get("policy_kwargs") or {}
    if not isinstance(options, Mapping):
        raise InputError(f"`policy_kwargs` must be a mapping such as dict(net_arch=[64, 64]), not {options!r}.")
    # A user's own policy class may take anything.
    if isinstance(policy, str) and (known := algorithm_class(algo).policy_aliases.get(policy)):
        given_by_the_agent = {"observation_space", "action_space", "lr_schedule", "head"}
        known_names("`policy_kwargs` name", options, setting_names(known) - given_by_the_agent)


def overlay(algo: str, entry: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` on top of a zoo entry, checked by name. A preset among them drops the entry's values for its keys."""
    if issubclass(algorithm := algorithm_class(algo), BaseDQN):
        refuse_nested(algorithm.recipe.kinds, [*entry, *overrides])
    check_setting_names(algo, [*entry, *overrides])
    preset = settle("preset", overrides.get("preset"))
    # A user's own class may have a `preset` of its own kind.
    dropped = set(algorithm.preset_keys()) if preset and hasattr(algorithm, "preset_keys") else set()
    if "net_arch" in dropped and "net_arch" in str(entry.get("policy_kwargs")):
        dropped.add("policy_kwargs")
    settings = {name: value for name, value in entry.items() if name not in dropped}
    if algo in OURS and algo.startswith("fg_"):
        # The Feel-Good weight is all that sets these names apart, so neither a preset nor a bare `-conf` loses it.
        settings["feel_good"] = entry.get("feel_good", packaged_config(algo)["default"]["feel_good"])
    if algo == "explore_dqn":
        if (asked := preset or settings.get("preset")) not in (None, "explore"):
            raise InputError(f"explore_dqn is ulmcdqn with the preset explore. For the preset {asked}, use ulmcdqn.")
        settings["preset"], overrides = "explore", {k: v for k, v in overrides.items() if k != "preset"}
    policy = {"policy": next(iter(algorithm.policy_aliases))} if algorithm.policy_aliases else {}
    if issubclass(algorithm, BaseDQN):  # An override also wins over the entry's other way to set the same thing.
        return replaced(typed(algo, policy | settings), typed(algo, overrides))
    return typed(algo, {**policy, **settings, **overrides})


def minigrid_wrapper(algo: str, env_id: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `env_wrapper` that a DQN agent needs on MiniGrid, if it has none: a VecEnv can't hold the mission's text."""
    if settings.get("env_wrapper") or not issubclass(algorithm_class(algo), BaseDQN):
        return {}
    if not ExperimentManager.is_minigrid(env_id):
        return {}
    if settings.get("policy") == "MultiInputPolicy":
        return {"env_wrapper": [{"gymnasium.wrappers.FilterObservation": {"filter_keys": ["direction", "image"]}}]}
    return {"env_wrapper": "minigrid.wrappers.ImgObsWrapper"}


def typed(algo: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with the types that the algorithm declares. SB3's own check none, and would fail in mid-run."""
    parameters = {**_ZOO_PARAMETERS, **parameters_of(algorithm_class(algo))}
    settings = dict(given)
    for name, value in given.items():
        if name in ("env_wrapper", "vec_env_wrapper", "callback"):
            settings[name] = settle_calls(value)
        elif not (name == "env_kwargs" and isinstance(value, dict)):  # those are read once the env is known
            settings[name] = settle(name, value, parameters.get(name))
    for name, parameter in parameters.items():
        if settings.get(name) is not None and parameter.annotation in (int, float, bool):
            read: Any = {int: integer, float: functools.partial(number, allow_inf=True), bool: flag}
            settings[name] = read[parameter.annotation](name, settings[name])
    for name in ("n_envs", "frame_stack"):
        if settings.get(name) is not None:
            settings[name] = integer(name, settings[name], at_least=1)
    if not isinstance(settings.get("env_kwargs", {}), dict):
        raise InputError(f"`env_kwargs` must be a mapping such as {{size: 10}}, not {settings['env_kwargs']!r}.")
    # A dotted name is the user's own class.
    if "policy" in settings and not isinstance(policy := settings["policy"], type) and "." not in str(policy):
        known_names(f"{algo} policy", [policy], algorithm_class(algo).policy_aliases)
    rate = settings.get("learning_rate")
    if isinstance(rate, str) and not rate.startswith("lin_"):
        settings["learning_rate"] = number("learning_rate", rate)
    return settings
