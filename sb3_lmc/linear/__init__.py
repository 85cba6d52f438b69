"""Least-squares value iteration with linear features: one backward pass, and the ways to explore with it.

φ is the feature vector of a state and action, Λ = λI + Σ φφᵀ the regularised Gram matrix, and ŵ the ridge estimate of
the weights. A plan is the result of one backward pass: the weights and action values that one episode is played with.
"""

from sb3_lmc.linear.agents import CPS, ELEANOR, LSVIPHE, LSVIUCB, OPTRLSVI
from sb3_lmc.linear.langevin import LMCLSVI, LSVIASE
from sb3_lmc.linear.policy import LinearPolicy

__all__ = ["CPS", "ELEANOR", "LMCLSVI", "LSVIASE", "LSVIPHE", "LSVIUCB", "OPTRLSVI", "LinearPolicy"]
