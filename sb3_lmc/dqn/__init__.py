"""The DQN agents: one shell around a learner, an actor and a replay selector."""

from sb3_lmc.common.checks import DivergenceError
from sb3_lmc.dqn.actors import Actor, Situation
from sb3_lmc.dqn.agents import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.dqn.masks import FinalActionMask
from sb3_lmc.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_lmc.dqn.shell.base import BaseDQN
from sb3_lmc.dqn.shell.callbacks import ExactCheckpointCallback, latest_checkpoint
from sb3_lmc.dqn.shell.checkpoints import FreshEpisodeWarning
from sb3_lmc.dqn.watchdog import StuckWarning

__all__ = [
    "LMCDQN",
    "ULMCDQN",
    "Actor",
    "BaseDQN",
    "BootstrappedDQN",
    "CnnPolicy",
    "DivergenceError",
    "EpsilonDQN",
    "ExactCheckpointCallback",
    "FinalActionMask",
    "FreshEpisodeWarning",
    "MlpPolicy",
    "MultiInputPolicy",
    "NoisyDQN",
    "Situation",
    "StuckWarning",
    "latest_checkpoint",
]
