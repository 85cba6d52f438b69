"""`sb3-lmc demo`: a chain on which only deep exploration finds the reward."""

import argparse
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_lmc.commands import filmed_demo
from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.dqn import ULMCDQN, EpsilonDQN
from sb3_lmc.dqn.watchdog import StuckWarning
from sb3_lmc.persistence.files import atomic_write
from sb3_lmc.persistence.generators import generators_kept
from sb3_lmc.zoo.outputs import free_folder

EPISODES = 150
DEEP = 'ULMCDQN, preset="deep"'
AGENTS: dict[str, tuple[type[ULMCDQN | EpsilonDQN], dict[str, Any]]] = {
    DEEP: (ULMCDQN, {"preset": "deep"}),
    "The same without its noise": (ULMCDQN, {"preset": "deep", "inverse_temperature": math.inf}),
    "FG-ULMCDQN, as published": (ULMCDQN, {"preset": "paper", "feel_good": 0.1}),
    "Epsilon-greedy DQN": (EpsilonDQN, {"preset": "paper"}),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-lmc demo",
        description="Train four agents on a chain of states, where the reward is reached only by taking the right "
        "action in every state. Compare them with an untrained network.",
    )
    parser.add_argument("--n", help="states in the chain, up to 100 (default: 40)")
    parser.add_argument("--seed", default=0, help="fixes the agents and the chain's actions (default: 0)")
    parser.add_argument(
        "--out",
        default="sb3_lmc_demo",
        type=Path,
        help="the folder to write; a second run gets a subfolder (default: %(default)s)",
    )
    other_task = parser.add_mutually_exclusive_group()
    other_task.add_argument(
        "--control",
        nargs="?",
        const="MountainCarContinuous-v0",
        metavar="ENV_ID",
        help="in place of the chain, train the explore preset on Box actions and write a GIF (default: %(const)s)",
    )
    other_task.add_argument(
        "--minigrid",
        nargs="?",
        const="MiniGrid-DoorKey-8x8-v0",
        metavar="ENV_ID",
        help="in place of the chain, train the explore preset on MiniGrid and write a GIF (default: %(const)s)",
    )
    parser.add_argument("--steps", help="with --control or --minigrid, the steps to train for (default: 60000)")
    return parser


def _plot(returns: dict[str, list[float]], untrained: float, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="training episode", ylabel="return")
    for (name, values), width in zip(returns.items(), (2, 6, 4, 2), strict=True):
        axes.plot(np.arange(len(values)) + 1, values, label=name, linewidth=width)
    axes.axhline(untrained, color="grey", linestyle=":", label="Untrained network")
    axes.legend(frameon=False, loc="center right")
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=130)


def main(argv: Sequence[str]) -> int:
    """Run the command and return its exit status."""
    options = _parser().parse_args(argv)
    seed = integer("--seed", options.seed, at_least=0)
    is_filmed = options.minigrid or options.control
    if (options.n if is_filmed else options.steps) is not None:
        raise InputError("`--n` is for the chain, and `--steps` for `--minigrid` and `--control`. Leave out the other.")
    files = ["model.zip", "episodes.gif" if is_filmed else "returns.png"]
    options.out = free_folder(options.out, "run", lambda folder: any((folder / name).exists() for name in files))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with generators_kept():
            return _run(options, seed)
    finally:
        torch.set_num_threads(threads)


def _run(options: argparse.Namespace, seed: int) -> int:
    if env_id := options.minigrid or options.control:
        run = filmed_demo.minigrid if options.minigrid else filmed_demo.control
        run(env_id, integer("--steps", options.steps or 60_000, at_least=1), seed, options.out)
        return 0
    n = integer("--n", options.n or 40, at_least=2, at_most=100)
    options.out.mkdir(parents=True, exist_ok=True)

    def make_env() -> Monitor:
        return Monitor(gym.make("sb3_lmc/ShuffledChain-v0", n=n, mapping_seed=seed))

    def score(model: ULMCDQN | EpsilonDQN) -> Any:
        return evaluate_policy(model, make_env(), n_eval_episodes=1)[0]

    title = f"ShuffledChain, {n} states: the best return is 10"
    table = Table("Agent", "First optimal episode", "Final greedy return", title=title)
    untrained = score(ULMCDQN("MlpPolicy", make_env(), seed=seed, preset="deep"))
    returns, console = {}, Console()
    # The baselines are meant to get stuck, and the table says so.
    with Progress(console=console) as progress, warnings.catch_warnings(action="ignore", category=StuckWarning):
        for name, (algorithm, settings) in AGENTS.items():
            env = make_env()
            steps = EPISODES * env.get_wrapper_attr("horizon")
            task = progress.add_task(name, total=steps)
            model = algorithm("MlpPolicy", env, seed=seed, **settings)
            model.learn(steps, lambda *_, task=task: progress.advance(task) or True)  # type: ignore[func-returns-value]
            returns[name] = env.get_episode_rewards()
            first = next((str(i) for i, value in enumerate(returns[name], 1) if value >= 10), f"none of {EPISODES}")
            table.add_row(name, first, f"{score(model):.2f}")
            if name == DEEP:
                model.save(options.out / "model.zip")
    table.add_row("Untrained network", "", f"{untrained:.2f}")
    _plot(returns, untrained, title, options.out / "returns.png")
    console.print(table)
    print(f"Saved {options.out / 'model.zip'} and {options.out / 'returns.png'}")
    return 0
