"""The forms of `sb3-lmc certify` that take the user's own policy or log."""

import argparse
import sys
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_lmc.certificates import LogCertificate, certify_better, certify_gap, certify_log, certify_value
from sb3_lmc.certificates.plots import result_figure, save_figure
from sb3_lmc.certificates.results import rounded
from sb3_lmc.commands.certify_output import CERTIFICATE, Output
from sb3_lmc.commands.env_options import finite_problem, given, make_env
from sb3_lmc.commands.saved_policies import load_policy, load_statistics
from sb3_lmc.common.checks import InputError, integer, number

_SHOWN = 5


def _short(name: Any) -> str:
    return text if len(text := ascii(name)) <= 60 else f"{text[:57]}..."


def _report(result: Any, title: str, folder: Path, verdict: str = "", notes: list[str] | None = None) -> None:
    """Save the certificate and its plot, and print it.

    :param verdict: What to add to the result's own sentence.
    :param notes: Lines to print before that sentence.
    """
    summary = f"{result} {verdict}".strip()
    result.to_json(folder / CERTIFICATE)
    save_figure(result_figure(result, title, summary), folder / "bound.png")
    print("Assumptions:", *(f"  - {line}" for line in result.assumptions), sep="\n")
    if improvements := getattr(result, "improvements", ())[:_SHOWN]:
        print("Proved improvements:")
    for step, state, action, gain in improvements:
        change = f"at step {step} in state {_short(state)}, action {_short(action)}"
        print(f"  - {change} gains at least {rounded(gain, False, 4)}")
    if needed := getattr(result, "episodes_needed", None):
        print(f"Episodes still needed: roughly {needed:.2g}")
    print(*notes or (), f"Saved the certificate and its plot in {folder}", summary, sep="\n")


def judge_value(options: argparse.Namespace) -> int:
    """Bound a policy's value, or its lead over another."""
    if options.against_algo and not options.against:
        raise InputError("--against-algo says what saved the policy of --against. Give that too.")
    if options.against_vec_normalize and not options.against:
        raise InputError("--against-vec-normalize is for the policy of --against. Give that too.")
    output = Output(options.out, options.env_id, ["bound.png"])
    count = integer("--n-envs", options.n_envs or 1, at_least=1, at_most=1024)
    env: VecEnv = DummyVecEnv([lambda: make_env(options.env_id, options.env_kwargs or {})] * count)
    policy, title = load_policy(options.model, options.algo), options.model
    settings = given(options, "delta", "width", "threshold", "max_episodes", "seed", "horizon")
    settings |= {"deterministic": not options.stochastic, "progress_bar": sys.stderr.isatty()}
    settings["vec_normalize"] = load_statistics(options.vec_normalize, options.model, env)
    if options.against:
        other, title = load_policy(options.against, options.against_algo), f"{title} against {options.against}"
        settings["other_vec_normalize"] = load_statistics(options.against_vec_normalize, options.against, env)
        output.prepare()
        result = certify_better(policy, other, env, options.return_range, **settings)
    else:
        output.prepare()
        result = certify_value(policy, env, options.return_range, **settings)
    too_wide = result.width is not None and result.high - result.low > result.width and result.above is None
    verdict = f"The width {result.width:g} was not reached." if too_wide else ""
    _report(result, f"{title} in {options.env_id}", output.claim(), verdict)
    return 0 if result.certified and (result.threshold is None or result.above) else 1


def judge_gap(options: argparse.Namespace) -> int:
    """Bound a policy's gap to the best."""
    output = Output(options.out, options.env_id, ["bound.png"])
    env, _, settings = finite_problem(options)
    policy = load_policy(options.model, options.algo)
    settings |= given(options, "epsilon", "delta", "max_episodes", "seed")
    settings["vec_normalize"] = load_statistics(options.vec_normalize, options.model, env)
    output.prepare()
    result = certify_gap(
        policy, env, deterministic=not options.stochastic, progress_bar=sys.stderr.isatty(), **settings
    )
    _report(result, f"{options.model} in {options.env_id}", output.claim())
    return 0 if result.certified else 1


def _log_notes(result: LogCertificate) -> list[str]:
    notes = []
    if result.held_out:
        notes.append(f"{result.held_out:,} random episodes were set aside to list the states, and were not counted.")
    if result.uncounted_rows:
        notes.append(f"{result.uncounted_rows:,} rows have a state that is not listed, and were not counted.")
    if result.censored_rows:
        notes.append(
            f"{result.censored_rows:,} episodes stop before --horizon where the log doesn't show what came next, which "
            "widens the bounds. If they ended there, lower --horizon or mark them in a `terminated` column."
        )
    if result.shortages:
        notes.append("More data would help most for:")
    for state, action, visits, share in result.shortages[:_SHOWN]:
        notes.append(f"  - action {_short(action)} in state {_short(state)}: {visits:,} rows, {share:.0%} of the bound")
    notes.append(str(result.logging_value))
    if result.estimated:
        notes.append(f"estimated_policy.csv has the policy with the best estimated return. {result.estimated}")
        notes.append("policy.csv has the one with the best guaranteed return.")
    return notes


def judge_log(options: argparse.Namespace) -> int:
    """Bound a policy's value and gap from a log."""
    if options.horizon is None or options.reward_range is None:
        raise InputError(
            "A log can't show how long an episode may be or what it may pay. Give --horizon and --reward-range."
        )
    tables = ["policy.csv"] + ["estimated_policy.csv"] * (not options.model)
    output = Output(options.out, Path(options.log).name.partition(".")[0], ["bound.png", *tables])
    epsilon = None if options.epsilon is None else number("epsilon", options.epsilon, above=0)
    settings = given(options, "log", "horizon", "reward_range", "return_range", "delta", "seed", "columns")
    for kind, names in given(options, "states", "actions").items():
        # As in Python, one number is how many there are.
        settings[kind] = int(names[0]) if len(names) == 1 and names[0].isdecimal() else names
    policy = load_policy(options.model, options.algo) if options.model else None
    result = certify_log(policy=policy, stationary=options.stationary, reward_noise=options.reward_noise, **settings)
    folder = output.claim()
    for one, name in zip(filter(None, (result, result.estimated)), tables, strict=True):
        one.policy.to_csv(folder / name)
    verdict = ""
    if epsilon is not None:
        verdict = f"Whether it is within {epsilon:g} of optimal is undecided."
        if result.bound <= epsilon or result.at_least > epsilon:
            verdict = f"It is proved {'not ' * (result.bound > epsilon)}to be within {epsilon:g} of optimal."
    title = f"{options.model or 'policy.csv, the policy with the best guaranteed return,'} on {Path(options.log).name}"
    _report(result, title, folder, verdict, _log_notes(result))
    return 0 if epsilon is None or result.bound <= epsilon else 1
