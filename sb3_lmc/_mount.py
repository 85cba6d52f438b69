"""Makes `envs/` and `zoo_configs/` part of the package in a clone that has no symlinks."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


def mount(*names: str) -> None:
    """Import top-level folders of a clone as `sb3_lmc.NAME`, where Git has checked their links out as text files."""
    package = Path(__file__).parent
    for name in names:
        if (package / name).is_file():
            spec: Any = importlib.machinery.PathFinder.find_spec(f"sb3_lmc.{name}", [str(package.parent)])
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(sys.modules["sb3_lmc"], name, module)
