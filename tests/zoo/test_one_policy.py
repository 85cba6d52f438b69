"""Every way to evaluate, watch or ship an agent plays one policy, and `explore_dqn` is always the explorer."""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from sb3_contrib.common.maskable import callbacks as maskable_callbacks
from sb3_contrib.common.maskable import evaluation as maskable_evaluation
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.logger import Logger

from sb3_lmc import LSVIUCB, ULMCDQN, zoo
from sb3_lmc.certificates import certify_value
from sb3_lmc.cli import main
from sb3_lmc.common.checks import InputError
from sb3_lmc.experiments.evaluation import Evaluator
from sb3_lmc.zoo import configs, hooks

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = "--algo ulmcdqn --env Tape-v0 --gym-packages zoo_envs"


@pytest.fixture
def envs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("zoo_envs")


def train(preset, masked=False, memory=False):
    """Its last step is followed by an evaluation, and by no update."""
    # A wrapper of the user's keeps ImgObsWrapper away.
    settings = f"preset:{preset} learning_starts:96 buffer_size:500 env_wrapper:gymnasium.Wrapper backend:torch"
    settings += " memory:True" * memory
    words = f"train {NAMES} -n 192 --seed 0 --eval-freq 192 --eval-episodes 2 --env-kwargs masked:{masked}"
    assert main([*words.split(), "-params", *settings.split()]) == 0


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("preset", "memory"), [*((name, False) for name in ULMCDQN.presets), ("explore", True)])
def test_every_route_plays_the_same_actions(preset, memory, masked, envs):
    train(preset, masked, memory)
    routes = {"rl-zoo's evaluation": envs.PLAYED[-2:]}
    env = ULMCDQN._wrap_env(gym.make("Tape-v0", masked=masked))
    model = ULMCDQN.load("logs/ulmcdqn/Tape-v0_1/best_model", env)
    views, masks = envs.Tape.views[:12], envs.Tape.masks[:12] | (not masked)

    def note(name, play):
        envs.PLAYED.clear()
        play()
        routes[name] = list(envs.PLAYED)

    def loop(name, act, state):
        routes[name] = [[]]
        for view, mask in zip(views[:, None], masks[:, None], strict=True):
            action, state = act(view, mask if masked else None, state)
            routes[name][0].append(int(action[0]))

    def from_file(run):
        def act(view, mask, state):
            outputs = run(view, *[mask] * masked, *[state] * memory)
            return outputs[0], outputs[-1]

        return act

    def from_torch(module):
        def run(*inputs):
            outputs = module(*map(torch.as_tensor, inputs))
            return outputs if memory else [outputs]

        return from_file(run)

    loop("predict", lambda view, mask, state: model.predict(view, state, state is None, True, mask), None)
    if not memory:
        loop("the usual loop", lambda view, mask, _: model.predict(view, deterministic=True, action_masks=mask), None)
        example = (torch.tensor(views), *[torch.tensor(masks)] * masked)
        loop("model.policy", from_torch(torch.jit.trace(model.policy, example)), None)
        routes["Q"] = [np.where(masks, model.q_values(views), -np.inf).argmax(1).tolist()]

    empty = np.zeros((1, 4096, 5), np.int64)
    model.export("policy.pt")
    loop("TorchScript", from_torch(torch.jit.load("policy.pt")), empty)
    if preset == "explore" and masked and not memory:  # These are slow, and tests/dqn has their other cases.
        model.export("policy.pt2")
        loop("torch.export", from_torch(torch.export.load("policy.pt2").module()), empty)
        model.export("policy.onnx")
        session = onnxruntime.InferenceSession("policy.onnx")
        names = [one.name for one in session.get_inputs()]
        loop("ONNX", from_file(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))), empty)

    callback = (maskable_callbacks.MaskableEvalCallback if masked else callbacks.EvalCallback)(env, eval_freq=1)
    model.set_logger(Logger(None, []))
    callback.init_callback(model)
    if masked and memory:
        with pytest.raises(InputError, match="masked evaluation drops it"):
            callback.on_step()
    else:
        note("EvalCallback", callback.on_step)
        note("evaluate_policy", lambda: (maskable_evaluation if masked else evaluation).evaluate_policy(model, env, 2))
    note("certify_value", lambda: certify_value(model, env, (0, 1), width=0.1, max_episodes=3, horizon=12))
    sweep = {"n_eval_episodes": 2, "params": {}, "env": {"id": "Tape-v0", "wrappers": [], "kwargs": {}}}
    note("a sweep", Evaluator(model, env.unwrapped, sweep).evaluate)
    note("enjoy", lambda: main(f"enjoy {NAMES} --load-best -n 24 --no-render".split()))
    note("record-video", lambda: main(f"record-video {NAMES} --load-best -n 12 --no-render".split()))

    expected = routes["predict"][0]
    assert masks[np.arange(12), expected].all()
    assert {name: got for name, got in routes.items() if not got or any(one != expected for one in got)} == {}


def test_enjoy_explores_only_when_asked_also_in_a_users_script(envs, monkeypatch):
    train("explore")

    def different_episodes(play):
        envs.PLAYED.clear()
        play()
        return len(set(map(tuple, envs.PLAYED)))

    words = f"enjoy {NAMES} -f logs -n 120 --no-render".split()
    assert different_episodes(lambda: main([*words, "--stochastic"])) > 1
    monkeypatch.setattr(sys, "argv", words)
    zoo.register()
    try:
        assert different_episodes(importlib.import_module("rl_zoo3.enjoy").enjoy) == 1
    finally:
        hooks.uninstall()


def test_a_linear_policy_needs_the_step_only_if_it_has_weights_for_each():
    pooled, by_step = (LSVIUCB("LinearPolicy", "sb3_lmc/RiverSwim3-v0", per_step=p).learn(60) for p in (False, True))
    assert pooled.predict(1, deterministic=True)[0] == pooled.policy.table[-1, 1]
    with pytest.raises(InputError, match="depends on the step"):
        by_step.predict(1, deterministic=True)


def test_explore_dqn_keeps_its_preset():
    assert configs.overlay("explore_dqn", {"gamma": 0.5}, {}) == {
        "policy": "MlpPolicy",
        "gamma": 0.5,
        "preset": "explore",
    }
    for entry, overrides in [({"preset": "deep"}, {}), ({"preset": "explore"}, {"preset": "deep"})]:
        with pytest.raises(InputError, match="For the preset deep, use ulmcdqn"):
            configs.overlay("explore_dqn", entry, overrides)


@pytest.mark.parametrize(
    ("more", "parts"), [("", None), ("-conf mine.yml", None), ("-params policy:MultiInputPolicy", 2)]
)
def test_explore_dqn_trains_and_plays_on_a_minigrid_id_with_no_entry(more, parts):
    Path("mine.yml").write_text("default: {n_timesteps: 64, buffer_size: 500}")
    names = "--algo explore_dqn --env MiniGrid-Empty-5x5-v0 --gym-packages minigrid"
    assert main(f"train {names} -n 64 --eval-freq -1 {more}".split()) == 0
    assert main(f"enjoy {names} -n 5 --no-render".split()) == 0
    model = ULMCDQN.load("logs/explore_dqn/MiniGrid-Empty-5x5-v0_1/MiniGrid-Empty-5x5-v0.zip")
    space = model.observation_space
    assert model.preset == "explore" and (len(space) == parts if parts else space.shape == (3, 7, 7))
