import copy
import importlib.util
import json
import multiprocessing
import pickle
import signal
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_lmc import LMCDQN, ULMCDQN, zoo
from sb3_lmc.cli import main
from sb3_lmc.zoo import hooks
from sb3_lmc.zoo.algorithms import OURS, algorithm_class

TINY = "sb3_lmc/RiverSwim3-v0"
FUSSY = "--algo ulmcdqn --env Fussy-v0 --gym-packages zoo_envs"


@pytest.fixture(autouse=True)
def users_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def run(line):
    return main(line.split())


def saved_config(folder):
    return yaml.unsafe_load(next(Path(folder).glob("*/config.yml")).read_text())


@pytest.mark.parametrize("algo", OURS)
def test_train_enjoy_continue_and_tune(algo, capsys):
    names = f"--algo {algo} --env {TINY}"
    quick = "-n 60 --eval-episodes 1" + " -params learning_starts:20 train_freq:20" * ("dqn" in algo)
    first, second = (f"logs/{algo}/sb3_lmc-RiverSwim3-v0_{number}/sb3_lmc-RiverSwim3-v0.zip" for number in (1, 2))
    assert run(f"train {names} {quick} --eval-freq 30 --seed 1") == 0
    assert run(f"enjoy {names} -n 12 --no-render") == 0
    assert "2 Episodes" in capsys.readouterr().out

    assert run(f"train {names} {quick} --eval-freq 30 --seed 1 --trained-agent {first}") == 0
    before, after = (algorithm_class(algo).load(path) for path in (first, second))
    assert str(before.get_parameters()) != str(after.get_parameters())
    assert (getattr(after, "feel_good", 0) > 0) == (algo.startswith("fg_") or algo in ("lsvi_ase", "cps"))

    assert run(f"train {names} {quick} -optimize --n-trials 2 --sampler random --no-optim-plots") == 0
    trials = pd.read_csv(next(Path("logs", algo).glob("report_*.csv")))
    assert list(trials.state) == ["COMPLETE"] * 2
    assert np.isfinite(trials.value).all()


def test_masks_and_an_entrys_env_kwargs_reach_every_evaluation(capsys):
    Path("mine.yml").write_text("default:\n  n_timesteps: 4e1\n  learning_rate: 1e-3\n  env_kwargs: {length: 4}")
    assert run(f"train {FUSSY} -conf mine.yml --eval-freq 20") == 0
    assert set(np.load("logs/ulmcdqn/Fussy-v0_1/evaluations.npz")["ep_lengths"].flat) == {4}
    assert run(f"train {FUSSY} -conf mine.yml -optimize --n-trials 1 --no-optim-plots") == 0
    assert run(f"enjoy {FUSSY} -n 40 --no-render") == 0
    assert "10 Episodes" in capsys.readouterr().out
    assert run(f"record-video {FUSSY} -n 12 -o films") == 0
    assert next(Path("films").glob("*.mp4")).stat().st_size > 0


def test_a_trial_that_certifies_before_its_first_evaluation_is_still_scored():
    line = f"--algo bpi_ucrl --env {TINY} -n 1000000000 -params simulate:true epsilon:3"
    assert run(f"train {line} -optimize --n-trials 1 --n-evaluations 1 --no-optim-plots") == 0
    assert np.isfinite(pd.read_csv(next(Path("logs/bpi_ucrl").glob("report_*.csv"))).value).all()


def test_a_preset_on_the_command_line_drops_the_entrys_values():
    line = "train --algo fg_lmcdqn --env sb3_lmc/NChain-v0 --env-kwargs n:50 -n 5 -params preset:default gamma:0.5"
    assert run(line) == 0
    model = LMCDQN.load("logs/fg_lmcdqn/sb3_lmc-NChain-v0_1/sb3_lmc-NChain-v0.zip")
    plain = LMCDQN("MlpPolicy", "CartPole-v1")
    assert (model.gamma, model.inverse_temperature, model.n_steps) == (0.5, plain.inverse_temperature, plain.n_steps)
    assert model.feel_good > 0


