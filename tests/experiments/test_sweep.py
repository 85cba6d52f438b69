import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3
import yaml

from sb3_lmc.cli import main
from sb3_lmc.common.checks import InputError
from sb3_lmc.experiments import load_results, sweep

CHAIN = {"id": "sb3_lmc/NChain-v0", "kwargs": {"n": 3}}
IDLE_DQN = {"algo": "dqn", "params": {"learning_starts": 10**6, "buffer_size": 10}}


def one_run(env, agent, **top):
    sweep({"envs": [env], "agents": {"A": agent}, "seeds": [3], "timesteps": 40, "n_eval_episodes": 1, **top}, "out")
    [cell] = load_results("out")
    return json.loads(Path(f"out/runs/{cell.runs[0].key}.json").read_text())


def test_running_again_does_only_what_is_missing(probe):
    assert sweep(probe.file, "out").ran == 4
    first = probe.results("out")
    run = next(iter(first.values()))
    assert run["evaluations"]["timesteps"] == [20, 40, 60]
    assert run["training"]["timesteps"] == list(range(5, 61, 5))

    probe.forget()
    Path(f"out/runs/{load_results('out')[0].runs[1].key}.json").write_text('{"format_ver')
    probe.write(seeds=5, timesteps=60.0, agents={"renamed": probe.contents["agents"]["DQN"]})
    status = sweep(probe.file, "out")
    assert (status.ran, status.reused, probe.starts()) == (2, 3, [1, 4])
    assert first.items() <= probe.results("out").items()


def test_a_changed_setting_never_reuses_a_result(probe, monkeypatch):
    env, agent = probe.contents["envs"][0], probe.contents["agents"]["DQN"]
    changes = [
        {},
        {"timesteps": 10},
        {"episodes": 2},
        {"eval_freq": 30},
        {"n_eval_episodes": 1},
        {"max_eval_steps": 3},
        {"envs": [{**env, "kwargs": {**env["kwargs"], "bonus": 1}}]},
        {"envs": [{**env, "seed_kwargs": "bonus"}]},
        {"envs": [{**env, "wrappers": "gymnasium.wrappers.FlattenObservation"}]},
        {"envs": [{**env, "stop_when_solved": True, "solved_return": 1}]},
        {"envs": [{**env, "stop_when_solved": True, "solved_return": 2}]},
        {"agents": {"DQN": {**agent, "train": False}}},
        {"agents": {"DQN": {**agent, "grid": {"gamma": [0.5]}}}},
    ]
    for change in changes:
        probe.write(seeds=1, **change)
        assert sweep(probe.file, "out").ran == 1, change
    probe.write(seeds=1)
    assert sweep(probe.file, "out").ran == 0
    monkeypatch.setattr(gym.spec("Probe-v0"), "kwargs", {"bonus": 2})
    assert sweep(probe.file, "out").ran == 1
    spec = gym.spec("Probe-v0")
    monkeypatch.setattr(spec, "entry_point", type("Other", (spec.entry_point,), {}))
    assert sweep(probe.file, "out").ran == 1
    flatten = gym.envs.registration.WrapperSpec("Flat", "gymnasium.wrappers:FlattenObservation", {})
    monkeypatch.setattr(spec, "additional_wrappers", (flatten,))
    assert sweep(probe.file, "out").ran == 1
    monkeypatch.setattr("sb3_lmc.zoo.configs.packaged_config", lambda _: {"default": {"gamma": 0.3}})
    assert sweep(probe.file, "out").ran == 1


