"""Langevin samplers as torch optimizers. They know nothing of RL."""

from sb3_lmc.optim.base import Sampler
from sb3_lmc.optim.preconditioned import PreconditionedLMC, PreconditionedULMC
from sb3_lmc.optim.samplers import LMC, ULMC, AdamLMC, AdamULMC
from sb3_lmc.optim.tensors import prior_step

__all__ = ["LMC", "ULMC", "AdamLMC", "AdamULMC", "PreconditionedLMC", "PreconditionedULMC", "Sampler", "prior_step"]
