"""`sb3-lmc certify` for the user's own env, policy and log."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from matplotlib.text import Text
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.certificate_soundness import random_log
from sb3_lmc import BPIUCRL, cli
from sb3_lmc.certificates import NamedPolicy, certify_log, certify_value
from sb3_lmc.commands import certify_given
from sb3_lmc.commands.certify_output import Output

RIVER = "sb3_lmc/RiverSwim3-v0"
MDP = gym.make(RIVER).unwrapped.mdp


def certify(words, capsys):
    shutil.rmtree("out", ignore_errors=True)
    status = cli.main(["certify", *words.split(), "--seed", "0", "--out", "out"])
    printed, report = capsys.readouterr(), Path("out/certificate.json")
    return status, printed.out + printed.err, json.loads(report.read_text()) if report.exists() else None


def test_an_unfinished_run_saves_the_best_estimate_with_its_own_bound(capsys):
    status, text, report = certify("sb3_lmc/RandomMDP-v0 --env-kwargs n_successors:8 --budget 400", capsys)
    mdp = gym.make("sb3_lmc/RandomMDP-v0", n_successors=8).unwrapped.mdp
    agent, vouched = BPIUCRL.load("out/agent"), BPIUCRL.load("out/vouched")
    estimate = agent.estimated_mdp()
    assert status == 1 and estimate.evaluate(agent.policy) == pytest.approx(estimate.optimal_value())
    assert (agent.policy.table != vouched.policy.table).any() and "Episodes still needed: roughly" in text
    for model, found in ((agent, report), (vouched, report["vouched"])):
        gap = mdp.optimal_value() - mdp.evaluate(model.policy)
        assert found["true_gap"] == pytest.approx(gap) and gap <= found["bound"] == model.certificate.bound


def test_an_inherited_table_is_stepped(capsys, monkeypatch):
    class Mirrored(FrozenLakeEnv):
        def step(self, action):
            return super().step((action + 2) % 4)

    spec = gym.envs.registration.EnvSpec("Mirrored-v0", Mirrored, kwargs={"desc": ["SG"], "is_slippery": False})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    status, text, report = certify("Mirrored-v0 --horizon 1 --reward-range 0 1", capsys)
    assert status == 0 and not report["simulated"] and "overrides `step`" in text
    assert BPIUCRL.load("out/agent").policy.table[0, 0] == 0


def test_the_gap_of_a_table(capsys):
    np.save("best.npy", MDP.optimal_policy())
    Path("lazy.csv").write_text("state,action\n(any other),0\n")
    assert certify(f"{RIVER} --model best.npy", capsys)[0] == 0
    status, text, report = certify(f"{RIVER} --model lazy.csv", capsys)
    assert status == 1 and "Proved improvements" in text
    assert report["at_least"] <= MDP.optimal_value() - 0.03 <= report["bound"]


def test_the_value_of_saved_models(capsys):
    for name, algorithm in (("a2c", A2C), ("dqn", DQN)):
        model = algorithm("MlpPolicy", RIVER, policy_kwargs={"net_arch": []}, seed=0)
        model.save(name)
        value = MDP.evaluate(model.predict(np.arange(3), deterministic=True)[0])
        status, _, report = certify(f"{RIVER} --model {name}.zip --return-range -1e0 6 --width 2 --n-envs 4", capsys)
        assert status == 0 and report["low"] <= value <= report["high"] <= report["low"] + 2
    Path("my_rules.py").write_text("def swim(state):\n    return 1\n")
    np.save("rest.npy", [0, 0, 0])
    status, _, report = certify(f"{RIVER} --model my_rules:swim --against rest.npy --return-range 0 6", capsys)
    assert status == 0 and report["above"] and Path("out/bound.png").read_bytes().startswith(b"\x89PNG")


def test_a_log(capsys):
    log = random_log(MDP, 3000, np.random.default_rng(0))
    log.assign(action=np.array(["$\\rest$", "swim"])[log["action"]]).to_csv("log.csv")
    status, text, report = certify("--log log.csv --horizon 6 --reward-range 0 1 --stationary --epsilon 0.01", capsys)
    assert status == 1 and report["low"] <= MDP.optimal_value() <= report["high"] and "More data" in text
    assert NamedPolicy.read("out/policy.csv").action(0, 0) == "swim"


def test_options_mean_what_they_do_in_python(capsys):
    log = random_log(MDP, 100, np.random.default_rng(0)).rename(columns={"state": "1", "reward": "my:pay"})
    log.to_csv("log.csv")
    words = "--horizon 6 --reward-range 0 1 --return-range 0 4.5 --states 3 --actions 2 --columns state:1 reward=my:pay"
    settings = {"states": 3, "actions": 2, "return_range": (0, 4.5), "columns": {"state": "1", "reward": "my:pay"}}
    assert certify(f"--log log.csv {words}", capsys)[2] == json.loads(certify_log(log, 6, (0, 1), **settings).to_json())
    np.save("swim.npy", [1, 1, 1])
    report = certify(f"{RIVER} --model swim.npy --return-range 0 9 --horizon 9 --max-episodes 20", capsys)[2]
    assert report == certify_value([1, 1, 1], RIVER, (0, 9), horizon=9, max_episodes=20, seed=0).to_dict()


def test_no_file_is_replaced(capsys):
    random_log(MDP, 20, np.random.default_rng(0)).to_csv("log.csv")
    Path("policy.csv").write_text("mine")
    words = "certify --log log.csv --horizon 6 --reward-range 0 1 --out ."
    assert cli.main(words.split()) == 2 and "policy.csv exists" in capsys.readouterr().err
    assert Path("policy.csv").read_text() == "mine" and not Path("certificate.json").exists()
    # Two runs that began together.
    first, second = (Output(Path("both"), "env", ["bound.png"]) for _ in range(2))
    assert (first.claim(), second.claim()) == (Path("both"), Path("both/env_1"))


def test_an_error_in_the_users_code_gives_2_and_its_traceback(capsys):
    Path("broken_rules.py").write_text("def rule(state):\n    return 1 // 0\n")
    status, text, _ = certify(f"{RIVER} --model broken_rules:rule --return-range 0 6", capsys)
    assert status == 2 and "broken_rules.py" in text and "ZeroDivisionError" in text


def test_a_table_of_the_users_own_is_simulated_only_when_asked(capsys, monkeypatch):
    class Own(FrozenLakeEnv):
        P = FrozenLakeEnv(desc=["SG"], is_slippery=False).P

    monkeypatch.setattr("sb3_lmc.tabular.known_model._TEST_STEPS", 100)
    spec = gym.envs.registration.EnvSpec("Own-v0", Own, kwargs={"desc": ["SG"], "is_slippery": False})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    status, text, _ = certify("Own-v0 --horizon 1", capsys)
    assert status == 2 and "Give --reward-range" in text and "only with --simulate" in text
    report = certify("Own-v0 --horizon 1 --reward-range 0 1", capsys)[2]
    assert report["certified"] and not report["simulated"] and report["true_gap"] is None
    assert certify("Own-v0 --horizon 1 --simulate", capsys)[2]["simulated"]


@pytest.mark.parametrize(
    ("words", "estimate", "verdict"),
    [
        (f"{RIVER} --return-range 0 6 --threshold 0.1", lambda report: report["mean"], "So it is above 0.1."),
        (f"{RIVER} --epsilon 0.5", lambda report: report["estimate"], "So it is within 0.5 of optimal."),
        (
            "--log log.csv --horizon 6 --reward-range 0 1 --epsilon 0.1",
            lambda report: report["approximate"]["value"],
            "Whether it is within 0.1 of optimal is undecided.",
        ),
    ],
)
def test_a_plot_names_the_policy_and_gives_its_numbers_and_verdict(words, estimate, verdict, capsys, monkeypatch):
    random_log(MDP, 100, np.random.default_rng(0)).to_csv("log.csv")
    np.save("swim.npy", [1, 1, 1])
    figures = []
    monkeypatch.setattr(certify_given, "save_figure", lambda figure, _: figures.append(figure))
    report = certify(f"{words} --model swim.npy", capsys)[2]
    shown = " ".join(" ".join(one.get_text() for one in figures[0].findobj(Text)).split())
    assert all(part in shown for part in ("swim.npy", report["summary"], f"{estimate(report):.4g}", verdict))


def test_statistics_are_for_one_policy_and_a_model_for_one_env(capsys):
    statistics = VecNormalize(DummyVecEnv([lambda: gym.make(RIVER, observation="one_hot")]))
    statistics.obs_rms.mean[:] = 5
    statistics.save("statistics.pkl")
    Path("raw_rules.py").write_text("def rest(seen):\n    return int(seen.min() < 0)\n")
    words = f"{RIVER} --env-kwargs observation:one_hot --horizon 1 --return-range 0 1 --max-episodes 2"
    words += " --model raw_rules:rest --against raw_rules:rest"
    # Resting pays 0.005, and only a rule that sees raw observations rests.
    assert certify(f"{words} --against-vec-normalize statistics.pkl", capsys)[2]["mean"] == pytest.approx(0.005)
    assert certify(f"{words} --vec-normalize statistics.pkl", capsys)[2]["mean"] == pytest.approx(-0.005)
    A2C("MlpPolicy", statistics, policy_kwargs={"net_arch": []}).save("a2c")
    for mistake in ("a2c.zip", "raw_rules:rest --vec-normalize statistics.pkl"):
        status, text, _ = certify(f"CartPole-v1 --return-range 0 500 --model {mistake}", capsys)
        assert status == 2 and text.count("\n") == 1 and "(3,)" in text


def test_a_function_has_no_stochastic_form(capsys):
    status, text, _ = certify(f"{RIVER} --model math:floor --stochastic", capsys)
    assert status == 2 and "--stochastic is for a model" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give an ENV_ID, or --log"),
        (f"{RIVER} --width 1", "--width plays no part"),
        (f"{RIVER} --log log.csv", "ENV_ID plays no part"),
        (f"{RIVER} --model math:floor --return-range 0 6 --against-vec-normalize x", "Give that too"),
        (f"{RIVER} --reward-free --reward-noise", "--reward-noise plays no part in exploring without rewards"),
        ("--log log.csv --columns state", "as OURS:YOURS"),
        ("--log log.csv", "Give --horizon and --reward-range"),
        ("CartPole-v1 --model junk.zip", "--return-range"),
        (f"{RIVER} --model junk.zip", "not a saved model"),
        (f"{RIVER} --model junk.zip --algo ppoo", "Did you mean 'ppo'"),
        ("FrozenLake-v1 --env-kwargs is_slippery:flase", "must be true or false"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(words, message, capsys):
    Path("junk.zip").write_text("junk")
    status, text, _ = certify(words, capsys)
    assert status == 2 and message in text and text.count("\n") == 1 and not Path("out").exists()
