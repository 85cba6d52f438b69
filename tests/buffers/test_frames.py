"""The buffer that shares frames, against a list that keeps every stack whole."""

import pickle

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from sb3_lmc import EpsilonDQN
from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.frames import FrameColumn, frame_stacks
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.atari import AtariWrapper

gym.register_envs(ale_py)
IMAGE = spaces.Box(0, 255, (9, 8, 1), np.uint8)
LARGE = spaces.Box(0, 255, (64, 64, 1), np.uint8)  # is compressed
GAMMA, N_STEPS = 0.5, 3


class Flicker(gym.Env):
    """Random frames, of which some repeat and some are blank, in episodes as short as one step."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=IMAGE, ending=0.1, repeats=0.2):
        self.observation_space, self.ending, self.repeats = pickle.loads(pickle.dumps(space)), ending, repeats

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.frame = self.observation_space.sample()
        return self.frame, {}

    def step(self, action):
        change, terminate, truncate = self.np_random.random(3)
        if change > self.repeats:
            self.frame = self.observation_space.sample()
        elif change < self.repeats / 2 and isinstance(self.frame, np.ndarray):
            self.frame = np.zeros_like(self.frame)
        return self.frame, float(self.np_random.integers(8)), terminate < self.ending, truncate < self.ending, {}


def flicker(space=IMAGE, n_envs=3, order=None, **options):
    return VecFrameStack(make_vec_env(lambda: Flicker(space, **options), n_envs, seed=0), 4, order)


def breakout():
    limit = {"max_num_frames_per_episode": 300}
    return VecFrameStack(make_vec_env("ALE/Breakout-v5", 2, 0, wrapper_class=AtariWrapper, env_kwargs=limit), 4)


MIXED = spaces.Dict({"image": IMAGE, "wide": spaces.Box(-1, 1, (20,)), "narrow": spaces.Box(-1, 1, (2,))})
ENVS = {
    "grey": (lambda: VecTransposeImage(flicker()), {None: (0, 4)}),
    "colour": (lambda: VecTransposeImage(flicker(spaces.Box(0, 255, (16, 15, 3), np.uint8))), {None: (0, 4)}),
    "large": (lambda: flicker(LARGE), {None: (-1, 4)}),
    "not_transposed": (flicker, {None: (-1, 4)}),
    "channels_first": (lambda: flicker(spaces.Box(0, 255, (2, 9, 8), np.uint8), 1), {None: (0, 4)}),
    "stacked_by_row": (lambda: VecTransposeImage(flicker(order="first")), {None: (1, 4)}),
    "dict": (lambda: VecTransposeImage(flicker(MIXED)), {"image": (0, 4), "wide": (-1, 4)}),
    "breakout": (lambda: VecTransposeImage(breakout()), {None: (0, 4)}),
}


def pick(observations, index):
    if isinstance(observations, dict):
        return {key: part[index].copy() for key, part in observations.items()}
    return observations[index].copy()


def join(rows):
    return (
        {key: np.stack([row[key] for row in rows]) for key in rows[0]} if isinstance(rows[0], dict) else np.stack(rows)
    )


def collect(env, buffer, history, steps):
    """Reset, then add to the buffer and to each env's plain list."""
    rng, observations = np.random.default_rng(len(history[0])), env.reset()
    firsts = [pick(observations, index) for index in range(env.num_envs)]
    for step in range(steps):
        current = [pick(observations, index) for index in range(env.num_envs)]
        actions = rng.integers(env.action_space.n, size=env.num_envs)
        observations, rewards, dones, infos = env.step(actions)
        following = [info.get("terminal_observation", pick(observations, i)) for i, info in enumerate(infos)]
        buffer.add(join(current), join(following), actions, rewards, dones, infos)
        for i, past in enumerate(history):
            past.append(
                {
                    "observations": (current[i], following[i], firsts[i]),
                    "reward": rewards[i],
                    "last": dones[i] or step == steps - 1,
                    "terminal": dones[i] and not infos[i]["TimeLimit.truncated"],
                    "truncated": infos[i]["TimeLimit.truncated"],
                }
            )
            if dones[i]:
                firsts[i] = pick(observations, i)


def assert_equal_samples(buffer, history):
    for env, past in enumerate(history):
        times = range(max(0, len(past) - buffer.buffer_size), len(past))
        slots = np.array([[time % buffer.buffer_size * buffer.n_envs + env for time in times]])
        batches = buffer.gather(slots, first=True)
        read = [batches.read(batches.rows[which[0]]) for which in batches.observations]
        for row, time in enumerate(times):
            count = next((k for k in range(1, N_STEPS) if past[time + k - 1]["last"]), N_STEPS)
            steps = past[time : time + count]
            expected = (steps[0]["observations"][0], steps[-1]["observations"][1], steps[0]["observations"][2])
            for found, observation in zip(read, expected, strict=True):
                assert contents(pick(found, row)) == contents(observation)
            assert batches.returns[0, row] == sum(step["reward"] * GAMMA**k for k, step in enumerate(steps))
            assert batches.discounts[0, row] == (0 if steps[-1]["terminal"] else GAMMA**count)


def contents(observation):
    parts = observation if isinstance(observation, dict) else {None: observation}
    return {key: (part.shape, part.dtype, part.tobytes()) for key, part in parts.items()}


def make_buffer(env, size):
    spaces_of_env = (env.observation_space, env.action_space)
    options = {"n_envs": env.num_envs, "n_steps": N_STEPS, "gamma": GAMMA, "stacks": frame_stacks(env)}
    return EpisodeReplayBuffer(size * env.num_envs, *spaces_of_env, **options)


