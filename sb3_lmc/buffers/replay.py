"""The replay buffer of the DQN agents."""

import secrets
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import CURRENT, FIRST, NEXT, Batches
from sb3_lmc.buffers.columns import ArrayColumn, Column, parts_of
from sb3_lmc.buffers.frames import FrameColumn
from sb3_lmc.buffers.inputs import TransitionReader
from sb3_lmc.buffers.pairs import PairIndex
from sb3_lmc.buffers.returns import fill_trail, follow, number_rows
from sb3_lmc.buffers.saved_state import ARRAYS, REPLAY_FORMAT, fill, state_of
from sb3_lmc.buffers.selectors import SAVED_SELECTORS, EvenSelector, Selector
from sb3_lmc.buffers.store import Observation, ObservationStore, as_bytes
from sb3_lmc.buffers.storing import close_episode, of_env, write_step
from sb3_lmc.common.checks import InputError
from sb3_lmc.common.memory import available_memory, require_memory
from sb3_lmc.persistence.files import check_format
from sb3_lmc.persistence.interrupts import uninterrupted

_TERMS = 2**16  # the most rewards that are held at once while returns are summed
# The bytes of a transition beside its observation: in the arrays, and in the index of pairs if there is one.
_BYTES, _INDEXED_BYTES = 48, 160


