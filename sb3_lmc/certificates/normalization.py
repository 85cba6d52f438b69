"""Giving a model the observation statistics that it was trained with, or refusing to judge it without them."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import has_attr
from sb3_lmc.episodic.stepping import held_at

# A pilot run of this many steps and resets measures how far the env's observations move in one step. A saved move may
# exceed the largest of those by the factor `_MARGIN`.
_PILOT_STEPS, _PILOT_RESETS, _MARGIN = 1000, 20, 1.5
# The factor by which an observation must be further from the pilot's than any raw one is, to be taken as normalised.
_OUTLIER = 10
# If a larger share of normalised observations would pass for raw ones, the test is inconclusive in this env.
_MOST_MISSED = 0.01


def normalizer_of(env: VecEnv) -> VecNormalize | None:
    """The VecNormalize that changes an env's observations, if it has one."""
    found = unwrap_vec_normalize(env)
    return found if found and found.norm_obs else None


def _boxes(model: Any, batch: Any) -> list[tuple[spaces.Box, np.ndarray]]:
    """The parts of a batch of observations that a VecNormalize could change, each with its space."""
    space = model.observation_space
    parts = [(space[key], batch[key]) for key in space] if isinstance(space, spaces.Dict) else [(space, batch)]
    # VecNormalize gives a model of images another space, so one that has an image's space saw them raw.
    return [
        (one, np.asarray(values)) for one, values in parts if isinstance(one, spaces.Box) and not is_image_space(one)
    ]


def was_normalized(model: Any) -> bool | None:
    """Whether a model that has no VecNormalize now was trained in one, or None if it shows no sign either way.

    SB3 saves no statistics with a model, but it does save the last observation as the model saw it, in `_last_obs`,
    and a raw one, in `_last_original_obs`.
    """
    # Our own agents' files record it.
    if (recorded := getattr(model, "__dict__", {}).get("_needs_vec_normalize")) is not None:
        return bool(recorded)
    if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm) or not model.num_timesteps:
        return None
    if model._last_original_obs is None or not (raw := _boxes(model, model._last_original_obs)):
        return False
    if model._last_obs is not None:
        shown = _boxes(model, model._last_obs)
        # With an env and a last observation, it is still in the env that it was trained in. VecNormalize gives float32.
        if model.get_env() is not None or all(values.dtype != np.float32 for _, values in shown):
            return False
        for (space, values), (_, original) in zip(shown, raw, strict=True):
            if (values.dtype, values.shape) != (original.dtype, original.shape):
                return True
            if _inside(space, original) and not _inside(space, values):
                return True
    # An on-policy model saves a raw observation only under VecNormalize. An off-policy model always saves one, from the
    # step before.
    return True if isinstance(model, OnPolicyAlgorithm) else None


def is_in_doubt(model: Any) -> bool:
    """Whether a model is a trained off-policy one whose file doesn't settle if it was trained in a VecNormalize."""
    return isinstance(model, OffPolicyAlgorithm) and bool(model.num_timesteps) and was_normalized(model) is None


def _inside(space: spaces.Box, values: np.ndarray) -> bool:
    return bool(((space.low <= values) & (values <= space.high)).all())


def _floats(model: Any, batch: Any) -> np.ndarray:
    parts = [values for space, values in _boxes(model, batch) if space.dtype == np.float32]
    return np.concatenate([values.reshape(len(values), -1) for values in parts], axis=1).astype(float)


def _pilot(model: Any, env: VecEnv) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some of the env's first observations, some later ones, and the largest move of each coordinate in one step.

    Half of the actions are the model's own and half are random, as its last ones in training may have been.
    """
    space, steps, later = copy.deepcopy(env.action_space), max(_PILOT_STEPS // env.num_envs, 2), []
    space.seed(0)
    with held_at(env, "allow_early_resets", True):
        resets = [env.reset() for _ in range(_PILOT_RESETS)]
        starts, seen = np.concatenate([_floats(model, one) for one in resets]), resets[-1]
        largest = np.zeros(starts.shape[1])
        for step in range(steps):
            before, actions = _floats(model, seen), np.array([space.sample() for _ in range(env.num_envs)])
            if step < steps // 2:
                actions = model.predict(seen, episode_start=np.ones(env.num_envs, bool), deterministic=True)[0]
            seen, _, dones, _ = env.step(actions)
            later.append(_floats(model, seen))
            largest = np.maximum(largest, abs(later[-1] - before)[~dones].max(axis=0, initial=0))
    return starts, np.concatenate(later), largest


def _are_outliers(last: np.ndarray, raw: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Which of `last` are far less like the `seen` observations than any of `raw` is, by the Mahalanobis distance.

    The squares of the coordinates are included, so that it shows a broken identity such as cos² + sin² = 1.
    """
    continuous = np.flatnonzero((np.diff(np.sort(seen, axis=0), axis=0) > 0).sum(axis=0) > _PILOT_RESETS)[:100]
    points = np.concatenate([seen, raw, last])[:, continuous]
    points = (points - points[: len(seen)].mean(axis=0)) / points[: len(seen)].std(axis=0)
    features = np.column_stack([np.ones(len(points)), points, points**2])
    moments = features[: len(seen)].T @ features[: len(seen)] / len(seen) + 1e-8 * np.eye(features.shape[1])
    distances = np.sqrt((features * np.linalg.solve(moments, features.T).T).sum(axis=1))
    return distances[-len(last) :] > _OUTLIER * distances[: -len(last)].max()


