"""`sb3-lmc certify`: a certificate for a policy that it learns, for the user's own, or from a log."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_lmc.commands.certify_given import judge_gap, judge_log, judge_value
from sb3_lmc.commands.certify_learned import learn_and_certify
from sb3_lmc.common.checks import InputError
from sb3_lmc.zoo.flags import Pairs

# The agents' messages name their settings. Here the user has flags.
_FLAGS = {
    "`simulate=False`": "--step",
    "`reward_noise=True`": "--reward-noise",
    "`stationary=False`": "no --stationary",
    "`fixed_start=False`": "no --fixed-start",
    "`read_model` is False": "the model is hidden",
    "`certify_value`": "--return-range",
    "`deterministic=False`": "--stochastic",
    "`vec_normalize=False`": "--vec-normalize false",
    "`other_vec_normalize=False`": "--against-vec-normalize false",
    "`other_vec_normalize`": "--against-vec-normalize",
    "a reward-free agent": "--reward-free",
    **{
        f"`{name}`": "--" + name.replace("_", "-")
        for name in (
            *("simulate", "reward_range", "horizon", "epsilon", "delta", "replan_growth", "seed"),
            *("return_range", "width", "threshold", "max_episodes", "states", "actions", "columns", "vec_normalize"),
        )
    },
}

_FOR_ALL = "delta horizon model algo seed out"
_FOR_FINITE = "env_id env_kwargs epsilon reward_range simulate step hide_model stationary fixed_start reward_noise"
# Each form of the command: what it is called in errors, and the options that it reads.
_FORMS = {
    learn_and_certify: ("learning a policy, without --model", f"{_FOR_FINITE} budget reward_free replan_growth"),
    judge_gap: (
        "a policy's gap; --return-range asks for its value",
        f"{_FOR_FINITE} max_episodes stochastic vec_normalize",
    ),
    judge_value: (
        "a policy's value, which --return-range asks for",
        "env_id env_kwargs return_range width threshold against against_algo "
        "max_episodes stochastic n_envs vec_normalize against_vec_normalize",
    ),
    judge_log: ("a log", "log epsilon reward_range stationary reward_noise states actions columns return_range"),
}
# An option that is not given takes the default of the function that it is passed to. These have no default there.
_DEFAULTS: dict[Any, dict[str, float]] = {
    learn_and_certify: {"epsilon": 0.1, "replan_growth": 0.03},
    judge_gap: {"epsilon": 0.1},
}


class _Columns(argparse.Action):
    """Collects OURS:YOURS words in a dict. Both stay text, and an empty YOURS leaves the column unread."""

    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: str | None = None) -> None:
        columns = dict(getattr(namespace, self.dest) or {})
        for word in words:
            if not (pair := re.fullmatch(r"(\w+)[:=](.*)", word)) or pair[1] in columns:
                raise InputError(f"--columns takes each column once, as OURS:YOURS such as state:s, not {word!r}.")
            columns[pair[1]] = pair[2] or None
        setattr(namespace, self.dest, columns)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-lmc certify",
        description="Compute bounds on how good a policy is, which hold with probability 1 - delta. With ENV_ID alone, "
        "learn a policy and bound its gap: how far its expected return is below the best possible. With --model, bound "
        "the gap or the expected return of your own policy. With --log, use logged episodes and no env. The exit "
        "status is 0 if what was asked is proved, 1 if it is not, and 2 after an error.",
    )
    add = parser.add_argument
    ends: dict[str, Any] = {"nargs": 2, "metavar": ("LEAST", "GREATEST")}
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("env_id", metavar="ENV_ID", nargs="?", help="a Gymnasium id; MODULE:ID imports MODULE first")
    add("--epsilon", help="the gap to certify, in the env's own units (default: 0.1)")
    add(
        "--delta",
        help="the chance that the certificate may be wrong (default: 0.05, or 0.1 when learning a policy)",
    )
    add(
        "--horizon",
        help="steps in an episode (default: the env's own); with --return-range, later steps are not counted",
    )
    add(
        "--reward-range",
        **ends,
        help="the range of one step's reward (default: from the env's transition model, if that is used)",
    )
    add("--env-kwargs", nargs="+", action=Pairs, metavar="KEY:VALUE", help="the env's arguments, or one JSON object")
    add("--budget", help="the most steps to use (default: 1e20 simulated, or 1e8 stepped)")
    source = parser.add_mutually_exclusive_group().add_argument
    source(
        "--simulate",
        action="store_true",
        help="draw episodes from the env's transition model (the default for our envs and Gymnasium's toy-text ones)",
    )
    source(
        "--step",
        action="store_true",
        help="step the env, and read from its transition model only which assumptions hold",
    )
    add(
        "--hide-model",
        action="store_true",
        help="step the env, and use its transition model only to print the true gap",
    )
    add("--stationary", action="store_true", help="assume that the env is the same at every step")
    add("--fixed-start", action="store_true", help="assume that every episode starts in one state")
    add("--reward-noise", action="store_true", help="allow random rewards")
    add(
        "--reward-free",
        action="store_true",
        help="explore without rewards, and certify planning for every reward function in [0, 1] at once",
    )
    add(
        "--replan-growth",
        help="recompute the policy each time the episode count has grown by this fraction (default: 0.03)",
    )
    add("--seed", help="fixes the episodes, or a log's random choices")
    add("--out", type=Path, help="a folder with no earlier result in it (default: a new one under certificates/)")
    add = parser.add_argument_group(
        "your own policy: its gap to the best, or with --return-range its value"
    ).add_argument
    add("--model", metavar="PATH", help="a saved model, a .csv or .npy table, or MODULE:FUNCTION")
    add("--algo", metavar="NAME", help="the algorithm that saved it, such as ppo (default: read from the file)")
    add("--stochastic", action="store_true", help="sample the model's actions instead of taking the likeliest")
    add("--max-episodes", help="the most episodes to use")
    add(
        "--return-range",
        **ends,
        help="the range of an episode's return; without --log it asks for the value, in any env",
    )
    add("--width", help="stop once the interval for the value is this narrow")
    add("--threshold", help="stop once the value is proved above or below this")
    add("--against", metavar="PATH", help="bound by how much the value of --model exceeds that of this other policy")
    add("--against-algo", metavar="NAME", help="the algorithm that saved the policy of --against")
    add("--n-envs", help="envs to step side by side (default: 1)")
    add(
        "--vec-normalize",
        metavar="PATH",
        help="the saved VecNormalize that --model was trained in, or false for none "
        "(default: the one that rl-zoo or SB3's CheckpointCallback saved with it)",
    )
    add("--against-vec-normalize", metavar="PATH", help="the same for --against")
    add = parser.add_argument_group("a log: needs --horizon and --reward-range").add_argument
    add(
        "--log",
        metavar="FILE",
        help="a CSV file, which may be compressed, a Parquet file, a Minari dataset's folder, or minari:ID",
    )
    add("--states", **names, help="every state, or their number (default: those of a random tenth of the episodes)")
    add("--actions", **names, help="every action, or their number (default: those in the log)")
    add(
        "--columns",
        nargs="+",
        action=_Columns,
        metavar="OURS:YOURS",
        help="your names for the columns, such as state:s",
    )
    # argparse takes -1e3 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    return parser


def _certify(options: argparse.Namespace) -> int:
    if options.log is None and options.env_id is None:
        raise InputError("Give an ENV_ID, or --log FILE.")
    if options.algo and not options.model:
        raise InputError("--algo says what saved the --model. Give that too.")
    given_policy = judge_value if options.return_range else judge_gap
    run = judge_log if options.log is not None else given_policy if options.model else learn_and_certify
    purpose, read = _FORMS[run]
    if options.reward_free and run is learn_and_certify:
        purpose, read = "exploring without rewards", re.sub("reward_range|reward_noise", "", read)
    for name, value in vars(options).items():
        if value not in (None, False) and name not in f"{_FOR_ALL} {read}".split():
            word = "ENV_ID" if name == "env_id" else "--" + name.replace("_", "-")
            raise InputError(f"{word} plays no part in {purpose}. Leave it out.")
    for name, default in _DEFAULTS.get(run, {}).items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    return run(options)


def main(argv: Sequence[str]) -> int:
    """Run the command and return its exit status."""
    try:
        return _certify(_parser().parse_args(argv))
    except InputError as error:
        raise InputError(re.sub("|".join(_FLAGS), lambda match: _FLAGS[match[0]], str(error))) from error
