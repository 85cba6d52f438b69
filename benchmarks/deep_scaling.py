"""Plots episodes to solve DeepSea against its size, with each agent's fitted exponent, from finished sweeps.

python benchmarks/deep_scaling.py docs/figures/deep_sea_scaling.png runs/deep runs/deep_variants runs/deep_sea_100
"""

import collections
import sys

import numpy as np
from matplotlib.figure import Figure

from sb3_lmc.experiments import load_results

# Half of the last 100 episodes takes 50 optimal ones at any size, which would flatten the fit.
CONFIRMING = 50


def episodes_by_size(folders):
    found = collections.defaultdict(dict)
    for cell in (cell for folder in folders for cell in load_results(folder)):
        plain = cell.env["id"] == "sb3_lmc/DeepSea-v0" and list(cell.env["kwargs"]) == ["size"]
        if (
            plain
            and cell.agent != "One chain"
            and cell.runs
            and np.isfinite(np.median(episodes := [run.episodes_to_solve for run in cell.runs]))
        ):
            found[cell.agent][cell.env["kwargs"]["size"]] = np.array(episodes)
    return found


def main(path, *folders):
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="DeepSea size", ylabel=f"episodes to solve, less the {CONFIRMING} that confirm it")
    agents = episodes_by_size(folders)
    for agent, by_size in agents.items():
        sizes = sorted(by_size)
        medians = np.array([np.median(by_size[size]) for size in sizes]) - CONFIRMING
        fit = f"exponent {np.polyfit(np.log(sizes), np.log(medians), 1)[0]:.1f}" if len(sizes) > 1 else "one size only"
        print(agent, dict(zip(sizes, (medians + CONFIRMING).tolist(), strict=True)), fit)
        (line,) = axes.loglog(sizes, medians, "o-", label=f"{agent}: {fit}")
        for size, episodes in by_size.items():
            axes.plot(np.full(len(episodes), size), episodes - CONFIRMING, ".", color=line.get_color(), alpha=0.3)
    ticks = sorted({size for by_size in agents.values() for size in by_size})
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.legend(frameon=False, title="Medians, where most seeds solved it")
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
