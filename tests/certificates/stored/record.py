"""Write the stored certificates of one release. Run it in that release's folder here, with the release on the path."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.certificate_soundness import random_log
from sb3_lmc import cli
from sb3_lmc.certificates import certify_better, certify_gap, certify_log, certify_value

RIVER = "sb3_lmc/RiverSwim3-v0"

if __name__ == "__main__":
    certify_value([1, 1, 1], RIVER, (0, 6), threshold=0.1, seed=0).to_json("value.json")
    certify_better([1, 1, 1], [0, 0, 0], RIVER, (0, 6), seed=0).to_json("lead.json")
    certify_gap([1, 0, 0], RIVER, 0.3, stationary=True, simulate=True, seed=0).to_json("gap.json")
    log = random_log(gym.make(RIVER).unwrapped.mdp, 400, np.random.default_rng(0))
    log.to_csv("log.csv.gz", index=False)
    result = certify_log(log, 6, (0, 1), stationary=True, states=3, actions=2)
    result.to_json("log.json")
    result.policy.to_csv("policy.csv")
    cli.main(["certify", RIVER, "--seed", "0", "--out", "learned"])
    Path("learned/certificate.json").rename("learned.json")
    Path("learned/agent.zip").rename("agent.zip")
    shutil.rmtree("learned")
