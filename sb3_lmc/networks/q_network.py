"""SB3's Q network with a choice of head, and Q-values of shape (members, batch, actions)."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as sb3
from torch import Tensor, nn

from sb3_lmc.common.checks import InputError
from sb3_lmc.common.memory import require_memory
from sb3_lmc.networks.cnn import nature_features, plain_layers
from sb3_lmc.networks.encoder import TYPICAL_ACTIVE, InputCode, MeanImages
from sb3_lmc.networks.ensemble import EnsembleMLP, is_exporting
from sb3_lmc.networks.tiles import TileCode

MAX_WEIGHTS = 500_000_000
SMALLER = "Use fewer chains or heads, or a smaller `net_arch`"


def check_size(mlps: int, sizes: list[int]) -> None:
    """Refuse a network that is past the limit, or doesn't fit in memory."""
    weights = mlps * sum(int(inputs) * units for inputs, units in itertools.pairwise(sizes))
    if weights > MAX_WEIGHTS:
        raise InputError(f"The network would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. {SMALLER}.")
    require_memory(4 * weights, f"Each copy of a network of {weights:,} weights", SMALLER)


@dataclasses.dataclass(frozen=True)
class Head:
    """What follows the features extractor. With every field at its default, it is SB3's own MLP."""

    members: int = 1
    dueling: bool = False
    units_per_action: bool = False  # each output has an MLP of its own
    shared_torso: bool = False  # the members differ in their last layer only
    prior_scale: float = 0.0  # see `EnsembleMLP`
    sigma: float | None = None  # see `EnsembleMLP`
    prior_network_scale: float = 0.0  # the weight of a frozen random network that is added to Q
    tiles: bool = False
    frozen_features: bool = False
    layer_norm: bool = False
    codes: bool = False  # an `InputCode` reads the observation, in place of the features extractor
    centred: bool = False  # `MeanImages` comes before the features extractor
    reward_units: bool = False  # the weights come with the units that `RewardUnits` learns Q in


_PLAIN = Head()


def only_flattens(extractor: nn.Module) -> bool:
    """Whether a features extractor is one of SB3's that have nothing to learn."""
    return type(extractor) in (FlattenExtractor, CombinedExtractor) and not list(extractor.parameters())


def _from_zero(observation: Any, space: spaces.Space) -> Any:
    """Count discrete observations from 0, as SB3's one-hot encoding assumes."""
    if isinstance(space, spaces.Dict):
        return {key: _from_zero(part, space[key]) for key, part in observation.items()}
    if isinstance(space, spaces.MultiDiscrete) and observation.ndim != 2:
        observation = observation.reshape(-1, len(space.nvec))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        return observation - torch.as_tensor(space.start, device=observation.device)
    return observation


def _channels_last(observation: Any, extractor: Any) -> Any:
    """Lay images out as the CPU's convolutions want them. A user's extractor may need them contiguous."""
    if type(extractor) is CombinedExtractor:
        return {key: _channels_last(observation[key], part) for key, part in extractor.extractors.items()}
    if type(extractor) is NatureCNN and observation.is_cpu and observation.ndim == 4 and not is_exporting():
        return observation.contiguous(memory_format=torch.channels_last)
    return observation


