"""Tabular agents and their certificates.

Terms that the modules here share:

- H, S and A are the horizon and the numbers of states and actions.
- An outcome is a next state, together with whether the episode ended.
- A layer is a step of the episode or, with `stationary=True`, a group of steps that share their counts.
- A row is one (layer, state, action), and has an entry for each outcome that it has led to.
- A row's ball is its confidence set: the distributions within a KL radius of its observed frequencies.
- To replan is to recompute the policies and the bounds from the counts.
- An env's model is its exact transition probabilities and rewards.
"""

from sb3_lmc.tabular.base import AssumptionError
from sb3_lmc.tabular.best_policy import BPIUCBVI, BPIUCRL
from sb3_lmc.tabular.certified import Certificate
from sb3_lmc.tabular.policy import TabularPolicy
from sb3_lmc.tabular.reward_free import RFUCRL, RFExpress
from sb3_lmc.tabular.rf_rl_explore import RFRLExplore
from sb3_lmc.tabular.ucbvi import UCBVI

__all__ = [
    "BPIUCBVI",
    "BPIUCRL",
    "RFUCRL",
    "UCBVI",
    "AssumptionError",
    "Certificate",
    "RFExpress",
    "RFRLExplore",
    "TabularPolicy",
]
