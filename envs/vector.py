"""Any vector env as SB3's `VecEnv`: Gymnasium's under each autoreset rule, and envpool's pools."""

import copy
import functools
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_lmc.common.checks import InputError
from sb3_lmc.persistence.env_state import layers_of

# Keys of an env's info. The first marks a step that only reset the env: its action was ignored, and it paid nothing.
RESET_STEP, FINAL_MASK = "reset_step", "final_action_mask"


def has_attr(env: VecEnv, name: str) -> bool:
    """`env.has_attr`, which another library's adapter may lack."""
    try:
        return env.has_attr(name)
    except (AttributeError, NotImplementedError):
        try:
            env.get_attr(name)
        except (AttributeError, NotImplementedError):
            return False
        return True


def try_seed(env: VecEnv, seed: int) -> bool:
    """Seed the envs, and return whether that could be done. Another library's adapter may have no `seed`."""
    try:
        env.seed(seed)
    except (AttributeError, NotImplementedError):
        return False
    return True


def _is_pool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__) and not isinstance(env, VecEnv)


def _each(function: Any, batch: Any) -> Any:
    """The function of each array in a batch of observations."""
    if isinstance(batch, dict):
        return {key: _each(function, part) for key, part in batch.items()}
    return tuple(_each(function, part) for part in batch) if isinstance(batch, tuple) else function(batch)


def _put(batch: Any, rows: np.ndarray, fresh: Any) -> None:
    if isinstance(batch, dict | tuple):
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _put(batch[key], rows, fresh[key])
    else:
        batch[rows] = fresh


def _split(info: Any, count: int) -> list[dict[str, Any]]:
    """Each env's info. Gymnasium gives an array for each key, and under "_key" says which envs have that one."""
    if isinstance(info, list):  # as `DictInfoToList` gives them
        return list(map(dict, info))
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in info.items():
        column = _split(column, count) if isinstance(column, dict) else column
        if not (key.startswith("_") and key[1:] in info) and isinstance(column, np.ndarray | list):
            for own, value, is_there in zip(infos, column, info.get(f"_{key}", [True] * count), strict=False):
                if is_there:
                    own[key] = value
    return infos


