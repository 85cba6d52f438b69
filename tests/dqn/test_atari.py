import copy

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn import policies as sb3

from sb3_lmc import ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import CnnPolicy, MultiInputPolicy
from sb3_lmc.envs.atari import AtariFrameStack, AtariWrapper
from tests.dqn.envs import RandomEnv

gym.register_envs(ale_py)
IMAGE = spaces.Box(0, 255, (4, 40, 36), np.uint8)


@pytest.mark.parametrize("env_id", ["FreewayNoFrameskip-v4", "ALE/Freeway-v5"])
def test_a_step_is_four_frames_in_both_families_of_ids(env_id):
    env = AtariWrapper(gym.make(env_id))
    env.reset(seed=0)
    frames = [env.step(1)[4]["episode_frame_number"] for _ in range(3)]
    assert np.diff(frames).tolist() == [4, 4]


def test_a_copy_of_the_wrapper_steps_four_frames_too():
    env = copy.deepcopy(AtariWrapper(gym.make("ALE/Freeway-v5")))
    env.reset(seed=0)
    assert np.diff([env.step(1)[4]["episode_frame_number"] for _ in range(2)]) == 4


def test_a_game_begins_with_copies_of_its_first_frame_and_a_lost_life_keeps_the_stack():
    plain, stacked = (make_vec_env("BreakoutNoFrameskip-v4", seed=0, wrapper_class=AtariWrapper) for _ in range(2))
    stacked = AtariFrameStack(stacked)
    seen, endings = [plain.reset()[0]] * 4, []
    stack = stacked.reset()
    while endings.count("game") < 2:
        assert np.array_equal(stack[0], np.concatenate(seen[-4:], -1))
        (frames, _, dones, (info,)), stack = plain.step([2]), stacked.step([2])[0]
        if dones[0]:
            endings.append("game" if "episode" in info else "life")
            seen += [frames[0]] * 3 if "episode" in info else [info["terminal_observation"]]
        seen.append(frames[0])
    assert endings == (["life"] * 4 + ["game"]) * 2


def test_the_frame_stack_asks_for_its_wrapper():
    with pytest.raises(InputError, match="AtariWrapper"):
        AtariFrameStack(make_vec_env("CartPole-v1"))


class Speck(gym.Env):
    """One bright pixel on a bright screen. The action that names its column's half pays."""

    observation_space, action_space = spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.screen, self.column = np.full((1, 36, 36), 140, np.uint8), self.np_random.integers(4, 32)
        self.screen[0, 18, self.column] = 230
        return self.screen, {}

    def step(self, action):
        return self.screen, float(action == (self.column >= 18)), True, False, {}


@pytest.mark.parametrize("agent", [ULMCDQN, BootstrappedDQN, NoisyDQN])
def test_the_default_preset_keeps_its_cnn_alive_on_a_bright_screen(agent):
    def live_channels(**settings):
        model = agent("CnnPolicy", Speck(), buffer_size=300, learning_starts=300, seed=0, **settings).learn(300)
        model.train(60, 16)
        outputs = []
        model.q_net.features_extractor.cnn[5].register_forward_hook(lambda _, __, output: outputs.append(output))
        model.q_net(model.replay_buffer.sample(64).observations)
        return (outputs[0] > 0).transpose(0, 1).flatten(1).any(1).sum()

    assert live_channels() >= 40 > 24 >= live_channels(learning_rate=1e-3, warmup_updates=0, input_code="none")


def test_float_images_are_checked_but_not_measured_pixel_by_pixel():
    env = RandomEnv(spaces.Box(0, 1, (1, 36, 36)))
    settings = {"buffer_size": 50, "learning_starts": 8, "policy_kwargs": {"normalize_images": False}}
    model = ULMCDQN("CnnPolicy", env, train_freq=4, gradient_steps=1, **settings).learn(12)
    assert model._n_updates and model._trainer.parts["survey"].description is None
    model.set_env(gym.wrappers.TransformObservation(env, lambda image: image * np.nan, env.observation_space))
    with pytest.raises(InputError, match="holds nan"):
        model.learn(12)


