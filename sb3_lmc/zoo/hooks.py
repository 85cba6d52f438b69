"""What we change in rl-zoo, which has no plugin mechanism: for one command, or permanently by `register`."""

import argparse
import contextlib
import functools
import importlib
import pprint
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl_zoo3.callbacks import TrialEvalCallback
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS
from stable_baselines3.common import callbacks

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.episodic.algorithm import EpisodicAlgorithm
from sb3_lmc.tabular.known_model import read_model
from sb3_lmc.tabular.reward_free import RewardFreeAlgorithm
from sb3_lmc.zoo import configs, search_spaces
from sb3_lmc.zoo.algorithms import OURS, algorithm_class
from sb3_lmc.zoo.env_arguments import read_env_kwargs
from sb3_lmc.zoo.masks import with_masks
from sb3_lmc.zoo.patches import around, swapped

Settings = dict[str, Any]

_undo = contextlib.ExitStack()
_users: list[None] = []


def install() -> None:
    """Change rl-zoo, until `uninstall` has been called as often as this."""
    _users.append(None)
    if len(_users) > 1:
        return
    # The classes change in place, so that it doesn't matter whether a script imported them first.
    for change in (
        swapped(ALGOS, **{name: algorithm_class(name) for name in OURS}),
        swapped(HYPERPARAMS_SAMPLER, **{name: functools.partial(search_spaces.sample, name) for name in OURS}),
        swapped(HYPERPARAMS_CONVERTER, **dict.fromkeys(OURS, search_spaces.convert)),
        *(
            swapped(owner, **{name: around(getattr(owner, name), hook)})
            for owner, name, hook in (
                (ExperimentManager, "__init__", _evaluate_deterministically),
                (ExperimentManager, "read_hyperparameters", _read_hyperparameters),
                (TrialEvalCallback, "_on_training_end", _score_finished_trial),
                (callbacks, "evaluate_policy", _evaluate),
            )
        ),
    ):
        _undo.enter_context(change)


def uninstall() -> None:
    _users.pop()
    if not _users:
        _undo.close()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    install()
    try:
        yield
    finally:
        uninstall()


def _evaluate_deterministically(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    """rl-zoo samples actions on Atari and MiniGrid. Our agents would then explore, and be judged by that."""
    original(manager, *args, **kwargs)
    manager.deterministic_eval |= manager.algo in OURS


def play_deterministically(args: argparse.Namespace) -> argparse.Namespace:
    """The same for the arguments of `enjoy` and `record_video`, unless they have `--stochastic`."""
    if args.algo in OURS and not args.stochastic:
        args.deterministic = True
    return args


class _EnjoyParser(argparse.ArgumentParser):
    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        return play_deterministically(super().parse_args(*args, **kwargs))


def install_in_enjoy() -> None:
    """Until the last `uninstall`, rl-zoo's `enjoy` plays our agents' deployed policies when a script calls it."""
    own_argparse = types.SimpleNamespace(**vars(argparse) | {"ArgumentParser": _EnjoyParser})
    _undo.enter_context(swapped(importlib.import_module("rl_zoo3.enjoy"), argparse=own_argparse))


def _read_hyperparameters(original: Callable[..., Any], manager: Any) -> tuple[Settings, Settings]:
    return read_entry(manager) if manager.algo in OURS else original(manager)


def read_entry(manager: Any) -> tuple[Settings, Settings]:
    """What rl-zoo's `read_hyperparameters` returns: the settings, and a copy to save."""
    algo, env_id = manager.algo, manager.env_name.gym_id
    if Path(manager.config) == configs.RL_ZOO_FOLDER / f"{algo}.yml":
        manager.config, config = str(configs.packaged_path(algo)), configs.packaged_config(algo)
    else:
        config = configs.read_config(manager.config)
        configs.check_entry_names(manager.config, config, env_id)
    name = configs.entry_name(config, env_id, manager.env_kwargs, siblings=algo in OURS)
    if name is None or not isinstance(config[name], dict):
        raise InputError(f"{manager.config} has no settings for {env_id}. Put them under `{env_id}:` or `default:`.")
    overrides = dict(manager.custom_hyperparams or {})
    if manager.storage and manager.study_name and manager.trial_id is not None:
        overrides = manager.load_trial(manager.storage, manager.study_name, manager.trial_id) | overrides
    settings = configs.overlay(algo, config[name], overrides)
    settings |= configs.minigrid_wrapper(algo, env_id, settings)
    if "n_timesteps" not in settings and manager.n_timesteps <= 0:
        raise InputError(f"The entry {name!r} of {manager.config} has no `n_timesteps`. Add it, or give `-n`.")
    settings["n_timesteps"] = integer("n_timesteps", settings.get("n_timesteps", manager.n_timesteps), at_least=1)
    if algo not in OURS and manager.env_kwargs:
        settings["env_kwargs"] = {}  # For rl-zoo's algorithms, `--env-kwargs` replaces the entry's.
    if merged := {**settings.get("env_kwargs", {}), **manager.env_kwargs}:
        settings["env_kwargs"] = read_env_kwargs(env_id, merged)
    share_env_kwargs(manager, settings)
    saved = OrderedDict(sorted(settings.items()))
    print(f"Hyperparameters, from the entry {name!r} of {manager.config}:\n{pprint.pformat(dict(saved))}")
    return settings, saved


def share_env_kwargs(manager: Any, settings: Settings) -> None:
    """Give an entry's `env_kwargs` to evaluation, `enjoy` and `record-video` too, which rl-zoo does not."""
    if kwargs := settings.get("env_kwargs"):
        manager.env_kwargs = manager.args.env_kwargs = kwargs
        manager.eval_env_kwargs = manager._eval_env_kwargs_args or kwargs


def _score_finished_trial(original: Callable[..., Any], callback: TrialEvalCallback) -> None:
    """An agent that certifies early, or simulates whole batches, may end before a trial's first evaluation."""
    original(callback)
    if isinstance(callback.model, EpisodicAlgorithm) and not callback.is_pruned:
        callback.eval_freq = 1
        callbacks.EvalCallback._on_step(callback)


def _evaluate(original: Callable[..., Any], model: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(model, RewardFreeAlgorithm):
        # Its own policy only explores. If the env has a model, evaluate the policy that it plans for the env's rewards.
        with contextlib.suppress(InputError):
            model = model.plan(read_model(env, model.horizon))
    return original(with_masks(model, env), env, *args, **kwargs)
