"""No command replaces a file of the user's, and none drops a flag in silence."""

import pickle
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_lmc import UCBVI, EpsilonDQN
from sb3_lmc.cli import main

TINY = "--algo ucbvi --env sb3_lmc/RiverSwim3-v0"


class Paid(gym.Env):
    """Every episode is one step, and earns the class's `pay`."""

    observation_space = action_space = gym.spaces.Discrete(2)
    pay = 0.0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, Paid.pay, True, False, {}


def run(line):
    return main(line.split())


def kill(folder, left):
    """Make a finished run look like one that was killed, with only one file `left` to go on from."""
    (folder / "train.json").write_text((folder / "train.json").read_text().replace('shed": true', 'shed": false'))
    for path in [*folder.glob("*.ckpt"), *folder.glob("*.zip")]:
        if path.name not in (left, "best_model.zip"):
            path.unlink()


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("log_path", ["run", None])
@pytest.mark.parametrize("agent", [EpsilonDQN, UCBVI])
def test_a_run_that_goes_on_with_a_new_eval_callback_keeps_its_best_model(agent, log_path, monkeypatch):
    def learn(model, pay):
        monkeypatch.setattr(Paid, "pay", pay)
        evaluations = EvalCallback(make_vec_env(Paid), eval_freq=4, best_model_save_path="run", log_path=log_path)
        model.learn(8, [evaluations], reset_num_timesteps=False).save("model")
        return agent.load("model", make_vec_env(Paid))

    settings = {"horizon": 1, "reward_range": (0, 1), "reward_noise": True} if agent is UCBVI else {"train_freq": 1}
    model = learn(agent(next(iter(agent.policy_aliases)), make_vec_env(Paid), **settings), 0.9)
    best = Path("run/best_model.zip").read_bytes()
    model = learn(model, 0.1)
    assert Path("run/best_model.zip" if log_path else "run/before_resuming/best_model_4_steps.zip").read_bytes() == best
    if log_path:
        learn(model, 1)
        assert agent.load("run/best_model.zip").num_timesteps == 20
        assert list(np.load("run/evaluations.npz")["results"][:, 0]) == [0.9, 0.9, 0.1, 0.1, 1, 1]


@pytest.mark.parametrize("left", ["checkpoint_8_steps.ckpt", "rl_model_8_steps.zip", "nothing"])
def test_train_keeps_a_best_model_from_after_the_step_that_it_resumes_at(left, monkeypatch):
    monkeypatch.setitem(gym.registry, "Paid-v0", gym.envs.registration.EnvSpec("Paid-v0", Paid))
    saving = "--checkpoint-freq 8" if "ckpt" in left else "--save-freq 8"
    monkeypatch.setattr(Paid, "pay", 10)
    assert run(f"train --algo epsilon_dqn --env Paid-v0 -n 16 --eval-freq 12 {saving} -params train_freq:1") == 0
    folder = Path("logs/epsilon_dqn/Paid-v0_1")
    kill(folder, left)
    best = (folder / "best_model.zip").read_bytes()
    monkeypatch.setattr(Paid, "pay", 1)
    assert run(f"train --resume {folder}") == 0
    assert list(np.load(folder / "evaluations.npz")["results"][:, 0]) == [1]
    assert (folder / "best_model.zip").read_bytes() == best


def test_a_second_command_replaces_nothing_of_the_first():
    # rl-zoo reads this folder's name as a pattern, finds no run in it, and would use number 1 again.
    for line in (f"train {TINY} -n 6 -f logs[1]", f"train {TINY} -n 6", f"record-video {TINY} -n 2"):
        assert run(line) == 0
        before = contents()
        assert run(line) == 0
        assert before.items() < contents().items()
    assert run(f"enjoy {TINY} -n 6 --no-render --reward-log logs/ucbvi/sb3_lmc-RiverSwim3-v0_1") == 0
    assert before.items() < contents().items()
    assert Path("logs/ucbvi/sb3_lmc-RiverSwim3-v0_1/enjoy_2/0.monitor.csv").is_file()


def test_a_search_neither_replaces_the_trials_of_another_nor_drops_a_trained_agent(capsys):
    search = f"train {TINY} -n 6 -optimize --n-trials 1 --no-optim-plots --optimization-log-path trials"
    for _ in range(2):
        assert run(f"{search} --storage study.log --study-name one") == 0
    before = contents("trials")
    assert run(search) == run(f"{search} -i trials/trial_1/best_model.zip") == 2
    message = capsys.readouterr().err
    assert "holds the trials of another search" in message
    assert "can't start from `--trained-agent`" in message
    assert contents("trials") == before


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ("--eval-freq 3 --eval-episodes 1 --save-freq 3", []),
        ("--n-trials 500 --storage s.log --wandb-group g", ["--n-trials", "--storage", "--wandb-group"]),
        ("--eval-freq -1 --eval-episodes 2 --save-replay-buffer", ["--eval-episodes", "--save-replay-buffer"]),
        ("--keep-checkpoints 3 -params n_timesteps:9", ["--keep-checkpoints", "n_timesteps"]),
        ("-optimize --n-trials 2 --no-optim-plots --save-freq 3 -params bonus_scale:1", ["--save-freq", "bonus_scale"]),
    ],
)
def test_a_flag_that_has_no_effect_is_named(flags, unused):
    with warnings.catch_warnings(record=True, action="always") as said:
        assert run(f"train {TINY} -n 6 {flags}") == 0
    assert [str(one.message).split("`")[1] for one in said if "has no effect" in str(one.message)] == unused


def test_a_run_goes_on_from_a_periodic_model_with_that_models_statistics():
    assert run("train --algo a2c -n 60 --save-freq 40 -params n_envs:1 normalize:true") == 0
    folder = Path("logs/a2c/CartPole-v1_1")
    kill(folder, left="rl_model_40_steps.zip")
    (statistics := folder / "CartPole-v1/vecnormalize.pkl").unlink()
    assert run(f"train --resume {folder}") == 0
    # Each step counts one observation, and so does the reset at each start.
    assert round(pickle.loads(statistics.read_bytes()).obs_rms.count) == 60 + 2


def test_a_reward_free_agent_is_evaluated_by_its_plan():
    chain = "--env sb3_lmc/NChain-v0 --env-kwargs n:4"
    assert run(f"train --algo rf_ucrl {chain} -n 600 --eval-freq 600 --seed 0 -params simulate:false") == 0
    assert set(np.load(next(Path("logs").rglob("evaluations.npz")))["results"].flat) == {10}
