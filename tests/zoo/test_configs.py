import importlib.util
import re
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import yaml
from stable_baselines3.common.env_util import make_vec_env

import sb3_lmc.envs.minatar  # noqa: F401
from sb3_lmc.commands import saved_policies
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.atari import AtariFrameStack, AtariWrapper
from sb3_lmc.experiments.training import build
from sb3_lmc.persistence.saving import setting_names
from sb3_lmc.zoo import configs, search_spaces
from sb3_lmc.zoo.algorithms import OURS, algorithm_class

STAND_INS = {"default": "sb3_lmc/RiverSwim3-v0", "atari": "ALE/Pong-v5"}
if importlib.util.find_spec("Box2D") is None:
    STAND_INS["LunarLander-v3"] = "Acrobot-v1"
ENTRIES = [name for algo in OURS for name in configs.packaged_config(algo)]
STAND_INS |= {name: "Pendulum-v1" for name in ENTRIES if name.startswith(("dm_control/", "HalfCheetah"))}


@pytest.mark.parametrize("algo", OURS)
def test_a_model_builds_from_every_entry(algo):
    built = []
    for name, entry in configs.packaged_config(algo).items():
        env_id = STAND_INS.get(name, name)
        configs.check_env_id(env_id)
        # Emulators are slow to start, and games that share an entry differ only in their actions.
        if entry["policy"] == "CnnPolicy" and entry in built:
            continue
        built.append(entry)
        params = configs.overlay(algo, entry, {})
        env = {"id": env_id, "kwargs": params.pop("env_kwargs", {}), "seed_kwargs": [], "wrappers": []}
        model, _, _ = build({"env": env, "algo": algo, "params": params, "seed": 0, "max_eval_steps": 10})
        assert type(model) is algorithm_class(algo)


@pytest.mark.parametrize("algo", OURS)
def test_each_entry_says_where_it_came_from_and_reads_the_same_in_stock_pyyaml(algo):
    text = configs.packaged_path(algo).read_text(encoding="utf-8")
    assert all(re.match("# (Tuned here|From the paper|Untried)", block) for block in text.split("\n\n")[1:])
    assert yaml.safe_load(text) == configs.packaged_config(algo)


@pytest.mark.parametrize("algo", OURS)
def test_a_search_space_names_real_settings_and_a_stored_trial_converts_back(algo):
    trial = optuna.create_study().ask()
    sampled = search_spaces.sample(algo, trial)
    assert set(sampled) <= setting_names(algorithm_class(algo)) - {"policy_kwargs"}
    assert search_spaces.convert(trial.params) == sampled


@pytest.mark.parametrize(
    ("env_id", "kwargs", "expected"),
    [
        ("sb3_lmc/NChain-v0", {"n": 50}, "sb3_lmc/NChain50-v0"),
        ("sb3_lmc/NChain-v0", {"n": 50, "observation": "thermometer"}, "sb3_lmc/NChain50-v0"),
        ("sb3_lmc/NChain-v0", {"n": 50, "observation": "one_hot"}, "sb3_lmc/NChain-v0"),
        ("sb3_lmc/NChain-v0", {"n": 51}, "sb3_lmc/NChain-v0"),
        ("sb3_lmc/NChain100-v0", {"n": 50}, "sb3_lmc/NChain50-v0"),
        ("sb3_lmc/ShuffledChain-v0", {"n": 50}, "default"),
        ("CartPole-v1", {}, "CartPole-v1"),
        ("Acrobot-v1", {}, "default"),
        ("ALE/Pong-v5", {}, "atari"),
    ],
)
def test_which_entry_an_env_gets(env_id, kwargs, expected):
    config = dict.fromkeys(["default", "atari", "CartPole-v1", "sb3_lmc/NChain-v0", "sb3_lmc/NChain50-v0", "Gone-v0"])
    assert env_id in gym.registry
    assert configs.entry_name(config, env_id, kwargs) == expected
    assert configs.entry_name({}, env_id, kwargs) is None


def test_only_a_preset_among_the_overrides_drops_values():
    entry = {"preset": "paper", "gamma": 0.5, "frame_stack": 2, "policy_kwargs": "dict(net_arch=[3])"}
    assert configs.overlay("lmcdqn", entry, {"tau": 0.1}) == {**entry, "policy": "MlpPolicy", "tau": 0.1}
    deep = {"policy": "MlpPolicy", "preset": "deep", "frame_stack": 2, "tau": 0.1}
    assert configs.overlay("lmcdqn", entry, {"preset": "deep", "tau": 0.1}) == deep


def test_a_config_may_be_python():
    Path("mine.py").write_text("hyperparams = {'default': {'gamma': 0.5}}")
    assert configs.read_config("mine.py") == {"default": {"gamma": 0.5}}
    with pytest.raises(InputError, match="must define a dict called `hyperparams`"):
        configs.read_config("json")


@pytest.fixture(scope="module")
def freeway():
    return AtariFrameStack(make_vec_env("ale_py:FreewayNoFrameskip-v4", wrapper_class=AtariWrapper))


@pytest.mark.parametrize("algo", [algo for algo in OURS if "atari" in configs.packaged_config(algo)])
def test_each_atari_entry_starts_on_several_seeds(algo, freeway):
    """Freeway's bright screen has the largest curvature. With no warm-up, `lmcdqn`'s values explode at once there."""
    config = configs.packaged_config(algo)
    entry = config.get("FreewayNoFrameskip-v4", config["atari"]) | {"buffer_size": 100, "learning_starts": 40}
    of_the_zoo = ("env_wrapper", "vec_env_wrapper", "frame_stack", "n_envs", "n_timesteps")
    settings = {name: value for name, value in entry.items() if name not in of_the_zoo}
    for seed in (1, 2):
        model = algorithm_class(algo)(env=freeway, seed=seed, **settings).learn(8)
        screen = model.replay_buffer.sample(1).observations.numpy()
        before = abs(model.q_values(screen)).max()
        model.train(5, 2)
        assert abs(model.q_values(screen)).max() < 10 * before + 1


def test_certify_takes_each_of_our_names_as_its_algo():
    assert {name: saved_policies._algorithm(name).__name__ for name in OURS} == OURS
