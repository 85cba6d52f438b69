"""Why FG-ULMCDQN loses the N-chain's goal under the paper's grid: the network's live units as training goes on.

python benchmarks/nchain_lost_goal.py [SEED ...]
"""

import sys

import gymnasium as gym
import numpy as np
import torch

from sb3_lmc import ULMCDQN

CHECKS, STEPS_BETWEEN_CHECKS = 100, 1000
SETTINGS = {
    "In the paper's grid": {"learning_rate": 1e-2, "friction": 1, "feel_good": 0.1},
    "The paper preset": {"feel_good": 0.1},
    "The zoo's": {
        "learning_rate": 1e-2,
        "friction": 3,
        "noise_on": "momentum",
        "inverse_temperature": 3000,
        "bias_factor": 0,
        "weight_decay": 0.1,
        "feel_good": 0.001,
    },
}


def watch(settings, seed):
    """At each check: whether the policy is optimal, the emptier layer's live units, and Q's range over states."""
    env = gym.make("sb3_lmc/NChain100-v0").unwrapped
    states = np.array([env.encoding.encode(state) for state in range(env.n_states)])
    model = ULMCDQN("MlpPolicy", env, preset="paper", seed=seed, **settings)
    for _ in range(CHECKS):
        values = model.learn(STEPS_BETWEEN_CHECKS, reset_num_timesteps=False).q_values(states)
        with torch.no_grad():
            live = min(int((model.q_net.q_net[:end](torch.as_tensor(states)) > 0).any(0).sum()) for end in (2, 4))
        yield env.mdp.evaluate(values.argmax(1)) > 9.99, live, np.ptp(values, axis=0).max()


def main(seeds):
    torch.set_num_threads(1)
    for name, settings in SETTINGS.items():
        print(f"{name}\n  seed  optimal checks  times lost  live units at the end  range of Q at the end")
        for seed in seeds:
            optimal, live, spread = map(np.array, zip(*watch(settings, seed), strict=True))
            lost = np.sum(optimal[:-1] & ~optimal[1:])
            print(f"{seed:6} {optimal.sum():8} of {CHECKS} {lost:11} {live[-1]:22} {spread[-1]:22.2f}", flush=True)


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or range(5))