def test_the_rate_rises_over_the_first_updates():
    model, rates = EpsilonDQN("MlpPolicy", "CartPole-v1", warmup_updates=4, learning_rate=0.1).learn(8), []
    for _ in range(6):
        model.train(1, 4)
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1, 0.1])


def test_the_wrapper_refuses_another_env():
    with pytest.raises(InputError, match="needs an Atari env"):
        AtariWrapper(gym.make("CartPole-v1"))


@pytest.mark.parametrize("in_dict", [False, True])
def test_channels_last_passes_give_sb3s_values_and_gradients(in_dict):
    space = spaces.Dict({"image": IMAGE, "speed": spaces.Box(0, 1, (2,))}) if in_dict else IMAGE
    classes = (MultiInputPolicy, sb3.MultiInputPolicy) if in_dict else (CnnPolicy, sb3.CnnPolicy)
    torch.manual_seed(0)
    ours, theirs = (cls(space, spaces.Discrete(3), lambda _: 0.1) for cls in classes)
    theirs.load_state_dict(ours.state_dict())
    images = torch.randint(256, (5, *IMAGE.shape), dtype=torch.uint8)
    batch = {"image": images, "speed": torch.rand(5, 2)} if in_dict else images
    layouts, results = [], []
    for policy in (ours, theirs):
        first = next(module for module in policy.q_net.modules() if isinstance(module, torch.nn.Conv2d))
        first.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
        values = policy.q_net(batch)
        results.append((values, torch.autograd.grad(values.square().sum(), list(policy.q_net.parameters()))))
    assert layouts == [False, True]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def twins(space, **options):
    torch.manual_seed(0)
    ours, theirs = (
        cls(space, spaces.Discrete(3), lambda _: 0.1, **options).q_net for cls in (CnnPolicy, sb3.CnnPolicy)
    )
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("rows", "shape"), [(1, (4, 44, 52)), (9, (4, 44, 52)), (9, (1, 47, 48)), (9, (3, 44, 47))], ids=str
)
def test_the_cnn_computed_from_its_weights_gives_sb3s_values_and_gradients(rows, shape, normalize, monkeypatch):
    ours, theirs = twins(spaces.Box(0, 255, shape, np.uint8), normalize_images=normalize)
    monkeypatch.setattr(type(ours), "extract_features", None)
    images = torch.randint(256, (rows, *shape), dtype=torch.uint8)
    values = [network(images) for network in (ours, theirs)]
    torch.testing.assert_close(*values, atol=1e-5, rtol=1e-4)
    slopes = (torch.autograd.grad(y.sum(), list(q.parameters())) for y, q in zip(values, (ours, theirs), strict=True))
    for found, expected in zip(*slopes, strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


CHANGES = {
    "activation": lambda cnn: cnn.cnn.__setitem__(1, torch.nn.Tanh()),
    "added layer": lambda cnn: cnn.linear.append(torch.nn.Tanh()),
    "hook": lambda cnn: cnn.cnn[3].register_forward_hook(lambda _, __, output: 2 * output),
    "method": lambda cnn: setattr(cnn.cnn[0], "forward", lambda x, plain=cnn.cnn[0].forward: -plain(x)),
    "padding": lambda cnn: setattr(cnn.cnn[0], "padding", (1, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_cnn_takes_effect(change):
    ours, theirs = twins(IMAGE)
    images = torch.randint(256, (9, *IMAGE.shape), dtype=torch.uint8)
    before = ours(images)
    for network in (ours, theirs):
        CHANGES[change](network.features_extractor)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-6, rtol=1e-4)
    assert not torch.allclose(ours(images), before, atol=1e-6, rtol=1e-4)


def test_a_users_extractor_gets_contiguous_images():
    class Viewing(NatureCNN):
        def forward(self, observations):
            return observations.view(len(observations), -1)[:, :512]

    policy = CnnPolicy(IMAGE, spaces.Discrete(3), lambda _: 0.1, features_extractor_class=Viewing)
    assert policy.q_net(torch.zeros(2, *IMAGE.shape)).shape == (2, 3)
