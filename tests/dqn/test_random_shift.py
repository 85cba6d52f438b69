import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.dqn import policies as sb3

from sb3_lmc import LMCDQN, BootstrappedDQN, EpsilonDQN
from sb3_lmc.common.checks import InputError
from sb3_lmc.networks.augmentation import RandomShifts, image_sides
from tests.dqn.envs import RandomEnv

IMAGE = spaces.Box(0, 255, (2, 36, 40), np.uint8)
SMALL = {"buffer_size": 100, "learning_starts": 8, "batch_size": 8, "train_freq": 4, "gradient_steps": 1, "seed": 0}


def make(kind=LMCDQN, policy="CnnPolicy", space=IMAGE, **settings):
    return kind(policy, RandomEnv(space), **SMALL | {"device": "cpu", "random_shift": 2} | settings)


def move_of(image, originals, limit=2):
    """The (down, right) move that turns one of the channels-first `originals` into `image`, or None."""
    height, width = image.shape[1:]
    for down, right in itertools.product(range(-limit, limit + 1), repeat=2):
        rows, columns = (
            np.clip(np.arange(height) - down, 0, height - 1),
            np.clip(np.arange(width) - right, 0, width - 1),
        )
        if (originals[:, :, rows][..., columns] == image).all((1, 2, 3)).any():
            return down, right
    return None


@pytest.mark.parametrize(("shape", "channels_at"), [((2, 6, 7), 1), ((2, 6, 7), 3), ((9, 6, 6), 1)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_each_observation_makes_its_own_move_with_all_its_channels_and_images(shape, channels_at, dtype):
    torch.manual_seed(0)
    image = np.random.default_rng(0).integers(256, size=(1, *shape)).astype(dtype)
    images = torch.tensor(image.repeat(300, 0)).movedim(1, channels_at)
    batch = {"image": images, "depth": images.float(), "speed": torch.rand(300, 2)}
    space = spaces.Dict({key: spaces.Box(0, 255, part.shape[1:], part.numpy().dtype) for key, part in batch.items()})
    moved = RandomShifts(2).apply(batch, batch, image_sides(space, torch.nn.Module()))
    moves = {move_of(one, image) for one in moved["image"].movedim(channels_at, 1).numpy()}
    assert moves == set(itertools.product(range(-2, 3), repeat=2))
    assert torch.equal(moved["depth"], moved["image"].float()) and torch.equal(moved["speed"], batch["speed"])


def test_a_table_that_the_extractor_flattens_is_no_image():
    space = spaces.Dict({"image": IMAGE, "table": spaces.Box(0, 1, (2, 6, 8))})
    assert image_sides(space, CombinedExtractor(space)) == {"image": (36, 40)}


def test_a_batch_keeps_its_shifts_in_the_target_and_prior_networks():
    model, seen = make(BootstrappedDQN, n_heads=2, double_q=True).learn(16), []
    for network in {model.q_net, model.q_net.prior, model.q_net_target, model.q_net_target.prior}:
        network.features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy()))
    model.train(1, 8)
    assert len(seen) == 6 and len({batch.tobytes() for batch in seen}) == 2


@pytest.mark.parametrize("kind", [LMCDQN, EpsilonDQN], ids=["centred", "raw"])
def test_updates_see_shifted_images_and_acting_does_not(kind):
    model, seen = make(kind).learn(16), []
    for network in (model.q_net, model.q_net_target):
        network.features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy()))
    stored = model.replay_buffer.sample(500)
    model.q_net(torch.cat([stored.observations, stored.next_observations]).unique(dim=0))
    plain = seen.pop()
    model.train(1, 8)
    assert len(seen) >= 2
    for batch in seen:
        moves = {move_of(image, plain) for image in batch}
        assert None not in moves and len(moves) > 2
    model.predict(stored.observations[:8].numpy(), deterministic=True)
    assert {move_of(image, plain) for image in seen[-1]} == {(0, 0)}


def test_a_run_with_shifts_resumes_exactly():
    model = make(feel_good=0.1).learn(16)
    model.save_checkpoint("run")
    runs = [model, *(LMCDQN.load_checkpoint("run", device="cpu") for _ in range(2))]
    runs[2].random_shift = 0
    weights = [next(one.learn(16, reset_num_timesteps=False).q_net.parameters()) for one in runs]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "MlpPolicy"}, "needs images of three axes"),
        ({"policy": "MlpPolicy", "space": spaces.Box(0, 1, (3,))}, "needs images of three axes"),
        ({"policy": type("Own", (sb3.CnnPolicy,), {})}, "Q network of its own"),
        ({"random_shift": 18}, "17 at most for a side of 36"),
        ({"random_shift": -1}, "greater than or equal to 0"),
    ],
)
def test_a_shift_that_cannot_be_made_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        make(**arguments)


def test_an_assigned_shift_that_is_too_large_is_undone():
    model = make()
    model.random_shift = 18
    with pytest.raises(InputError, match="17 at most"):
        model.learn(12)
    assert model.learn(12).random_shift == 2
