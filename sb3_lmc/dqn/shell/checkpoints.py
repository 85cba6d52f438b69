"""Exact checkpoints: a run that is resumed from one ends with the weights that it would have had without stopping."""

import io
import json
import pickle
import warnings
import zipfile
from typing import IO, Any

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lmc.common.checks import InputError
from sb3_lmc.persistence.env_state import EnvStateError, layers_of, rebuild_env, restore_env, save_env
from sb3_lmc.persistence.generators import cuda_generators
from sb3_lmc.persistence.interrupts import uninterrupted
from sb3_lmc.persistence.saving import PathOrFile, check_stamp, find_saved, open_for_saving, read_member

CHECKPOINT_FORMAT = 3
SUFFIX = ".ckpt"


class FreshEpisodeWarning(UserWarning):
    """The env's state could not be saved or restored, so the run goes on from a new episode."""


class _InPieces(io.BufferedIOBase):
    """Reads an archive's member piece by piece. `zipfile` would hold a second copy of a 7 GB array."""

    def __init__(self, member: IO[bytes]) -> None:
        self.read, self.readline = member.read, member.readline  # type: ignore[assignment,method-assign]

    def readinto(self, buffer: Any) -> int:
        view, done = memoryview(buffer), 0
        while piece := self.read(min(2**22, len(view) - done)):
            view[done : done + len(piece)] = piece
            done += len(piece)
        return done


def _statistics(env: VecEnv) -> list[dict[str, Any]]:
    """The attributes of each running mean that a `VecNormalize` in `env` keeps. Updating them changes the env."""
    found = []
    for layer in layers_of(env):
        if isinstance(layer, VecNormalize):
            of_observations = vars(layer).get("obs_rms", {})
            parts = of_observations.values() if isinstance(of_observations, dict) else [of_observations]
            found += [vars(running) for running in (layer.ret_rms, *parts)]
    return found


def _gpu_generator(device: torch.device) -> torch.Generator | None:
    """The global generator of the model's GPU. A resumed run may be on a different GPU than before."""
    if device.type != "cuda" or not (generators := cuda_generators()):
        return None
    return generators[torch.cuda.current_device() if device.index is None else device.index]


def write(
    path: PathOrFile,
    header: dict[str, Any],
    model: io.BytesIO,
    buffer: Any,
    waiting: list[list[tuple]] | None,
    policy: BasePolicy,
    env: VecEnv,
    torn: bool,
) -> None:
    """Write a saved model with its replay buffer and its env. Call it between two steps of the env.

    :param waiting: The transitions that `WithoutResetSteps` has not yet passed to the buffer, if the env needs that.
    :param torn: Whether an exception ended `learn`, so that the env may be a step ahead of the buffer.
    """
    saved_env = uninterrupted(save_env)(env)  # saving an emulator steps it forward and then rewinds it
    if torn and saved_env["problem"] is None:
        saved_env["problem"] = "an exception ended `learn`, perhaps in the middle of a step"
    if saved_env["problem"] is not None:
        message = f"The episode in progress can't be saved ({saved_env['problem']}). Resuming will start a new one."
        warnings.warn(message, FreshEpisodeWarning, stacklevel=4)
    around: dict[str, Any] = {"env": saved_env, "normaliser": _statistics(env), "waiting": waiting}
    around["torch_generator"] = torch.get_rng_state().numpy()
    if (generator := _gpu_generator(policy.device)) is not None:
        around["cuda_generator"] = generator.get_state().numpy()
    around["trainable"] = {name: weight.requires_grad for name, weight in policy.named_parameters()}
    with open_for_saving(path, SUFFIX) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("checkpoint.json", json.dumps({"format_version": CHECKPOINT_FORMAT} | header))
        archive.writestr("model.zip", model.getbuffer())
        archive.writestr("env.pkl", pickle.dumps(around, protocol=5))
        with archive.open("replay.pkl", "w", force_zip64=True) as member:
            pickle.dump(buffer, member, protocol=5)


class Checkpoint:
    """Opens a checkpoint file, and checks that it is undamaged and holds an agent of the class `agent`.

    :ivar model: The saved model in it.
    :ivar waiting: The transitions that had not yet reached the replay buffer, as `write` got them.
    """

    def __init__(self, path: PathOrFile, agent: type) -> None:
        self.source = source = find_saved(path, SUFFIX)
        problem = f"{source} is not a checkpoint, or is damaged."
        header = read_member(source, "checkpoint.json", f"{problem} Try an earlier one.")
        if header is None:  # A file that is cut short can pass for the model inside it.
            raise InputError(f"{problem} If `save` wrote it, use `{agent.__name__}.load`.")
        check_stamp(agent, source, header, CHECKPOINT_FORMAT, "load_checkpoint")
        with zipfile.ZipFile(source) as archive:
            if not {"env.pkl", "model.zip", "replay.pkl"} <= set(archive.namelist()):
                raise InputError(f"{problem} Try an earlier one.")
            self._around, self.model = pickle.loads(archive.read("env.pkl")), io.BytesIO(archive.read("model.zip"))
        self.waiting: list[list[tuple]] | None = self._around.get("waiting")

    def rebuilt_env(self) -> GymEnv:
        """An env like the saved one."""
        try:
            return rebuild_env(self._around["env"])
        except EnvStateError as error:
            raise InputError(f"The env of {self.source} can't be rebuilt ({error}). Pass one as `env=`.") from error

    def replay(self, env: VecEnv) -> Any:
        """The replay buffer, unless `env` differs from the one that filled it."""
        with zipfile.ZipFile(self.source) as archive, archive.open("replay.pkl") as member:
            buffer = pickle.load(_InPieces(member))
        if buffer.n_envs != env.num_envs:
            raise InputError(
                f"{self.source} was trained with n_envs={buffer.n_envs}. Give as many, not {env.num_envs}."
            )
        if len(_statistics(env)) != len(self._around["normaliser"]):
            how = "with" if self._around["normaliser"] else "without"
            raise InputError(
                f"{self.source} was trained {how} `VecNormalize`. Give an env that is normalised as it was."
            )
        if isinstance(buffer, HerReplayBuffer):
            buffer.set_env(env)
        return buffer

    def restore(self, env: VecEnv, policy: BasePolicy) -> bool:
        """Restore the env, which weights are frozen, and torch's generators. Return whether the episodes continue."""
        around, goes_on = self._around, True
        for name, weight in policy.named_parameters():
            weight.requires_grad_(around.get("trainable", {}).get(name, weight.requires_grad))
        try:
            restore_env(env, around["env"])
        except EnvStateError as error:
            message = f"The episode in progress can't be restored ({error}). Resuming at a new one."
            warnings.warn(message, FreshEpisodeWarning, stacklevel=3)
            for running, saved in zip(_statistics(env), around["normaliser"], strict=True):
                running.update(saved)
            goes_on = False
        torch.set_rng_state(torch.tensor(around["torch_generator"]))
        if "cuda_generator" in around and (generator := _gpu_generator(policy.device)) is not None:
            generator.set_state(torch.tensor(around["cuda_generator"]))
        return goes_on
