"""The exploration suite for Stable-Baselines3. Importing it registers the `sb3_lmc/` environments."""

import importlib
from typing import Any

from sb3_lmc import envs

__version__ = "0.1.1"

# Agents load on first use, so that the environments and `sb3_lmc.mdp` cost no torch import.
_FAMILIES = {
    "dqn": ("LMCDQN", "ULMCDQN", "EpsilonDQN", "BootstrappedDQN", "NoisyDQN"),
    "tabular": ("BPIUCBVI", "BPIUCRL", "RFExpress", "RFUCRL", "RFRLExplore", "UCBVI"),
    "linear": ("LSVIASE", "LMCLSVI", "LSVIUCB", "LSVIPHE", "OPTRLSVI", "CPS", "ELEANOR"),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}

__all__ = ["envs"]
__all__ += list(_FAMILY_OF)


def __getattr__(name: str) -> Any:
    if name not in _FAMILY_OF:
        raise AttributeError(f"module 'sb3_lmc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sb3_lmc.{_FAMILY_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_FAMILY_OF})
