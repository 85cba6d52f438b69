"""Builds an agent's policy from its class, its keyword arguments and the env's spaces."""

import dataclasses
import warnings
from typing import Any, Literal

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.dqn import CnnPolicy, MultiInputPolicy
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.learners.torch.passes import has_fast_bfloat16
from sb3_lmc.dqn.policies import POLICIES, MlpPolicy, with_flat_codes
from sb3_lmc.networks.any_network import head_of, our_q_networks
from sb3_lmc.networks.augmentation import image_sides
from sb3_lmc.networks.q_network import Head, check_size, only_flattens

SMALLEST_IMAGE = 36  # for the Nature CNN's three convolutions


class PolicyFactory:
    """Builds the agent's policy and any further one like it, and says whether new settings still fit them.

    :param kind: The policy's class.
    :param options: The user's `policy_kwargs`.
    :param observation_space: The env's.
    :param action_space: The env's.
    :ivar verbose: Whether the agent says what it does.
    :ivar policy: The agent's present policy.
    :ivar head: The head that it was built with, and `layers` its hidden layer sizes.
    """

    policy: DQNPolicy
    head: Head
    layers: list[int] | None
    verbose = False

    def __init__(
        self, kind: type[Any], options: dict[str, Any], observation_space: spaces.Space, action_space: spaces.Space
    ) -> None:
        self.kind, self.options = kind, options
        self.observation_space, self.action_space = observation_space, action_space
        self.images = list(filter(is_image_space, parts_of(observation_space).values()))

    def extractor(self) -> Literal["none", "cnn", "other"]:
        """What the policy does to an observation: flatten it, put it through SB3's own CNN, or something else."""
        if "features_extractor_class" in self.options:
            return "other"
        # A small "image" in a Dict, such as a grid of categories, is too small for the CNN.
        has_pixels = any(min(image.shape[1:]) >= SMALLEST_IMAGE for image in self.images)
        if not (issubclass(self.kind, CnnPolicy) or (has_pixels and issubclass(self.kind, MultiInputPolicy))):
            return "none"
        # A user's policy may be trained already, or expect its images as SB3 gives them.
        return "cnn" if self.kind in POLICIES.values() and self.options.get("normalize_images", True) else "other"

    def build(self, head: Head, layers: list[int] | None, lr_schedule: Schedule) -> DQNPolicy:
        """The agent's policy, with SB3's optimizer or the one that `policy_kwargs` names."""
        options = dict(self.options)
        if "optimizer_class" not in options:
            options.pop("optimizer_kwargs", None)
        self.head, self.layers = head, layers
        self.adopt(self._build(head, lr_schedule, options))
        if head.frozen_features and any(True for _ in self.policy.q_net.features_extractor.parameters()):
            warnings.warn(
                "The deep preset can't train a features extractor, which stays as it was drawn. "
                'Use `preset="explore"`, which trains it.',
                stacklevel=3,
            )
        return self.policy

    def build_another(self, **changes: Any) -> DQNPolicy:
        """A policy with the same layers and features extractor on the same device, with these changes to its head."""
        options = {name: value for name, value in self.options.items() if not name.startswith("optimizer_")}
        policy = self._build(dataclasses.replace(self.head, **changes), ConstantSchedule(0), options)
        policy.to(self.policy.device).set_training_mode(False)
        return policy

    def _build(self, head: Head, lr_schedule: Schedule, options: dict[str, Any]) -> DQNPolicy:
        kind, space = self.kind, self.observation_space
        if self.layers is not None:
            options["net_arch"] = self.layers
        if issubclass(kind, MlpPolicy):
            options["head"] = dataclasses.asdict(head)
        elif (
            head != Head() or not isinstance(self.action_space, spaces.Discrete) or with_flat_codes(space) is not space
        ):
            raise InputError(
                f"These settings or spaces need sb3_lmc's own Q network. Derive {kind.__name__} from "
                "`sb3_lmc.dqn.MlpPolicy`, `CnnPolicy` or `MultiInputPolicy`."
            )
        elif self.layers:
            check_size(1, [1, *self.layers])
        if head.codes:
            if self.extractor() != "none":
                raise InputError(
                    '`input_code="auto"` reads the observation in place of a features extractor. Use "none".'
                )
            options["features_extractor_class"] = FlattenExtractor
        elif isinstance(space, spaces.Dict) and kind is MlpPolicy and self.extractor() == "none":
            raise InputError("You must use `MultiInputPolicy` with a Dict observation space, not MlpPolicy.")
        elif kind in POLICIES.values():  # A subclass may choose another extractor.
            self._check_images(options.get("features_extractor_class", None if kind is MlpPolicy else NatureCNN))
        return kind(space, self.action_space, lr_schedule, **options)

    def _check_images(self, extractor: type | None) -> None:
        for image in self.images if extractor in (NatureCNN, CombinedExtractor) else ():
            if min(image.shape[1:]) < SMALLEST_IMAGE:
                raise InputError(
                    f"The default CNN needs images of at least {SMALLEST_IMAGE} pixels a side, and these have the "
                    f'shape {image.shape}. Use "MlpPolicy" on flattened observations, or give a '
                    '`features_extractor_class` of your own. For MiniGrid, use `ImgObsWrapper` or `preset="explore"`.'
                )

    def adopt(self, policy: DQNPolicy) -> None:
        """Take this for the agent's policy, unless its Q network lacks the members, noise or layers of the agent's."""
        found, plain = vars(head_of(policy.q_net)), vars(Head())
        for name, wanted in vars(self.head).items():
            if found[name] != wanted != plain[name]:
                raise InputError(
                    f"This agent needs a Q network with {name.replace('_', ' ')} = {wanted}, and the policy has "
                    "another. Build it with `make_q_net` of `sb3_lmc.dqn.MlpPolicy`, or use a plain `EpsilonDQN`."
                )
        self.policy = policy

    def check_unchanged(self, built: dict[str, Any], now: dict[str, Any], how: str) -> None:
        """Refuse settings that a network can't follow. Each dict has the fields of `Head`, and what else fixes it."""
        for name, earlier in (vars(Head()) | built).items():
            # Counting may be turned off where there was nothing to freeze.
            if (
                name != "inputs"
                and now[name] != earlier
                and not (name == "frozen_features" and earlier and self.extractor() == "none")
            ):
                raise InputError(
                    f"These settings change the model's {name.replace('_', ' ')} from {earlier} to {now[name]}, "
                    f"which {how} can't do. Leave them out, or train a new model."
                )


