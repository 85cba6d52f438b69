"""`train` and `sweep`, killed or given a full disk at random moments, end as if nothing had happened."""

import contextlib
import io
import json
import os
import random
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import load_results

from sb3_lmc import LMCDQN
from sb3_lmc.cli import main

resource = pytest.importorskip("resource", reason="needs fork and a limit on the size of files")
# More seeds by hand: INTERRUPTIONS=100 pytest tests/test_interruptions.py
SEEDS = range(int(os.environ.get("INTERRUPTIONS", 4)))
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir")


class Pole(CartPoleEnv):
    def step(self, action):
        sys.audit("test.step")
        return super().step(action)


class Tally(BaseCallback):
    """A user's callback whose own state changes what is learned."""

    total = 0.0

    def _on_step(self):
        self.total += float(self.locals["actions"][0])
        self.locals["rewards"] += self.total / 100
        return True


@pytest.fixture(autouse=True)
def users_module(monkeypatch):
    monkeypatch.setitem(gym.registry, "Pole-v0", gym.envs.registration.EnvSpec("Pole-v0", Pole, max_episode_steps=12))
    monkeypatch.setitem(sys.modules, "tallies", type(sys)("tallies"))
    sys.modules["tallies"].Tally = Tally


def broken(words, rng, steps, file_events):
    """Run a command in a copy of this process, and kill it or fill its disk at a random step or use of a file."""
    events, countdown = rng.choice([(("test.step",), rng.randrange(steps)), (FILE_EVENTS, rng.randrange(file_events))])
    room = rng.choice([None, None, 0, 100, 700, 30_000])

    def listen(event, arguments):
        nonlocal countdown
        ours = event == "test.step" or (event in FILE_EVENTS and "out" in Path(str(arguments[0])).parts)
        if ours and event in ("os.rename", "os.remove"):
            # Windows would refuse this.
            held = {file.path for file in psutil.Process().open_files()}
            if not held.isdisjoint(os.path.realpath(str(path)) for path in arguments[:2]):
                os._exit(99)
        if ours and event in events and (countdown := countdown - 1) == -1:
            if room is None:
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    if not (child := os.fork()):
        status = 98
        try:
            sys.addaudithook(listen)
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                status = main(words)
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 2, -signal.SIGKILL)
    return status


def test_train_resumes_to_the_unbroken_run():
    line = "train --algo lmcdqn --env Pole-v0 -n 200 --seed 5 --checkpoint-freq 50 --eval-freq 40 --eval-episodes 1"
    line += " --save-freq 90 --save-replay-buffer -params learning_starts:20 buffer_size:300 normalize:true"
    line += " net_arch:[8] callback:tallies.Tally -f"

    def outcome(folder):
        weights = [LMCDQN.load(path).policy.state_dict() for path in sorted(folder.glob("*.zip"))]
        return weights, list(load_results(folder).r), dict(np.load(folder / "evaluations.npz"))

    assert main([*line.split(), "whole"]) == 0
    expected, statuses = outcome(Path("whole/lmcdqn/Pole-v0_1")), []
    assert len(expected[0]) == 4
    for seed in SEEDS:
        rng, start = random.Random(seed), [*line.split(), f"out/{seed}"]

        def command(start=start):
            # A run that never wrote its record has nothing to resume.
            return [*start, "--resume"] if list(Path(start[-1]).glob("*/*/train.json")) else start

        statuses += [broken(command(), rng, steps=200, file_events=50) for _ in range(2)]
        assert main(command()) == 0
        (record,) = Path(start[-1]).glob("*/*/train.json")
        torch.testing.assert_close(outcome(record.parent), expected, rtol=0, atol=0, msg=f"seed {seed}")
        assert not list(record.parent.rglob("*.partial"))
    assert {2, -signal.SIGKILL} <= set(statuses)


def test_sweep_resumes_to_the_unbroken_runs():
    params = {"learning_starts": 20, "buffer_size": 300, "net_arch": [8], "callback": "tallies.Tally"}
    params |= {"exploration_final_eps": 0.1, "exploration_initial_eps": 1, "exploration_fraction": 0.9}
    agents = {"A": {"algo": "lmcdqn", "params": params}}
    contents = {"envs": "Pole-v0", "agents": agents, "seeds": 2, "episodes": 12, "eval_freq": 30, "n_eval_episodes": 1}

    def outcome(folder):
        blank = dict.fromkeys(("cpu_seconds", "versions", "inputs"))
        return {path.name: json.loads(path.read_bytes()) | blank for path in Path(folder).glob("runs/*")}

    Path("sweep.yml").write_text(json.dumps(contents))
    assert main(["sweep", "sweep.yml", "--out", "whole"]) == 0
    Path("sweep.yml").write_text(json.dumps(contents | {"checkpoint_freq": 40}))
    statuses, resumed = [], 0
    for seed in SEEDS:
        rng, words = random.Random(seed), ["sweep", "sweep.yml", "--out", f"out/{seed}"]
        for _ in range(2):
            statuses.append(broken(words, rng, steps=250, file_events=30))
            resumed += len(list(Path(words[-1]).glob("checkpoints/*.ckpt")))
        assert main(words) == 0
        assert outcome(words[-1]) == outcome("whole"), f"seed {seed}"
        assert not list(Path(words[-1]).glob("checkpoints/*"))
    assert resumed
    assert {2, -signal.SIGKILL} <= set(statuses)