class VectorAdapter(VecEnv):
    """A Gymnasium `VectorEnv`. As a `Monitor` would, it reports each episode's return and length as that ends.

    :ivar has_reset_steps: Whether the env spends a step on each reset, which `RESET_STEP` then marks. Such an env can't
        be reset while its neighbours wait, so until that step its observation is the last of the old episode.
    """

    def __init__(self, env: Any) -> None:
        self.env, count = env, env.num_envs
        # Envs of one class share their `metadata`, so it holds the rule of whichever vector env was made last.
        rule = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.rule = AutoresetMode(rule or AutoresetMode.NEXT_STEP)
        self.has_reset_steps = self.rule is AutoresetMode.NEXT_STEP and count > 1
        self.waiting, self.earned, self.lengths = np.zeros(count, bool), np.zeros(count), np.zeros(count, int)
        self.began, self.num_envs = time.time(), count
        super().__init__(count, env.single_observation_space, env.single_action_space)
        self.has_masks = self.has_attr("action_masks")

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        if _is_pool(self.env.unwrapped) and not _is_pool(self.env):
            raise NotImplementedError("A pool inside wrappers keeps the seed that it was made with.")
        return super().seed(seed)

    def _reset_all(self) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=self._seeds[0], options=self._options[0] or None)

    def _reset_some(self, ended: np.ndarray) -> Any:
        """The first observations of the envs that have ended."""
        if self.rule is AutoresetMode.NEXT_STEP:  # There is only one.
            return self.env.step(self.actions)[0]
        mask = np.isin(np.arange(self.num_envs), ended)
        return _each(lambda part: part[ended], self.env.reset(options={"reset_mask": mask})[0])

    def reset(self) -> Any:
        observations, info = self._reset_all()
        self._reset_seeds()
        self._reset_options()
        self.waiting[:], self.earned[:], self.lengths[:] = False, 0, 0
        self.reset_infos = _split(info, self.num_envs)
        return _each(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.env.step(self.actions)
        observations, infos = _each(np.array, observations), _split(info, self.num_envs)
        dones, rewards = np.logical_or(terminated, truncated), np.array(rewards, np.float32)
        if self.has_reset_steps:
            for env in self.waiting.nonzero()[0].tolist():
                infos[env][RESET_STEP], rewards[env], self.lengths[env] = True, 0, -1
            self.waiting[:] = False
        self.earned += rewards
        self.lengths += 1
        if len(ended := dones.nonzero()[0]):
            for env in ended.tolist():
                infos[env] = self._ending(env, infos[env], observations, bool(truncated[env] and not terminated[env]))
            self.earned[ended], self.lengths[ended] = 0, 0
            if self.has_reset_steps:
                self.waiting[ended] = True
            elif self.rule is not AutoresetMode.SAME_STEP:
                _put(observations, ended, self._reset_some(ended))
        return observations, rewards, dones, infos

    def _ending(self, env: int, info: dict[str, Any], observations: Any, is_cut: bool) -> dict[str, Any]:
        """The info of an episode's last step, in SB3's form."""
        if self.rule is AutoresetMode.SAME_STEP:
            last, final = copy.deepcopy(info.pop("final_obs")), info.pop("final_info", {})
            self.reset_infos[env], info = info, final | {key: info[key] for key in ["episode"] if key in info}
        else:
            last = _each(lambda part: part[env].copy(), observations)
            if is_cut and self.has_masks:
                info[FINAL_MASK] = self.env_method("action_masks", indices=env)[0]
        episode = {"r": float(self.earned[env]), "l": int(self.lengths[env]), "t": time.time() - self.began}
        if self.rule is AutoresetMode.DISABLED:  # A partial reset makes Gymnasium's recorder forget all the episodes.
            info.pop("episode", None)
        return {"episode": episode, **info, "terminal_observation": last, "TimeLimit.truncated": is_cut}

    def _holder(self, name: str) -> Any:
        """The outermost layer of the vector env that has this attribute, or None."""
        layer = self.env
        while not hasattr(layer, name) and isinstance(layer, gym.vector.VectorWrapper):
            layer = layer.env
        return layer if hasattr(layer, name) else None

    def has_attr(self, attr_name: str) -> bool:
        base = self.env.unwrapped
        has_envs = hasattr(base, "call") and all(base.call("has_wrapper_attr", attr_name))
        return has_envs or self._holder(attr_name) is not None

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self.has_attr(attr_name):
            raise AttributeError(f"The vector env has no attribute `{attr_name}`.")
        if (holder := self._holder(attr_name)) is not None:
            return [getattr(holder, attr_name) for _ in self._get_indices(indices)]
        values = self.env.unwrapped.call("get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if len(list(self._get_indices(indices))) < self.num_envs or not hasattr(self.env.unwrapped, "set_attr"):
            raise NotImplementedError("This vector env can't set an attribute of these envs.")
        self.env.unwrapped.set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """A vector env calls the method in every env, whichever of the results are asked for."""
        if not self.has_attr(method_name):
            raise AttributeError(f"The vector env has no method `{method_name}`.")
        holder = self._holder(method_name)
        call = getattr(holder, method_name) if holder else functools.partial(self.env.unwrapped.call, method_name)
        results = list(call(*args, **kwargs))
        if method_name == "action_masks":  # A final state may allow no action, but a reset step needs one.
            results = [np.ones_like(mask) if waits else mask for mask, waits in zip(results, self.waiting, strict=True)]
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # `evaluate_policy` then takes our returns and lengths, which leave the reset steps out.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.env.render())

    def close(self) -> None:
        self.env.close()


class PoolAdapter(VectorAdapter):
    """An envpool pool, which can reset chosen envs at once. To change its seed, the pool is rebuilt."""

    def __init__(self, env: Any) -> None:
        if env.is_async or env.config["max_num_players"] > 1 or not isinstance(env, VectorEnv):
            raise InputError(
                "The pool must step all its envs together, for one player, by Gymnasium's interface. Make it with "
                "`envpool.make_gymnasium(id, num_envs=...)`, and leave `batch_size` out."
            )
        super().__init__(env)
        self.has_reset_steps = False

    def _reset_all(self) -> tuple[Any, dict[str, Any]]:
        if (seed := self._seeds[0]) is not None:
            given, spec = self.env, type(self.env.spec)
            self.env = type(given)(spec(spec.gen_config(**given.config | {"seed": seed % 2**31, "env_seed": []})))
            vars(self.env).update({key: value for key, value in vars(given).items() if key.startswith("_render")})
        return self.env.reset()

    def _reset_some(self, ended: np.ndarray) -> Any:
        observations, info = self.env.reset(ended.astype(np.int32))
        return _each(lambda part: part[info["env_id"].argsort()], observations)


def as_vec_env(env: Any, monitor: bool = True) -> Any:
    """A Gymnasium `VectorEnv` or an envpool pool as an SB3 `VecEnv`. Anything else is returned as it is.

    The agents and the certificates call this themselves. SB3's own helpers and wrappers need its result.

    :param env: Any env.
    :param monitor: Whether the envs of a plain `SyncVectorEnv`, which are stepped directly, each get a `Monitor`.
    """
    layers = layers_of(env)
    if getattr(layers[-1], "has_reset_steps", False) and any(isinstance(one, VecFrameStack) for one in layers):
        raise InputError(
            "This vector env resets on the step after an ending, so `VecFrameStack` would begin each episode with a "
            "frame of the last. Make it with the autoreset rule SAME_STEP, or stack frames in each of its envs."
        )
    if _is_pool(env):
        return PoolAdapter(env)
    if type(env) is SyncVectorEnv:
        envs = [Monitor(one) if monitor and not one.has_wrapper_attr("episode_returns") else one for one in env.envs]
        return DummyVecEnv([functools.partial(lambda one: one, one) for one in envs])
    return VectorAdapter(env) if isinstance(env, VectorEnv) else env


def length_limit(env: VecEnv) -> int | None:
    """The time limit of an envpool pool or a natively vectorised env, which have no `TimeLimit` wrapper to read."""
    if not isinstance(core := env.unwrapped, VectorAdapter):
        return None
    base = core.env.unwrapped
    return base.config["max_episode_steps"] if _is_pool(base) else vars(base).get("max_episode_steps")
