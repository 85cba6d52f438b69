import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from stable_baselines3 import DQN

from sb3_lmc import LMCDQN
from sb3_lmc.experiments import evaluation, load_results, sweep
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.zoo.algorithms import OURS

TINY = "sb3_lmc/RiverSwim3-v0"


def stored(folder="out"):
    return {
        cell.agent: json.loads(Path(folder, "runs", f"{cell.runs[0].key}.json").read_text())
        for cell in load_results(folder)
    }


def test_the_forward_pass_agrees_with_backward_induction():
    rng = np.random.default_rng(0)
    by_step = FiniteMDP(rng.dirichlet(np.ones(4), (5, 4, 3)), rng.random((5, 4, 3)), 5, start=rng.dirichlet(np.ones(4)))
    for mdp in (by_step, FiniteMDP.from_gymnasium(gym.make("CliffWalkingSlippery-v1"), 30)):
        table = rng.integers(mdp.n_actions, size=(mdp.horizon, mdp.n_states))
        assert evaluation.exact_value(mdp, lambda *place, table=table: table[place]) == pytest.approx(
            mdp.evaluate(table)
        )


def test_every_agent_of_ours_runs_and_its_exact_value_matches_its_episodes():
    env = {"id": TINY, "kwargs": {"observation": "one_hot"}}
    agents = {algo: {"algo": algo} for algo in OURS}
    agents["normalised"] = {"algo": "lmcdqn", "params": {"normalize": True, "n_envs": 2}}
    contents = {"envs": env, "agents": agents, "seeds": 1, "episodes": 20, "n_eval_episodes": 100}
    assert not sweep(contents, "out").failed
    for name, run in stored().items():
        assert len(run["training"]["returns"]) == 20, name
        assert run["evaluations"]["returns"] == pytest.approx(run["evaluations"]["values"], abs=0.45), name
        assert run["optimal_value"] >= run["evaluations"]["values"][0] - 1e-9
    assert len({round(run["evaluations"]["values"][0], 1) for run in stored().values()}) > 1


def test_large_and_small_models_are_evaluated_alike(monkeypatch):
    env = {"id": "sb3_lmc/DeepSea-v0", "kwargs": {"size": 4}}
    agents = {"A": {"algo": "epsilon_dqn", "params": {"learning_starts": 0, "learning_rate": 0.01}}}
    contents = {"envs": [env], "agents": agents, "seeds": 1, "timesteps": 200, "eval_freq": 20, "n_eval_episodes": 1}
    sweep(contents, "whole")
    monkeypatch.setattr(evaluation, "_WHOLE_TABLE", 0)
    sweep(contents, "reached")
    history = stored("whole")["A"]["evaluations"]
    assert history == stored("reached")["A"]["evaluations"]
    assert history["returns"] == pytest.approx(history["values"], abs=1e-6)
    assert len(set(history["values"])) > 1


@pytest.mark.parametrize("algo", ["bpi_ucrl", "rf_ucrl"])
def test_a_simulated_run_stores_its_certificate_and_is_within_its_bound(algo):
    agents = {"A": {"algo": algo, "params": {"simulate": True, "replan_growth": 0.5}}}
    sweep({"envs": TINY, "agents": agents, "seeds": 1, "episodes": 1e12, "n_eval_episodes": 1}, "out")
    [run] = load_results("out")[0].runs
    assert run.certified == 1
    assert run.regrets[-1] <= stored()["A"]["certificate"]["bound"] <= 0.1


def test_a_wrapped_env_gets_no_exact_regret():
    env = {"id": TINY, "wrappers": [{"gymnasium.wrappers.ClipReward": {"max_reward": 0.5}}]}
    sweep({"envs": [env], "agents": {"A": {"algo": "lmcdqn", "train": False}}, "seeds": 1, "timesteps": 1}, "out")
    assert np.isnan(load_results("out")[0].runs[0].regret)


def test_evaluation_passes_action_masks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "zoo")
    agents = {"ours": {"algo": "ulmcdqn"}, "contrib": {"algo": "ppo_mask"}}
    contents = {"imports": "zoo_envs", "envs": "Fussy-v0", "agents": agents, "seeds": 1, "episodes": 3}
    assert sweep(contents, "out").ran == 2


@pytest.mark.parametrize(("algo", "agent"), [("dqn", DQN), ("lmcdqn", LMCDQN)])
def test_a_callback_saves_a_model_whose_budget_is_in_episodes(algo, agent):
    saver = {"stable_baselines3.common.callbacks.CheckpointCallback": {"save_freq": 8, "save_path": "saved"}}
    agents = {"A": {"algo": algo, "params": {"callback": [saver]}}}
    assert not sweep({"envs": "CartPole-v1", "agents": agents, "seeds": 1, "episodes": 2}, "out").failed
    assert agent.load("saved/rl_model_8_steps", gym.make("CartPole-v1")).learn(16)._current_progress_remaining <= 0


class DoubledLake(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, 2 * reward, *rest


def test_a_subclass_that_changes_its_steps_gets_no_exact_regret(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Doubled-v0", DoubledLake, max_episode_steps=10)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    agents = {"A": {"algo": "dqn", "train": False}}
    sweep(
        {"envs": ["FrozenLake-v1", "sb3_lmc/ShuffledChain-v0", spec.id], "agents": agents, "seeds": 1, "timesteps": 1},
        "out",
    )
    assert [np.isnan(cell.runs[0].regret) for cell in load_results("out")] == [False, False, True]