class QNetwork(sb3.QNetwork):
    """SB3's Q network with a choice of head. Called as usual, it gives the mean over members.

    :param observation_space: The env's.
    :param action_space: The actions, numbered.
    :param features_extractor: What reads the observation.
    :param features_dim: The size of its output.
    :param net_arch: The head's hidden layer sizes.
    :param activation_fn: Their activation.
    :param normalize_images: Whether to divide images by 255.
    :param head: The fields of `Head`.
    :ivar in_bfloat16: Whether the features extractor computes in bfloat16. The learner sets it for its updates.
    """

    in_bfloat16 = _has_pixels = False  # for a network that was pickled whole

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        head: dict[str, Any] | None = None,
    ) -> None:
        self.head = Head(**(head or {}))
        arguments = (observation_space, action_space, features_extractor, features_dim)
        if self.head == Head():
            check_size(1, [features_dim, *([64, 64] if net_arch is None else net_arch), int(action_space.n)])
        super().__init__(*arguments, net_arch if self.head == Head() else [], activation_fn, normalize_images)
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.code: Any = (
            self._make_code() if self.head.tiles else InputCode(observation_space) if self.head.codes else None
        )
        if self.head.centred:
            self.centre = MeanImages(observation_space)
        self.prior: QNetwork | None = None
        self.in_bfloat16, self._has_pixels = False, is_image_space(observation_space)
        if self.head != Head():
            self.q_net = self._make_ensemble()  # type: ignore[assignment]
        if self.head.reward_units:
            self.register_buffer("reward_units", torch.tensor([0.0, 0.0, 1.0], dtype=torch.float64))
        if self.head.frozen_features:
            self.features_extractor.requires_grad_(False)

    def _make_code(self) -> TileCode:
        space = self.observation_space
        parts = list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]
        if not only_flattens(self.features_extractor):
            raise InputError(
                '`input_code="tiles"` needs SB3\'s flattening features extractor. Use `input_code="none"`.'
            )
        flat: list[Any] = [spaces.flatten_space(part) for part in parts]
        scales = [255 if self.normalize_images and is_image_space(part) else 1 for part in parts]
        low = np.concatenate([box.low / scale for box, scale in zip(flat, scales, strict=True)])
        high = np.concatenate([box.high / scale for box, scale in zip(flat, scales, strict=True)])
        whole = [
            np.full(len(box.low), box.dtype.kind != "f" and scale == 1) for box, scale in zip(flat, scales, strict=True)
        ]
        return TileCode(low, high, isinstance(space, spaces.Discrete), np.concatenate(whole))

    def _make_ensemble(self) -> EnsembleMLP:
        head, hidden = self.head, self.net_arch
        outputs = int(self.action_space.n) + head.dueling
        if head.units_per_action:
            count, sizes = head.members * outputs, [*(max(1, units // outputs) for units in hidden), 1]
        elif head.shared_torso:
            count, sizes = 1, [*hidden, head.members * outputs]
        else:
            count, sizes = head.members, [*hidden, outputs]
        sizes = [self.features_dim if self.code is None else self.code.size, *sizes]
        check_size(count, sizes)
        return EnsembleMLP(
            count,
            sizes,
            self.activation_fn,
            head.prior_scale,
            head.sigma,
            head.layer_norm,
            min(self.code.width, TYPICAL_ACTIVE) if head.codes else None,
        )

    def _extract(self, obs: Any) -> Tensor:
        extractor = self.features_extractor
        is_ours = self._has_pixels and type(self) is QNetwork and "extract_features" not in vars(self)
        layers = is_ours and plain_layers(extractor, obs)
        obs = self.centre(obs) if self.head.centred else obs
        if layers:
            return nature_features(layers, obs, 1 / 255 if self.normalize_images else 1)
        return self.extract_features(_channels_last(_from_zero(obs, self.observation_space), extractor), extractor)

    def features(self, obs: PyTorchObs) -> Tensor:
        """What the features extractor makes of a batch of observations.

        :param obs: As SB3's `obs_to_tensor` gives them.
        """
        if not self.in_bfloat16:
            return self._extract(obs)
        # The head stays in float32: with 8 bits, the values of two actions would often be equal.
        with torch.autocast(self.device.type, torch.bfloat16):
            features = self._extract(obs)
        return features.float() if features.dtype == torch.bfloat16 else features

    def forward(
        self, obs: PyTorchObs, members: bool = False, noise: Tensor | None = None, trace: list[tuple] | None = None
    ) -> Tensor:
        """Q-values as (batch, actions), or with `members` as (members, batch, actions).

        :param obs: As SB3's `obs_to_tensor` gives them.
        :param members: Whether to give each member's values, and not their mean.
        :param noise: The noisy layers' factors.
        :param trace: Collects each layer's input and output.
        """
        inputs: Any = obs if self.head.codes else self.features(obs)
        if isinstance(self.q_net, EnsembleMLP):
            outputs = self.q_net(inputs if self.code is None else self.code(inputs), noise, trace)
        else:
            outputs = self.q_net(inputs)
        values = outputs.reshape(-1, self.head.members, outputs.shape[-1] // self.head.members).transpose(0, 1)
        if self.head.dueling:
            advantages = values[..., :-1]
            values = values[..., -1:] + advantages - advantages.mean(-1, keepdim=True)
        if self.prior is not None:
            values = values + self.head.prior_network_scale * self.prior(obs, members=True)
        return values if members else values[0] if self.head.members == 1 else values.mean(0)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "head": dataclasses.asdict(self.head)}


def head_of(network: Any) -> Head:
    """Our network's head, also through a wrapper such as `torch.compile`'s. Any other network has SB3's."""
    head = getattr(network, "head", None)
    return head if isinstance(head, Head) else _PLAIN


def member_values(network: Any, obs: PyTorchObs, noise: Tensor | None = None) -> Tensor:
    """(members, batch, actions). One member is called for as in SB3, so that hooks and overrides see SB3's shapes."""
    options = {} if noise is None else {"noise": noise}
    return network(obs, **options)[None] if head_of(network).members == 1 else network(obs, members=True, **options)


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def noise_size(network: nn.Module) -> int:
    """How many factors the network's noisy layers take, or 0 if it has none."""
    return getattr(getattr(network, "q_net", None), "noise_size", 0)
