"""The replay buffer against a plain list of transitions."""

import pickle
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import CURRENT, FIRST, NEXT
from sb3_lmc.common.checks import InputError

ACTIONS = spaces.Discrete(3)
SPACES = {
    "continuous": spaces.Box(-1, 1, (2, 2)),
    "discrete": spaces.Discrete(4),
    "binary": spaces.MultiBinary(2),  # one-hot at first, by chance, and then not
    "large": spaces.Box(0, 255, (3, 40, 40), np.uint8),
    "dict": spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiDiscrete([2, 2])),
}


def stack(observations):
    if isinstance(observations[0], dict):
        return {key: np.stack([one[key] for one in observations]) for key in observations[0]}
    return np.stack(observations)


def play(buffer, steps, seed):
    """Fill a buffer with random episodes. Return each env's transitions, each with its episode's number and start."""
    rng, space, n_envs = np.random.default_rng(seed), buffer.observation_space, buffer.n_envs
    space.seed(seed)

    def state():
        return {"obs": space.sample(), "mask": rng.random(3) < 0.5}

    history, now = [[] for _ in range(n_envs)], [state() for _ in range(n_envs)]
    firsts = list(now)
    for _ in range(steps):
        if rng.random() < 0.05:  # as after a second `learn`
            buffer.end_episodes()
            now = [state() for _ in range(n_envs)]
            firsts = list(now)
        following, actions = [state() for _ in range(n_envs)], rng.integers(3, size=n_envs)
        rewards, endings = rng.normal(size=n_envs).astype(np.float32), rng.choice(3, n_envs, p=[0.8, 0.1, 0.1])
        observations = (stack([one["obs"] for one in states]) for states in (now, following))
        masks = (stack([one["mask"] for one in states]) for states in (now, following))
        infos = [{"TimeLimit.truncated": ending == 2} for ending in endings]
        buffer.add(*observations, actions, rewards, endings > 0, infos, *masks)
        for env in range(n_envs):
            step = {"now": now[env], "next": following[env], "first": firsts[env], "terminated": endings[env] == 1}
            history[env].append(step | {"action": actions[env], "reward": rewards[env]})
            now[env] = following[env]
            if endings[env]:
                now[env] = firsts[env] = state()
    return history


def observation(batches, which):
    read = batches.read(batches.rows[batches.observations[which, 0]])
    return {key: part[0] for key, part in read.items()} if isinstance(read, dict) else read[0]


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(("n_envs", "n_steps", "size", "even"), [(1, 1, 200, False), (3, 4, 7, True), (1, 3, 1, False)])
def test_every_slot_matches_a_plain_history(space, n_envs, n_steps, size, even):
    steps = 100
    buffer = EpisodeReplayBuffer(size * n_envs, SPACES[space], ACTIONS, "cpu", n_envs, n_steps=n_steps, gamma=0.9)
    buffer.index_pairs(even)
    history = play(buffer, steps, seed=size)
    buffer = pickle.loads(pickle.dumps(buffer))
    for env, transitions in enumerate(history):
        for time in range(max(0, steps - size), steps):
            step = transitions[time]
            window = [later for later in transitions[time : time + n_steps] if later["first"] is step["first"]]
            batches = buffer.gather(np.array([[time % size * n_envs + env]]), first=True)
            assert batches.actions.item() == step["action"]
            starts = time == max(0, steps - size) or transitions[time - 1]["first"] is not step["first"]
            assert buffer.starts_at(batches.slots).item() == starts
            expected = sum(0.9**k * later["reward"] for k, later in enumerate(window))
            assert batches.returns.item() == pytest.approx(expected, abs=1e-5)
            assert batches.discounts.item() == pytest.approx(0 if window[-1]["terminated"] else 0.9 ** len(window))
            for which, state in ((CURRENT, step["now"]), (NEXT, window[-1]["next"]), (FIRST, step["first"])):
                np.testing.assert_equal(observation(batches, which), state["obs"])
            np.testing.assert_equal(
                batches.masks[:, 0, 0], np.array([window[-1]["next"]["mask"], step["first"]["mask"]])
            )


