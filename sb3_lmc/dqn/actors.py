"""Actors turn Q-values into actions. They also keep any state that lasts for an episode, such as a bootstrap head."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_lmc.buffers.actions import columns_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.learners import CompiledLearner, Learner
from sb3_lmc.optim.noise import fill_normal

Memory = dict[str, Any]
State = tuple[np.ndarray, ...] | None


@dataclass(slots=True)
class Situation:
    """What an actor chooses from, with a row for each env or observation. Actions are counted from 0.

    With `action_heads="factored"`, an action is a row with one choice for each dimension. Values, scores and masks
    then have an entry for each choice of each dimension, with the dimensions concatenated.

    :param observations: A batch, as the network takes it.
    :param learner: Gives Q-values and snapshots of the weights.
    :param n_actions: The number of values in a row: of actions, of combinations, or of all dimensions' choices.
    :param masks: (rows, actions), true where an action is legal. None if all are.
    :param epsilon: The agent's current probability of a random action.
    :param rng: Draw from this and nothing else, so that a seed fixes the run and a checkpoint resumes it.
    :param training: Whether the actions are for a step of `learn`, and not for a user's `predict`.
    :param sample: The action space's own way to draw a random action, if it has one.
    :param groups: For factored heads, each dimension's number of choices. Otherwise empty.
    """

    observations: Any
    learner: Learner
    n_actions: int
    masks: np.ndarray | None
    epsilon: float
    rng: np.random.Generator
    training: bool = True
    sample: Callable[[], Any] | None = None
    groups: tuple[int, ...] = ()

    def values(self) -> np.ndarray:
        """Q as (rows, members, actions). The members are the chains or heads."""
        return self.learner.values(self.observations)

    def best(self, scores: np.ndarray) -> np.ndarray:
        """Each row's legal action with the highest score.

        :param scores: (rows, actions).
        """
        if self.masks is not None:
            # A legal action's score may be -inf or NaN, and must still win.
            scores = np.where(self.masks, np.nan_to_num(scores), -np.inf)
        return scores.take(columns_of(self.groups), 1).argmax(2) if self.groups else scores.argmax(1)

    def random_action(self, row: int) -> Any:
        """One of a row's legal actions, each as likely as the others.

        :param row: Which env or observation.
        """
        if self.groups:
            return self._random_choices(np.array([row]))[0]
        if self.masks is None:
            return int(self.rng.random() * self.n_actions) if self.sample is None else self.sample()
        legal = np.flatnonzero(self.masks[row])
        return int(legal[int(self.rng.random() * len(legal))])

    def _random_choices(self, rows: np.ndarray) -> np.ndarray:
        if self.masks is None and self.sample is not None:
            return np.array([self.sample() for _ in rows])
        draws = self.rng.random((len(rows), self.n_actions))
        return (draws if self.masks is None else draws + self.masks[rows]).take(columns_of(self.groups), 1).argmax(2)

    def with_epsilon(self, actions: np.ndarray, epsilon: float) -> np.ndarray:
        """`actions`, each replaced by a random one with probability `epsilon`. Factored dimensions are independent.

        :param actions: One for each row. They are changed in place.
        :param epsilon: The probability, from 0 to 1.
        """
        if epsilon > 0 and self.groups:
            if np.count_nonzero(is_random := self.rng.random(actions.shape) < epsilon):
                np.copyto(actions, self._random_choices(np.arange(len(actions))), where=is_random)
        elif epsilon > 0 and len(actions) == 1:  # the same draws, with no array
            if self.rng.random() < epsilon:
                actions[0] = self.random_action(0)
        elif epsilon > 0:
            for row, coin in enumerate(self.rng.random(len(actions)).tolist()):
                if coin < epsilon:
                    actions[row] = self.random_action(row)
        return actions


class Actor:
    """ε-greedy on the largest value that any chain or head gives an action. Subclass it for a new way to explore.

    Each episode has a memory, which is a dict that `begin_episode` creates. The other methods may change its values,
    but may not add keys. In training the actor keeps the memories, and `save` stores them. Outside training, `predict`
    returns them as its `state`.
    """

    memories: list[Memory | None] = []  # noqa: RUF012  It is replaced, never changed: a subclass needs no `__init__`.

    def begin_episode(self, situation: Situation) -> Memory:
        """The memory of a new episode.

        :param situation: The observations, with their Q-values, their masks and the random generator.
        """
        return {}

    def scores(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        """The scores that `explore` maximises, as (rows, actions).

        :param situation: The observations, with their Q-values, their masks and the random generator.
        :param memories: The memory of each row's episode.
        """
        values = situation.values()
        return values[:, 0] if values.shape[1] == 1 else values.max(1)

    def explore(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        """An action for each row: in training, and in `predict` with `deterministic=False`.

        :param situation: The observations, with their Q-values, their masks and the random generator.
        :param memories: The memory of each row's episode.
        """
        return situation.with_epsilon(situation.best(self.scores(situation, memories)), situation.epsilon)

    def exploit(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        """An action for each row, in `predict` with `deterministic=True`.

        :param situation: The observations, with their Q-values, their masks and the random generator.
        :param memories: The memory of each row's episode.
        """
        return situation.best(situation.values().sum(1))

    def exploit_remembers(self) -> bool:
        """Whether `exploit` needs the episodes' memories. If not, a deterministic `predict` makes no `state`."""
        return type(self).exploit is not Actor.exploit

    def observe(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """In training, each env's reward for the last action, and whether its episode has ended.

        :param rewards: In the env's own units.
        :param dones: True after a termination or a truncation.
        """

    def statistics(self) -> dict[str, float]:
        """Values to log, by key."""
        return {}

    def advice(self) -> str | None:
        """What to tell the user as `learn` returns, if anything. It is said only once."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What `save` keeps. Add to it whatever a subclass learns across episodes."""
        return {"memories": self.memories}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved state.

        :param state: What `state_dict` gave.
        """
        self.memories = state["memories"]

    def recall(self, situation: Situation, starts: list[bool]) -> list[Any]:
        """The memories of the episodes in training. `starts` marks the envs in which a new one begins.

        :param situation: The observations, with their Q-values, their masks and the random generator.
        :param starts: A flag for each env.
        """
        if len(self.memories) != len(starts):
            self.memories = [None] * len(starts)
        if True in starts or None in self.memories:
            kept = zip(starts, self.memories, strict=True)
            self.memories = [self.begin_episode(situation) if new or old is None else old for new, old in kept]
        return self.memories

    def predict(
        self, situation: Situation, rows: int, state: State, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, State]:
        """The actions, and the next `state`: an array for each key of the memories, with a row for each.

        :param situation: The observations, with their Q-values, their masks and the random generator.
        :param rows: The number of observations.
        :param state: What the last call returned, or None.
        :param episode_start: For each row, whether its memory is made afresh.
        :param deterministic: Whether to `exploit`, and not `explore`.
        """
        if deterministic and not self.exploit_remembers():
            return self.exploit(situation, []), state
        memories = [self.begin_episode(situation) for _ in range(rows)]
        if state is not None and memories[0]:
            goes_on = (
                np.ones(rows, bool) if episode_start is None else ~np.resize(np.asarray(episode_start, bool), rows)
            )
            if [len(column) for column in state] != [rows] * len(memories[0]):
                raise InputError(f"`state` must be what `predict` last returned for {rows} observations, or None.")
            for row in np.flatnonzero(goes_on):
                memories[row] = {key: column[row] for key, column in zip(memories[row], state, strict=True)}
        actions = (self.exploit if deterministic else self.explore)(situation, memories)
        return actions, tuple(_column([memory[key] for memory in memories]) for key in memories[0]) or state


def _column(values: list[Any]) -> np.ndarray:
    if all(isinstance(value, numbers.Number | np.bool_) for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def layer_noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """NoisyNet's factors sign(z) sqrt|z|, for standard normals z."""
    normals = np.empty(shape, np.float32)
    fill_normal(normals.reshape(-1), int(rng.bit_generator.random_raw()) >> 1, 0)
    return np.copysign(np.sqrt(np.abs(normals)), normals)


class SampleActor(Actor):
    """ε-greedy on a sample of Q: one member, a draw of the layers' noise, or the weights at an episode's start.

    :param draw_member: Gives the member that acts in a new episode, or None for the maximum over members.
    :param noise_size: How many factors the noisy layers take.
    :param hold: Keep the noise for an episode and, in training, the weights too.
    """

    def __init__(
        self, draw_member: Callable[[np.random.Generator], int | None], noise_size: int = 0, hold: bool = False
    ) -> None:
        self.draw_member, self.noise_size, self.hold = draw_member, noise_size, hold

    def begin_episode(self, situation: Situation) -> Memory:
        memory: Memory = {} if (member := self.draw_member(situation.rng)) is None else {"member": member}
        if self.hold and situation.training:
            memory["weights"] = situation.learner.snapshot()
        if self.hold and self.noise_size:
            memory["noise"] = layer_noise(situation.rng, self.noise_size)
        return memory

    def scores(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        learner, observations = situation.learner, situation.observations
        if self.hold and memories[0].keys() - {"member"}:
            own = (
                learner.values(row_of(observations, i), m.get("weights"), m.get("noise"))
                for i, m in enumerate(memories)
            )
            values = np.concatenate(list(own))
        else:
            noise = layer_noise(situation.rng, self.noise_size) if self.noise_size else None
            values = learner.values(observations, None, noise)
        if values.shape[1] == 1:
            return values[:, 0]
        if "member" not in memories[0]:
            return np.maximum.reduce(values, 1)
        return values[np.arange(len(values)), [memory["member"] for memory in memories]]

    def explore(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        """`Actor.explore`. Where the scores are plain Q-values, the compiled learner finds the best action itself."""
        learner = situation.learner
        is_plain = type(self) is SampleActor and situation.masks is None and not (self.noise_size or memories[0])
        if is_plain and type(learner) is CompiledLearner and not situation.groups:
            return situation.with_epsilon(learner.best_actions(situation.observations), situation.epsilon)
        return super().explore(situation, memories)

    def forget_weights(self, size: int) -> None:
        """Drop each memory whose weights no longer fit the network, which now has `size` trainable ones."""
        self.memories = [m if m and len(m.get("weights", range(size))) == size else None for m in self.memories]


def row_of(observations: Any, row: int) -> Any:
    """One row of a batch of observations, as a batch."""
    if isinstance(observations, dict):
        return {key: part[row : row + 1] for key, part in observations.items()}
    return observations[row : row + 1]