@pytest.mark.parametrize(("name", "how"), [("SIGTERM", "--resume logs/ulmcdqn/Fussy-v0_2"), ("SIGINT", "{} --resume")])
def test_a_run_stopped_by_a_signal_resumes_to_the_same_weights(name, how, monkeypatch, capsys):
    line = f"{FUSSY} -n 120 --seed 3 --eval-freq 25 --eval-episodes 1 -params learning_starts:10 train_freq:4"
    line += " learning_rate:lin_0.003 normalize:True n_envs:1"
    assert run(f"train {line}") == 0
    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", f"{name}:59")
        assert run(f"train {line}") == 128 + getattr(signal, name)
    assert signal.getsignal(signal.SIGINT) is handler
    assert "sb3-lmc train --resume logs/ulmcdqn/Fussy-v0_2" in capsys.readouterr().err

    assert run(f"train {how.format(line)} -n 500") == 2
    assert "n_timesteps=120" in capsys.readouterr().err
    assert run(f"train {how.format(line)}") == 0
    whole, resumed = Path("logs/ulmcdqn/Fussy-v0_1"), Path("logs/ulmcdqn/Fussy-v0_2")
    weights = [ULMCDQN.load(folder / "Fussy-v0.zip").policy.state_dict() for folder in (whole, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert list(np.load(resumed / "evaluations.npz")["timesteps"]) == [25, 50, 75, 100]
    assert list(load_results(resumed).r) == list(load_results(whole).r)

    assert run(f"train {how.format(line)}") == 0
    assert "has finished" in capsys.readouterr().out


def test_a_run_resumed_from_an_earlier_checkpoint_logs_each_episode_once(monkeypatch, capsys):
    line = f"train {FUSSY} -n 200 --seed 1 --checkpoint-freq 4e1 --keep-checkpoints 3 --eval-freq 30"
    line += " --eval-episodes 1 -params train_freq:10 learning_starts:10 n_envs:2"
    whole, resumed = Path("logs/ulmcdqn/Fussy-v0_1"), Path("logs/ulmcdqn/Fussy-v0_2")
    assert run(line) == 0
    assert sorted(int(path.name.split("_")[1]) for path in whole.glob("*.ckpt")) == [120, 160, 200]
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "SIGTERM:75")
        assert run(line) == 143

    # What a kill would have left: logs that run ahead of the last checkpoint, and no model.
    assert run(f"train --resume {resumed}/checkpoint_120_steps.ckpt") == 2
    assert "checkpoint_150_steps.ckpt. To use checkpoint_120_steps.ckpt, move" in capsys.readouterr().err
    (resumed / "checkpoint_150_steps.ckpt").unlink()
    (resumed / "Fussy-v0.zip").unlink()
    assert run(f"enjoy {FUSSY} --no-render") == 2
    assert "`--exp-id 1`" in capsys.readouterr().err

    assert run(f"train --resume {resumed}/checkpoint_120_steps.ckpt") == 0
    assert list(load_results(resumed).r) == list(load_results(whole).r)
    assert list(np.load(resumed / "evaluations.npz")["timesteps"]) == list(range(30, 200, 30))


@pytest.mark.parametrize(
    ("flags", "cut"),
    [
        ("--uuid -P -tb board --log-interval 1 --n-eval-envs 2", "evaluations.npz 0.monitor.csv Fussy-v0/*"),
        ("--trained-agent first.zip -conf mine.py --save-replay-buffer", "checkpoint_59_steps.ckpt *.zip"),
        ("--vec-env subproc", ""),
    ],
)
def test_a_run_resumes_with_any_flags_and_files_cut_short_from_any_folder(flags, cut, monkeypatch):
    fork = multiprocessing.get_context("fork")
    monkeypatch.setattr("multiprocessing.get_context", lambda _: fork)
    monkeypatch.setattr(sys, "path", list(sys.path))
    ULMCDQN("MlpPolicy", importlib.import_module("zoo_envs").Fussy()).save("first")
    # YAML could not hold this setting.
    Path("mine.py").write_text(
        "hyperparams = {'default': {'env_wrapper': type('W', (__import__('gymnasium').Wrapper,), {})}}"
    )
    line = f"train {FUSSY} -n 100 --seed 3 --eval-freq 24 --eval-episodes 2 --checkpoint-freq 40 {flags}"
    line += " -params learning_starts:10 train_freq:4 -f"
    assert run(f"{line} whole") == 0
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "SIGTERM:59")
        assert run(f"{line} cut") == 143
    (whole,), (stopped,) = Path("whole/ulmcdqn").resolve().iterdir(), Path("cut/ulmcdqn").resolve().iterdir()
    config = (stopped / "Fussy-v0/config.yml").read_text()
    for path in (path for pattern in cut.split() for path in stopped.glob(pattern)):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    Path("mine.py").unlink()
    monkeypatch.chdir("whole")
    assert run(f"train {FUSSY} -f {stopped.parent.parent} --resume") == 0
    weights = [ULMCDQN.load(folder / "Fussy-v0.zip").policy.state_dict() for folder in (whole, stopped)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    torch.testing.assert_close(*(dict(np.load(folder / "evaluations.npz")) for folder in (whole, stopped)))
    assert list(load_results(stopped).r) == list(load_results(whole).r)
    assert (stopped / "Fussy-v0/config.yml").read_text() == config


@pytest.mark.parametrize(
    "words", ["ucbvi", "a2c -params n_envs:2 n_steps:6 normalize:dict(norm_obs=False)", "lsvi_ucb"]
)
def test_a_killed_agent_without_checkpoints_goes_on_from_its_last_whole_model(words, capsys):
    assert run(f"train --env {TINY} -n 120 --save-freq 36 --eval-freq 24 --eval-episodes 1 --algo {words}") == 0
    (folder,) = Path("logs").glob("*/*")
    record, (final,) = folder / "train.json", folder.glob("sb3*.zip")
    record.write_text(record.read_text().replace('"finished": true', '"finished": false'))
    final.unlink()
    for path in [folder / "rl_model_108_steps.zip", folder / "evaluations.npz", *folder.glob("*/*.pkl")]:
        path.write_bytes(path.read_bytes()[:200])
    (folder / "0.monitor.csv").write_text('#{"t_st')
    assert run(f"train --resume {folder}") == 0
    assert "Resuming at step 72, with 48 to go" in capsys.readouterr().out
    assert algorithm_class(words.split()[0]).load(final).num_timesteps == 120
    assert list(np.load(folder / "evaluations.npz")["timesteps"]) == [96, 120]
    assert set(load_results(folder).l) == {6}


def test_a_tracked_run_reports_values_and_logs_to_its_new_tracker_when_resumed(monkeypatch, capsys):
    runs = []

    class Config(dict):
        def setdefaults(self, values):
            self.update(values | self)

    def init(name, config, **_):
        runs.append(types.SimpleNamespace(name=name, config=Config(copy.deepcopy(config))))
        return runs[-1]

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))
    monkeypatch.setattr("rl_zoo3.train.time", types.SimpleNamespace(time=lambda: len(runs)))
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "SIGTERM:15")
        assert run(f"train {FUSSY} -n 40 --track --log-interval 1 -params gamma:0.5 train_freq:4") == 143
    ULMCDQN("MlpPolicy", "Fussy-v0").save("other")
    assert run(f"train {FUSSY} --resume -i other.zip") == 2
    assert "trained_agent='', and `--resume` can't change it" in capsys.readouterr().err
    assert run(f"train {FUSSY} --resume") == 0
    assert runs[0].config["hyperparams"] == {"gamma": 0.5, "train_freq": 4}
    assert [tracked.config["saved_hyperparams"]["gamma"] for tracked in runs] == [0.5, 0.5]
    logs = [EventAccumulator(str(next(Path("runs", tracked.name).rglob("events.*")))).Reload() for tracked in runs]
    assert [[event.step for event in log.Scalars("rollout/ep_len_mean")] for log in logs] == [[7, 14], [21, 28, 35]]


