import json
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_lmc import BPIUCRL, cli
from sb3_lmc.mdp import FiniteMDP

RIVER = "sb3_lmc/RiverSwim-v0 --env-kwargs n_states:3 --horizon 3"


def certify(words, capsys):
    status = cli.main(["certify", *words.split(), "--seed", "0", "--out", "out"])
    printed, report = capsys.readouterr(), Path("out/certificate.json")
    return status, printed.out + printed.err, json.loads(report.read_text()) if report.exists() else None


@pytest.mark.parametrize(
    ("env_id", "horizon"),
    [("FrozenLake-v1", 100), ("CliffWalking-v1", 30), ("CliffWalkingSlippery-v1", 8), ("Taxi-v4", 20)],
)
def test_gymnasiums_envs_certify_in_their_own_units(env_id, horizon, capsys):
    status, text, report = certify(f"{env_id} --horizon {horizon} --simulate --replan-growth 0.1", capsys)
    assert status == 0 and report["certified"] and report["simulated"]
    mdp, agent = FiniteMDP.from_gymnasium(gym.make(env_id), horizon), BPIUCRL.load("out/agent")
    gap = mdp.optimal_value() - mdp.evaluate(agent.policy.table)
    assert report["true_gap"] == pytest.approx(gap, abs=1e-12) and gap <= report["bound"] <= 0.1
    assert agent.bound_history[-1] == [report["episodes"], report["bound"]]
    for part in ("pooled counts", "the same at every step", "simulated from", "True gap", "Certified: "):
        assert part in text
    assert all(Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("bound", "visits"))


def test_a_hidden_model_vouches_for_nothing(capsys):
    status, text, report = certify(f"{RIVER} --hide-model --reward-range 0 1 --epsilon 0.3", capsys)
    assert status == 0 and not report["simulated"] and report["true_gap"] <= 0.3
    assert "may depend on the step" in text and "starts may be random" in text and "stepped in the env" in text


def test_counts_are_not_pooled_for_a_model_that_depends_on_the_step(capsys):
    status, text, _ = certify("sb3_lmc/HardTree-v0 --horizon 6 --reward-free", capsys)
    assert status == 0 and "RFUCRL" in text and "pooled" not in text and "lasts 6 steps" in text


def test_a_spent_budget_gives_the_bound_reached(capsys):
    status, text, report = certify(f"{RIVER} --step --budget 3e2", capsys)
    assert (status, report["certified"], report["episodes"]) == (1, False, 100)
    assert f"Not certified: the budget of 300 steps ended with the bound at {report['bound']:.4g}" in text


def test_a_failed_assumption_is_an_error_that_keeps_the_agent(capsys):
    status, text, report = certify("Blackjack-v1 --horizon 5 --reward-range -1 1", capsys)
    assert status == 2 and "use --reward-noise" in text and report["bound"] is None
    assert BPIUCRL.load("out/agent").counts.sum() > 0


@pytest.mark.parametrize(
    "words", ["is_slippery=no", "is_slippery:FALSE, --env-kwargs map_name:4x4", '{"is_slippery": false}']
)
def test_env_arguments_are_read_as_they_are_typed(words, capsys):
    assert certify(f"FrozenLake-v1 --horizon 6 --epsilon 0.9 --replan-growth 0.1 --env-kwargs {words}", capsys)[0] == 0
    assert BPIUCRL.load("out/agent").estimated_mdp().optimal_value() == 1


def test_a_second_run_does_not_overwrite_the_first():
    assert [cli.main(["certify", *RIVER.split()]) for _ in range(2)] == [0, 0]
    assert len(list(Path("certificates").glob("*/agent.zip"))) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("CartPole-v1", "not continuous observations"),
        ("CliffWalking-v1", "Give --horizon"),
        ("Blackjack-v1 --horizon 5", "Give --reward-range"),
        ("Blackjack-v1 --horizon 5 --simulate", "--simulate needs a model"),
        ("FrozenLak-v1", "FrozenLake"),
        ("FrozenLake-v1 --epsilon -1", "--epsilon must be above 0"),
        ("FrozenLake-v1 --env-kwargs slippery", "KEY:VALUE"),
        ("FrozenLake-v1 --env-kwargs slippery:1", "Did you mean 'is_slippery'"),
        ("FrozenLake-v1 --horizon 1e9", "too large"),
        ("sb3_lmc/HardTree-v0 --stationary", "depends on the step"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(words, message, capsys):
    status, text, _ = certify(words, capsys)
    assert status == 2 and message in text and text.count("\n") == 1 and not Path("out").exists()
