"""Sweeps over many seeds, and their statistics and plots."""

import importlib
from typing import Any

from sb3_lmc.common.checks import require_extra

_MODULE_OF = {"sweep": "runner", "SweepStatus": "runner", "report": "reporting", "load_results": "results"}

__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'sb3_lmc.experiments' has no attribute {name!r}")
    # Reading results needs no extra.
    if _MODULE_OF[name] == "runner":
        require_extra("experiments", "rl_zoo3", "joblib", "threadpoolctl")
    return getattr(importlib.import_module(f"sb3_lmc.experiments.{_MODULE_OF[name]}"), name)
