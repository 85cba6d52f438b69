"""The DQN agents' speed beside SB3's and SBX's DQN, at equal settings and on one core: `make bench`.

`python benchmarks/dqn_speed.py [first] [learn] [explore] [width] [continuous]` runs some of the parts.
docs/results/speed.md explains them. `release PATH` and `pool PATH` compare this checkout with another, such as
`git worktree add PATH 017f50d` makes.

Times are the CPU time of all of a process's threads. SBX is installed at the first run, into a virtual environment of
its own at $SBX_ENV or else `build/sbx`. That borrows this one's packages, so that SB3 and Gymnasium are the same.
"""

import functools
import json
import math
import os
import pkgutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_lmc import LMCDQN, ULMCDQN

ROOT = Path(__file__).resolve().parent.parent
SBX = "sbx-rl==0.28.0"
ROUNDS = 3
SB3_DEFAULTS = {
    **{"learning_rate": 1e-4, "buffer_size": 1_000_000, "learning_starts": 100, "batch_size": 32, "train_freq": 4},
    **{"gradient_steps": 1, "target_update_interval": 10_000, "max_grad_norm": 10, "loss": "huber"},
    **{"exploration_initial_eps": 1, "exploration_final_eps": 0.05, "random_warmup": True, "net_arch": [64, 64]},
}
# 40 updates every 10 steps, so a target copied every 100 updates is one copied every 25 steps.
CHAIN = {
    "learning_rate": 1e-3,
    "buffer_size": 10_000,
    "learning_starts": 32,
    "batch_size": 32,
    "train_freq": 10,
    "gradient_steps": 40,
    "target_update_interval": 25,
}
# The work of the "default" preset. It also rescales, and makes a third pass for double Q, which the peers don't.
DEFAULT = {
    "learning_rate": 1e-3,
    "learning_starts": 1000,
    "batch_size": 64,
    "train_freq": 16,
    "gradient_steps": 16,
    "n_steps": 3,
    "tau": 0.005,
    "target_update_interval": 1,
}
AGENTS = {"EpsilonDQN": ("EpsilonDQN", {}), "LMCDQN": ("LMCDQN", {}), "FG-ULMCDQN": ("ULMCDQN", {"feel_good": 0.1})}


def ours(settings):
    """Our agents with these settings. The "paper" preset scales nothing, as SB3's DQN doesn't."""
    return {name: (f"sb3_lmc:{agent}", {"preset": "paper"} | settings | own) for name, (agent, own) in AGENTS.items()}


def peers(settings, of_sb3=None, of_sbx=None):
    return {"SB3": ("stable_baselines3:DQN", settings | (of_sb3 or {})), "SBX": ("sbx:DQN", settings | (of_sbx or {}))}


CHAIN_PEERS = peers(
    CHAIN, {"max_grad_norm": math.inf, "policy_kwargs": {"net_arch": [32, 32]}}, {"policy_kwargs": {"net_arch": [32]}}
)
CARTPOLE = peers({}, None, {"train_freq": 4, "target_update_interval": 10_000, "policy_kwargs": {"net_arch": [64]}})
DEFAULTS = {name: (f"sb3_lmc:{name}", {}) for name in ("LMCDQN", "ULMCDQN")}
# Each task's env, its copies, the steps of one round, and each agent's class and settings.
TASKS = {
    "The N-chain protocol": ("sb3_lmc/NChain100-v0", 1, 2000, CHAIN_PEERS | ours({})),
    "CartPole at SB3's defaults": ("CartPole-v1", 1, 10_000, CARTPOLE | ours(SB3_DEFAULTS)),
    "The same in 16 envs": ("CartPole-v1", 16, 48_000, CARTPOLE | ours(SB3_DEFAULTS)),
    'CartPole at our "default" preset': (
        "CartPole-v1",
        1,
        4000,
        peers(DEFAULT, None, {"policy_kwargs": {"net_arch": [64]}}) | DEFAULTS,
    ),
}


@functools.cache
def sbx_python():
    """The interpreter of SBX's environment, or None if that can't be made."""
    folder = Path(os.environ.get("SBX_ENV", ROOT / "build" / "sbx"))
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    python = str(Path(paths["scripts"], "python"))
    if not Path(paths["purelib"], "sbx").is_dir():
        print(f"Installing {SBX} into {folder}", flush=True)
        venv.create(folder, with_pip=True)
        Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        if subprocess.run([python, "-m", "pip", "install", "-q", SBX], check=False).returncode:
            return print("SBX could not be installed, and is left out.")
    return python