def set_precision(policy: Any, precision: str, device: torch.device) -> None:
    """Give the setting to the policy, where its learner reads it. Warn if it won't do what it is for."""
    if getattr(policy, "precision", "float32") == precision:
        return
    policy.precision = precision
    if precision == "float32":
        return
    if not (networks := our_q_networks(policy.q_net)):
        problem = "The policy builds a Q network of its own, and ignores `precision`. Use `sb3_lmc.dqn.CnnPolicy`'s."
    elif only_flattens(networks[0].features_extractor):
        problem = "The policy has no features extractor such as a CNN, and ignores `precision`. Leave it out."
    elif not has_fast_bfloat16(device):
        problem = f'This {device.type} emulates bfloat16, which is slow. Set `precision="float32"`.'
    else:
        return
    warnings.warn(problem, stacklevel=4)


def check_random_shift(policy: Any, limit: int) -> None:
    """Refuse a `random_shift` that this policy can't apply."""
    if not limit:
        return
    if not (networks := our_q_networks(policy.q_net)):
        raise InputError("The policy builds a Q network of its own, which can't apply `random_shift`. Leave it out.")
    network = networks[0]
    sides = [min(own) for own in image_sides(network.observation_space, network.features_extractor).values()]
    if not sides or only_flattens(network.features_extractor):
        raise InputError(
            "`random_shift` needs images of three axes, such as (1, 84, 84), and a features extractor such as a CNN "
            "that reads them. Give the agent both, or leave it out."
        )
    if limit > (largest := (min(sides) - 1) // 2):
        raise InputError(f"`random_shift` must be {largest} at most for a side of {min(sides)} pixels, not {limit}.")