def test_a_disk_with_no_room_for_checkpoints_does_not_cost_the_run(monkeypatch, capsys):
    def full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Training goes on"):
        patch.setattr("sb3_lmc.dqn.BaseDQN.write_checkpoint", full)
        patch.setenv("SIGNAL_AT", "SIGTERM:30")
        assert run(f"train {FUSSY} -n 40 --checkpoint-freq 10 -params train_freq:2") == 143
    assert "No space left on device" in capsys.readouterr().err
    assert run(f"train {FUSSY} --resume") == 0
    assert "Resuming at step 30, with 10 to go" in capsys.readouterr().out


def test_a_run_of_the_first_release_resumes_on_the_env_that_it_had(monkeypatch):
    line = "--algo a2c --env FrozenLake-v1 -n 5 --seed 1 --env-kwargs is_slippery:no map_name:8x8"
    # That release passed `no` on as text, and for rl-zoo's algorithms kept `--env-kwargs` out of config.yml.
    kwargs, described = {"is_slippery": "no", "map_name": "8x8"}, Path("old/FrozenLake-v1")
    described.mkdir(parents=True)
    (described / "config.yml").write_text(yaml.dump({"policy": "MlpPolicy", "n_timesteps": 5}))
    (described / "args.yml").write_text(yaml.dump({"env_kwargs": kwargs}))
    Path("old/train.json").write_text(json.dumps({"format_version": 1, "argv": line.split(), "finished": False}))
    made = []
    monkeypatch.setattr(gym.spec("FrozenLake-v1"), "entry_point", lambda **given: made.append(given) or CartPoleEnv())
    assert run("train --resume old") == 0
    assert made == [kwargs] * 2


