"""Record a sweep and a stopped `train` run with a release, into the folder that is named after its version.

git worktree add ../release COMMIT
PYTHONPATH=../release python tests/releases/record_runs.py
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import sb3_lmc
from sb3_lmc import cli
from sb3_lmc.experiments import sweep

SWEEP = {
    "envs": [
        "sb3_lmc/RiverSwim3-v0",
        {"id": "sb3_lmc/GridWorld-v0", "name": "Map", "kwargs": {"map_file": "map.txt", "horizon": 4}},
    ],
    "agents": {"UCBVI": {"algo": "ucbvi"}, "LMC": {"algo": "lmcdqn", "params": {"preset": "paper"}}},
    "seeds": 2,
    "timesteps": 48,
    "eval_freq": 12,
}
MAP = "SG.."
TRAIN = "train --algo lmcdqn -n 80 --seed 1 --checkpoint-freq 40 --eval-freq 30 --eval-episodes 1 -params preset:paper"
TRAIN += " buffer_size:1e2 net_arch:[4]"


def record_stopped_run(folder):
    """A run as a kill at its last step leaves it: its logs go on past its only checkpoint."""
    cli.main(TRAIN.split())
    run = Path("logs/lmcdqn/CartPole-v1_1")
    for name in ("checkpoint_80_steps.ckpt", "CartPole-v1.zip", "best_model.zip"):
        (run / name).unlink()
    (run / "train.json").write_text(json.dumps(json.loads((run / "train.json").read_text()) | {"finished": False}))
    shutil.copytree(run, folder)


if __name__ == "__main__":
    release = Path(__file__).absolute().parent / sb3_lmc.__version__
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("map.txt").write_text(MAP)
        sweep(SWEEP, release / "sweep", progress=False)
        record_stopped_run(release / "stopped_run")
