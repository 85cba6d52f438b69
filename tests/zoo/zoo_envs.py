"""A user's env module, for `--gym-packages`."""

import os
import signal

import gymnasium as gym
import numpy as np

IMPORTED_BY = os.getpid()


class Fussy(gym.Env):
    """One of its actions is illegal at each step. It sends its process the signal in SIGNAL_AT="name:step"."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length=7, render_mode=None):
        self.length, self.render_mode, self.total = length, render_mode, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        self.illegal = self.np_random.integers(3)
        return self.np_random.random(2, np.float32)

    def action_masks(self):
        return np.arange(3) != self.illegal

    def step(self, action):
        if action == self.illegal:
            raise RuntimeError("illegal action")
        self.steps, self.total = self.steps + 1, self.total + 1
        name, _, step = os.environ.get("SIGNAL_AT", "").partition(":")
        if step == str(self.total):
            signal.raise_signal(getattr(signal, name))
            # A job scheduler signals a worker and its parent alike.
            if os.getpid() != IMPORTED_BY:
                os.kill(IMPORTED_BY, getattr(signal, name))
        return self.draw(), float(action), False, self.steps == self.length, {}

    def render(self):
        return np.full((16, 16, 3), 30 * self.steps, np.uint8)


gym.register("Fussy-v0", Fussy)


class Tape(gym.Env):
    """Each episode shows the same views of a grid, whatever is done. `PLAYED` gets the actions of each that ends.

    rl-zoo samples its actions on an env with "minigrid" in its entry point, so `minigrid_tape` makes it.
    """

    metadata = Fussy.metadata
    observation_space = gym.spaces.Box(0, 3, (2, 2), np.int64)
    action_space = gym.spaces.Discrete(4)
    views = np.random.default_rng(0).integers(0, 4, (4, 2, 2))[np.arange(13) % 4]
    masks = np.arange(4) != np.arange(13)[:, None] % 3

    def __init__(self, masked=False, render_mode=None):
        self.render_mode = render_mode
        if masked:
            self.action_masks = lambda: self.masks[len(self.actions)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []
        return self.views[0], {}

    def step(self, action):
        reward = (action + len(self.actions)) % 4 / 40  # No two actions are worth the same.
        self.actions.append(int(action))
        if ends := len(self.actions) == 12:
            PLAYED.append(self.actions)
        return self.views[len(self.actions)], reward, ends, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


PLAYED = []
minigrid_tape = Tape
gym.register("Tape-v0", f"{__name__}:minigrid_tape")