@pytest.mark.parametrize("kind", ENVS)
def test_samples_equal_whole_stacks_across_resets_lives_envs_wrapping_and_saving(kind):
    make_env, stacks = ENVS[kind]
    env = make_env()
    assert frame_stacks(env) == stacks
    buffer, history = make_buffer(env, 50), [[] for _ in range(env.num_envs)]
    for steps in (2, 30, 90, 7, 45):
        collect(env, buffer, history, steps)
        assert_equal_samples(buffer, history)
        buffer = pickle.loads(pickle.dumps(buffer, 5))
        assert_equal_samples(buffer, history)
    assert {key for key, column in buffer.store.columns.items() if isinstance(column, FrameColumn)} == set(stacks)
    # In Breakout, within the time limit, the terminal steps are lost lives.
    assert all(any(step[ending] for past in history for step in past) for ending in ("terminal", "truncated"))


@pytest.mark.parametrize(("n_envs", "ending"), [(1, 0.005), (5, 0.005), (5, 0.3)])
def test_each_frame_is_stored_once_and_its_room_is_reused(n_envs, ending):
    env = VecTransposeImage(flicker(n_envs=n_envs, ending=ending, repeats=0))
    buffer, history = make_buffer(env, 100), [[] for _ in range(n_envs)]
    collect(env, buffer, history, 500)
    stacks = [stack for past in history for step in past[-100:] for stack in step["observations"]]
    distinct = {frame.tobytes() for stack in stacks for frame in stack}
    column = buffer.store.columns[None]
    assert len(distinct) <= np.count_nonzero(column.references) <= len(distinct) + n_envs
    assert len(column.references) < 1.15 * len(distinct)


def test_agents_share_frames_by_themselves_even_with_an_env_given_later():
    def shares(model):
        return isinstance(model.learn(5).replay_buffer.store.columns[None], FrameColumn)

    model = EpsilonDQN("MlpPolicy", flicker(), buffer_size=100)
    assert shares(model)
    model.save("model")
    loaded = EpsilonDQN.load("model")
    loaded.set_env(flicker())
    assert shares(loaded)
    assert shares(EpsilonDQN("MlpPolicy", VecNormalize(flicker(MIXED["wide"])), buffer_size=100))
    assert not shares(EpsilonDQN("MlpPolicy", make_vec_env(Flicker), buffer_size=100))


def test_a_buffer_too_large_for_memory_is_refused_at_its_shared_size(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 2e9}))
    model = EpsilonDQN("CnnPolicy", breakout(), buffer_size=1_000_000)
    with pytest.raises(InputError, match=r"needs 2\.6 GB, and 2\.0 GB .* `buffer_size` below 7"):
        model.learn(10)


def test_the_memory_check_follows_how_well_frames_compress(monkeypatch):
    class Fading(Flicker):
        """Blank for its first steps, as a game's first screens are."""

        blanks = 0

        def step(self, action):
            frame, *rest = super().step(action)
            self.blanks += 1
            return frame * (self.blanks > 5), *rest

        def reset(self, **options):
            return 0 * super().reset(**options)[0], {}

    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 3e9}))
    for kind, fits in ((Flicker, 0), (Fading, 5)):
        env = VecFrameStack(make_vec_env(kind, seed=0, env_kwargs={"space": LARGE, "ending": 0, "repeats": 0}), 4)
        buffer = make_buffer(env, 10**6)
        with pytest.raises(InputError, match="Set `buffer_size` below"):
            collect(env, buffer, [[]], 30)
        assert fits <= buffer.size() <= 2 * fits


def test_frames_that_grow_late_in_a_run_are_not_refused_for_the_memory_that_replay_has_itself_taken(monkeypatch):
    rng, size, packed = np.random.default_rng(0), 200, []
    space = spaces.Box(0, 255, (2, 64, 64), np.uint8)
    buffer = EpisodeReplayBuffer(size, space, spaces.Discrete(2), stacks={None: (0, 2)})
    # The machine has room for frames of 2,400 bytes. These have 1,200 random bytes at first, and then 2,000.
    monkeypatch.setattr("sb3_lmc.buffers.replay.available_memory", lambda: 2400 * size - sum(packed[-size:]))
    stack = np.zeros(space.shape, np.uint8)
    for step in range(2 * size):
        packed.append(1200 if step < size else 2000)
        frame = np.frombuffer(rng.bytes(packed[-1]).ljust(4096), np.uint8).reshape(64, 64)
        earlier, stack = stack, np.stack([stack[1], frame])
        buffer.add(earlier, stack, 0, 0.0, False, [{}])
    np.testing.assert_array_equal(buffer.next_observations[-1, 0], stack)


def test_a_games_frames_are_kept_compressed_and_those_of_an_earlier_file_become_so(monkeypatch):
    env, history = VecTransposeImage(breakout()), [[], []]
    with monkeypatch.context() as earlier:
        earlier.setattr("sb3_lmc.buffers.frame_lists.MIN_PACKED_BYTES", 10**9)
        collect(env, whole := make_buffer(env, 100), history, 130)
    assert whole.__getstate__()["store"]["columns"][None].keys() == {"table", "blocks", "references", "free"}
    file = pickle.dumps(whole, 5)
    buffer = pickle.loads(file)
    assert_equal_samples(buffer, history)
    assert len(pickle.dumps(buffer, 5)) < len(file) / 3
    collect(env, buffer, history, 40)
    assert_equal_samples(buffer, history)
    assert buffer.sample(4).observations.zero_().shape == (4, 4, 84, 84)  # a sample is the caller's to edit
    assert_equal_samples(buffer, history)
