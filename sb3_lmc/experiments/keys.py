"""The key of a run: a hash of its settings, and of the objects in this process that they stand for."""

import hashlib
import json
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from sb3_lmc.experiments.fingerprints import Fingerprints
from sb3_lmc.experiments.modules import file_of, is_host
from sb3_lmc.experiments.spec import canonical
from sb3_lmc.experiments.store import SWEEP_FORMAT, Record
from sb3_lmc.experiments.watching import Reads, was_imported_unwatched
from sb3_lmc.zoo.algorithms import algorithm_class


def key_of(settings: Record) -> str:
    return hashlib.sha256(canonical([SWEEP_FORMAT, settings]).encode()).hexdigest()[:20]


def registration(env_id: str) -> Record:
    """The arguments and the time limit that an id is registered with."""
    spec = gym.spec(env_id)
    registered = json.loads(json.dumps(spec.kwargs, default=lambda value: type(value).__name__, skipkeys=True))
    return {**registered, "max_episode_steps": spec.max_episode_steps}


def _in_memory(value: Any) -> Iterator[str]:
    """The names in some settings of classes in the running script, or in another module that has no file."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _in_memory(item)
    elif isinstance(value, str):
        module, _, name = value.replace(":", ".").rpartition(".")
        if module in sys.modules and hasattr(sys.modules[module], name) and file_of(module) is None:
            yield value


def made_from(settings: Record, reads: Reads) -> dict[str, str]:
    """Digests of the objects behind a run's settings. Their modules are added to `reads`, which saw the run built."""
    spec, found = gym.spec(settings["env"]["id"]), Fingerprints()
    wrappers = [[item.entry_point, item.kwargs] for item in spec.additional_wrappers]
    arguments = {name: value for name, value in spec.kwargs.items() if name not in settings["env"]["kwargs"]}
    found.add("env", [spec.entry_point, arguments, wrappers])
    # A module in `imports` may have added the algorithm to rl-zoo's.
    found.add("algo", algorithm_class(settings["algo"]))
    for name in _in_memory([settings, spec.entry_point, wrappers]):
        found.add(name, pkgutil.resolve_name(name))
    reads.modules |= {name for name in found.modules if not is_host(name)}
    for name in filter(was_imported_unwatched, reads.modules_used()):
        found.add_module_state(name)
    return found.digests
