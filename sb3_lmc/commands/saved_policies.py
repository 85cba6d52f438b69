"""Loading the policy that a command line names."""

import importlib.util
import json
import pickle
import pkgutil
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lmc.certificates.named_policy import NamedPolicy
from sb3_lmc.certificates.sheets import PARQUET
from sb3_lmc.common.checks import InputError, suggest
from sb3_lmc.persistence.saving import find_saved

_TABLES = (".csv", ".tsv", ".gz", *PARQUET, ".npy")
# rl-zoo's names, where they are not the class's.
_ALIASES = {
    "ppolstm": "recurrentppo",
    "ppomask": "maskableppo",
    "fglmcdqn": "lmcdqn",
    "fgulmcdqn": "ulmcdqn",
    "exploredqn": "ulmcdqn",
}
# An SB3 file names only its policy's class. Algorithms that share one, as PPO and A2C do, predict alike.
_BY_POLICY_PACKAGE = {"common": "ppo", "recurrent": "recurrentppo", "maskable": "maskableppo"}


def _algorithm(name: str) -> Any:
    key = re.sub(r"[_-]", "", name).lower()
    names = []
    for package in filter(importlib.util.find_spec, ("sb3_lmc", "stable_baselines3", "sb3_contrib")):
        module = importlib.import_module(package)
        for exported in filter(lambda word: word[0].isupper(), module.__all__):
            names.append(exported.lower())
            if names[-1] == _ALIASES.get(key, key) and issubclass(found := getattr(module, exported), BaseAlgorithm):
                return found
    raise InputError(f"Unknown --algo {name!r}; sb3-contrib's need that package. {suggest(name, names)}")


def _saved_by(path: Path) -> str:
    """The name of an algorithm that can load a model's file."""
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
        if "sb3_lmc_stamp" in data:
            exported = importlib.import_module("sb3_lmc").__all__
            return next(name for name in data["sb3_lmc_stamp"]["classes"] if name in exported)
        library, *_, package, _ = data["policy_class"]["__module__"].split(".")
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a saved model. Give a .zip, .csv or .npy file, or MODULE:FUNCTION.") from error
    except (KeyError, ValueError, StopIteration):
        library = ""
    if library not in ("stable_baselines3", "sb3_contrib"):
        raise InputError(f"{path} doesn't say which algorithm saved it. Give --algo.")
    return _BY_POLICY_PACKAGE.get(package, package)


def _is_function(source: str) -> bool:
    return bool(re.fullmatch(r"[\w.]{2,}:[\w.]+", source)) and not Path(source).exists()


def _statistics_beside(source: str) -> Path | None:
    """The VecNormalize that rl-zoo or SB3's CheckpointCallback saved together with a model, if there is one."""
    if _is_function(source) or Path(source).suffix.lower() in _TABLES:
        return None
    model = find_saved(source, ".zip")
    checkpoint = model.with_name(re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1", model.stem, count=1) + ".pkl")
    found = next(filter(Path.is_file, (model.with_suffix("") / "vecnormalize.pkl", checkpoint)), None)
    others = [path for path in model.parent.glob("*/vecnormalize.pkl") if path.with_name("config.yml").is_file()]
    if found is None and others:
        raise InputError(
            f"{source} was trained in a VecNormalize, and {others[0]} may be from another step of its run. To judge "
            "it with that, as rl-zoo plays it, give that file to --vec-normalize or --against-vec-normalize."
        )
    return found


def load_statistics(path: str | None, source: str, env: VecEnv) -> VecNormalize | bool | None:
    """The `vec_normalize` argument for the policy from `source`, given its option: a file, "false", or nothing."""
    if path is not None and path.lower() == "false":
        return False
    if (file := path or _statistics_beside(source)) is None:
        return None
    try:
        statistics = VecNormalize.load(str(file), env)
    except (pickle.UnpicklingError, EOFError, AttributeError, AssertionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{file} is not a VecNormalize for this env ({cause}). Give the model's own.") from error
    if path is None:
        print(f"{source} gets the statistics in {file}.", file=sys.stderr)
    return statistics if statistics.norm_obs else False


def load_policy(source: str, algo: str | None) -> Any:
    """A saved model, a table of names, a .npy array, or MODULE:FUNCTION. A model's file is unpickled."""
    suffix = Path(source).suffix.lower()
    is_function = _is_function(source)
    if algo and (is_function or suffix in _TABLES):
        raise InputError(f"--algo is for a saved model, and {source} is not one. Leave it out.")
    if is_function:
        sys.path += [""] * ("" not in sys.path)  # The user's module may be in the current folder.
        try:
            return pkgutil.resolve_name(source)
        except (ImportError, AttributeError) as error:
            raise InputError(f"{source} can't be imported: {error}") from error
    if suffix == ".npy":
        try:
            return np.load(source)
        except (ValueError, EOFError) as error:
            raise InputError(f"{source} is not an array of numbers. Write it with `numpy.save`.") from error
    if suffix in _TABLES:
        return NamedPolicy.read(source)
    path = find_saved(source, ".zip")
    algorithm = _algorithm(algo or _saved_by(path))
    # Predicting needs no replay, which for images could take all the memory.
    unused = {} if algorithm.__module__.startswith("sb3_lmc.") else {"buffer_size": 1}
    try:
        return algorithm.load(path, custom_objects=unused)
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, AssertionError, KeyError) as error:
        raise InputError(f"{path} can't be loaded as a {algorithm.__name__} ({error}). Check --algo.") from error
