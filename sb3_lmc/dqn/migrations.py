"""Brings a saved model's plain data from each format to the next.

A new setting needs nothing here: a file that lacks it gets the default of its field in `settings.py`.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sb3_lmc.mdp import encodings
from sb3_lmc.persistence.saving import MODEL_FORMAT

# A checkpoint of format 1 pickled its env, which named this module.
sys.modules["sb3_lmc.common.encodings"] = encodings


def _from_format_1(data: dict[str, Any]) -> None:
    """The state of the actor and of the prior step lay among the model's own attributes."""
    held = [one and {key: part for key, part in one.items() if part is not None} for one in data.pop("_held", [])]
    prior = {name: data.pop(f"_prior_{name}", 0) for name in ("due", "waited", "counter")}
    data["part_states"] = SimpleNamespace(
        actor={"memories": held}, stages={"prior": prior}, optimizer=None, layers=None
    )
    if "generator_states" in data:
        data["generator_states"]["noise_seed"] = data.pop("_noise_seed")
    for derived in ("_first_action", "_noise_size"):
        data.pop(derived, None)


_FROM: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_format_1}


def migrate(data: dict[str, Any]) -> None:
    """Bring `data` to today's format, in place."""
    for version in range(data["sb3_lmc_stamp"]["format_version"], MODEL_FORMAT):
        _FROM[version](data)
    data["sb3_lmc_stamp"] = {**data["sb3_lmc_stamp"], "format_version": MODEL_FORMAT}
