"""Runs packaged Atari configs past their warm-up, and looks for a network that diverges or dies.

python benchmarks/atari_stability.py fg_lmcdqn fg_ulmcdqn --seeds 0

`largest_q` is the largest |Q| on a batch from replay, over checks at every 10th update. `channels` counts those of the
last convolution's 64 that are active at the end. A run that diverges raises `DivergenceError`.
"""

import argparse
import itertools
import warnings
from pathlib import Path

import torch
from atari import GAMES
from pixels import make_agent
from run_log import run_once

AFTER_WARM_UP, FEWEST = 300, 700  # updates. The first copy into the target network comes after 500.


@torch.no_grad()
def live_channels(network, observations):
    outputs = []
    with network.features_extractor.cnn[5].register_forward_hook(lambda _, __, output: outputs.append(output)):
        network(observations)
    return int((outputs[0] > 0).transpose(0, 1).flatten(1).any(1).sum())


def run(game, agent, seed):
    model, largest = make_agent(game, agent, 0, seed, {"buffer_size": 20_000}), 0.0
    for _ in range(max(model.warmup_updates + AFTER_WARM_UP, FEWEST) // 10):
        model.learn(10 * model.train_freq.frequency, reset_num_timesteps=False)
        with torch.no_grad():
            largest = max(largest, float(model.q_net(model.replay_buffer.sample(32).observations).abs().max()))
    channels = live_channels(model.q_net, model.replay_buffer.sample(256).observations)
    return {"largest_q": round(largest, 1), "channels": channels}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="+", help="packaged configs")
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path, default=Path("runs/atari_stability.jsonl"))
    options = parser.parse_args()
    for seed, agent, game in itertools.product(options.seeds, options.agents, options.games):
        run_once(options.out, {"game": game, "agent": agent, "seed": seed}, run)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