def _flat(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """As a routine reads it. A user may have put an array of another kind in the place of one of the buffer's."""
    return np.asarray(array, dtype).ravel()


class EpisodeReplayBuffer(ReplayBuffer):
    """A replay buffer that knows where episodes begin and end, for any observation space.

    It gives n-step returns that never cross into another episode, and each episode's first observation even after
    its first transition is overwritten. A transition continues an episode only if it starts at the observation
    where the last one ended, so resets that set no `done` are noticed too. Memory is reserved at the first `add`.

    :param buffer_size: The transitions that it holds, over all envs.
    :param observation_space: Any space of numbers, or a Dict of them.
    :param action_space: Discrete, MultiDiscrete or MultiBinary. For a Box, the agents give the space of its levels.
    :param device: Where `sample` puts its tensors.
    :param n_envs: The transitions in each `add`.
    :param optimize_memory_usage: Has no effect: every observation is stored once anyway.
    :param handle_timeout_termination: Whether to bootstrap when an episode ends at a time limit.
    :param n_steps: The most rewards that a return sums.
    :param gamma: The discount factor.
    :param even: Draw uniformly over distinct (observation, action) pairs, not over transitions.
    :param stacks: The frame stacks, as for `share_frames`. The agents find them by themselves.
    :param factored: Store each dimension's choice, and not the number of the combination.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        even: bool = False,
        stacks: dict[Any, tuple[int, int]] | None = None,
        factored: bool = False,
    ) -> None:
        if isinstance(action_space, spaces.Box):
            raise InputError("This buffer holds numbered actions. For a Box, give it the MultiDiscrete of the levels.")
        numbering = ActionNumbers(action_space, heads="factored" if factored else "joint")
        self.factored = bool(numbering.groups)
        self.n_actions, size = numbering.count, max(buffer_size // n_envs, 1)
        # ReplayBuffer.__init__ would allocate two copies of every observation.
        BaseBuffer.__init__(self, size, observation_space, numbering.numbered_space, device, n_envs)
        self.action_space, self._reader = action_space, TransitionReader(observation_space, numbering, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self.entries = spaces.flatdim(observation_space)  # of one observation
        self.rng = np.random.default_rng()
        self.even = even
        self.pairs: PairIndex | None = None
        self.selector = Selector()
        self.stacks = stacks or {}
        self._empty()

    def share_frames(self, stacks: dict[Any, tuple[int, int]]) -> None:
        """If still empty, store each frame of these stacks once: (axis, depth), by Dict key or else under None.

        :param stacks: As `frames.frame_stacks` finds them in an env.
        """
        if stacks and stacks != self.stacks and self.size() == 0:
            self.stacks = stacks
            self._empty()

    def reset(self) -> None:
        """Empty the buffer."""
        self._empty()

    @uninterrupted
    def _empty(self) -> None:
        self.pos, self.full, self.added = 0, False, 0
        self.identity = secrets.randbits(63)  # lets an agent recognise this buffer after a save and a load
        parts = parts_of(self.observation_space)
        self.store = ObservationStore({name: self._make_column(name, part) for name, part in parts.items()})
        # Untouched zeros take no memory. A buffer that can't fit is refused only when it is used.
        needed = (_BYTES + 8 * (self.action_dim - 1)) * self.buffer_size * self.n_envs
        self._allocate(self.buffer_size if needed < available_memory() else 0)
        self._surely_fits = False
        self._checked_bytes = 0
        self._drawn = np.zeros(0, np.int64)
        self.masks: np.ndarray | None = None  # (size, envs, 2, actions): legal at NEXT, and at FIRST
        # For each env in mid-episode: its latest observation's row and bytes, its first row and its first mask.
        self._open: list[tuple[int, bytes, int, np.ndarray | None] | None] = [None] * self.n_envs
        self._seen = np.zeros(0, np.int64)
        if type(self.selector) in SAVED_SELECTORS.values():
            self.selector = type(self.selector)(**self.selector.settings)
        self.pairs = None
        self.index_pairs(self.even)

    def _make_column(self, name: str | None, space: spaces.Space) -> Column:
        capacity = self.buffer_size * self.n_envs
        rows = capacity + capacity // 16 + 2 * self.n_envs  # an episode has one extra observation
        if name in self.stacks:
            return FrameColumn(space, rows, *self.stacks[name], self.n_envs)
        return ArrayColumn(space, rows)

    def _allocate(self, size: int) -> None:
        shape = (size, self.n_envs)
        self.rows = np.zeros((*shape, 3), np.int32)  # in the store: CURRENT, NEXT, FIRST
        self.actions = np.zeros((*shape, self.action_dim), np.int64)
        self.rewards, self.dones, self.timeouts = (np.zeros(shape, np.float32) for _ in range(3))
        self.ends = np.zeros(shape, bool)  # no later transition of this episode is stored
        # Each slot's pair as `pairs` was told it, since a user may edit `actions`.
        self.keys: np.ndarray | None = None
        self.marks: np.ndarray | None = None  # each transition's episodic bonus, which the explore preset fills in

    def _check_memory(self, obs: Observation, next_obs: Observation, masked: bool) -> None:
        """Raise an error unless a full buffer of such observations fits in memory. One-hot ones take little room."""
        capacity = self.buffer_size * self.n_envs
        of_actions = 8 * (self.action_dim - 1) + 2 * self.n_actions * masked
        beside = capacity * (_BYTES + self.selector.slot_bytes + _INDEXED_BYTES * (self.pairs is not None) + of_actions)
        needed = beside + max(self.store.expected_bytes(obs), self.store.expected_bytes(next_obs))
        if needed <= self._checked_bytes:
            return
        available = available_memory()
        if self.size():  # It has taken a part of what it needs, which is no longer counted as free.
            available += self.size() * self.store.present_bytes() // self.buffer_size
        if needed > available:
            raise InputError(
                f"A replay buffer of {capacity:,} transitions needs {needed / 1e9:.1f} GB, and {available / 1e9:.1f} "
                f"GB of memory is free. Set `buffer_size` below {int(capacity * available / needed):,}."
            )
        self._checked_bytes, self._surely_fits = needed, beside + self.store.expected_bytes(None) <= available

    @uninterrupted
    def index_pairs(self, even: bool) -> None:
        """Turn even replay on or off.

        :param even: Whether to draw uniformly over (observation, action) pairs.
        """
        self.even = self.store.merge_all = even
        if not even:
            self.pairs = self.keys = None
        elif self.pairs is None:
            self._merge_rows()
            self.pairs, self.keys = PairIndex(), np.zeros(self.rewards.shape, np.int64)
            for slot in range(self.size() * self.n_envs):
                self._index(self.pairs, slot)
        if self.pairs is not None:
            self.selector = EvenSelector(self.pairs)
        elif isinstance(self.selector, EvenSelector):
            self.selector = Selector()

    def select_by(self, kind: type[Selector], **settings: Any) -> None:
        """Sample with a selector of this class. It inherits the current selector's state if that has the same class.

        :param kind: A subclass of `Selector`, which is built from `settings`.
        """
        earlier = self.selector
        if type(earlier) is kind and earlier.settings == settings:
            return
        capacity = self.buffer_size * self.n_envs
        require_memory(kind.slot_bytes * capacity, f"Drawing from {capacity:,} transitions", "Lower `buffer_size`")
        selector, size = kind(**settings), self.size()
        if type(earlier) is kind:
            selector.load_state_dict(earlier.state_dict())
        elif kind is not Selector:
            for position in np.roll(np.arange(size), -self.pos).tolist():
                selector.stored(position * self.n_envs, self.rewards[position], self.dones[position])
        self.selector = selector

    def _merge_rows(self) -> None:
        """Make equal observations share a row. Without pairs, the store looks up only a few small ones."""
        store, rows = self.store, self.rows[: self.size()].reshape(-1)
        moved: dict[int, int] = {}
        unlisted = np.flatnonzero(~np.isin(rows, list(store.key_of)))
        if len(unlisted):
            self.end_episodes()
        for place, row in zip(unlisted.tolist(), rows[unlisted].tolist(), strict=True):
            if row in moved:
                store.hold(moved[row])
            else:
                observation = of_env(store.read(np.array([row])), 0)
                moved[row] = store.put(observation, as_bytes(observation))
            store.release(row)
            rows[place] = moved[row]

    def _index(self, pairs: PairIndex, slot: int) -> None:
        row, action = self.rows.item(3 * slot + CURRENT), self.actions_at(slot).tolist()
        assert self.keys is not None
        self.keys.flat[slot] = key = hash((row, *action)) if self.factored else row * self.n_actions + action
        pairs.add(key, slot)

    def _unindex(self, pairs: PairIndex, slot: int) -> None:
        assert self.keys is not None
        pairs.remove(self.keys.item(slot), slot)

    def actions_at(self, slots: Any) -> np.ndarray:
        """The numbered actions in some slots. Factored ones have a last axis for the dimensions.

        :param slots: Integers below `size() * n_envs`.
        """
        return self.actions.reshape(-1, self.action_dim).take(slots, 0) if self.factored else self.actions.take(slots)

    def starts_at(self, slots: np.ndarray) -> np.ndarray:
        """Whether the transition in each slot is the first that is stored of its episode.

        :param slots: Integers below `size() * n_envs`.
        """
        return self.ends.take((slots - self.n_envs) % (self.size() * self.n_envs))

    def times_at(self, slots: np.ndarray) -> np.ndarray:
        """The step in its episode of the transition in each slot, or -1 where the episode's start has been overwritten.

        :param slots: Integers below `size() * n_envs`.
        """
        rows, envs = np.divmod(slots, self.n_envs)
        # Put the oldest row first. An episode starts after each end.
        ends = np.roll(self.ends[: self.size()], -self.pos, 0)
        starts = np.maximum.accumulate(np.roll(ends, 1, 0) * np.arange(len(ends))[:, None], 0)
        rows = (rows - self.pos) % len(ends)
        return np.where(self.full & (starts[rows, envs] == 0), -1, rows - starts[rows, envs])

    @uninterrupted
    def end_episodes(self) -> None:
        """Declare that the envs were reset, so that the next transitions start new episodes."""
        for env in range(self.n_envs):
            close_episode(self, env)
        self.selector.interrupted()

    @uninterrupted
    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        masks: np.ndarray | None = None,
        next_masks: np.ndarray | None = None,
    ) -> None:
        """Store one transition from each env.

        :param obs: Each env's observation before the step.
        :param next_obs: Its observation after the step, before any reset.
        :param action: Counted from 0, whatever the space's `start`. A combination may be given as the env takes it,
            unless the buffer is `factored`.
        :param reward: Its reward.
        :param done: Whether its episode ended.
        :param infos: Its info, in which "TimeLimit.truncated" marks a time limit.
        :param masks: (envs, actions), the legal actions at `obs`. `next_masks` are those at `next_obs`.
        :param next_masks: The same at `next_obs`.
        """
        step = self._reader.read(obs, next_obs, action, reward, done, infos)
        if masks is not None or next_masks is not None:
            masks, next_masks = self._reader.masks(masks), self._reader.masks(next_masks)
        if not self._surely_fits:
            self._check_memory(step[0], step[1], masks is not None)
        if len(self.rows) < self.buffer_size:
            self._reserve()
        if masks is not None and self.masks is None:
            self.masks = np.ones((self.buffer_size, self.n_envs, 2, self.n_actions), bool)
        position = self.pos
        write_step(self, step, infos, masks, next_masks)
        if self.selector.follows_storing:
            self.selector.stored(position * self.n_envs, self.rewards[position], self.dones[position])
        self.pos, self.added = (position + 1) % self.buffer_size, self.added + 1
        self.full = self.full or self.pos == 0

    def _reserve(self) -> None:
        """Grow the arrays to full size. A file holds only their filled part."""
        for name in ARRAYS:
            if (filled := getattr(self, name)) is not None:
                setattr(self, name, np.zeros((self.buffer_size, *filled.shape[1:]), filled.dtype))
                getattr(self, name)[: len(filled)] = filled

    def draw(self, count: int, batch_size: int, env: VecNormalize | None = None, first: bool = False) -> Batches:
        """Draw `count` batches, with each episode's first observation if `first`.

        :param count: The number of batches.
        :param batch_size: The transitions in a batch.
        :param env: If given, it normalises observations and rewards.
        :param first: Whether to add each episode's first observation.
        """
        slots = self._choose(count, batch_size)
        batches = self.gather(slots, env, first)
        batches.weights = self.selector.weights(slots)
        return batches

    def _choose(self, count: int, batch_size: int) -> np.ndarray:
        if self.size() == 0:
            raise InputError("The replay buffer is empty. Call `learn` or `load_replay_buffer` first.")
        return self.selector.choose(self.rng, self.size() * self.n_envs, (count, batch_size))

    def gather(
        self,
        slots: np.ndarray,
        env: VecNormalize | None = None,
        first: bool = False,
        n_steps: int | None = None,
        gamma: float | None = None,
    ) -> Batches:
        """The batches at (G, B) slots. A transition's slot is its position times `n_envs`, plus its env.

        :param slots: Integers below `size() * n_envs`.
        :param env: If given, it normalises observations and rewards.
        :param first: Whether to add each episode's first observation.
        :param n_steps: If given, it is used in place of the buffer's `n_steps`.
        :param gamma: If given, it is used in place of the buffer's `gamma`.
        """
        flat, kinds = _flat(slots, np.int64), 3 if first else 2
        last, returns, discounts = self._returns(
            flat, env, n_steps or self.n_steps, self.gamma if gamma is None else gamma
        )
        if len(self._seen) < len(self.store.references):
            self._seen = np.zeros(2 * len(self.store.references), np.int64)
        observations, rows = np.empty(kinds * len(flat), np.int64), np.empty(kinds * len(flat), np.int64)
        stored = _flat(self.rows, np.int32)
        count = number_rows(flat, last, len(flat), kinds, stored, self._seen, len(self._seen), rows, observations)
        if count < 0:
            raise InputError("The replay buffer's `rows` name an observation that it doesn't hold. It is damaged.")
        rows = rows[:count]
        masks = None
        if self.masks is not None:
            masks = self.masks.reshape(-1, self.n_actions).take(
                np.array([2 * last.reshape(slots.shape), 2 * slots + 1]), axis=0
            )
        normalised = env is not None and env.norm_obs
        return Batches(
            rows=rows,
            read=partial(self._read, env),
            observations=observations.reshape(kinds, *slots.shape),
            actions=self.actions_at(slots),
            returns=returns.reshape(slots.shape),
            discounts=discounts.reshape(slots.shape),
            slots=slots,
            hot_positions=None if normalised else self.store.hot_positions(rows),
            masks=masks,
        )

    def current_masks(self, slots: np.ndarray) -> np.ndarray | None:
        """The legal actions at each slot's observation. At the oldest, only the action that was taken is known.

        :param slots: Integers below `size() * n_envs`.
        """
        if self.masks is None:
            return None
        before, both = (slots - self.n_envs) % (self.size() * self.n_envs), self.masks.reshape(-1, 2, self.n_actions)
        starts = self.starts_at(slots)
        is_first = self.rows.take(3 * slots + CURRENT) == self.rows.take(3 * slots + FIRST)
        masks = np.where(starts[..., None], both[slots, 1] & is_first[..., None], both[before, 0])
        np.put_along_axis(masks, self._reader.numbering.outputs(self.actions_at(slots)), True, -1)
        return masks

    def trail(self, slots: np.ndarray, steps: int, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """The slots whose rewards an n-step return sums, and their weights, each as (steps, *slots.shape).

        :param slots: Integers below `size() * n_envs`.
        :param steps: The most rewards that a return sums.
        :param gamma: The discount factor.
        """
        stored, size = (_flat(self.ends, np.bool_), _flat(self.dones)), slots.size
        filled = min(self.size() * self.n_envs, *map(len, stored))
        trail, weights = np.empty(steps * size, np.int64), np.empty(steps * size, np.float32)
        if not fill_trail(_flat(slots, np.int64), size, stored, filled, self.n_envs, steps, gamma, trail, weights):
            raise IndexError(f"A slot is outside the {filled} that this buffer has filled.")
        return trail.reshape(steps, *slots.shape), weights.reshape(steps, *slots.shape)

    def _returns(
        self, slots: np.ndarray, env: VecNormalize | None, n_steps: int, discount: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each slot: the last slot of its return, that return, and the discount of the value after it."""
        shape, size, steps = self.ends.shape, len(slots), max(n_steps, 1)
        if not (
            self.rows.shape == (*shape, 3) and shape == self.rewards.shape == self.dones.shape == self.timeouts.shape
        ):
            raise InputError(f"The replay buffer's `rewards`, `dones` and `timeouts` need the shape {shape}.")
        stored = (_flat(self.rewards), _flat(self.ends, np.bool_), _flat(self.dones), _flat(self.timeouts))
        last, returns, discounts = np.empty(size, np.int64), np.empty(size, np.float32), np.empty(size, np.float32)
        filled, gamma = min(self.size() * self.n_envs, self.rewards.size), np.float32(discount)
        if not follow(slots, size, stored, filled, self.n_envs, steps, gamma, last, returns, discounts):
            raise IndexError(f"A slot is outside the {filled} that this buffer has filled.")
        if env is not None or type(self)._normalize_reward is not BaseBuffer._normalize_reward:
            chunk = max(_TERMS // steps, 1)
            for start in range(0, size, chunk):  # Each reward is normalised, and clipped, before the sum.
                trail, weights = self.trail(slots[start : start + chunk], steps, float(gamma))
                returns[start : start + chunk] = np.add.reduce(
                    self._normalize_reward(stored[0].take(trail), env) * weights
                )
        return last, returns, discounts

    def _read(self, env: VecNormalize | None, rows: np.ndarray) -> Observation:
        return self._normalize_obs(self.store.read(rows), env)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """One batch in SB3's form, with n-step `rewards` and `discounts`.

        :param batch_size: The transitions in a batch.
        :param env: If given, it normalises observations and rewards.
        """
        self._drawn = self._choose(1, batch_size)[0]
        return self._get_samples(self._drawn // self.n_envs, env=env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        """As in SB3, `batch_inds` are positions. Each gets a random env, unless `sample` has just chosen one."""
        slots, positions = self._drawn, np.asarray(batch_inds)
        self._drawn = slots[:0]
        if not np.array_equal(slots // self.n_envs, positions):
            slots = positions % self.buffer_size * self.n_envs + self.rng.integers(self.n_envs, size=len(positions))
        batches = self.gather(slots[None], env)

        def observations(which: int) -> Any:
            read = batches.read(batches.rows[batches.observations[which, 0]])
            if isinstance(read, dict):
                return {key: self.to_torch(part) for key, part in read.items()}
            return self.to_torch(read)

        dones = (batches.discounts == 0).astype(np.float32)
        numbers = (batches.actions, dones, batches.returns, batches.discounts)
        actions, *rest = (self.to_torch(values.reshape(len(slots), -1)) for values in numbers)
        kind = DictReplayBufferSamples if isinstance(self.observation_space, spaces.Dict) else ReplayBufferSamples
        return kind(observations(CURRENT), actions, observations(NEXT), *rest)

    def _copy_of(self, which: int) -> Any:
        def padded(part: np.ndarray) -> np.ndarray:
            whole = np.zeros((max(len(self.rewards), self.size()), self.n_envs, *part.shape[1:]), part.dtype)
            whole[: self.size()] = part.reshape(self.size(), *whole.shape[1:])
            whole.flags.writeable = False  # an edit would not reach the store
            return whole

        read = self.store.read(self.rows[: self.size(), :, which].reshape(-1))
        return {key: padded(part) for key, part in read.items()} if isinstance(read, dict) else padded(read)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A read-only copy of the observations, with SB3's shape (`buffer_size`, envs, ...) and zeros where empty."""
        return self._copy_of(CURRENT)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """A read-only copy of the next observations, in the form of `observations`."""
        return self._copy_of(NEXT)

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, _OWN_ATTRIBUTES)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("This replay buffer", state["format_version"], REPLAY_FORMAT)
        EpisodeReplayBuffer.__init__(self, **state["arguments"])
        fill(self, state)


# Any other attribute is a subclass's or a user's, and is saved as it is.
_OWN_ATTRIBUTES = frozenset(vars(EpisodeReplayBuffer(1, spaces.Discrete(1), spaces.Discrete(1), "cpu")))
