"""Speed and memory on Atari. With no argument it gives `speed`, in under three minutes."""

import argparse
import pickle
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_lmc import LMCDQN, ULMCDQN
from sb3_lmc.buffers.frame_lists import PackedFrames
from sb3_lmc.dqn.learners.torch.passes import has_fast_bfloat16
from sb3_lmc.envs.atari import AtariWrapper
from sb3_lmc.zoo.configs import packaged_config

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "The agent has never seen")

GAMES = ("Alien", "Freeway", "Gravitar", "Hero", "Pitfall", "Qbert", "Solaris", "Venture")
FREEWAY = "FreewayNoFrameskip-v4"
EQUAL = {"learning_rate": 1e-4, "batch_size": 32, "gradient_steps": 1, "target_update_interval": 1000}
EQUAL |= {"max_grad_norm": 10, "exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
OURS = {"double_q": False, "loss": "huber", "inverse_temperature": 1e12, "bias_factor": 0.1}
# The default preset also centres the images and averages the weights, which SB3 doesn't.
PLAIN = OURS | {"input_code": "none", "average_over": 0}
# Before the clock starts, replay gets this many short episodes, so that a batch's frames and first stacks vary.
EPISODES, EPISODE_STEPS = 40, 20


def make_env(env_id: str) -> VecFrameStack:
    return VecFrameStack(make_vec_env(env_id, seed=0, wrapper_class=AtariWrapper), 4)


def in_a_process(device: str = "cpu") -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("fork" if device == "cpu" else "spawn"))


def time_packing() -> Counter:
    """From now on, count the CPU time that this process spends on compressing frames and on unpacking them."""
    seconds: Counter = Counter()

    def timed(method):
        def call(*args):
            started = time.process_time()
            result = method(*args)
            seconds["packing"] += time.process_time() - started
            return result

        return call

    PackedFrames.put, PackedFrames.take = timed(PackedFrames.put), timed(PackedFrames.take)
    return seconds


def _memory_of(game: str, transitions: int) -> str:
    env, settings = make_env(f"{game}NoFrameskip-v4"), {"learning_starts": 10**9, "seed": 0, "device": "cpu"}
    model = LMCDQN("CnnPolicy", env, buffer_size=transitions, **settings).learn(100)
    model.replay_buffer.draw(1, 32)
    seconds, before = time_packing(), psutil.Process().memory_info().rss
    model.learn(transitions, reset_num_timesteps=False)
    used, packing = psutil.Process().memory_info().rss - before, seconds.pop("packing") / transitions
    for _ in range(100):
        model.replay_buffer.sample(32)
    file = len(pickle.dumps(model.replay_buffer, 5))
    return (
        f"{game:9}{used / transitions / 1e3:5.2f} GB resident, {file / transitions / 1e3:5.2f} GB on disk; "
        f"{packing * 1e6:3.0f} µs to pack a frame, {seconds['packing'] / 100 * 1e3:.2f} ms to unpack a batch"
    )


def memory(options: argparse.Namespace) -> None:
    """A million transitions of random play, scaled up from the growth of a process whose replay fills and wraps."""
    print(f"A million transitions, from {options.transitions:,}")
    for game in GAMES:
        with in_a_process() as worker:
            print(" ", worker.submit(_memory_of, game, options.transitions).result(), flush=True)
    stacks = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    for shares in (False, True):
        settings = {"optimize_memory_usage": shares, "handle_timeout_termination": not shares}
        arrays = vars(ReplayBuffer(1000, stacks, gym.spaces.Discrete(18), "cpu", **settings)).values()
        size = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
        print(f"  SB3's arrays with optimize_memory_usage={shares}: {size / 1e6:.1f} GB")


_worker: dict = {}


def _start(cls: type[DQN], env_id: str, settings: dict) -> None:
    model = cls("CnnPolicy", make_env(env_id), **settings, buffer_size=10_000, learning_starts=10**9, seed=0)
    for _ in range(EPISODES):
        model.learn(EPISODE_STEPS)
    model.learning_starts = 0
    _worker.update(model=model.learn(60), seconds=time_packing())


