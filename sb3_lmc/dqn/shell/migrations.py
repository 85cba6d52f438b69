"""Brings a saved model's plain data from each format to the next.

A new setting needs nothing here: a file that lacks it gets the default of its field in `settings.py`.
"""

import collections
import io
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sb3_lmc.dqn.configuration import PERIODS, fields_of
from sb3_lmc.dqn.deep import settings as deep
from sb3_lmc.dqn.explore.settings import ExplorerKwargs
from sb3_lmc.dqn.policies import with_flat_codes
from sb3_lmc.mdp import encodings
from sb3_lmc.networks.ensemble import EnsembleMLP
from sb3_lmc.networks.stored_weights import current_head
from sb3_lmc.persistence.saving import MODEL_FORMAT

# A checkpoint of format 1 pickled its env, which named this module.
sys.modules["sb3_lmc.common.encodings"] = encodings
# A policy that was pickled whole names its layers' class.
sys.modules["sb3_lmc.dqn.towers"] = SimpleNamespace(Towers=EnsembleMLP)  # type: ignore[assignment]


def _from_format_1(data: dict[str, Any]) -> None:
    """The state of the actor lay among the model's own attributes."""
    held = [one and {key: part for key, part in one.items() if part is not None} for one in data.pop("_held", [])]
    for name in ("due", "waited", "counter"):
        data.pop(f"_prior_{name}", None)
    data["part_states"] = SimpleNamespace(actor={"memories": held}, stages={}, optimizer=None, layers=None)
    if "generator_states" in data:
        data["generator_states"]["noise_seed"] = data.pop("_noise_seed")
    for derived in ("_first_action", "_noise_size"):
        data.pop(derived, None)


def _as_tensors(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_tensors(part) for key, part in state.items()}
    return torch.tensor(state) if isinstance(state, np.ndarray) else state


def _from_format_2(data: dict[str, Any]) -> None:
    """The keys of `explorer_kwargs` and `deep_kwargs` were attributes, and our periods were 0 where SB3's applied."""
    data.pop("prior_rate", None)
    was_deep = data.pop("bounded_step", False)
    for name in ("step_fraction", "pair_statistics", "solve_cycles", "continuous_n_steps"):
        data.pop(name, None)
    if was_deep:  # Its weights become the prior of today's noise-free Q, and the sampler that it ignored now explores.
        data |= {"counted": True, "even_replay": False} | (deep.ULMC if "friction" in data else deep.LMC)
        data["gradient_steps"] *= 32 if data["net_arch"] == [] and data["gradient_steps"] > 0 else 1
    for name, group in (("explorer_kwargs", ExplorerKwargs), ("deep_kwargs", deep.DeepKwargs)):
        if name in data:
            data[name] = {key: data.pop(key) for key in fields_of(group) if key in data}
    for sb3s, ours in PERIODS:
        data[sb3s if data.get(ours) else ours] = None
    for derived in ("_last_masks", "_stored_at"):
        data.pop(derived, None)
    data["_built_with"] = current_head(data["_built_with"], with_flat_codes(data["observation_space"]))
    parts = data["part_states"].stages
    parts.get("average", {})["seen"] = None
    if explorer := parts.get("explorer"):  # Its counts were not by a state key, so replay is counted again.
        torch.save(_as_tensors(explorer["networks"]), packed := io.BytesIO())
        counter = {"first_reward_step": explorer["first_reward_step"], "by": None}
        explorer |= {"networks": packed.getvalue(), "scale": (), "counter": counter}
        actor = data["part_states"].actor
        actor |= {"paid": collections.deque(maxlen=100), "owed": 0.0}
        actor["memories"] = [one and one | {"paid": False} for one in actor["memories"]]


_FROM: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_format_1, 2: _from_format_2}


def migrate(data: dict[str, Any]) -> None:
    """Bring `data` to today's format, in place."""
    for version in range(data["sb3_lmc_stamp"]["format_version"], MODEL_FORMAT):
        _FROM[version](data)
    data["sb3_lmc_stamp"] = {**data["sb3_lmc_stamp"], "format_version": MODEL_FORMAT}
