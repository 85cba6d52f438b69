"""rl-zoo drops a flag that does not apply to the rest of the command. This module says so, or refuses the command."""

import argparse
import warnings
from collections.abc import Collection, Iterator, Sequence

from rl_zoo3.utils import ALGOS

from sb3_lmc.common.checks import InputError

_FOR_SEARCHES = (
    "n_trials max_total_trials no_optim_plots n_jobs sampler pruner n_startup_trials n_evaluations "
    "optimization_log_path"
)
_FOR_ONE_RUN = "eval_freq save_freq save_replay_buffer progress log_interval uuid keep_checkpoints"
_ONE_OF = ("deterministic stochastic", "load_best load_checkpoint load_last_checkpoint")


def given_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> set[str]:
    """The names of the flags that are on a command line."""
    unset = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    with warnings.catch_warnings(action="ignore"):  # The real parse has given them.
        return {name for name, value in vars(parser.parse_args(argv, unset)).items() if value is not None}


def _flag(name: str) -> str:
    return f"`--{name.replace('_', '-')}`"


def _without_effect(args: argparse.Namespace, given: Collection[str]) -> Iterator[tuple[str, str]]:
    """Groups of flags that this command of `train` does not use, each with the reason."""
    if args.optimize_hyperparameters:
        yield _FOR_ONE_RUN, "in a search, whose trials have `--n-evaluations` and `--optimization-log-path`"
        if "max_total_trials" in given:
            yield "n_trials", "beside `--max-total-trials`"
    else:
        yield _FOR_SEARCHES, "without `-optimize`"
        if args.trial_id is None:
            yield "storage study_name", "without `-optimize` or `--trial-id`"
        if args.eval_freq <= 0:
            yield "eval_episodes n_eval_envs eval_env_kwargs", "when `--eval-freq` turns evaluation off"
        if not hasattr(ALGOS[args.algo], "save_replay_buffer"):
            yield "save_replay_buffer", f"for {args.algo}, which has no replay buffer"
        if not hasattr(ALGOS[args.algo], "load_checkpoint"):
            yield "keep_checkpoints", f"for {args.algo}, which has no exact checkpoints"
    if args.track:
        yield "tensorboard_log", "with `--track`, which logs under runs/"
    else:
        yield "wandb_project_name wandb_entity wandb_group wandb_tags", "without `--track`"
    if not args.trained_agent:
        yield "truncate_last_trajectory", "without `--trained-agent`"


def check_training_flags(args: argparse.Namespace, given: Collection[str]) -> None:
    """Refuse a command that rl-zoo would turn into another one, and warn of each flag that has no effect."""
    if args.optimize_hyperparameters and args.trained_agent:
        raise InputError(
            "`-optimize` builds a new network for each trial, often of another shape, so it can't start from "
            "`--trained-agent`. Leave out one of the two."
        )
    if args.trial_id is not None and not (args.storage and args.study_name):
        raise InputError("`--trial-id` needs the `--storage` and the `--study-name` of the search that had that trial.")
    reasons = {name: why for names, why in _without_effect(args, given) for name in names.split() if name in given}
    messages = [f"{_flag(name)} has no effect {why}." for name, why in reasons.items()]
    settings = (args.hyperparams or {}).keys()
    if args.n_timesteps > 0 and "n_timesteps" in settings:
        messages.append("The setting `n_timesteps` has no effect beside `-n`.")
    for name in sorted(settings & {"policy", "policy_kwargs"}) if args.trained_agent else ():
        messages.append(f"The setting `{name}` has no effect with `--trained-agent`, whose network stays as it is.")
    for message in messages:
        warnings.warn(message, stacklevel=2)


def check_playing_flags(given: Collection[str]) -> None:
    """Refuse two flags of `enjoy` or `record-video` of which only one could be obeyed."""
    for names in _ONE_OF:
        if len(both := [_flag(name) for name in names.split() if name in given]) > 1:
            raise InputError(f"{' and '.join(both)} contradict each other. Give one of them.")
