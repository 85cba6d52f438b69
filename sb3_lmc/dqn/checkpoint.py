"""Exact checkpoints: a run that is resumed from one ends with the weights that it would have had without stopping."""

import io
import json
import pickle
import warnings
import zipfile
from typing import IO, Any

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.masks import keep_final_masks
from sb3_lmc.optim.tensors import derive_key
from sb3_lmc.persistence.env_state import EnvStateError, layers_of, rebuild_env, restore_env, save_env
from sb3_lmc.persistence.generators import cuda_generators
from sb3_lmc.persistence.interrupts import uninterrupted
from sb3_lmc.persistence.saving import PathOrFile, check_stamp, find_saved, open_for_saving, read_member

CHECKPOINT_FORMAT = 2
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
    """The global generator of the model's GPU. A resumed run may be on another than the one that it left."""
    if device.type != "cuda" or not (generators := cuda_generators()):
        return None
    return generators[torch.cuda.current_device() if device.index is None else device.index]


def write_checkpoint(model: Any, path: PathOrFile, torn: bool = False) -> None:
    """Write the model, its replay and its env. They must be between two steps, unless the episode is `torn`."""
    if model.env is None:
        raise InputError("A checkpoint holds the env, and this model has none. Call `set_env`, or use `save`.")
    if model.use_action_masks:
        keep_final_masks(model.env)
    env = uninterrupted(save_env)(model.env)  # saving an emulator plays it on and back
    if torn and env["problem"] is None:
        env["problem"] = "an exception ended `learn`, perhaps in the middle of a step"
    if env["problem"] is not None:
        message = f"The episode in progress can't be saved ({env['problem']}). Resuming will start a new one."
        warnings.warn(message, FreshEpisodeWarning, stacklevel=3)
    packed = io.BytesIO()
    model.save(packed)
    header = {
        "format_version": CHECKPOINT_FORMAT,
        "classes": model.sb3_lmc_stamp["classes"],
        "num_timesteps": model.num_timesteps,
        "total_timesteps": model._total_timesteps,
    }
    around = {"env": env, "normaliser": _statistics(model.env), "torch_generator": torch.get_rng_state().numpy()}
    if (generator := _gpu_generator(model.device)) is not None:
        around["cuda_generator"] = generator.get_state().numpy()
    around["trainable"] = {name: weight.requires_grad for name, weight in model.policy.named_parameters()}
    with open_for_saving(path, SUFFIX) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("checkpoint.json", json.dumps(header))
        archive.writestr("model.zip", packed.getbuffer())
        archive.writestr("env.pkl", pickle.dumps(around, protocol=5))
        with archive.open("replay.pkl", "w", force_zip64=True) as member:
            pickle.dump(model.replay_buffer, member, protocol=5)


def read_checkpoint(agent: Any, path: PathOrFile, env: GymEnv | None, device: Any, settings: dict[str, Any]) -> Any:
    """A model of the class `agent`, with its replay and its env as they were."""
    source = find_saved(path, SUFFIX)
    if "buffer_size" in settings:
        raise InputError("A checkpoint's replay buffer keeps its size. Leave `buffer_size` out.")
    problem = f"{source} is not a checkpoint, or is damaged."
    header = read_member(source, "checkpoint.json", f"{problem} Try an earlier one.")
    if header is None:  # A file that is cut short can pass for the model inside it.
        raise InputError(f"{problem} If `save` wrote it, use `{agent.__name__}.load`.")
    check_stamp(agent, source, header, CHECKPOINT_FORMAT, "load_checkpoint")
    with zipfile.ZipFile(source) as archive:
        if not {"env.pkl", "model.zip", "replay.pkl"} <= set(archive.namelist()):
            raise InputError(f"{problem} Try an earlier one.")
        around, packed = pickle.loads(archive.read("env.pkl")), io.BytesIO(archive.read("model.zip"))
        try:
            env = rebuild_env(around["env"]) if env is None else env
        except EnvStateError as error:
            raise InputError(f"The env of {source} can't be rebuilt ({error}). Pass one as `env=`.") from error
        model = agent.load(packed, env, device, force_reset=False, **settings)
        with archive.open("replay.pkl") as member:
            model.replay_buffer = pickle.load(_InPieces(member))
    _resume(model, around, source)
    return model


def _resume(model: Any, around: dict[str, Any], source: Any) -> None:
    env, buffer = model.env, model.replay_buffer
    if buffer.n_envs != env.num_envs:
        raise InputError(f"{source} was trained with n_envs={buffer.n_envs}. Give as many, not {env.num_envs}.")
    if len(_statistics(env)) != len(around["normaliser"]):
        how = "with" if around["normaliser"] else "without"
        raise InputError(f"{source} was trained {how} `VecNormalize`. Give an env that is normalised as it was.")
    if isinstance(buffer, HerReplayBuffer):
        buffer.set_env(env)
    for name, weight in model.policy.named_parameters():
        weight.requires_grad_(around.get("trainable", {}).get(name, weight.requires_grad))
    model._adopt_buffer()
    if model.use_action_masks:
        keep_final_masks(env)
    try:
        restore_env(env, around["env"])
    except EnvStateError as error:
        message = f"The episode in progress can't be restored ({error}). Resuming at a new one."
        warnings.warn(message, FreshEpisodeWarning, stacklevel=4)
        for running, saved in zip(_statistics(env), around["normaliser"], strict=True):
            running.update(saved)
        model._last_obs = None
        # With the run's own seed the env would repeat the run's first episodes.
        env.seed(derive_key(model._generators.noise_seed, model.num_timesteps) % 2**31)
    torch.set_rng_state(torch.tensor(around["torch_generator"]))
    if "cuda_generator" in around and (generator := _gpu_generator(model.device)) is not None:
        generator.set_state(torch.tensor(around["cuda_generator"]))
