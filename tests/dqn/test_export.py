"""`model.export`, and what `model.policy` and `predict` refuse so that no other policy ships by mistake."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import MlpPolicy
from sb3_lmc.dqn.export_memory import StateHash
from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.exploration.observations import Layout, hashes
from sb3_lmc.exploration.state_key import StateKey
from tests.dqn.envs import RandomEnv, StrictEnv

SUFFIXES = [".pt", ".pt2", ".onnx"]
pytestmark = pytest.mark.filterwarnings("ignore")


def opened(path):
    """A file as a function from arrays to a list of arrays."""
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)

        def run(observation, *rest):
            feed = dict(observation) if isinstance(observation, dict) else {"observation": observation}
            names = [one.name for one in session.get_inputs() if one.name in ("action_masks", "memory")]
            return session.run(None, feed | dict(zip(names, rest, strict=True)))

        return run
    module = torch.jit.load(path) if path.endswith(".pt") else torch.export.load(path).module()

    def run(*inputs):
        tensors = [{k: torch.tensor(v) for k, v in x.items()} if type(x) is dict else torch.tensor(x) for x in inputs]
        outputs = module(*tensors)
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


def trained(agent, env, policy="MlpPolicy", steps=40, **settings):
    model = agent(policy, env, learning_starts=8, buffer_size=1000, seed=1, backend="torch", **settings).learn(steps)
    for weight in model.q_net.parameters():  # so that the best action depends on the observation
        weight.data.normal_(0, 0.3).mul_(weight.ndim > 1)
    return model


def samples(space, count=60):
    if isinstance(space, spaces.Dict):
        return {name: samples(part, count) for name, part in space.items()}
    return np.array([space.sample() for _ in range(count)])


IMAGE = spaces.Box(0, 255, (7, 6, 3), np.uint8)
PARTS = {"action": spaces.Discrete(4, start=2), "z": spaces.Box(-1, 1, (2,)), "b": spaces.MultiBinary(3)}
CASES = [
    (LMCDQN, {}, spaces.Box(1e9, 1e9 + 1, (3,), np.float64), ".onnx"),
    (LMCDQN, {}, spaces.Box(1e9, 1e9 + 1, (3,), np.float64), ".pt"),
    (ULMCDQN, {"preset": "paper"}, spaces.MultiDiscrete([[3, 4], [5, 2]], start=[[1, 1], [0, 0]]), ".pt2"),
    (ULMCDQN, {"preset": "deep", "n_chains": 2}, spaces.Box(-1, 1, (2,)), ".onnx"),
    (ULMCDQN, {"preset": "explore"}, IMAGE, ".onnx"),
    (ULMCDQN, {"preset": "explore"}, spaces.Dict({"view": IMAGE, "n": spaces.Discrete(3)}), ".pt2"),
    (EpsilonDQN, {"policy": "CnnPolicy"}, spaces.Box(0, 255, (36, 38, 3), np.uint8), ".pt"),
    (BootstrappedDQN, {"n_heads": 2}, spaces.Dict(PARTS), ".pt"),
    (NoisyDQN, {"dueling": True}, spaces.Dict([("z", PARTS["z"]), ("b", PARTS["b"])]), ".onnx"),
]


@pytest.mark.parametrize(("agent", "settings", "space", "suffix"), CASES)
def test_a_loaded_models_file_takes_the_envs_observations_in_any_number(agent, settings, space, suffix):
    env = RandomEnv(space)
    env.action_space = spaces.MultiDiscrete([2, 3], start=[5, -1]) if agent is ULMCDQN else spaces.Discrete(7, start=-2)
    model = trained(agent, env, **{"policy": "MultiInputPolicy"} if isinstance(space, spaces.Dict) else {}, **settings)
    model.save("model")
    agent.load("model").export(f"policy{suffix}")
    observations, run = samples(space), opened(f"policy{suffix}")
    expected = model.predict(observations, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1 or settings.get("policy") == "CnnPolicy"
    np.testing.assert_array_equal(run(observations)[0], expected, strict=True)
    one = {k: v[:1] for k, v in observations.items()} if isinstance(space, spaces.Dict) else observations[:1]
    np.testing.assert_array_equal(run(one)[0], expected[:1])


def test_torchscript_refuses_an_image_in_another_layout():
    trained(LMCDQN, RandomEnv(IMAGE)).export("policy.pt")
    with pytest.raises(RuntimeError, match="size"):
        opened("policy.pt")(np.zeros((1, 3, 7, 6), np.uint8))


def test_an_onnx_input_never_shares_the_outputs_name():
    trained(EpsilonDQN, RandomEnv(spaces.Dict(PARTS)), "MultiInputPolicy").export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    assert [one.name for one in session.get_inputs()] == ["observation.action", "b", "z"]
    assert [one.name for one in session.get_outputs()] == ["action"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_file_holds_vec_normalizes_statistics(suffix):
    space = spaces.Box(40, 90, (3,))
    env = VecNormalize(DummyVecEnv([lambda: RandomEnv(space)]), clip_obs=1.0)
    model, raw = trained(EpsilonDQN, env), samples(space)
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    assert (expected != model.predict(raw, deterministic=True)[0]).any()
    model.export(f"live{suffix}")
    np.testing.assert_array_equal(opened(f"live{suffix}")(raw)[0], expected)
    model.save("model")
    env.save("statistics.pkl")
    with pytest.raises(InputError, match="Give `vec_normalize=`"):
        EpsilonDQN.load("model").export(f"loaded{suffix}")
    EpsilonDQN.load("model").export("loaded.pt", vec_normalize="statistics.pkl")
    np.testing.assert_array_equal(opened("loaded.pt")(raw)[0], expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_masks_of_combinations_have_the_envs_form(suffix):
    env = RandomEnv()
    env.action_space, env.action_masks = spaces.MultiDiscrete([2, 3]), lambda: np.ones(5, bool)
    trained(LMCDQN, env).save("model")
    LMCDQN.load("model").export(f"policy{suffix}")
    masks = np.array([[0, 1, 1, 0, 0], [1, 0, 0, 0, 1], [0, 1, 0, 1, 0]], bool)
    assert opened(f"policy{suffix}")(samples(env.observation_space, 3), masks)[0].tolist() == [[1, 0], [0, 2], [1, 1]]


class Rooms(RandomEnv):
    """Each step shows one of six views of a grid, and forbids one action."""

    views = np.random.default_rng(0).integers(0, 4, (6, 3, 3))

    def __init__(self):
        super().__init__(spaces.Box(0, 3, (3, 3), np.int64))

    def observe(self):
        self.forbidden = self.np_random.integers(3)
        return self.views[self.np_random.integers(6)]

    def action_masks(self):
        return np.arange(3) != self.forbidden


@pytest.fixture(scope="module")
def remembering():
    return trained(ULMCDQN, Rooms(), steps=200, preset="explore", memory=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_file_carries_the_memory_through_episodes_that_end_at_different_times(suffix, remembering):
    remembering.export(f"policy{suffix}", memory_size=8)
    run, rng = opened(f"policy{suffix}"), np.random.default_rng(1)
    memory, state, starts, broken = np.zeros((3, 8, 4), np.int64), None, np.ones(3, bool), 0
    for _ in range(150):
        observations, masks = Rooms.views[rng.integers(6, size=3)], np.arange(3) != rng.integers(4, size=(3, 1))
        memory[starts] = 0
        actions, memory = run(observations, masks, memory)
        expected, state = remembering.predict(observations, state, starts, True, masks)
        np.testing.assert_array_equal(actions, expected)
        broken += (actions != np.where(masks, remembering.q_values(observations), -np.inf).argmax(1)).sum()
        starts = rng.random(3) < 0.01
    assert broken > 0


def test_a_full_memory_starts_again(remembering):
    remembering.export("policy.pt", memory_size=8)
    run, memory, used = opened("policy.pt"), np.zeros((1, 8, 4), np.int64), []
    for view in np.random.default_rng(2).integers(0, 4, (10, 1, 3, 3)):
        memory = run(view, np.ones((1, 3), bool), memory)[1]
        used.append((np.count_nonzero(memory[0, :, 0]), memory[0, :, 1:].sum()))
    assert used == [(count, count) for count in (1, 2, 3, 4, 5, 6, 7, 8, 1, 2)]


@pytest.mark.parametrize(("recurs", "blanked"), [(True, 0), (False, 0), (False, 2)])
def test_the_hash_joins_exactly_the_observations_that_the_state_key_joins(recurs, blanked):
    rng = np.random.default_rng(0)

    def batch(count):
        levels = [1e12 + rng.integers(2, size=count), rng.integers(2, size=count) * 1e-9]
        noisy = [rng.integers(2, size=count) + rng.normal(0, 0.01, count), rng.random(count), rng.random(count)]
        shades = 64 * rng.integers(2, size=(count, 1, 1, 1)) + rng.integers(20, size=(count, 2, 17, 23))
        return {"x": np.stack(levels + noisy, 1), "image": shades.astype(np.uint8)}

    now, then, layout = batch(500), batch(500), Layout.of(batch(1), with_images=False)
    if not recurs:
        then["image"] = rng.integers(256, size=then["image"].shape, dtype=np.uint8)
    key = StateKey.of(layout, Description.of(layout.rows(now), layout.rows(then)), np.arange(5) < 4, then)
    assert key.jittered.any() and len(key.reals) and key.origin.any() and key.images == {"image": recurs}
    fresh = batch(600)
    if blanked:
        key.cells["image"] = key.cells["image"]._replace(pixels=np.tile(np.arange(23) >= blanked, (2, 17, 1)))
        fresh["image"][..., :blanked] = rng.integers(256, size=(600, 2, 17, blanked))
    theirs = hashes(key.coarse(fresh)).tolist()
    ours = StateHash(key)({name: torch.tensor(part) for name, part in fresh.items()}).tolist()
    assert 100 < len(set(theirs)) == len(set(ours)) == len(set(zip(ours, theirs, strict=True))) < 400


def test_a_policy_with_memory_refuses_to_play_without_it(remembering):
    view, masks = Rooms.views[0], np.ones(3, bool)
    with pytest.raises(InputError, match=r"state = None .*\n.*action, state = model.predict"):
        remembering.predict(view, deterministic=True, action_masks=masks)
    with pytest.raises(InputError, match="holds no memory"):
        torch.jit.trace(remembering.policy, (torch.tensor(view[None]), torch.tensor(masks[None])))
    remembering.save("model")
    plain = ULMCDQN.load("model", memory=False)
    best = remembering.q_values(view).argmax()
    assert plain.predict(view, deterministic=True, action_masks=masks) == (best, None)
    assert plain.policy.predict(view, action_masks=masks)[0] == best


def test_a_state_key_that_is_python_code_is_refused():
    model = trained(ULMCDQN, Rooms(), steps=200, preset="explore", memory=True, state_key=lambda batch: batch[:, :2])
    with pytest.raises(InputError, match="can't hold Python code"):
        model.export("policy.pt")


def test_the_files_run_without_our_package_or_sb3(remembering):
    remembering.export("policy.pt")
    remembering.export("policy.pt2")
    script = """
