"""The same task scores the same, however its observations and rewards are written."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_lmc import ULMCDQN
from sb3_lmc.buffers.batches import CURRENT
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.survey import observations_at
from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.networks.encoder import SparseEncoder
from sb3_lmc.networks.value_scale import ValueScale

# Each gives an observation from the task's two numbers, the episode's step and a generator.
WAYS = {
    "plain": lambda x, step, rng: np.float32(x),
    "rescaled": lambda x, step, rng: np.float32(x * [1e-4, -3e3] + [7e-3, 1e4]),
    "far, in float64": lambda x, step, rng: 1e9 + x,
    "whole numbers": lambda x, step, rng: np.int64(1000 * x + 5000),
    "far, in int32": lambda x, step, rng: np.int32(2e9 + (x > 0)),
    "split": lambda x, step, rng: {"a": np.float32(x[:1]), "b": 100 * x[1:]},
    "with distractors": lambda x, step, rng: np.float32([*x, 1.7e9, step, 50 * rng.normal(), rng.integers(6)]),
}


class Signs(gym.Env):
    """Two numbers are drawn at each step. The action that says whether their signs agree pays."""

    action_space = spaces.Discrete(2)

    def __init__(self, way="plain", pay=float):
        self.write, self.pay = WAYS[way], pay
        example = self.reset(seed=0)[0]

        def space(part):
            return spaces.Box(
                *((0, 2**31 - 1) if part.dtype.kind == "i" else (-np.inf, np.inf)), part.shape, part.dtype
            )

        is_dict = isinstance(example, dict)
        self.observation_space = spaces.Dict({k: space(v) for k, v in example.items()}) if is_dict else space(example)

    def draw(self):
        self.x = self.np_random.uniform(0.1, 1, 2) * self.np_random.choice([-1, 1], 2)
        return self.write(self.x, self.steps, self.np_random)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        self.steps, is_right = self.steps + 1, action == (self.x.prod() > 0)
        return self.draw(), self.pay(is_right), self.steps == 4, False, {"is_right": is_right}


def trained(env, preset, steps=None, **settings):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    settings = {"learning_starts": 200, "gamma": 0.5, "n_steps": 1, "net_arch": [32, 32], "seed": 0} | settings
    return ULMCDQN(policy, env, preset=preset, **settings).learn(steps or {"default": 2000, "explore": 6000}[preset])


def accuracy(model, env):
    return np.mean(
        [env.step(model.predict(env.reset(seed=seed)[0], deterministic=True)[0])[4]["is_right"] for seed in range(100)]
    )


@pytest.mark.parametrize("preset", ["default", "explore"])
@pytest.mark.parametrize("way", WAYS)
def test_however_the_observations_are_written(preset, way):
    assert accuracy(trained(Signs(way), preset), Signs(way)) > 0.9


@pytest.mark.parametrize("preset", ["default", "explore"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-5, 0), (1e6, 0), (300, -300)])
def test_however_the_rewards_are_written(preset, scale, shift):
    model = trained(Signs(pay=lambda is_right: scale * is_right + shift), preset)
    assert accuracy(model, Signs()) > 0.9
    wrong, right = model.q_values(np.float32([0.5, 0.5]))[0]
    assert (right - wrong) / scale == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("preset", ["default", "explore"])
@pytest.mark.parametrize(("glitch", "first_pay"), [(500, 0), (3, 400)])
def test_one_huge_reward_does_not_drown_the_others(preset, glitch, first_pay):
    steps = iter(range(10**6))
    env = Signs(pay=lambda is_right: 1e9 if (step := next(steps)) == glitch else float(is_right and step >= first_pay))
    assert accuracy(trained(env, preset), Signs()) > 0.9


@pytest.mark.parametrize("preset", ["default", "explore"])
def test_a_nan_is_refused_by_the_name_of_its_part(preset):
    env = Signs("split")
    env.write = lambda x, step, rng: {"a": np.float32(x[:1]), "b": x[1:] * (np.nan if step == 2 else 1)}
    with pytest.raises(InputError, match="holds nan in 'b'"):
        trained(env, preset, 300)
    with pytest.raises(InputError, match="holds nan in 'a'"):
        trained(Signs("split"), preset, 300).predict({"a": np.float32([np.nan]), "b": np.zeros(1)})


@pytest.mark.parametrize("preset", ["default", "explore"])
def test_a_change_of_units_leaves_the_predictions_as_they_were(preset):
    model, points = trained(Signs(), preset, 400), np.random.default_rng(0).uniform(-1, 1, (200, 2))
    network, before = model.q_net, model.q_values(np.float32(points))
    readings = network.encoder.updated(Description.of(3 * points + 1, 3 * points[::-1] + 1), np.ones(2, bool))
    assert network.use_readings(readings)
    network.use_scale(ValueScale(40.0, -3.0, True))
    np.testing.assert_allclose(model.q_values(np.float32(points)), before, atol=1e-4)
    assert all(tensor.dtype != torch.float64 for tensor in (*network.parameters(), *network.buffers()))


def test_each_level_has_an_input_of_its_own_in_the_kernel_and_in_torch():
    space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Box(0, 299, (1,), int), c=spaces.Box(0, 9, (2,)))
    rng, encoder = np.random.default_rng(0), SparseEncoder(space)
    batch = {"a": rng.integers(-1, 2, 4000), "b": rng.integers(300, size=(4000, 1)), "c": np.ones((4000, 2), "f")}
    batch["c"][:, 0] = rng.integers(4, size=4000) / 10
    rows = encoder.layout.rows(batch)
    encoder.use(encoder.updated(Description.of(rows[::-1], rows), np.ones(4, bool)))
    results = np.zeros((2, 4000, encoder.size), np.float32)
    codes = (encoder.encode(batch), encoder({name: torch.tensor(part) for name, part in batch.items()}))
    for result, (positions, values) in zip(results, codes, strict=True):
        np.add.at(result, (np.arange(4000)[:, None], np.asarray(positions)), np.asarray(values))
    np.testing.assert_allclose(*results, atol=1e-6)
    assert len(np.unique(results[0] == 1, axis=0)) == len(np.unique(rows, axis=0))


class Corridor(gym.Env):
    """Five cells and no reward, beside a clock."""

    observation_space = spaces.Dict(cell=spaces.Box(0, 4, (1,)), clock=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell, self.steps = 2, -1
        return self.step(0.5)[0], {}

    def step(self, action):
        self.cell, self.steps = np.clip(self.cell + 2 * action - 1, 0, 4), self.steps + 1
        observation = {"cell": np.float32([self.cell]), "clock": np.float32([self.steps / 20])}
        return observation, 0.0, False, self.steps == 20, {}


@pytest.mark.parametrize(("state_key", "states"), [(None, 5), (["clock"], 21), (lambda batch: batch["cell"] >= 2, 2)])
def test_the_state_key_leaves_out_a_clock_unless_the_user_gives_one(state_key, states, capsys):
    model = trained(Corridor(), "explore", 1400, learning_starts=600, state_key=state_key, verbose=1)
    assert model._trainer.parts["explorer"].statistics()["explore/distinct_states"] == states
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("The explorer")]
    assert len(said) == 1
    assert ("don't move them, 'clock'" in said[0]) == (state_key is None)


@pytest.mark.parametrize("steps", [72, 100, 172])
def test_replay_knows_each_step_in_its_episode_unless_it_has_lost_the_start(steps):
    model = ULMCDQN("MultiInputPolicy", make_vec_env(Corridor, 2), buffer_size=200, seed=0).learn(2 * steps)
    buffer = model.replay_buffer
    slots = np.arange(2 * buffer.size())
    true = np.round(20 * observations_at(buffer, slots, CURRENT)["clock"][:, 0])
    times = buffer.times_at(slots)
    assert np.array_equal(times[times >= 0], true[times >= 0])
    assert np.sum(times < 0) == {72: 0, 100: 40, 172: 16}[steps]


@pytest.mark.parametrize(
    ("state_key", "message"), [(["cel"], "cell"), (lambda batch: 3, "a row for each"), ([], "some names")]
)
def test_a_wrong_state_key_is_refused(state_key, message):
    with pytest.raises(InputError, match=message):
        trained(Corridor(), "explore", 300, state_key=state_key)


def test_load_counts_by_the_function_that_it_is_given():
    trained(Corridor(), "explore", 400, state_key=lambda batch: batch).save("model")
    model = ULMCDQN.load("model", Corridor(), state_key=lambda batch: batch["cell"])
    model.learn(600, reset_num_timesteps=False)
    assert model._trainer.parts["explorer"].statistics()["explore/distinct_states"] == 5


def test_a_memory_that_can_have_no_effect_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="`memory=True` has no effect"):
        trained(Signs(), "explore", 300, memory=True).predict(np.zeros(2, np.float32), deterministic=True)
