"""Stopped and resumed runs against runs that never stopped."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.dqn import ExactCheckpointCallback, latest_checkpoint
from sb3_lmc.envs.atari import AtariWrapper

gym.register_envs(ale_py)
TOTAL = 200
SMALL = {"learning_starts": 20, "batch_size": 8, "buffer_size": 120, "train_freq": 6, "gradient_steps": 2}


class At(BaseCallback):
    """Calls `act` once the run reaches a timestep. What that returns decides whether training goes on."""

    def __init__(self, timestep, act):
        super().__init__()
        self.timestep, self.act = timestep, act

    def _on_step(self):
        reached = self.num_timesteps - self.model.n_envs < self.timestep <= self.num_timesteps
        return not reached or self.act() is not False


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.array([True, self.unwrapped.state[0] < 0])


def cartpole(n_envs=1, **options):
    return make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 17}, **options)


def atari(env_id="ALE/Breakout-v5"):
    return VecFrameStack(make_vec_env(env_id, wrapper_class=AtariWrapper), 4)


SCHEDULES = {
    "learning_rate": LinearSchedule(1e-2, 1e-3, 1.0),
    "inverse_temperature": LinearSchedule(1e3, 1e5, 1.0),
    "feel_good": LinearSchedule(0.1, 0.0, 1.0),
}
RUNS = {
    "schedules": (ULMCDQN, cartpole, {**SCHEDULES, "n_steps": 3, "target_update_gradient_steps": 7}),
    "normalised": (LMCDQN, lambda: VecNormalize(VecFrameStack(cartpole(3), 2)), {"resample": "episode"}),
    "epsilon": (EpsilonDQN, cartpole, {"exploration_fraction": 0.9, "target_update_interval": 11}),
    "episodic": (NoisyDQN, cartpole, {"train_freq": (2, "episode"), "gradient_steps": -1, "resample": "episode"}),
    "masked": (BootstrappedDQN, lambda: cartpole(2, wrapper_class=Masked), {"n_heads": 3, "mask_probability": 0.5}),
    "deep": (
        LMCDQN,
        lambda: gym.make("sb3_lmc/DeepSea-v0", size=6),
        {"preset": "deep", "deep_kwargs": {"prior_period": 5}},
    ),
    "sb3_buffer": (EpsilonDQN, cartpole, {"replay_buffer_class": ReplayBuffer}),
    "her": (LMCDQN, lambda: BitFlippingEnv(4, max_steps=5), {"replay_buffer_class": HerReplayBuffer}),
    "atari": (ULMCDQN, atari, {"feel_good": 0.1, "batch_size": 2, "gradient_steps": 1, "learning_rate": 1e-3}),
}
ON_TORCH_ONLY = ("sb3_buffer", "her", "atari")


def build(run, backend="torch"):
    cls, make_env, settings = RUNS[run]
    policy = {"her": "MultiInputPolicy", "atari": "CnnPolicy"}.get(run, "MlpPolicy")
    return cls(policy, make_env(), seed=3, backend=backend, **SMALL | settings)


def finish(model, **options):
    return model.learn(model.remaining_timesteps, reset_num_timesteps=False, **options)


def assert_same_run(model, reference):
    assert (model.num_timesteps, model._n_updates) == (reference.num_timesteps, reference._n_updates)
    assert model._n_updates > 0
    assert [episode["r"] for episode in model.ep_info_buffer] == [episode["r"] for episode in reference.ep_info_buffer]
    torch.testing.assert_close(model.get_parameters()["policy"], reference.get_parameters()["policy"], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("run", "backend"),
    [
        (run, backend)
        for run in RUNS
        for backend in ("torch", "numba")
        if backend == "torch" or run not in ON_TORCH_ONLY
    ],
)
@pytest.mark.filterwarnings("error::sb3_lmc.dqn.FreshEpisodeWarning")
def test_resuming_in_mid_episode_gives_identical_weights(run, backend):
    reference = build(run, backend).learn(TOTAL)
    cls, make_env, _ = RUNS[run]
    callback = ExactCheckpointCallback(70, "run")
    stopped = build(run, backend).learn(TOTAL, [At(99, lambda: callback.request(stop=True)), callback])
    assert callback.stopped and stopped.num_timesteps < 103
    periodic, final = sorted(Path("run").iterdir(), key=lambda path: path == callback.last_path)
    assert_same_run(finish(cls.load_checkpoint(final)), reference)
    final.unlink()
    assert_same_run(finish(cls.load_checkpoint(periodic, make_env())), reference)
    assert_same_run(finish(stopped), reference)


@pytest.mark.parametrize("timestep", [1, 60, 61, 65])
def test_a_run_may_stop_anywhere_in_a_rollout_and_again_in_the_same_one(timestep):
    reference = build("schedules", "numba").learn(TOTAL)
    build("schedules", "numba").learn(TOTAL, At(timestep, lambda: False)).save_checkpoint("first")
    finish(ULMCDQN.load_checkpoint("first"), callback=At(timestep + 1, lambda: False)).save_checkpoint("second")
    assert_same_run(finish(ULMCDQN.load_checkpoint("second.ckpt")), reference)


@pytest.mark.parametrize("timestep", [63, TOTAL + 1])
def test_saving_during_a_step_waits_for_the_next_rollout(timestep):
    model = build("schedules", "numba")
    model.learn(TOTAL, At(timestep, lambda: model.save_checkpoint("asked")))
    loaded = ULMCDQN.load_checkpoint("asked")
    assert loaded.num_timesteps == timestep + 3
    assert_same_run(finish(loaded), model)


RESUMED = [("schedules", "torch"), ("schedules", "numba"), ("atari", "torch")]


def run_until_sigterm(run, backend):
    """In the child process: say when step 99 is reached, and stay in that step until the signal comes."""
    callback, signalled = ExactCheckpointCallback(None, run + backend), []
    signal.signal(signal.SIGTERM, lambda *_: signalled.append(callback.request(stop=True)))

    def wait():
        print("ready", flush=True)
        while not signalled:
            time.sleep(0.01)

    build(run, backend).learn(TOTAL, [At(99, wait), callback])


def test_a_process_stopped_by_sigterm_is_resumed_by_another():
    references = [build(*run).learn(TOTAL) for run in RESUMED]
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as child:
        for _ in child.stdout:
            child.send_signal(signal.SIGTERM)
    assert child.returncode == 0
    for (run, backend), reference in zip(RESUMED, references, strict=True):
        model = ULMCDQN.load_checkpoint(latest_checkpoint(run + backend))
        assert (model.num_timesteps, model.active_backend) == (99, backend)
        assert_same_run(finish(model), reference)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for arguments in RESUMED:
        run_until_sigterm(*arguments)