def test_runs_without_a_seed_differ():
    for _ in range(2):
        assert run(f"train --algo ucbvi --env {TINY} -n 6") == 0
    assert len({yaml.unsafe_load(path.read_text())["seed"] for path in Path("logs").rglob("args.yml")}) == 2


def test_masks_at_a_time_limit_reach_the_agent_from_worker_processes(monkeypatch):
    # Forked workers need not import torch again.
    fork = multiprocessing.get_context("fork")
    monkeypatch.setattr("multiprocessing.get_context", lambda _: fork)
    line = "-n 20 --vec-env subproc --eval-freq -1 --save-replay-buffer -params train_freq:10"
    assert run(f"train {FUSSY} {line}") == 0
    buffer = pickle.loads(Path("logs/ulmcdqn/Fussy-v0_1/replay_buffer.pkl").read_bytes())
    assert buffer.timeouts.sum() == 2
    assert (buffer.masks[:20, 0, 0].sum(-1) == 2).all()


def test_a_bare_word_is_text_and_a_wrapper_may_lie_in_the_current_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    Path("beside.py").write_text("import gymnasium\nclass Same(gymnasium.Wrapper): pass")
    monkeypatch.setitem(gym.registry, "Any-v0", gym.envs.registration.EnvSpec("Any-v0", lambda **_: CartPoleEnv()))
    line = "--env-kwargs a:max b:8x8 c:maps/1.txt d:TRUE e:None f:1e2 -params env_wrapper:beside.Same"
    assert run(f"train --algo lmcdqn --env Any-v0 -n 2 {line}") == 0
    expected = {"a": "max", "b": "8x8", "c": "maps/1.txt", "d": True, "e": None, "f": 100.0}
    assert saved_config("logs/lmcdqn/Any-v0_1")["env_kwargs"] == expected


def test_a_model_from_another_env_is_refused(capsys):
    LMCDQN("MlpPolicy", "CartPole-v1").save("pole")
    assert run("train --algo lmcdqn --env Acrobot-v1 --trained-agent pole.zip") == 2
    assert "pole.zip does not fit Acrobot-v1" in capsys.readouterr().err


