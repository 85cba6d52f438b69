"""A user's own files and classes in a sweep, and when a stored result stands for a run."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from rl_zoo3 import ALGOS

from sb3_lmc.common.checks import InputError
from sb3_lmc.experiments import load_results, sweep

RIVER = "sb3_lmc/RiverSwim3-v0"
FILES = {
    "prices": "PAY = 1\n",
    "shop": """
import gymnasium as gym
import prices

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    horizon = 1

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, prices.PAY, True, False, {}

gym.registry["Shop-v0"] = gym.envs.registration.EnvSpec("Shop-v0", Shop)
""",
    "taxes": """
import gymnasium as gym

class Tax(gym.RewardWrapper):
    def __init__(self, env, mode="on"):
        super().__init__(env)
        self.rate = {"on": 0.5, "off": 0}[mode]

    def reward(self, reward):
        return reward * (1 - self.rate)
""",
    "clerks": """
from stable_baselines3 import A2C

class Clerk(A2C):
    def __init__(self, *args, keen: bool = True, **kwargs):
        assert keen is False
        super().__init__(*args, **kwargs)
""",
}
SWEEP = """
envs:
- {id: "shop:Shop", wrappers: [taxes.Tax]}
- {id: "shop.py:Shop-v0", name: 1.10, wrappers: {taxes.Tax: {mode: off}}}
agents: {no: {algo: "clerks:Clerk", params: {keen: no}}, 010: {algo: A2C, params: {n_envs: 1}}}
seeds: 1
episodes: 2
n_eval_episodes: 1
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in (*FILES, "stock", "stock.late", "stock.late.rates"):
        sys.modules.pop(name, None)
    for env_id in ("Shop-v0", "shop.Shop"):
        gym.registry.pop(env_id, None)


def write(folder, **changes):
    Path(folder).mkdir(exist_ok=True)
    for name, text in (FILES | changes).items():
        Path(folder, f"{name}.py").write_text(text)
    Path(folder, "sweep.yml").write_text(SWEEP)
    return Path(folder, "sweep.yml")


def scores_after(file, **options):
    ran = sweep(file, "out", progress=False, **options).ran
    return ran, [cell.runs[0].score for cell in load_results("out")]


def one(env=RIVER, algo="ucbvi", **params):
    return {"envs": [env], "agents": {"A": {"algo": algo, "params": params}}, "seeds": 1, "episodes": 2}


def test_an_edit_to_a_users_code_runs_again_what_used_it():
    assert scores_after(write("study")) == (4, [0.5, 0.5, 1, 1])
    assert [(cell.env["label"], cell.agent) for cell in load_results("out")][2:] == [("1.10", "no"), ("1.10", "010")]
    assert scores_after(write("study", prices="# In euros.\r\nPAY  =  1\r\n")) == (0, [0.5, 0.5, 1, 1])
    assert scores_after(write("study", prices="PAY = 4\n")) == (4, [2, 2, 4, 4])
    assert scores_after(write("study", prices="PAY = 8\n")) == (4, [4, 4, 8, 8])
    assert scores_after(write("study", taxes=FILES["taxes"].replace("0.5", "1.0"))) == (4, [0, 0, 1, 1])
    assert scores_after(write("study", clerks=FILES["clerks"] + "VERSION = 2\n")) == (2, [0.5, 0.5, 1, 1])
    # Modules of the same names beside another sweep are other modules, and a copy of the folder is the same study.
    assert scores_after(write("other", prices="PAY = 6\n")) == (4, [3, 3, 6, 6])
    assert scores_after(write("copy")) == (0, [0.5, 0.5, 1, 1])


def test_files_and_code_count_however_they_are_reached(monkeypatch):
    shop = FILES["shop"].replace("import prices", "").replace("prices.PAY", "stock.FEE + stock.late.rates.PAY")
    shop = shop.replace("        return 1,", "        import stock.late.rates\n        return 1,")
    shop = shop.replace("horizon = 1", "horizon = 1\n    def __init__(self, menus): open(menus[0]).close()")
    clerks = FILES["clerks"].replace("keen: bool = True", "keen=False, preset=None")
    files = {"shop.py": shop, "stock/__init__.py": "FEE = 0", "stock/late/rates.py": "PAY = 1"}
    files |= {"clerks.py": clerks + "import rl_zoo3\nrl_zoo3.ALGOS['clerk'] = Clerk\n", "a.txt": "", "home/b.txt": ""}
    env = {"id": "shop:Shop", "kwargs": {"menus": ["a.txt", "~/b.txt"]}}
    files["sweep.yml"] = json.dumps(one(env, "clerk", preset="mine") | {"imports": "clerks", "n_eval_episodes": 1})
    monkeypatch.setitem(ALGOS, "clerk", None)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path("study/home").absolute()))
    Path("study/stock/late").mkdir(parents=True)
    Path("study/home").mkdir()

    def ran(edited):
        files[edited] += "\n" if edited == "sweep.yml" else "\nEDITED = 1"
        for name, text in files.items():
            Path("study", name).write_text(text)
        return sweep("study/sweep.yml", "out", progress=False).ran

    assert (ran("sweep.yml"), ran("sweep.yml")) == (1, 0)
    assert [name for name in files if not ran(name)] == ["sweep.yml"]