def _learn(steps: int) -> Counter:
    model, seconds = _worker["model"], _worker["seconds"]
    on_gpu = model.device.type == "cuda"
    clock = time.perf_counter if on_gpu else time.process_time
    seconds.clear()
    started = clock()
    model.learn(steps, reset_num_timesteps=False)
    if on_gpu:
        torch.cuda.synchronize()
    return seconds + Counter(whole=clock() - started)


def take_turns(env_id: str, agents: dict, steps: int, options: argparse.Namespace) -> dict:
    """The seconds of a step of each agent, in all and on packing. Each has its own process."""
    workers = {name: in_a_process(options.device) for name in agents}
    seconds = {name: Counter() for name in agents}
    for name, (cls, settings) in agents.items():
        workers[name].submit(_start, cls, env_id, settings | {"device": options.device}).result()
    for _ in range(options.turns):
        for name, worker in workers.items():
            seconds[name] += worker.submit(_learn, steps).result()
    for worker in workers.values():
        worker.shutdown()
    return {name: [own[part] / steps / options.turns for part in ("whole", "packing")] for name, own in seconds.items()}


def speed(options: argparse.Namespace) -> None:
    """Whole `learn` calls: CPU time on one thread, or wall time with `--device cuda`."""
    precisions = ["float32", "bfloat16"][: 1 + has_fast_bfloat16(torch.device(options.device))]
    for env_id, protocol in (
        (FREEWAY, {"train_freq": 4, "n_steps": 1}),
        ("ALE/Qbert-v5", {"train_freq": 10, "n_steps": 3}),
    ):
        agents = {"SB3's DQN": (DQN, EQUAL | protocol)}
        for precision in precisions:
            for cls in (LMCDQN, ULMCDQN):
                agents[f"{cls.__name__}, {precision}"] = (cls, EQUAL | protocol | PLAIN | {"precision": precision})
        agents["ULMCDQN, centred"] = (ULMCDQN, EQUAL | protocol | OURS)
        print(env_id, protocol)
        seconds = take_turns(env_id, agents, 10 * protocol["train_freq"], options)
        for name, (whole, packing) in seconds.items():
            ratio = seconds[next(iter(agents))][0] / whole
            print(f"  {name:18}{whole * 1e3:6.2f} ms a step, {ratio:.2f}x, {packing / whole:.1%} on LZ4", flush=True)
    of_the_zoo = ("policy", "env_wrapper", "vec_env_wrapper", "n_timesteps", "buffer_size")
    entry = {name: value for name, value in packaged_config("fg_ulmcdqn")["atari"].items() if name not in of_the_zoo}
    agents = {precision: (ULMCDQN, entry | {"precision": precision}) for precision in precisions}
    print(FREEWAY, "with the packaged protocol of fg_ulmcdqn")
    for name, (whole, packing) in take_turns(FREEWAY, agents, 100, options).items():
        hours = whole * 50e6 / 4 / 3600
        print(f"  {name:18}{whole * 1e3:6.2f} ms a step, {hours:.0f} h for 50M frames, {packing / whole:.1%} on LZ4")


class OperatorCount(TorchDispatchMode):
    """Counts the calls of torch's operators, but for those that only make a view."""

    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += not operator.is_view
        return operator(*args, **kwargs or {})


def operators(options: argparse.Namespace) -> None:
    """The operator calls of one update. On the CPU, each optimizer is made to take the path that it takes on a GPU."""
    as_on_a_gpu = {"policy_kwargs": {"optimizer_kwargs": {"foreach": True}}}
    for cls, own in {DQN: as_on_a_gpu, LMCDQN: OURS, ULMCDQN: OURS}.items():
        settings = EQUAL | own | {"buffer_size": 100, "learning_starts": 32, "train_freq": 4, "n_steps": 1}
        model = cls("CnnPolicy", make_env(FREEWAY), **settings, device=options.device).learn(40)
        model.policy.optimizer.fused = False
        with OperatorCount() as count:
            model.train(1, 32)
        print(f"{cls.__name__:8}{count.calls} operator calls")


FIGURES = {figure.__name__: figure for figure in (speed, memory, operators)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=FIGURES, default="speed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--turns", type=int, default=8, help="for speed: each agent's turns, of ten updates each")
    parser.add_argument("--transitions", type=int, default=6000, help="for memory: how many of each game to store")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    FIGURES[arguments.what](arguments)