def test_a_crash_is_recorded_while_the_others_go_on(probe, capsys):
    (probe.control / "crash1").touch()
    command = ["sweep", str(probe.file), "--out", "out"]
    assert main(command) == 1
    assert "seed 1: RuntimeError: the probe broke" in capsys.readouterr().err
    [failure] = Path("out/failures").iterdir()
    assert "in obey" in json.loads(failure.read_text())["traceback"]
    assert (load_results("out")[0].failed, len(probe.results("out"))) == ([1], 3)
    (probe.control / "crash1").unlink()
    assert main(command) == 0
    assert not failure.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seedz": 1}, "Unknown key 'seedz'. Did you mean 'seeds'"),
        ({"seeds": 0}, "seeds: Give a count"),
        ({"seeds": []}, "seeds: Give a count"),
        ({"seeds": "0,1,2"}, r"or a list such as \[0, 1, 2\], not '0,1,2'"),
        ({"envs": [{"id": "CartPole-v1", "stop_when_solved": True}]}, r"envs\[0\].*needs a `solved_return`"),
        ({"envs": [{"id": CHAIN["id"], "n": 5}]}, "Unknown key 'n'.*go under `kwargs`"),
        ({"envs": [{**CHAIN, "name": " "}]}, r"envs\[0\].name: A name must be one line"),
        ({"agents": ["dqn", "ppo"]}, "agents must hold lines of the form"),
        ({"agents": {"red\x1b[31m": IDLE_DQN}}, r"visible text, not 'red\\x1b"),
        ({"agents": {"A": {"algo": "dqn", "gamma": 1}}}, "Unknown key 'gamma'.*go under `params`"),
        ({"envs": "CartPole-v1", "agents": {"A": {"algo": "ppo_mask"}}}, "agents.A on .*no `action_masks"),
        ({"agents": {"A": {"algo": "dqn", "params": {"policy_kwargs": {"net_arc": []}}}}}, "Did you mean 'net_arch'"),
        ({"seeds": [1, 1]}, "lists a seed twice"),
        ({"seeds": 1e12}, "limit of 100,000"),
        ({"timesteps": 1.5}, "timesteps must be a whole number"),
        ({"timesteps": None}, "no budget"),
        ({"imports": "no_such_module"}, "Cannot import 'no_such_module'"),
        ({"envs": []}, "at least one entry"),
        ({"envs": [CHAIN, CHAIN]}, "give each a `name`"),
        ({"envs": [CHAIN, "CartPol-v1"]}, r"envs\[1\]: Unknown env 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ({"envs": [{**CHAIN, "kwarg": {}}]}, r"envs\[0\]: Unknown key 'kwarg'. Did you mean 'kwargs'"),
        ({"envs": [{**CHAIN, "kwargs": {"observaton": 1}}]}, "argument 'observaton'. Did you mean 'observation'"),
        ({"envs": [{**CHAIN, "kwargs": {"n": 1}}]}, r"envs\[0\]: `n` must be at least 2"),
        ({"envs": [{**CHAIN, "wrappers": ["gymnasium.wrappers.Nope"]}]}, r"envs\[0\].*Nope"),
        ({"agents": {"A": IDLE_DQN, "B": {"algo": "lmcdqm"}}}, "agents.B.*Did you mean 'lmcdqn'"),
        ({"agents": {"A": {}}}, "agents.A.algo is missing"),
        ({"agents": {"A": {"algo": "sac"}}}, "agents.A on .* action spaces"),
        ({"agents": {"A": {"algo": "dqn", "params": {"gama": 1}}}}, "agents.A.*'gama'. Did you mean 'gamma'"),
        ({"agents": {"A": {"algo": "dqn", "params": {"seed": 1}}}}, "`seed` is not a setting here"),
        ({"agents": {"A": {"algo": "dqn", "params": {"preset": "deep"}}}}, "Unknown dqn setting 'preset'"),
        ({"agents": {"A": {"algo": "dqn", "params": {"gamma": print}}}}, "plain data"),
        ({"agents": {"A": {"algo": "dqn", "grid": {"gamma": 0.9}}}}, "agents.A.grid.gamma must be .*list"),
        ({"agents": {"A": {"algo": "dqn", "grid": {"gamma": [1, 1.0]}}}}, "each once"),
        ({"agents": {"A": {"algo": "dqn", "grid": {"batch_size": [8, "big"]}}}}, "`batch_size` must be a"),
        ({"agents": {"A": {"algo": "dqn", "grid": {"tau": [1]}, "params": {"tau": 1}}}}, "in both"),
        ({"agents": {"A": {"algo": "dqn", "grid": dict.fromkeys("abcdefgh", range(10))}}}, "100,000,000 runs"),
    ],
)
def test_a_mistake_is_named_before_any_run(change, message):
    with pytest.raises(InputError, match=message):
        sweep({"envs": [CHAIN], "agents": {"A": IDLE_DQN}, "seeds": 1, "timesteps": 10, **change}, "out")
    assert not Path("out").exists()


