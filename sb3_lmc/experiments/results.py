"""A sweep's stored runs, each reduced to its scores. Reading them needs neither torch nor the envs."""

import math
import os
import statistics
from dataclasses import dataclass

import numpy as np

from sb3_lmc.experiments.solving import SolvedRule, reaches
from sb3_lmc.experiments.store import Record, Store

# A score covers the evaluations in this last share of a run's steps, and at most so many of them.
LAST_SHARE, LAST_EVALUATIONS = 0.1, 10
# Where only the optimum is known, a policy has solved the task if its regret is at most this fraction of |optimum|.
NEAR_OPTIMAL = 0.1


@dataclass(frozen=True)
class Run:
    """One seed's result. A figure that does not apply is NaN.

    :param seed: The seed of the agent and the env.
    :param key: Its file is `runs/KEY.json`.
    :param score: The mean of the evaluations in the last tenth of its steps, or of the last 10 if there are more.
    :param final: The last evaluation, which is of the final model.
    :param regret: The optimal value minus the exact value of the policy, over the same evaluations.
    :param solved: 1 if it solved the task, else 0.
    :param episodes_to_solve: Infinite if training never solved the task.
    :param certified: 1 if its agent reached its certificate, else 0.
    :param cpu_seconds: The CPU time of training and evaluation.
    :param timesteps: The step of each evaluation.
    :param returns: Each evaluation's mean return.
    :param regrets: Each evaluation's exact regret.
    :param version: The release of sb3_lmc that ran it.
    :param too_short: Its training had too few episodes to solve the task, even if all had succeeded.
    """

    seed: int
    key: str
    score: float
    final: float
    regret: float
    solved: float
    episodes_to_solve: float
    certified: float
    cpu_seconds: float
    timesteps: np.ndarray
    returns: np.ndarray
    regrets: np.ndarray
    version: str
    too_short: bool = False


@dataclass(frozen=True)
class Cell:
    """One env, agent and grid setting.

    :param env: The env's entry in the sweep file, with its `label`.
    :param agent: The agent's name in the sweep file.
    :param algo: Its algorithm.
    :param setting: Its value for each setting in the agent's `grid`.
    :param seeds: All the sweep's seeds.
    :param runs: The finished runs, in the order of the seeds.
    :param failed: The seeds that crashed.
    :param missing: The seeds that have not run.
    """

    env: Record
    agent: str
    algo: str
    setting: Record
    seeds: list[int]
    runs: list[Run]
    failed: list[int]
    missing: list[int]


def load_results(folder: str | os.PathLike[str]) -> list[Cell]:
    """The cells of a sweep, finished or not: one for each env, agent and grid setting, with its runs.

    :param folder: The sweep's `out`. If several sweeps ran there, the last is read.
    """
    store = Store(folder)
    manifest = store.manifest()
    cells = []
    for entry in manifest["cells"]:
        env = manifest["envs"][entry["env"]]
        cell = Cell(env, entry["agent"], entry["algo"], entry["setting"], manifest["seeds"], [], [], [])
        for seed, key in zip(cell.seeds, entry["runs"], strict=True):
            if (record := store.result(key)) is not None:
                cell.runs.append(_reduce(seed, key, record, env))
            else:
                (cell.failed if store.failure_path(key).exists() else cell.missing).append(seed)
        cells.append(cell)
    return cells


def _reduce(seed: int, key: str, record: Record, env: Record) -> Run:
    evaluations, training, optimum = record["evaluations"], record["training"], record["optimal_value"]
    steps = np.array(evaluations["timesteps"], float)
    last = slice(-np.clip(np.sum(steps[-1] - steps < LAST_SHARE * steps[-1]), 1, LAST_EVALUATIONS), None)
    score = statistics.fmean(evaluations["returns"][last])
    # No policy beats the optimum, so a regret below 0 is rounding.
    regrets = np.maximum(
        np.float64(math.nan if optimum is None else optimum) - np.array(evaluations["values"], float), 0
    )
    regret = float(regrets[last].mean())
    rule = SolvedRule(env["solved_return"], env["solved_share"], env["solved_window"], env.get("solved_from", 1))
    episodes = rule.episodes_to_solve(training["returns"], training["successes"])
    target = env["reward_threshold"] if env["solved_return"] is None else env["solved_return"]
    solved: float
    # An untrained control or a simulating agent has no training episodes to be judged by.
    simulated = record.get("settings", {}).get("params", {}).get("simulate")
    stepped = training["returns"] or (evaluations["timesteps"][-1] and not simulated)
    if by_training := bool(env["stop_when_solved"] and stepped):
        solved = math.nan if math.isnan(episodes) else math.isfinite(episodes)
    elif target is not None:
        solved = reaches(score, target)
    elif optimum is not None:
        solved = reaches(optimum - regret, optimum - NEAR_OPTIMAL * abs(optimum))
    elif None not in evaluations["successes"][last]:
        solved = reaches(statistics.fmean(evaluations["successes"][last]), env["solved_share"])
    else:
        solved = math.nan
    return Run(
        seed=seed,
        key=key,
        score=score,
        final=evaluations["returns"][-1],
        regret=regret,
        solved=float(solved),
        episodes_to_solve=episodes,
        certified=float(record["certificate"]["certified"]) if record["certificate"] else math.nan,
        cpu_seconds=record["cpu_seconds"],
        timesteps=steps,
        returns=np.array(evaluations["returns"]),
        regrets=regrets,
        version=record["versions"]["sb3_lmc"],
        too_short=by_training and math.isnan(episodes),
    )
