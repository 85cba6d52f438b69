"""Learners turn batches into new weights, and give Q-values. Torch is the reference; the compiled one is faster."""

from sb3_lmc.dqn.learners.compiled.learner import CompiledLearner
from sb3_lmc.dqn.learners.protocol import Learner, UpdateRule
from sb3_lmc.dqn.learners.torch.learner import TorchLearner

__all__ = ["CompiledLearner", "Learner", "TorchLearner", "UpdateRule"]
