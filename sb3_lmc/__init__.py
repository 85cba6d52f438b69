"""The exploration suite for Stable-Baselines3. Importing it registers the `sb3_lmc/` environments."""

import importlib
from typing import TYPE_CHECKING, Any

from sb3_lmc._mount import mount

mount("envs", "zoo_configs")

from sb3_lmc import envs  # noqa: E402

if TYPE_CHECKING:
    from sb3_lmc.dqn import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
    from sb3_lmc.linear import CPS, ELEANOR, LMCLSVI, LSVIASE, LSVIPHE, LSVIUCB, OPTRLSVI
    from sb3_lmc.tabular import BPIUCBVI, BPIUCRL, RFUCRL, UCBVI, RFExpress, RFRLExplore

__version__ = "0.3.0"

__all__ = [
    "BPIUCBVI",
    "BPIUCRL",
    "CPS",
    "ELEANOR",
    "LMCDQN",
    "LMCLSVI",
    "LSVIASE",
    "LSVIPHE",
    "LSVIUCB",
    "OPTRLSVI",
    "RFUCRL",
    "UCBVI",
    "ULMCDQN",
    "BootstrappedDQN",
    "EpsilonDQN",
    "NoisyDQN",
    "RFExpress",
    "RFRLExplore",
    "envs",
]

# Agents load on first use, so that the environments and `sb3_lmc.mdp` cost no torch import. Type checkers don't see
# this, and so report a misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'sb3_lmc' has no attribute {name!r}")
        family = "dqn" if name.endswith("DQN") else "tabular" if name.startswith(("BPI", "RF", "UCB")) else "linear"
        return getattr(importlib.import_module(f"sb3_lmc.{family}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
