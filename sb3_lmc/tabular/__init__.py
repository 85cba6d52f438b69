"""Tabular agents and their certificates."""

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