def add(buffer, obs, next_obs, action=0, reward=1.0, done=False):
    buffer.add(*(np.array([value]) for value in (obs, next_obs, action, reward, done)), [{}])


def test_a_jump_in_the_observations_starts_a_new_episode():
    buffer = EpisodeReplayBuffer(10, spaces.Discrete(9), ACTIONS, n_steps=3, gamma=0.5)
    for obs, next_obs in ((0, 1), (1, 2), (5, 6)):
        add(buffer, obs, next_obs)
    batches = buffer.gather(np.array([[0, 1, 2]]), first=True)
    assert batches.returns.tolist() == [[1.5, 1, 1]]
    assert batches.read(batches.rows)[batches.observations[:, 0]].tolist() == [[0, 1, 5], [2, 2, 6], [0, 0, 5]]
    assert len(batches.rows) == 5
    with pytest.raises(IndexError, match="outside the 3"):
        buffer.gather(np.array([[0, 3]]))


def test_long_returns_are_summed_in_parts():
    buffer = EpisodeReplayBuffer(500, spaces.Discrete(501), ACTIONS, n_steps=400, gamma=1)
    for obs in range(500):
        add(buffer, obs, obs + 1)
    slots = np.arange(500).reshape(5, 100)
    np.testing.assert_equal(buffer.gather(slots).returns, np.minimum(400, 500 - slots))


def test_rows_are_reused_so_memory_follows_the_capacity():
    buffer = EpisodeReplayBuffer(20, SPACES["continuous"], ACTIONS)
    play(buffer, 2000, seed=0)
    assert len(buffer.store.references) < 2 * 20


def test_one_hot_observations_take_four_bytes():
    buffer, eye = EpisodeReplayBuffer(10**6, spaces.Box(0, 1, (5000,)), ACTIONS), np.eye(30, 5000, dtype=np.float32)
    for state in range(29):
        add(buffer, eye[state], eye[state + 1])
    assert buffer.store.columns[None].data.nbytes < 5e6
    np.testing.assert_array_equal(buffer.next_observations[:29, 0], eye[1:])


def test_even_replay_weights_pairs_equally_and_forgets_overwritten_ones():
    buffer = EpisodeReplayBuffer(100, spaces.Discrete(9), ACTIONS, even=True)
    buffer.rng = np.random.default_rng(0)
    for obs, action, times in ((8, 0, 30), (1, 0, 96), (1, 1, 1), (2, 1, 3)):
        for number in range(times):
            add(buffer, obs, 0, action, reward=number, done=True)
    samples = buffer.sample(30_000)
    counts = Counter(zip(samples.observations.tolist(), samples.actions.flatten().tolist(), strict=True))
    assert counts == pytest.approx({(1, 0): 10_000, (1, 1): 10_000, (2, 1): 10_000}, rel=0.04)
    within = Counter(samples.rewards[samples.observations == 2].flatten().tolist())
    assert within == pytest.approx(dict.fromkeys(range(3), 3333), rel=0.07)


@pytest.mark.parametrize("even", [False, True])
def test_a_saved_buffer_carries_on_like_the_original(even):
    original = EpisodeReplayBuffer(40, SPACES["dict"], ACTIONS, n_envs=2, n_steps=2, even=even)
    play(original, 13, seed=0)
    results = []
    for buffer in (pickle.loads(pickle.dumps(original)), original):
        play(buffer, 15, seed=1)
        buffer.rng = np.random.default_rng(2)
        samples = buffer.sample(200)
        results.append([samples.rewards.tolist(), samples.next_observations["b"].tolist()])
    assert results[0] == results[1]


def test_a_buffer_that_cannot_fit_is_refused_at_the_first_step_and_not_before():
    space = spaces.Box(0, 255, (3, 500, 500), np.uint8)
    buffer = EpisodeReplayBuffer(10**8, space, ACTIONS)
    with pytest.raises(InputError, match="Set `buffer_size` below"):
        add(buffer, space.sample(), space.sample())


def test_a_file_from_a_later_release_is_refused():
    buffer = EpisodeReplayBuffer(5, spaces.Discrete(2), ACTIONS)
    with pytest.raises(InputError, match="Upgrade"):
        buffer.__setstate__(buffer.__getstate__() | {"format_version": 99})
