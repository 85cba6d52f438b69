"""Plots the packaged `fg_lmcdqn` on Alien over its authors' scores, from the runs of `pixels.py`.

python benchmarks/alien_curves.py docs/figures/alien.png runs/pixels.jsonl
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

# The lowest, median and highest of 5 seeds at each number of frames, in the curves released by Ishfaq et al. (2024).
PUBLISHED = {400_000: (290, 370, 554), 800_000: (428, 448, 574)}
FRAMES_PER_STEP = 4


def main(path, log):
    lines = map(json.loads, Path(log).read_text().splitlines())
    runs = [run for run in lines if (run["task"], run["agent"], run["settings"]) == ("Alien", "fg_lmcdqn", {})]
    untrained = {run["seed"]: run["score"] for run in runs if not run["steps"]}
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="frames", ylabel="score on Alien")
    low, middle, high = np.array(list(PUBLISHED.values())).T
    label = "the authors' FG-LMCDQN: median and range of 5 seeds"
    axes.errorbar(list(PUBLISHED), middle, [middle - low, high - middle], fmt="ks", capsize=6, label=label)
    for run in (run for run in runs if run["steps"]):
        steps, scores = np.array([[0, untrained[run["seed"]]], *run["curve"]]).T
        axes.plot(FRAMES_PER_STEP * steps, scores, "o-", label=f"ours, seed {run['seed']}")
    control = list(untrained.values())
    axes.plot(np.zeros(len(control)), control, "x", color="grey")
    axes.axhline(np.median(control), color="grey", linestyle="--", label=f"{len(control)} untrained networks, median")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.get_major_locator().set_params(nbins=5)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
