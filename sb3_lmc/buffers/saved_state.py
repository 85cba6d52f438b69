"""An `EpisodeReplayBuffer` as plain data and Gymnasium spaces, so that a file names no other class of ours."""

import pickle
import warnings
from collections.abc import Set
from typing import Any

import numpy as np

from sb3_lmc.buffers.batches import CURRENT
from sb3_lmc.buffers.selectors import SAVED_SELECTORS, EvenSelector, Selector

REPLAY_FORMAT = 3
ARRAYS = ("rows", "actions", "rewards", "dones", "timeouts", "ends", "masks", "keys", "marks")
_ARGUMENTS = (
    "observation_space",
    "action_space",
    "n_envs",
    "handle_timeout_termination",
    "n_steps",
    "gamma",
    "even",
    "stacks",
    "factored",
)


def _extras(buffer: Any, own: Set[str]) -> dict[str, Any]:
    """The attributes that a subclass or a user has added, but for methods and whatever won't pickle."""
    extras = {}
    lost = [] if type(buffer.selector) in (Selector, EvenSelector, *SAVED_SELECTORS.values()) else ["selector"]
    for name in sorted(vars(buffer).keys() - own - set(dir(type(buffer)))):
        try:
            pickle.dumps(getattr(buffer, name), 5, buffer_callback=lambda _: None)
            extras[name] = getattr(buffer, name)
        except Exception:  # Pickling can raise anything.
            lost.append(name)
    if lost:
        names = "`, `".join(lost)
        warnings.warn(f"The replay buffer is saved without its `{names}`. Set that again after loading.", stacklevel=2)
    return extras


def state_of(buffer: Any, own_attributes: Set[str]) -> dict[str, Any]:
    """The arrays are cut to their filled part."""
    arrays, selector = {name: getattr(buffer, name) for name in ARRAYS}, buffer.selector
    kind = next((name for name, kind in SAVED_SELECTORS.items() if type(selector) is kind), None)
    return {
        "format_version": REPLAY_FORMAT,
        "arguments": {"buffer_size": buffer.buffer_size * buffer.n_envs} | {n: getattr(buffer, n) for n in _ARGUMENTS},
        "arrays": {name: None if array is None else array[: buffer.size()] for name, array in arrays.items()},
        "position": (buffer.pos, buffer.full),
        "added": buffer.added,
        "identity": buffer.identity,
        "open": buffer._open,
        "store": buffer.store.state_dict(),
        "pairs": None if buffer.pairs is None else buffer.pairs.state_dict(),
        "selector": kind and {"kind": kind, "settings": selector.settings, **selector.state_dict()},
        "extras": _extras(buffer, own_attributes),
    }


def fill(buffer: Any, state: dict[str, Any]) -> None:
    """Put a state of any format into an empty buffer that was built from its arguments."""
    arrays, fits_in_memory = {name: state["arrays"].get(name) for name in ARRAYS}, len(buffer.rows) > 0
    buffer.pos, buffer.full = state["position"]
    buffer.added, buffer._open = state.get("added", buffer.size()), state["open"]
    buffer.identity = state.get("identity", buffer.identity)
    entries = {"rows": (3,), "actions": (buffer.action_dim,), "masks": (2, buffer.n_actions)}
    for name, array in arrays.items():
        if array is not None and array.shape != (buffer.size(), buffer.n_envs, *entries.get(name, ())):
            raise ValueError(f"its {name} have the shape {array.shape}")
    vars(buffer).update(arrays | state.get("extras", {}))
    buffer.store.load_state_dict(state["store"])
    if buffer.pairs is not None:
        buffer.pairs.load_state_dict(state["pairs"])
        if buffer.keys is None:  # format 1
            buffer.keys = buffer.rows[..., CURRENT].astype(np.int64) * buffer.n_actions + buffer.actions[..., 0]
    if fits_in_memory and not buffer.full:
        buffer._reserve()
    if selector := state.get("selector"):
        buffer.selector = SAVED_SELECTORS[selector["kind"]](**selector["settings"])
        buffer.selector.load_state_dict(selector)