import sys; sys.modules.update(sb3_lmc=None, stable_baselines3=None, gymnasium=None)
import torch
inputs = torch.zeros(1, 3, 3).long(), torch.tensor([[False, False, True]]), torch.zeros(1, 4096, 4).long()
print(int(torch.jit.load("policy.pt")(*inputs)[0]), int(torch.export.load("policy.pt2").module()(*inputs)[0]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split() == ["2", "2"]


def test_a_file_that_would_play_otherwise_is_not_written():
    class Contrary(EpsilonDQN):
        def predict(self, *args, **kwargs):
            actions, state = super().predict(*args, **kwargs)
            return (actions + 1) % 3, state

    Path("policy.pt").write_text("earlier")
    with pytest.raises(InputError, match="another action than `predict`"):
        trained(Contrary, RandomEnv()).export("policy.pt")
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_exporting_leaves_training_as_it_was():
    models = [ULMCDQN("MlpPolicy", RandomEnv(), learning_starts=8, seed=0).learn(40) for _ in range(2)]
    models[0].export("policy.pt")
    first, second = (model.learn(40, reset_num_timesteps=False).q_values(np.ones(5)) for model in models)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "policy.zip"}, "ends in .onnx"),
        ({"memory_size": 64}, "this one has none"),
        ({"vec_normalize": True}, "must be a VecNormalize"),
        ({"vec_normalize": VecNormalize(DummyVecEnv([RandomEnv]))}, "trained on raw observations"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        trained(EpsilonDQN, RandomEnv()).export(**{"path": "policy.pt"} | arguments)
    assert not list(Path().iterdir())


def test_a_masked_policy_exports_by_hand_only_with_its_masks():
    model, observations = trained(LMCDQN, StrictEnv()), torch.randn(30, 5)
    masks = torch.eye(3, dtype=torch.bool)[chosen := torch.arange(30) % 3]
    model.policy.save("saved.pt")
    for policy in (model.policy, MlpPolicy.load("saved.pt")):
        with pytest.raises(InputError, match="trained with action masks"):
            torch.jit.trace(policy, observations)
        with pytest.raises(InputError, match="trained with action masks"):
            policy.predict(observations.numpy())
    assert torch.equal(torch.jit.trace(model.policy, (observations[:2], masks[:2]))(observations, masks), chosen)
    assert torch.equal(torch.export.export(model.policy, (observations, masks)).module()(observations, masks), chosen)


def test_the_explorers_q_network_exports_by_hand():
    model, observations = trained(ULMCDQN, gym.make("CartPole-v1"), preset="explore"), torch.randn(2, 4)
    torch.onnx.export(model.q_net.eval(), (observations,), "q.onnx", input_names=["observation"])
    np.testing.assert_allclose(opened("q.onnx")(observations.numpy())[0], model.q_values(observations), 1e-4, 1e-4)
