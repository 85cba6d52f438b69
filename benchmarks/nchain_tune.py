"""Picks each agent's N-chain setting by successive halving, with the same number of runs for every agent.

    python benchmarks/nchain_tune.py runs/nchain_tune [JOBS]

Its seeds start at 2000, and those of benchmarks/sweeps/nchain.yml at 0. Stopping it loses no finished run.
"""

import sys

import numpy as np

from sb3_lmc.experiments import load_results, sweep

SIZES = (50, 100)
# (settings kept, seeds, steps). A setting's standing is its mean score over all of its runs so far.
# Many reach the full 10, and among those the mean of the whole learning curve decides.
RUNGS = [(6, [2000], 20_000), (3, [2001, 2002], 30_000), (2, [2003], 100_000)]


def settings(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


# Three points of the paper's grid, then three with a Gaussian prior (weight decay) and noise large enough to matter.
LMC = settings(
    "learning_rate inverse_temperature bias_factor weight_decay feel_good",
    (1e-3, 1e8, 1, 0, 0.1),
    (1e-2, 1e8, 0.1, 0, 0.01),
    (1e-3, 1e10, 0.1, 0, 0.1),
    (1e-2, 1e4, 0, 0.03, 0.001),
    (1e-3, 2e3, 0.01, 0.1, 0.001),
    (3e-3, 3e3, 0, 0.1, 0.001),
)
ULMC = settings(
    "learning_rate friction noise_on inverse_temperature bias_factor weight_decay feel_good",
    (1e-3, 0.1, "weights", 1e8, 1, 0, 0.1),
    (1e-2, 1, "weights", 1e8, 0.1, 0, 0.01),
    (1e-2, 1, "weights", 1e10, 1, 0, 0.1),
    (1e-2, 1, "momentum", 1e4, 0, 0.03, 0.001),
    (1e-2, 10, "weights", 2e5, 0.01, 0.1, 0.001),
    (1e-2, 3, "momentum", 3e3, 0, 0.1, 0.001),
)
RATES = (1e-2, 1e-3, 1e-4)
CANDIDATES = {
    "fg_ulmcdqn": ULMC,
    "ulmcdqn": [setting | {"feel_good": 0} for setting in ULMC],
    "fg_lmcdqn": LMC,
    "lmcdqn": [setting | {"feel_good": 0} for setting in LMC],
    "bootstrapped_dqn": settings(
        "learning_rate prior_scale shared_torso", *((rate, scale, True) for rate in RATES for scale in (1, 10))
    ),
    "noisy_dqn": settings("learning_rate sigma", *((rate, sigma) for rate in RATES for sigma in (0.5, 2))),
    "epsilon_dqn": settings(
        "learning_rate exploration_fraction exploration_final_eps",
        *((rate, *epsilon) for rate in RATES for epsilon in ((0.01, 0.01), (0.1, 0.05))),
    ),
}


def main(out, jobs=1):
    envs = [{"id": "sb3_lmc/NChain-v0", "kwargs": {"n": n}} for n in SIZES]
    for algo, candidates in CANDIDATES.items():
        scores = {index: [] for index in range(len(candidates))}
        for kept, seeds, timesteps in RUNGS:
            scores = dict(list(scores.items())[:kept])
            agents = {str(i): {"algo": algo, "params": {"preset": "paper", **candidates[i]}} for i in scores}
            contents = {"envs": envs, "agents": agents, "seeds": seeds, "timesteps": timesteps, "n_eval_episodes": 1}
            sweep(contents, out, jobs=int(jobs), progress=False)
            for cell in load_results(out):
                # As in the paper, a run scores the mean of its last 10 evaluations. One that diverged scores 0.
                scores[int(cell.agent)] += [(run.returns[-10:].mean(), run.returns.mean()) for run in cell.runs]
                scores[int(cell.agent)] += [(0, 0)] * len(cell.failed)
            scores = dict(sorted(scores.items(), key=lambda item: tuple(-np.mean(item[1], axis=0))))
            standings = ", ".join(f"#{i} {np.mean(values, axis=0).round(2)}" for i, values in scores.items())
            print(f"{algo} after {timesteps:,} steps: {standings}", flush=True)
        print(f"{algo} wins with {candidates[next(iter(scores))]}\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
