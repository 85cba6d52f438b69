"""The key of a run: a hash of all that decides its result."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from sb3_lmc.dqn.configuration import fields_of
from sb3_lmc.experiments.ingredients import Ingredients
from sb3_lmc.experiments.spec import canonical
from sb3_lmc.experiments.store import SWEEP_FORMAT, Record
from sb3_lmc.zoo.algorithms import algorithm_class

# These packages change an id's version when they change its env, and may move a class without doing so.
_VERSIONED_IDS = ("sb3_lmc.", "gymnasium.", "ale_py.", "shimmy.")


def key_of(settings: Record) -> str:
    return hashlib.sha256(canonical([SWEEP_FORMAT, settings]).encode()).hexdigest()[:20]


def _creator_name(env_id: str) -> Any:
    creator: Any = gym.spec(env_id).entry_point
    return f"{creator.__module__}:{creator.__qualname__}" if hasattr(creator, "__qualname__") else creator


def registration(env_id: str) -> Record:
    """If an id is registered anew with other arguments, wrappers or constructor, it is another env."""
    spec, creator = gym.spec(env_id), _creator_name(env_id)
    arguments = dict(spec.kwargs)
    if isinstance(creator, str) and not creator.startswith(_VERSIONED_IDS):
        arguments["entry_point"] = [creator, *([item.entry_point, item.kwargs] for item in spec.additional_wrappers)]
    registered = json.loads(json.dumps(arguments, default=lambda value: type(value).__name__, skipkeys=True))
    return {**registered, "max_episode_steps": spec.max_episode_steps}


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def made_from(settings: Record, folders: list[str], known: dict[str, str]) -> dict[str, str]:
    """Digests of the files, code and objects that a run's settings and its env's registration name."""
    env, found = settings["env"], Ingredients(known)
    spec, creator = gym.spec(env["id"]), _creator_name(env["id"])
    found.add_named(list(env["kwargs"].values()), folders)
    found.add_named([settings["algo"], list(settings["params"].values()), env["wrappers"]], [])
    # A module in `imports` may have added the algorithm to rl-zoo's.
    found.add_class(settings["algo"], algorithm_class(settings["algo"]))
    found.add_named(list(env["registered"].values()), [])
    if not isinstance(spec.entry_point, str) and not str(creator).startswith(_VERSIONED_IDS):
        found.add_value("entry_point", spec.entry_point)
    if wrappers := [[item.entry_point, item.kwargs] for item in spec.additional_wrappers]:
        found.add_named(wrappers, [])
        found.add_value("additional_wrappers", wrappers)
    for name, value in spec.kwargs.items():
        if name not in env["kwargs"] and not _is_plain(value):
            found.add_value(name, value)
    return found.digests


def preset_values(model: Any, given: Record) -> Record:
    """What a DQN agent's preset sets on its env. Defaults are left out, so that a new setting changes no key."""
    defaults = {name: field.default for name, field in fields_of(*model.recipe.kinds).items()}
    values = model.resolved_settings() | {name: getattr(model, name, None) for name in model.preset_keys()}
    values = {name: values[name] for name in sorted(values) if given.get(name) is None}
    values = {name: value for name, value in values.items() if value is not None and value != defaults.get(name)}
    others = Ingredients()
    for name in [name for name, value in values.items() if not _is_plain(value)]:
        others.add_value(name, values.pop(name))
    return values | others.digests


def first_release_keys(settings: Record) -> Iterator[str]:
    """The keys that release 0.1.1, which left a preset's values out, gave to the same run.

    Its presets keep their values, but its "default" is called "classic" in a class that has one.
    """
    if "preset_values" not in settings or "made_from" in settings:
        return
    params = dict(settings["params"])
    preset = params.pop("preset", "default")
    was_default = "classic" if "classic" in algorithm_class(settings["algo"]).presets else "default"
    spellings = [{}, {"preset": "default"}] if preset == was_default else [{"preset": preset}] * (preset != "default")
    earlier = {name: value for name, value in settings.items() if name != "preset_values"}
    for spelling in spellings:
        yield key_of({**earlier, "params": params | spelling})
