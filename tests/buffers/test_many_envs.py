"""Storing many envs by whole arrays, against a buffer for each env."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

from sb3_lmc.buffers import EpisodeReplayBuffer

ENVS = 6
SPACES = {
    "continuous": spaces.Box(-1, 1, (2, 2)),
    "recurring": spaces.Discrete(20),
    "one_hot_at_first": spaces.MultiBinary(2),
    "large": spaces.Box(0, 255, (3, 30, 30), np.uint8),
}


def contents(buffer, slots):
    batches = buffer.gather(slots[None], first=True)
    return batches.read(batches.rows[batches.observations.ravel()]), batches.actions, batches.returns, batches.discounts


@pytest.mark.parametrize("size", [1, 9, 100])
@pytest.mark.parametrize("name", SPACES)
def test_envs_stored_together_hold_what_each_would_alone(name, size, monkeypatch):
    for module in ("store", "storing"):
        monkeypatch.setattr(f"sb3_lmc.buffers.{module}.LOOKUP_ROWS", 4)
    space, rng = SPACES[name], np.random.default_rng(0)
    space.seed(0)
    together, *alone = (
        EpisodeReplayBuffer(size * n, space, spaces.Discrete(3), n_envs=n, n_steps=3) for n in [ENVS] + [1] * ENVS
    )
    now = np.array([space.sample() for _ in range(ENVS)])
    for step in range(60):
        following, endings = np.array([space.sample() for _ in range(ENVS)]), rng.choice(4, ENVS, p=[0.7] + [0.1] * 3)
        infos = [{"TimeLimit.truncated": ending == 2} for ending in endings]
        parts = (now, following, rng.integers(3, size=ENVS), rng.normal(size=ENVS), endings % 3 > 0, infos)
        together.add(*parts)
        for env, buffer in enumerate(alone):
            buffer.add(*(part[env : env + 1] for part in parts))
        # Ending 3 is a reset that sets no `done`.
        now = np.array([space.sample() if ending else one for one, ending in zip(following, endings, strict=True)])
        together = pickle.loads(pickle.dumps(together)) if step == 30 else together
    positions = np.arange(together.size())
    for env, buffer in enumerate(alone):
        np.testing.assert_equal(contents(together, positions * ENVS + env), contents(buffer, positions))
    together.end_episodes()
    store = together.store
    counts = np.bincount(together.rows[positions].ravel(), minlength=len(store.references))
    assert store.references == counts.tolist()
    assert sorted(store.free) == np.flatnonzero(counts == 0).tolist()
