"""What a model's file holds of its parts, and how it is put back. What doesn't fit is refused before any change."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_lmc.buffers.files import read_replay, write_replay
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.optimizers import check_weights, describe, rebuild, usable_state
from sb3_lmc.persistence.files import check_format
from sb3_lmc.persistence.saving import MODEL_FORMAT, PathOrFile, find_saved, open_for_saving, read_member, stamp_of

_PARTS = ("_settings", "_generators", "_actor", "_explorer", "_wiring", "_trainer", "_numbering", "_own_settings")
_OF_THE_PROCESS = ("_reseeded", "_device_is_automatic", "_waiting_checkpoints", "_torn", "_acting_memories")
# The model's attributes that `load` makes again.
UNSAVED = (*_PARTS, *_OF_THE_PROCESS, "_saved_parts", "batch_norm_stats", "batch_norm_stats_target")


def layers_of(model: Any) -> list[str]:
    """The kinds of torch's own layers in the Q network, which a file's weights don't show."""
    kinds = map(type, model.q_net.modules())
    return [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.nn.modules.")]


@contextlib.contextmanager
def states_attached(model: Any) -> Iterator[None]:
    """Give the model its parts' states as attributes, which is where SB3's `save` looks."""
    model._wiring.follow_aliases()
    model._wiring.follow_settings()
    model.sb3_lmc_stamp, model.generator_states = stamp_of(model), model._generators.state_dict()
    # SB3 pickles a namespace, where a dict might go through JSON and lose its tuples and whole-number keys.
    states = {"actor": model._actor.state_dict(), "stages": model._wiring.state_dict()}
    model.part_states = SimpleNamespace(**states, optimizer=describe(model.policy), layers=layers_of(model))
    try:
        yield
    finally:
        del model.part_states, model.generator_states


def restore_parts(model: Any, saved: SimpleNamespace | None) -> None:
    """Give a loaded model's actor and stages their saved states."""
    if saved is not None:
        model._actor.load_state_dict(saved.actor)
        model._wiring.load_state_dict(saved.stages)
        # The rest waits for `set_parameters`: a subclass's `_setup_model` may yet change the policy.
        model._saved_parts = saved


def usable_parameters(model: Any, given: Any, exact_match: bool, device: Any) -> dict[str, Any]:
    """What `set_parameters` was given, as a dict that will load whole."""
    if not isinstance(given, dict):
        source = find_saved(given, ".zip")
        data = read_member(source, "data", f"{source} is not a saved model, or is damaged.")
        if isinstance(data, dict) and "sb3_lmc_stamp" in data:
            check_format(source, data["sb3_lmc_stamp"]["format_version"], MODEL_FORMAT)
        given = load_from_zip_file(source, device=device, load_data=False)[1]
    model._wiring.follow_aliases()
    model._wiring.follow_settings()
    parameters, policy = dict(given), getattr(model.policy, "_orig_mod", model.policy)
    saved = vars(model).pop("_saved_parts", None)
    if saved is not None and saved.layers not in (None, layers_of(model)):
        warnings.warn(
            "The saved network had layers that were replaced after it was built, and the loaded one has them as built. "
            "Replace them again, or build them in a subclass of the policy.",
            stacklevel=2,
        )
    if "policy" in parameters:
        check_weights(policy, parameters["policy"], exact_match)
        if policy is not model.policy:  # `torch.compile` has wrapped it
            parameters["policy"] = {f"_orig_mod.{name}": weight for name, weight in parameters["policy"].items()}
    if "policy.optimizer" in parameters:
        if saved is not None and saved.optimizer:
            rebuild(policy, saved.optimizer, parameters["policy.optimizer"])
        parameters["policy.optimizer"] = usable_state(policy.optimizer, parameters["policy.optimizer"])
    return parameters


def save_replay(model: Any, path: PathOrFile) -> None:
    with open_for_saving(path, ".pkl") as file:
        write_replay(file, model.replay_buffer)


def load_replay(model: Any, path: PathOrFile, truncate_last_traj: bool) -> None:
    source = find_saved(path, ".pkl")
    with open(source, "rb") if isinstance(source, os.PathLike) else contextlib.nullcontext(source) as file:
        buffer = read_replay(file, source)
    if not hasattr(buffer, "handle_timeout_termination"):  # from SB3 before 2.1
        buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
    model._wiring.check_buffer(buffer, source)
    if isinstance(buffer, HerReplayBuffer):
        if model.env is None:
            raise InputError("A `HerReplayBuffer` needs the model's env. Pass `env=` to `load`, or call `set_env`.")
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    model.replay_buffer, model._refilled_at = buffer, 0
    model._adopt_buffer()