def test_an_agent_without_checkpoints_goes_on_from_the_model_and_replay_of_its_stop(monkeypatch, capsys):
    monkeypatch.setenv("SIGNAL_AT", "SIGTERM:3")
    monkeypatch.setattr(importlib.import_module("zoo_envs").Fussy, "draw", lambda self: np.zeros(2, np.float32))
    monkeypatch.setattr("zoo_envs.Fussy.illegal", -1, raising=False)
    assert run("train --algo dqn --env Fussy-v0 -n 40 -params buffer_size:1e2") == 143
    assert "train --resume logs/dqn/Fussy-v0_1" in capsys.readouterr().err
    assert algorithm_class("dqn").load("logs/dqn/Fussy-v0_1/Fussy-v0.zip").num_timesteps == 3
    monkeypatch.delenv("SIGNAL_AT")
    assert run("train --resume logs/dqn/Fussy-v0_1 --save-replay-buffer") == 0
    assert "Resuming at step 3, with 37 to go" in capsys.readouterr().out
    # SB3 stores no transition for the step at which it is stopped, and ends on a whole rollout of 4.
    assert pickle.loads(Path("logs/dqn/Fussy-v0_1/replay_buffer.pkl").read_bytes()).size() == 2 + 40


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --algo ulmcdq", "Unknown algorithm 'ulmcdq'. Did you mean 'ulmcdqn'"),
        ("enjoy --algo lmcdqn --env NChain50-v0", "Did you mean 'sb3_lmc/NChain50-v0'"),
        ("train --algo ulmcdqn -params fricton:1", "setting 'fricton'. Did you mean 'friction'"),
        ("train --algo ppo -params gama:1", "Did you mean 'gamma'"),
        ("train --algo ulmcdqn -params friction:-1", "`friction` must be greater than or equal to 0"),
        ("train --algo ulmcdqn -params preset:papr", "'paper'"),
        ("train --algo ulmcdqn -params friction", "takes KEY:VALUE"),
        ("train --algo lmcdqn --env sb3_lmc/DeepSea-v0 --env-kwargs sise:5", "Did you mean 'size'"),
        ("train --algo lmcdqn -params env_wrapper:gymnasium.Wraper", "`env_wrapper` can't be 'gymnasium.Wraper'"),
        ("train --algo lmcdqn -params learning_rate:lin_x", "`learning_rate` can't be 'lin_x'"),
        ("train --algo lmcdqn -params n_envs:0", "`n_envs` must be at least 1"),
        ("train --algo lmcdqn -params env_kwargs:3", "must be a mapping"),
        ("train --algo lmcdqn -params policy_kwargs:dict(net_arc=[3])", "name 'net_arc'. Did you mean 'net_arch'"),
        ("train --algo ppo -params policy_kwargs:3", "`policy_kwargs` must be a mapping"),
        ("train --algo ppo -params policy:MLPPOLICY", "Did you mean 'MlpPolicy'"),
        ("train --algo lmcdqn -optimize --resume", "the same `--storage`"),
        ("train --algo lmcdqn --trial-id 3", "needs the `--storage`"),
        ("enjoy --algo lmcdqn --load-best --load-checkpoint 5", "`--load-best` and `--load-checkpoint` contradict"),
        ("record-video --algo lmcdqn --stochastic --deterministic", "contradict each other"),
        ("train --algo lmcdqn --device gpu", "Unknown device 'gpu'"),
        ("train --algo lmcdqn --env ALE/Pong-v5 --eval-freq -1 -params buffer_size:1e9", "Set `buffer_size` below"),
        ("train --algo lmcdqn --checkpoint-freq 0", "`--checkpoint-freq` must be at least 1"),
        ("train --algo lmcdqn -conf none.yml", "none.yml"),
        ("train --algo lmcdqn --trained-agent none.zip", "none.zip"),
        ("train --algo lmcdqn --gym-packages no_such_module", "Cannot import"),
        ("train --algo ucbvi --env CartPole-v1", "UCBVI"),
        ("train --algo ucbvi --checkpoint-freq 5", "DQN agents"),
        ("train --algo lmcdqn --resume", "no run on CartPole-v1"),
        ("train --resume .", "is not a run"),
        ("enjoy --algo lmcdqn", "sb3-lmc train --algo lmcdqn --env CartPole-v1"),
        ("enjoy --algo dqn -f rl-trained-agents", "There is no trained model"),
        ("record-video --algo lmcdqn", "There is no trained model"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_run(line, message, capsys, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("rl_zoo3.enjoy"), "download_from_hub", lambda **_: pytest.fail("download")
    )
    assert run(line) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("rl_zoo3", "train --algo lmcdqn", "zoo"),
        ("cv2", "train --algo lmcdqn --env ALE/Freeway-v5", "atari"),
        ("joblib", "sweep file.yml --out out", "experiments"),
        ("distributed", "sweep file.yml --out out --scheduler 127.0.0.1:1", "cluster"),
    ],
)
def test_a_missing_extra_gets_its_install_command(module, line, extra, capsys, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == module else find(name, *rest))
    assert run(line) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


def test_register_serves_a_users_own_script(monkeypatch, request):
    from rl_zoo3.train import train

    for _ in range(2):
        zoo.register()
        request.addfinalizer(hooks.uninstall)
    monkeypatch.setattr(sys, "argv", ["train.py", "--algo", "fg_ulmcdqn", "--env", "sb3_lmc/NChain25-v0", "-n", "10"])
    train()
    assert saved_config("logs/fg_ulmcdqn/sb3_lmc-NChain25-v0_1")["preset"] == "paper"
