"""What our environments share: encoded observations, the step count, a lazy model and rendering."""

import functools
import operator
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_lmc.common.checks import InputError, choice, integer
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.mdp.encodings import KINDS, Encoding
from sb3_lmc.mdp.outcomes import check_size

COLOURS = {
    "@": (230, 90, 30),  # the agent
    "G": (250, 200, 40),  # the main reward
    "g": (180, 210, 140),  # a small reward
    "X": (130, 60, 130),  # a trap
    ".": (205, 225, 240),
    "#": (60, 65, 75),
    " ": (255, 255, 255),
}


def structure_seed(name: str, value: Any) -> int:
    """Read a seed for `np.random.RandomState`, whose frozen stream keeps an env the same under any NumPy."""
    return integer(name, value, at_least=0, at_most=2**32 - 1)


class FiniteEnv(gym.Env):
    """An episodic env over states 0..n_states-1. A subclass gives `_first_state`, `_move` and `_build_mdp`.

    :param n_states: The number of states.
    :param n_actions: The number of actions.
    :param horizon: The number of steps in an episode.
    :param observation: How a state is shown: "index", "one_hot", "thermometer" or "random_code".
    :param mapping_seed: Fixes the random codes, and whatever else the env shuffles.
    :param render_mode: "ansi", "rgb_array", or "human", which prints the text at every step.
    """

    metadata = {"render_modes": ["human", "ansi", "rgb_array"], "render_fps": 8}  # noqa: RUF012
    # Whether the last step is `terminated`, as opposed to `truncated`.
    _terminates_at_horizon = False

    def __init__(
        self, n_states: int, n_actions: int, horizon: int, observation: str, mapping_seed: int, render_mode: str | None
    ) -> None:
        check_size(horizon, n_states, n_actions)
        self.n_states, self.n_actions, self.horizon = n_states, n_actions, horizon
        self.mapping_seed = structure_seed("mapping_seed", mapping_seed)
        self.encoding = Encoding(choice("observation", observation, KINDS), n_states, self.mapping_seed)
        self.observation_space = self.encoding.space()
        self.action_space = gym.spaces.Discrete(n_actions)
        if render_mode is not None:
            self.render_mode = choice("render_mode", render_mode, self.metadata["render_modes"])
        self.state = 0
        self._step = 0
        self._running = False

    @functools.cached_property
    def mdp(self) -> FiniteMDP:
        """The exact model, built on first use."""
        return self._build_mdp()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and return its first observation and an empty info.

        :param seed: Seeds the random draws of this and later episodes. The env's structure has seeds of its own.
        :param options: Accepted for Gymnasium's sake.
        """
        super().reset(seed=seed)
        self.state, self._step, self._running = self._first_state(), 0, True
        if self.render_mode == "human":
            self.render()
        return self.encoding.encode(self.state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Act, and return the observation, the reward, `terminated`, `truncated` and the info.

        :param action: An integer from 0 to `n_actions` - 1.
        """
        if not self._running:
            raise gym.error.ResetNeeded("No episode is running. Call `reset` before `step`.")
        try:
            index = operator.index(action)
        except TypeError:
            index = -1
        if not 0 <= index < self.n_actions:
            raise InputError(f"An action must be an integer from 0 to {self.n_actions - 1}, not {action!r}.")
        self.state, reward, terminated = self._move(self.state, index)
        self._step += 1
        truncated, info = False, {}
        if terminated or self._step == self.horizon:
            terminated = terminated or self._terminates_at_horizon
            truncated, info, self._running = not terminated, self._final_info(), False
        if self.render_mode == "human":
            self.render()
        return self.encoding.encode(self.state), reward, terminated, truncated, info

    def render(self) -> Any:
        """The present state as text or as an RGB image, by `render_mode`."""
        if self.render_mode is None:
            gym.logger.warn("Nothing is rendered without a render mode. Give `render_mode` to `gym.make`.")
            return None
        cells, place = self._picture()
        cells[place] = "@"
        if self.render_mode == "rgb_array":
            return _paint(cells)
        text = "\n".join(["".join(row) for row in cells] + [f"step {self._step} of {self.horizon}\n"])
        if self.render_mode == "human":
            print(text)
            return None
        return text

    def _first_state(self) -> int:
        raise NotImplementedError

    def _move(self, state: int, action: int) -> tuple[int, float, bool]:
        """Draw the next state, the reward and whether the episode ends early."""
        raise NotImplementedError

    def _build_mdp(self) -> FiniteMDP:
        raise NotImplementedError

    def _final_info(self) -> dict[str, Any]:
        return {}

    def _picture(self) -> tuple[np.ndarray, tuple[int, int]]:
        """A new grid of `COLOURS` keys, and the agent's place in it. By default, the states in reading order."""
        width = self.n_states if self.n_states <= 128 else int(np.ceil(np.sqrt(self.n_states)))
        cells = np.full((-(-self.n_states // width), width), " ")
        cells.flat[: self.n_states] = "."
        for state, mark in self._marks().items():
            cells.flat[state] = mark
        return cells, divmod(self.state, width)

    def _marks(self) -> dict[int, str]:
        return {}


def _paint(cells: np.ndarray) -> np.ndarray:
    """An RGB image of a grid. Its sides are even, as video codecs need."""
    side = 2 * min(16, max(1, 320 // max(cells.shape)))
    colours = np.zeros((*cells.shape, 3), np.uint8)
    for mark, colour in COLOURS.items():
        colours[cells == mark] = colour
    image = colours.repeat(side, axis=0).repeat(side, axis=1)
    if side > 4:
        image[::side] = image[:, ::side] = COLOURS[" "]
    return image