def microseconds_a_step(agent, settings, env, n_envs, steps):
    """A whole `learn()`. A short one comes first, on the same model, so that numba and JAX have compiled."""
    model = pkgutil.resolve_name(agent)(
        "MlpPolicy", env if n_envs == 1 else make_vec_env(env, n_envs), seed=0, device="cpu", **settings
    )
    model.learn(model.learning_starts + 64 * n_envs)
    started = time.process_time()
    model.learn(steps)
    return (time.process_time() - started) / steps * 1e6


def serve():
    for line in sys.stdin:
        print(microseconds_a_step(*json.loads(line)), flush=True)


class Server:
    """`microseconds_a_step` in another interpreter, or with another checkout."""

    def __init__(self, python=sys.executable, root=ROOT):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [python, __file__, "serve"], env=os.environ | {"PYTHONPATH": str(root)}, **pipes
        )

    def __call__(self, *arguments):
        print(json.dumps(arguments), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def learn():
    sbx = sbx_python() and Server(sbx_python())
    for task, (env, n_envs, steps, runs) in TASKS.items():
        timers = {name: sbx if name == "SBX" else microseconds_a_step for name in runs if sbx or name != "SBX"}
        for name in [name for name in timers if name != "SB3"]:  # numba and JAX compile some parts late in a run.
            timers[name](*runs[name], env, n_envs, steps)
        # The agents take turns, since a shared machine's speed drifts.
        rounds = [[timer(*runs[name], env, n_envs, steps) for name, timer in timers.items()] for _ in range(ROUNDS)]
        costs = dict(zip(timers, np.array(rounds).T, strict=True))
        print(f"{task}, {ROUNDS} rounds of {steps:,} steps")
        for name, cost in costs.items():
            ratios = [
                f"{costs[peer].sum() / cost.sum():5.1f} times {peer} {(costs[peer] / cost).round(1)}"
                for peer in ("SB3", "SBX")
                if peer in costs and name not in ("SB3", peer)
            ]
            print(f"  {name:11}{cost.mean():5.0f} µs a step", *ratios, sep="  ", flush=True)
    if sbx:
        sbx.process.communicate()


def script_seconds(python, agent, settings, cache):
    module, name = agent.split(":")
    program = f"from {module} import {name}; {name}('MlpPolicy', 'CartPole-v1', **{settings}).learn(2000)"
    variables, before = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONPATH": str(ROOT)}, os.times()
    subprocess.run([python, "-c", program], env=variables, check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def first():
    """A whole process that imports an agent and trains it for 2,000 steps."""
    runs = {name: CARTPOLE[name] for name in CARTPOLE if name == "SB3" or sbx_python()}
    runs |= {"FG-ULMCDQN at SB3's defaults": ours(SB3_DEFAULTS)["FG-ULMCDQN"], "ULMCDQN at ours": DEFAULTS["ULMCDQN"]}
    costs = {}
    for _ in range(2):
        for name, (agent, settings) in runs.items():
            with tempfile.TemporaryDirectory() as cache:
                for label in [""] if name in CARTPOLE else [", cold cache", ", warm cache"]:
                    seconds = script_seconds(sbx_python() if name == "SBX" else sys.executable, agent, settings, cache)
                    costs.setdefault(name + label, []).append(seconds)
    print("A first script of 2,000 steps on CartPole, 2 rounds")
    for name, seconds in costs.items():
        print(f"  {name:41}{np.mean(seconds):5.1f} s, {sum(seconds) / sum(costs['SB3']):.2f} of SB3's time", flush=True)


def width():
    """Where torch catches up, which decides `WIDE` in `dqn/learners/compiled/support.py`."""
    for units, batch_size in ((64, 32), (256, 128), (512, 128), (1024, 128), (1024, 512)):
        costs = []
        for backend in ("numba", "torch"):
            model = LMCDQN("MlpPolicy", "CartPole-v1", net_arch=[units, units], backend=backend, seed=0).learn(1000)
            model.train(2, batch_size)
            started = time.process_time()
            model.train(12, batch_size)
            costs.append((time.process_time() - started) / 12 * 1e6)
        print(f"{units} units, batch {batch_size}: an update takes {costs[0]:.0f} µs compiled, {costs[1]:.0f} in torch")


def explore(env_id="MiniGrid-DoorKey-8x8-v0", steps=2400, rounds=10):
    """A training step of the explore preset, env included, against a step of the bare env."""
    import minigrid.wrappers

    envs = make_vec_env(env_id, 8, wrapper_class=minigrid.wrappers.ImgObsWrapper)
    model, bare = ULMCDQN("MlpPolicy", envs, preset="explore", seed=0).learn(2400), gym.make(env_id)
    bare.reset(seed=0)
    costs, rng = [], np.random.default_rng(0)
    for _ in range(rounds):
        started = time.process_time()
        for action in rng.integers(7, size=steps).tolist():
            if any(bare.step(action)[2:4]):
                bare.reset()
        middle = time.process_time()
        model.learn(steps, reset_num_timesteps=False)
        costs.append((middle - started, time.process_time() - middle))
    alone, training = np.array(costs).T / steps * 1e6
    print(
        f"The explore preset on {env_id}: {training.mean():.0f} µs a step, {training.sum() / alone.sum():.2f} times "
        f"the bare env's {alone.mean():.0f} {(training / alone).round(1)}"
    )


def pool_step(threads, steps=12_000):
    """Wall time, since two threads count. It is run in another checkout too, so it uses no adapter of ours."""
    from explore_tasks import Pool

    torch.set_num_threads(threads)
    model = ULMCDQN("MlpPolicy", Pool("MiniGrid-DoorKey-8x8-v0", 8, 0), preset="explore", seed=0).learn(4000)
    started = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    print((time.perf_counter() - started) / steps * 1e6)


def pool(path, rounds=2):
    """A step of the explore preset on envpool's DoorKey-8x8, against another checkout's on one thread."""

    def microseconds(root, threads):
        command, variables = [sys.executable, __file__, "pool_step", threads], dict(os.environ)
        variables["PYTHONPATH"] = os.pathsep.join([str(root), *sys.path[1:]])
        return float(subprocess.run(command, env=variables, check=True, capture_output=True).stdout)

    runs = ((path, "1"), (ROOT, "1"), (ROOT, "2"))
    other, one, two = np.mean([[microseconds(*run) for run in runs] for _ in range(rounds)], 0)
    print(f"The other: {other:.0f} µs a step. Our speed: {other / one:.2f} times, or {other / two:.2f} on two threads.")


def continuous(steps=300):
    """A step of SB3's and SBX's SAC at their defaults, and of our default preset, on Pendulum."""
    sbx = sbx_python() and Server(sbx_python())
    runs = {"SB3's SAC": (microseconds_a_step, "stable_baselines3:SAC", {"learning_starts": 0})}
    runs |= {"SBX's SAC": (sbx, "sbx:SAC", {"learning_starts": 0})} if sbx else {}
    runs |= {"ULMCDQN": (microseconds_a_step, "sb3_lmc:ULMCDQN", {"learning_starts": 0})}
    for name, (timer, *agent) in runs.items():
        print(f"{name}: {min(timer(*agent, 'Pendulum-v1', 1, steps) for _ in range(2)):.0f} µs a step", flush=True)
    if sbx:
        sbx.process.communicate()


def release(path, rounds=10):
    servers = [Server(root=path), Server()]
    for task, (env, n_envs, steps, runs) in TASKS.items():
        for name in [name for name in runs if name not in CARTPOLE]:
            theirs, own = np.array([[ask(*runs[name], env, n_envs, steps) for ask in servers] for _ in range(rounds)]).T
            print(f"{task}, {name}: {np.median(own):.1f} µs a step, {np.median(own / theirs):.3f} times the other's")
    for server in servers:
        server.process.communicate()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] in (["pool"], ["pool_step"]):
        sys.exit(pool(sys.argv[2]) if sys.argv[1] == "pool" else pool_step(int(sys.argv[2])))
    if hasattr(os, "sched_setaffinity"):  # JAX makes as many threads as it has cores, and cores differ.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    if sys.argv[1:2] == ["release"]:
        sys.exit(release(sys.argv[2]))
    for part in sys.argv[1:] or ("first", "learn", "explore"):
        {"first": first, "learn": learn, "explore": explore, "width": width, "continuous": continuous, "serve": serve}[
            part
        ]()
