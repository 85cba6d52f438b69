"""Testing a model against real steps of its environment."""

import collections
import contextlib
import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_lmc.confidence.thresholds import MIXTURE, rates
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.persistence.generators import generators_kept

# The chance that a true model is rejected.
FALSE_ALARM = 1e-9
# The row of the starts.
_START = -1


def _twin(env: gym.Env) -> gym.Env:
    """A copy that can be stepped without touching `env`. It shares only what can't be copied, such as a window."""
    twin = copy.copy(env)
    if type(env).__module__.startswith("sb3_lmc."):
        return twin
    # One attribute at a time, because a copy of an `EzPickle` env is built anew from its first arguments.
    memo: dict[int, Any] = {id(env): twin}
    for name, value in vars(env).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        with contextlib.suppress(Exception):  # Copying can raise anything.
            vars(twin)[name] = copy.deepcopy(value, trial := dict(memo))
            memo = trial
    return twin


def disagreement(mdp: FiniteMDP, env: gym.Env, index: StateIndex, steps: int, must_end: bool) -> str | None:
    """How about `steps` real steps of an unwrapped env contradict `mdp`, if they do.

    Episodes take turns to follow the model's best policy, which is the one that would be certified, to stray from it
    now and then, and to act at random. A copy is stepped, and the global generators are put back.

    :param must_end: The env must end its episodes at the model's horizon by itself.
    """
    with generators_kept():
        return _disagreement(mdp, _twin(env), index, steps, must_end)


def _disagreement(mdp: FiniteMDP, env: gym.Env, index: StateIndex, steps: int, must_end: bool) -> str | None:
    rng = np.random.default_rng(0)
    env.np_random, env.render_mode = np.random.default_rng(1), None
    best, state_of = mdp.optimal_policy(), index.state_of
    rows_per_step = 0 if mdp.stationary else mdp.n_states * mdp.n_actions
    first_action = int(getattr(env.action_space, "start", 0))
    seen: collections.Counter = collections.Counter()
    while steps > 0:
        for straying in (0.0, 0.2, 1.0):
            strays = (rng.random(mdp.horizon) < straying).tolist()
            others = rng.integers(mdp.n_actions, size=mdp.horizon).tolist()
            state = state_of(env.reset()[0])
            seen[_START, state, 0.0, False] += 1
            for step in range(mdp.horizon):
                action = others[step] if strays[step] else best.item(step, state)
                row = step * rows_per_step + state * mdp.n_actions + action
                observation, reward, terminated, truncated, _ = env.step(action + first_action)
                state, last, steps = state_of(observation), step == mdp.horizon - 1, steps - 1
                if truncated and not (terminated or last):
                    return f"it was truncated after {step + 1} of {mdp.horizon} steps"
                if must_end and last and not (terminated or truncated):
                    return f"an episode went on past {mdp.horizon} steps, so `horizon` must be given"
                # On the last step `terminated` may be a time limit, and changes nothing.
                seen[row, state, float(reward), None if last else bool(terminated)] += 1
                if terminated:
                    break
    by_row = collections.defaultdict(list)
    for (row, *outcome), count in seen.items():
        by_row[row, outcome[2] is None].append((*outcome, count))
    log_union = math.log(2 * len(mdp.offsets) / FALSE_ALARM)
    return next(filter(None, (_against_row(mdp, row, shown, log_union) for (row, _), shown in by_row.items())), None)


def _against_row(mdp: FiniteMDP, row: int, shown: list[tuple], log_union: float) -> str | None:
    """Compare (next state, reward, terminated, count) tuples with one row of the model."""
    if row == _START:
        place, probs, states = "a reset", mdp.start, np.arange(mdp.n_states)
        rewards, ends = np.zeros((2, mdp.n_states))
    else:
        state, action = divmod(row % (mdp.n_states * mdp.n_actions), mdp.n_actions)
        place = f"action {action} in state {state}"
        _, probs, states, rewards, ends = (column[mdp.offsets[row] : mdp.offsets[row + 1]] for column in mdp.outcomes)
    tally: collections.Counter = collections.Counter()
    for reached, reward, terminated, count in shown:
        fits = (states == reached) & (mdp.unbounded_noise | (abs(rewards - reward) <= 1e-6 * abs(reward) + 1e-12))
        if terminated is not None:
            fits &= ends == terminated
        if not (chance := probs[fits].sum()):
            ending = "" if row == _START else f" with reward {reward:g}" + " and ended the episode" * bool(terminated)
            return f"{place} led to state {reached}{ending}, which the model rules out"
        tally[fits.argmax(), chance] += count
    total = sum(tally.values())
    distance = sum(count / total * math.log(count / total / chance) for (_, chance), count in tally.items())
    if distance > rates(MIXTURE, len(probs), log_union, -math.inf, float(total), len(tally))[0]:
        return f"in {total:,} tries, {place} had other frequencies than the model's probabilities"
    return None
