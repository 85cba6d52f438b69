"""Converts the weights that model formats 1 and 2 stored, whose encoder and reward units had another form."""

import collections
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.networks.encoder import as_table
from sb3_lmc.networks.readings import NO_INPUT, Reading

# A Box's coordinate had inputs for the values 1 to 12. Any other whole number shared one of 127, by a hash.
_SLOTS, _SPARE, _MOST_HASHED = 12, 127, 4096


def _layout(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate: its number of inputs, and the value that the first stood for."""
    counts, lowest = [], []
    for _, part in sorted(parts_of(space).items()):
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            counts.append(np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec))
            lowest.append(np.ravel(part.start))
        else:
            high = np.ravel(np.broadcast_to(getattr(part, "high", 1), part.shape or ())).astype(float)
            counts.append(np.clip(high, 1, 1 if len(high) > 2048 and high.max() > _SLOTS else _SLOTS).astype(int))
            lowest.append(np.ones(len(high), int))
    return np.concatenate(counts), np.concatenate(lowest)


def current_head(head: dict[str, Any], space: spaces.Space) -> dict[str, Any]:
    """The fields of `Head`, from those that any format stored."""
    if "reward_units" not in head:
        return head
    inputs = int(_layout(space)[0].sum()) + _SPARE if head["codes"] else None
    return {name: value for name, value in head.items() if name != "reward_units"} | {"inputs": inputs}


def _table(space: spaces.Space, reading: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    counts, lowest = _layout(space)
    readings, firsts, spare = [], (counts.cumsum() - counts).tolist(), int(counts.sum())
    for d, (is_code, centre, scale, low, high) in enumerate(torch.cat([reading, bounds]).T.tolist()):
        seen = range(int(low), min(int(high), int(low) + _MOST_HASHED) + 1) if low <= high else ()
        inputs = {value: spare + (value + 31 * d) % _SPARE for value in seen} | {0: NO_INPUT}
        inputs |= {int(lowest[d]) + k: firsts[d] + k for k in range(counts[d])}
        leveled = Reading(tuple(map(float, sorted(inputs))), tuple(inputs[value] for value in sorted(inputs)))
        readings.append(leveled if is_code else Reading(amount=firsts[d], centre=centre, scale=scale))
    return as_table(tuple(readings))


def current_weights(state: dict[str, Any], space: spaces.Space, gamma: float) -> dict[str, Any]:
    """A policy's `state_dict` in today's form.

    :param gamma: The discount factor, on which the offset of the values depended.
    """
    if not any(name.endswith(("code.reading", "reward_units")) for name in state):
        return state
    found: Any = collections.OrderedDict(state)
    found._metadata = {}
    for name in state:
        if name.endswith("code.reading"):
            owner = name.removesuffix("code.reading")
            found[f"{owner}encoder.table"] = _table(space, found.pop(name), found.pop(f"{owner}code.bounds"))
        elif name.endswith("reward_units"):
            del found[name]
            usual, largest, top = state["q_net.reward_units"].tolist()
            offset, owner = usual / (1 - gamma) if gamma < 1 else 0.0, name.removesuffix(".reward_units")
            unit = (largest or abs(offset) or 1.0) / top
            found._metadata[owner] = {"scale": (unit, 0.0 if owner.endswith("prior") else offset, largest > 0)}
    return found
