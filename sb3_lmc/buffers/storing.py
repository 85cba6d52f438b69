"""Writes one step of the envs into an `EpisodeReplayBuffer`, whose `add` has read and checked it.

A transition holds a reference to each of its three observations' rows. An env in mid-episode holds one to its latest
observation, which its next transition takes over, and one to its first.
"""

import itertools
import operator
import struct
from typing import Any

import numpy as np

from sb3_lmc.buffers.columns import ArrayColumn
from sb3_lmc.buffers.store import LOOKUP_BYTES, LOOKUP_ROWS, Observation, ObservationStore, as_bytes

# With fewer envs than this, NumPy's calls cost more than a loop does.
_MANY = 4


def of_env(observations: Any, env: int) -> Observation:
    """One observation of a batch."""
    if isinstance(observations, dict):
        return {key: part[env] for key, part in observations.items()}
    return observations[env]


def close_episode(buffer: Any, env: int) -> None:
    """Release the references that an env's current episode holds, if it is in an episode."""
    if (episode := buffer._open[env]) is not None:
        buffer.store.release(episode[0])
        buffer.store.release(episode[2])
        buffer._open[env] = None


def _open_episode(buffer: Any, env: int, observation: Observation, contents: bytes, masks: Any) -> tuple:
    close_episode(buffer, env)
    row = buffer.store.put(observation, contents)
    buffer.store.hold(row)
    buffer._open[env] = episode = (row, contents, row, None if masks is None else masks[env].copy())
    return episode


def _end_episode(buffer: Any, env: int, info: dict[str, Any]) -> None:
    buffer.timeouts[buffer.pos, env] = buffer.handle_timeout_termination and bool(info.get("TimeLimit.truncated"))
    close_episode(buffer, env)


def write_step(buffer: Any, step: tuple, infos: list[dict[str, Any]], masks: Any, next_masks: Any) -> None:
    """Fill the buffer's present position.

    :param step: What `TransitionReader.read` gives.
    :param infos: Each env's info dict.
    :param masks: (envs, actions) or None, the legal actions before the step. `next_masks` are those after it.
    """
    is_plain = buffer.n_envs >= _MANY and buffer.pairs is None and buffer.masks is None
    if is_plain and type(buffer.store.columns.get(None)) is ArrayColumn and step[0].size:
        return _write_together(buffer, step, infos)
    obs, next_obs, actions, rewards, dones = step
    position, store, pairs = buffer.pos, buffer.store, buffer.pairs
    for env in range(buffer.n_envs):
        place = (position, env)
        if buffer.full:
            if pairs is not None:
                buffer._unindex(pairs, position * buffer.n_envs + env)
            for row in buffer.rows[place].tolist():
                store.release(row)
        if type(obs) is np.ndarray:
            current, following = obs[env], next_obs[env]
            contents, next_contents = current.tobytes(), following.tobytes()
        else:
            current, following = of_env(obs, env), of_env(next_obs, env)
            contents, next_contents = as_bytes(current), as_bytes(following)
        episode = buffer._open[env]
        if episode is not None and episode[1] == contents:
            buffer.ends[position - 1, env] = False
        else:
            episode = _open_episode(buffer, env, current, contents, masks)
        row, _, first_row, first_mask = episode
        next_row = store.put(following, next_contents)
        store.hold(next_row)
        store.hold(first_row)
        buffer._open[env] = (next_row, next_contents, first_row, first_mask)
        rows = buffer.rows[place]
        rows[0], rows[1], rows[2] = row, next_row, first_row
        buffer.actions[place], buffer.rewards[place] = actions[env], rewards[env]
        buffer.dones[place], buffer.timeouts[place], buffer.ends[place] = float(dones[env]), 0.0, True
        if buffer.masks is not None:
            buffer.masks[position, env, 0] = True if next_masks is None else next_masks[env]
            buffer.masks[position, env, 1] = True if first_mask is None else first_mask
        if dones[env]:
            _end_episode(buffer, env, infos[env])
        if pairs is not None:
            buffer._index(pairs, position * buffer.n_envs + env)


def _contents(observations: np.ndarray) -> list[bytes]:
    """`as_bytes` of each."""
    return np.frombuffer(observations.tobytes(), f"V{observations.nbytes // len(observations)}").tolist()


def _put_all(store: ObservationStore, observations: np.ndarray, contents: list[bytes]) -> list[int]:
    """`store.put` for each observation, but with one write for all where none is to be looked up or listed."""
    column: Any = store.columns[None]
    count, free, references = len(contents), store.free, store.references
    may_list = len(store.row_of) < LOOKUP_ROWS and len(contents[0]) <= LOOKUP_BYTES
    has_room = len(references) + count - len(free) <= len(column.data)
    if column.one_hot or may_list or not has_room or not store.row_of.keys().isdisjoint(contents):
        return list(map(store.put, observations, contents))
    rows = free[-count:]
    del free[-count:]
    for row in rows:
        references[row] = 1
    if rows:
        column.data[rows] = observations[: len(rows)]
    start, new = len(references), count - len(rows)
    column.data[start : start + new], column.used = observations[len(rows) :], start + new
    references += [1] * new
    return [*rows, *range(start, start + new)]


def _write_together(buffer: Any, step: tuple, infos: list[dict[str, Any]]) -> None:
    """`write_step` by whole arrays. Only the counts of references, and episodes that begin or end, go one by one."""
    obs, next_obs, actions, rewards, dones = step
    position, store, references = buffer.pos, buffer.store, buffer.store.references
    for row in buffer.rows[position].ravel().tolist() if buffer.full else ():
        if references[row] > 1:
            references[row] -= 1
        else:
            store.release(row)
    contents, next_contents = _contents(obs), _contents(next_obs)
    starts = bytes(map(operator.ne, [episode and episode[1] for episode in buffer._open], contents))
    earlier_ends = buffer.ends[position - 1]
    earlier_ends &= np.frombuffer(starts, bool)
    for env in itertools.compress(range(len(obs)), starts):
        _open_episode(buffer, env, obs[env], contents[env], None)
    rows, _, first_rows, first_masks = zip(*buffer._open, strict=True)
    next_rows = _put_all(store, next_obs, next_contents)
    named = (*rows, *next_rows, *first_rows)
    for row in named[len(obs) :]:
        references[row] += 1
    buffer._open = list(zip(next_rows, next_contents, first_rows, first_masks, strict=True))
    buffer.rows[position] = np.ndarray((len(obs), 3), np.intc, struct.pack(f"{len(named)}i", *named), order="F")
    buffer.actions[position, :, slice(None) if buffer.factored else 0] = actions
    buffer.rewards[position], buffer.dones[position] = rewards, dones
    buffer.timeouts[position], buffer.ends[position] = 0, True
    for env in itertools.compress(range(len(obs)), dones):
        _end_episode(buffer, env, infos[env])
