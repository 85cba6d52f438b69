"""Finding the exact model of an agent's environment, where there is one that can be trusted."""

import hashlib
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env

from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import has_attr
from sb3_lmc.episodic.stepping import finite_states, in_each_env
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular import wrappers
from sb3_lmc.tabular.model_check import disagreement

# A subclass may replace these and leave the env's steps as they were.
_HARMLESS = {"__init__", "render", "close", "_picture", "_marks", "_final_info", "action_mask", "action_masks"}
# Real steps to test a model against. Our own envs are tested against their models already.
_TEST_STEPS, _OWN_TEST_STEPS = 20_000, 300
_VOUCHED_FOR = ("sb3_lmc.", "gymnasium.envs.toy_text.")
NOT_VOUCHED_FOR = "the env's own model may leave out a rare outcome, so it is used only with `simulate`"


class NoModelError(InputError):
    """The environment has no model that can be trusted."""


def fingerprint(mdp: FiniteMDP, with_rewards: bool = True) -> str:
    """A digest that tells models apart."""
    row, probability, next_state, reward, terminated = mdp.outcomes
    parts = [row, probability.round(9), next_state, terminated, mdp.start.round(9), reward * with_rewards]
    # Adding 0 turns -0.0 into 0.0.
    return hashlib.sha256((np.concatenate(parts) + 0.0).astype("<f8").tobytes()).hexdigest()[:16]


def _author(env: gym.Env) -> type:
    """The class that wrote an env's model: the nearest that declares one, or else the first that had a `step`."""
    classes = [kind for kind in type(env).__mro__ if kind not in gym.Env.__mro__]
    declaring = [kind for kind in classes if {"mdp", "P", "_build_mdp"} & set(vars(kind))]
    return (declaring or [kind for kind in classes if "step" in vars(kind)][::-1] or classes)[0]


def _override(env: gym.Env) -> str | None:
    """A method that was replaced after the env's model was written, if there is one."""
    if patched := [name for name in wrappers.patched_methods(env) if name not in _HARMLESS]:
        return f"the env's `{patched[0]}` was replaced"
    classes, author = type(env).__mro__, _author(env)
    for kind in classes[: classes.index(author)]:
        # Each of our envs is tested against its model, whichever class it inherits that from.
        if kind.__module__.startswith("sb3_lmc.") and issubclass(kind, author):
            continue
        for name, value in vars(kind).items():
            replaces = hasattr(author, name) and (callable(value) or hasattr(value, "__get__"))
            if replaces and name not in _HARMLESS and (not name.startswith("__") or "attr" in name):
                return f"{kind.__name__} overrides `{name}`"
    return None


def _author_module(env: gym.Env) -> str:
    return _author(env.unwrapped).__module__


def is_vouched_for(env: Any) -> bool:
    """Whether the model that `read_model` found is known to be exact, because we have read the code that steps by it.

    No sample of steps can show that for another model: it may leave out a rare outcome that decides the best policy.
    """
    return all(module.startswith(_VOUCHED_FOR) for module in in_each_env(env, _author_module))


def _obstacle(env: vec_env.VecEnv) -> str | None:
    """What may change the innermost envs' steps on their way to the agent."""
    inner = [name for names in in_each_env(env, wrappers.changer_names) for name in names]
    if names := wrappers.vector_changers(env) + inner:
        return f"the wrapper {names[0]} may change what the env's model says"
    if not (has_attr(env.unwrapped, "mdp") or has_attr(env.unwrapped, "P")):
        return "the env has neither an `.mdp` nor a `P` table"
    return None


def read_model(env: vec_env.VecEnv, horizon: int, tested: bool = False, must_end: bool = False) -> FiniteMDP:
    """The model that all the envs share. Raises `NoModelError`, with the reason, if there is none to trust.

    :param tested: Also compare it with real steps, as must be done before simulating from it.
    :param must_end: In that test, the env must end its episodes at the horizon by itself.
    """
    if obstacle := _obstacle(env):
        raise NoModelError(obstacle)
    models, inners = [], env.unwrapped.get_attr("unwrapped")
    for inner in inners:
        if override := _override(inner):
            raise NoModelError(f"{override}, so the model that it inherits may no longer hold")
        try:
            models.append(FiniteMDP.from_gymnasium(inner, horizon))
        except InputError as error:
            raise NoModelError(f"the env's model can't be used ({str(error).rstrip('.')})") from error
    if len({fingerprint(model) for model in models}) > 1:
        raise InputError("The envs have different models, so their counts can't be pooled. Build them all alike.")
    index, model = finite_states(env), models[0]
    if index is None or index.n_states != model.n_states or getattr(env.action_space, "n", None) != model.n_actions:
        raise NoModelError("the env's model has other states or actions than its spaces")
    if tested:
        ours = all(type(inner).__module__.startswith("sb3_lmc.") for inner in inners)
        for inner in inners:
            steps = (_OWN_TEST_STEPS if ours else _TEST_STEPS) // len(inners)
            if found := disagreement(model, inner, index, steps, must_end):
                raise NoModelError(f"the env's model doesn't match its real steps ({found})")
    return model