def _saw_other_observations(model: Any, env: VecEnv) -> bool | None:
    """Whether an off-policy model's last observation can't have followed its raw one in `env`, by a step or a reset.

    None if that can't be tested, or if in this env a normalised observation could have passed the test too.
    """
    if model._last_obs is None or has_attr(env, "action_masks"):
        return None
    starts, later, largest = _pilot(model, env)
    seen, boxes = np.concatenate([starts, later]), [space for space, _ in _boxes(model, model._last_obs)]
    low, high = (
        np.concatenate([getattr(space, end).ravel() for space in boxes if space.dtype == np.float32])
        for end in ("low", "high")
    )

    def could_follow(last: np.ndarray, raw: np.ndarray) -> np.ndarray:
        # A coordinate that never moved in the pilot, such as a flag, says nothing.
        stepped = ((abs(last - raw) <= _MARGIN * largest) | (largest == 0)).all(axis=1) & largest.any()
        was_reset = (abs(last - starts.mean(axis=0)) <= _MARGIN * np.ptp(starts, axis=0) + 1e-6 * abs(last)).all(axis=1)
        left = ((low <= raw) & (raw <= high)).all(axis=1) & ((last < low) | (high < last)).any(axis=1)
        return (stepped | was_reset) & ~left & ~_are_outliers(last, raw, seen)

    if not could_follow(_floats(model, model._last_obs), _floats(model, model._last_original_obs)).all():
        return True
    normalised = (later - seen.mean(axis=0)) / np.sqrt(seen.var(axis=0) + 1e-8)
    return None if could_follow(normalised, later).mean() > _MOST_MISSED else False


def _same_statistics(first: VecNormalize, second: VecNormalize) -> bool:
    def numbers(one: VecNormalize) -> list[Any]:
        parts = one.obs_rms.values() if isinstance(one.obs_rms, dict) else [one.obs_rms]
        return [one.clip_obs, *((part.mean.tolist(), part.var.tolist()) for part in parts)]

    return first is second or numbers(first) == numbers(second)


def _is_unused(statistics: VecNormalize) -> bool:
    found = statistics.obs_rms
    return all(part.count < 1 for part in (found.values() if isinstance(found, dict) else [found]))


def statistics_for(policy: Any, env: VecEnv, given: Any, name: str, alone: bool = True) -> VecNormalize | None:
    """What normalises a policy's observations, given the argument called `name`.

    :param alone: There is no other policy that the env's VecNormalize could be meant for.
    """
    shared, own = normalizer_of(env), getattr(policy, "_vec_normalize_env", None)
    if isinstance(given, VecNormalize):
        return given
    if given is False or (given is True and shared):
        return shared if given else None
    if given is not None:
        raise InputError(f"`{name}` must be a VecNormalize, False, or True if the env has one, not {given!r}.")
    if own is not None:
        return None if not own.norm_obs else shared if shared and _same_statistics(own, shared) else own
    if (needed := was_normalized(policy)) is False or not (hasattr(policy, "predict") or callable(policy)):
        return None
    in_doubt = is_in_doubt(policy)
    if in_doubt and shared is None and (needed := _saw_other_observations(policy, env)) is None:
        raise InputError(
            "The model's file doesn't show whether it was trained in a VecNormalize. If it was, give that as "
            f"`{name}`. If it saw raw observations, say so with `{name}=False`."
        )
    if shared is None and needed:
        raise InputError(
            f"The model was trained in a VecNormalize, whose statistics its file doesn't hold. Give them as `{name}`. "
            f"If it did see raw observations, say so with `{name}=False`."
        )
    if shared and (needed or in_doubt) and _is_unused(shared):
        raise InputError(
            f"The env's VecNormalize is new and has no statistics. Give the one from training as `{name}`."
        )
    if shared and not (alone or needed):
        raise InputError(
            "The env normalises its observations, and one policy doesn't say whether it needs that. Set "
            f"`{name}` to True, False or its own VecNormalize."
        )
    return shared