def test_a_file_saved_on_windows_reads_like_a_clean_one():
    text = "envs: CartPole-v1\nagents:\n  no:\n    algo: dqn\n    params:\n      tau: 1e-3\nseeds: 2\ntimesteps: 1e1\n"
    Path("windows.yml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean = {"envs": [{"id": "CartPole-v1"}], "agents": {"no": {"algo": "dqn", "params": {"tau": 0.001}}}}
    assert sweep({**clean, "seeds": np.arange(2), "timesteps": 10}, "out").ran == 2
    assert sweep("windows.yml", "out").reused == 2


def test_a_folder_from_a_later_release_is_left_alone(probe):
    Path("out").mkdir()
    Path("out/sweep.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        sweep(probe.file, "out")
    assert Path("out/sweep.json").read_text() == '{"format_version": 99}'


@pytest.mark.parametrize("text", ['{"envs": "CartPole-v1"}', "my notes"])
def test_a_users_own_sweep_json_is_left_alone(probe, text):
    Path("sweep.json").write_text(text)
    with pytest.raises(InputError, match="not a sweep's list of runs"):
        sweep(probe.file, ".")
    assert Path("sweep.json").read_text() == text


def test_the_smaller_budget_ends_a_run_that_simulates_its_episodes():
    agent = {"algo": "bpi_ucrl", "params": {"simulate": True}}
    assert one_run("sb3_lmc/RiverSwim3-v0", agent, episodes=3, timesteps=600)["evaluations"]["timesteps"][-1] == 3 * 6


def test_an_episode_budget_also_drives_schedules():
    agent = {"algo": "dqn", "params": {"learning_starts": 0, "gradient_steps": 0, "exploration_final_eps": 0}}
    returns = one_run({**CHAIN, "episodes": 40}, agent)["training"]["returns"]
    assert len(returns) == 40
    # ε reaches 0 after a tenth of the episodes, and the network never changes.
    assert len(set(returns[:4])) > 1
    assert len(set(returns[5:])) == 1


def test_a_run_stops_once_solved():
    env = {**CHAIN, "stop_when_solved": True, "solved_return": 3, "solved_window": 10, "solved_share": 0.4}
    good = np.array(one_run(env, IDLE_DQN, timesteps=10**5)["training"]["returns"]) >= 3
    counts = np.convolve(good, np.ones(10))[: len(good)]
    assert counts[-1] == 4
    assert counts[:-1].max() == 3
    assert load_results("out")[0].runs[0].episodes_to_solve == len(good)


def test_a_run_stops_by_the_envs_own_success_flag():
    env = {"id": CHAIN["id"], "kwargs": {"n": 2}, "stop_when_solved": True, "solved_window": 2}
    successes = one_run(env, IDLE_DQN, timesteps=10**5)["training"]["successes"]
    assert successes.index(True) == len(successes) - 1


def test_the_sweep_file_is_not_mistaken_for_its_folder(probe, capsys):
    before = probe.file.read_text()
    assert main(["sweep", str(probe.file), "--out", str(probe.file)]) == main(["report", str(probe.file)]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "is a file. Give a folder" in first
    assert "Give the folder that" in second
    assert probe.file.read_text() == before


def test_env_arguments_can_follow_the_seed_and_wrappers_are_part_of_the_task(probe):
    clip = {"gymnasium.wrappers.ClipReward": {"min_reward": 0, "max_reward": 2}}
    env = {**probe.contents["envs"][0], "seed_kwargs": ["bonus"], "wrappers": [clip]}
    run = one_run(env, IDLE_DQN, imports="probe_env")
    assert set(run["training"]["returns"] + run["evaluations"]["returns"]) == {10}


def test_evaluation_ends_in_an_env_with_no_time_limit():
    run = one_run("CliffWalking-v1", {**IDLE_DQN, "train": False}, max_eval_steps=20)
    assert run["evaluations"]["timesteps"] == [0]
    assert -2000 <= run["evaluations"]["returns"][0] <= -20


@pytest.mark.parametrize("algo", ["a2c", "ars", "ppo", "ppo_lstm", "qrdqn", "trpo", "ddpg", "sac", "tqc", "crossq"])
def test_sb3_and_contrib_algorithms_start_from_their_zoo_entries(algo):
    continuous = algo in ("ddpg", "sac", "tqc", "crossq")
    env = {"id": "Pendulum-v1" if continuous else "CartPole-v1", "kwargs": {"max_episode_steps": 5}, "episodes": 2}
    run = one_run(env, {"algo": algo})
    assert len(run["training"]["returns"]) >= 2
    config = yaml.safe_load(Path(rl_zoo3.__file__).with_name("hyperparams").joinpath(f"{algo}.yml").read_text())
    assert {*run["settings"]["params"], "n_timesteps"} == set(config.get(env["id"]) or config["default"])


@pytest.mark.filterwarnings("default::sb3_lmc.dqn.StuckWarning")
def test_a_stuck_run_is_named(capsys, recwarn):
    # The goal is more than three steps away.
    env = {"id": "FrozenLake-v1", "name": "Lake", "kwargs": {"max_episode_steps": 3}}
    agent = {"algo": "epsilon_dqn", "params": {"learning_starts": 0}, "grid": {"train_freq": [500]}}
    sweep({"envs": [env], "agents": {"Plain": agent}, "seeds": 2, "timesteps": 2000}, "out")
    said = capsys.readouterr().err
    for seed in (0, 1):
        assert f"Stuck: Plain train_freq=500 on Lake, seed {seed}: The agent has never seen a reward" in said
    assert not [one for one in recwarn if "Stuck" in one.category.__name__]
