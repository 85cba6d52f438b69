"""The deep preset's actor."""

import numpy as np

from sb3_lmc.dqn.actors import Actor, Memory, Situation
from sb3_lmc.dqn.deep.posterior import Posterior


class ChainActor(Actor):
    """It explores by the largest value that any chain's newest weights give, and exploits the noise-free Q network."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior

    def scores(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        return np.maximum.reduce(self.posterior.q_apart(situation.observations, situation.learner), 1)