def test_a_map_beside_the_sweep_is_found_and_its_edits_are_seen():
    env = {"id": "sb3_lmc/GridWorld-v0", "kwargs": {"map_file": "map.txt", "horizon": 4, "slip": 0}}
    Path("study").mkdir()
    Path("study/sweep.yml").write_text(json.dumps(one(env)))

    def optimum_with(text):
        Path("study/map.txt").write_text(text)
        ran = sweep("study/sweep.yml", "out", progress=False).ran
        return ran, json.loads(Path(f"out/runs/{load_results('out')[0].runs[0].key}.json").read_text())["optimal_value"]

    assert [optimum_with(text) for text in ("SG..", "S..G", "SG..")] == [(1, 4), (1, 2), (0, 4)]


def test_code_and_arrays_without_a_file_count_too(monkeypatch):
    def ran(pay=1, sign="+", table=(0, 0)):
        notebook = {"__name__": "__main__", "gym": gym, "PAY": pay}
        code = FILES["shop"].replace("import prices", "").replace("prices.PAY", f"{sign}PAY")
        exec(code.replace("horizon = 1", "horizon = 1\n    def __init__(self, table): pass"), notebook)
        gym.spec("Shop-v0").kwargs = {"table": np.array(table)}
        return sweep(one("Shop-v0", "a2c"), "out", progress=False).ran

    assert [ran(), ran(), ran(pay=2), ran(sign="-"), ran(table=(0, 1)), ran()] == [1, 0, 1, 1, 1, 0]


def test_an_envs_params_reach_every_agent_and_yield_to_its_own():
    def stored(**env):
        agents = {"A": {"algo": "dqn"}, "B": {"algo": "dqn", "params": {"gamma": 0.5}, "grid": {"tau": [0.25]}}}
        agents = {name: agent | {"train": False} for name, agent in agents.items()}
        envs = [{"id": RIVER, **env}, {"id": RIVER, "name": "plain"}]
        contents = one() | {"envs": envs, "agents": agents, "n_eval_episodes": 1}
        Path("sweep.yml").write_text(json.dumps(contents).replace('"', ""))
        ran = sweep("sweep.yml", "out", progress=False).ran
        records = [json.loads(Path(f"out/runs/{cell.runs[0].key}.json").read_bytes()) for cell in load_results("out")]
        return ran, [tuple(map(record["settings"]["params"].get, ("gamma", "tau"))) for record in records]

    assert stored() == (2, [(None, None), (0.5, 0.25)] * 2)
    # B overrides both settings, so its run is the one that is stored.
    assert stored(params={"gamma": 0.9, "tau": 0.75}) == (1, [(0.9, 0.75), (0.5, 0.25), (None, None), (0.5, 0.25)])
    with pytest.raises(InputError, match=r"agents.A on .*Did you mean 'gamma'"):
        stored(params={"gama": 0.9})
    with pytest.raises(InputError, match="Use `timesteps`"):
        stored(params={"n_timesteps": 9})


def test_an_env_may_have_its_own_number_of_evaluation_episodes():
    envs = [{"id": RIVER, "n_eval_episodes": 3}, {"id": RIVER, "name": "plain"}]
    sweep(one() | {"envs": envs, "n_eval_episodes": 1}, "out", progress=False)
    records = [json.loads(Path(f"out/runs/{cell.runs[0].key}.json").read_bytes()) for cell in load_results("out")]
    assert [record["settings"]["n_eval_episodes"] for record in records] == [3, 1]


@pytest.mark.parametrize(
    ("env", "algo"), [("Pendulum-v1", "TD3"), ("Pendulum-v1", "sb3_contrib:TQC"), (RIVER, "BootstrappedDQN")]
)
def test_an_algorithm_may_be_named_by_its_class(env, algo):
    contents = one({"id": env, "kwargs": {"max_episode_steps": 6}}, algo, buffer_size=100)
    assert sweep(contents | {"n_eval_episodes": 1}, "out", progress=False).ran == 1


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (one(algo="sb3_lmc:UCBV"), "Did you mean 'UCBVI'"),
        (one(algo="json:JSONDecoder"), "not a subclass"),
        (one(algo="nowhere:Mine"), "Cannot import 'nowhere'"),
        (one("json:Nothing-v0"), "Unknown env 'Nothing-v0'"),
    ],
)
def test_a_mistaken_class_is_named(contents, message):
    with pytest.raises(InputError, match=message):
        sweep(contents, "out")
