"""A random MDP whose transitions and rewards are exactly linear in known features."""

from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, integer, number
from sb3_lmc.envs.base import structure_seed
from sb3_lmc.envs.finite import MAX_OUTCOMES, FiniteMDPEnv
from sb3_lmc.mdp import FiniteMDP

MAX_DIMENSION = 1024


class LinearMDP(FiniteMDPEnv):
    """P_h(s' | s, a) = φ(s, a)·μ_h(s') and r_h(s, a) = φ(s, a)·θ_h, from state 0, drawn from `mdp_seed`.

    `features` is φ, of shape (S, A, d), and each of its vectors is a Dirichlet draw. `transition_weights` is μ, of
    shape (H, d, S), with each row Dirichlet(1) over a few states. `reward_weights` is θ, (H, d), uniform in [0, 1].

    :param dimension: d, the number of features.
    :param n_successors: How many states each row of μ can lead to.
    :param concentration: The Dirichlet parameter of φ. The smaller it is, the more the actions differ.
    :param mdp_seed: Picks φ, μ and θ.
    :param kwargs: `observation`, `mapping_seed` and `render_mode`.
    """

    def __init__(
        self,
        n_states: int = 20,
        n_actions: int = 4,
        dimension: int = 8,
        horizon: int = 10,
        n_successors: int = 3,
        concentration: float = 0.1,
        mdp_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        n_states = integer("n_states", n_states, at_least=1)
        n_actions = integer("n_actions", n_actions, at_least=1)
        d = integer("dimension", dimension, at_least=1, at_most=MAX_DIMENSION)
        horizon = integer("horizon", horizon, at_least=1)
        width = min(n_states, integer("n_successors", n_successors, at_least=1))
        concentration = number("concentration", concentration, at_least=0.02)
        if (size := max(horizon * n_states, d) * max(n_states * n_actions, d)) > MAX_OUTCOMES:
            raise InputError(f"The model has {size:,} entries, over {MAX_OUTCOMES:,}. Use fewer states or steps.")
        random = np.random.RandomState(structure_seed("mdp_seed", mdp_seed))

        self.features = random.dirichlet(np.full(d, concentration), (n_states, n_actions))
        successors = random.random_sample((horizon, d, n_states)).argsort(axis=2)[..., :width]
        self.transition_weights = np.zeros((horizon, d, n_states))
        np.put_along_axis(self.transition_weights, successors, random.dirichlet(np.ones(width), (horizon, d)), axis=2)
        self.reward_weights = random.random_sample((horizon, d))
        transitions = self.features @ self.transition_weights[:, None]
        rewards = self.features @ self.reward_weights[:, None, :, None]
        super().__init__(FiniteMDP(transitions, rewards, horizon), **kwargs)
