"""SB3's Q network with a choice of head, and Q-values of shape (members, batch, actions)."""

import dataclasses
import itertools
from collections.abc import Callable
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
from sb3_lmc.networks.action_head import Groups, best_legal, narrowed
from sb3_lmc.networks.augmentation import RandomShifts, image_sides
from sb3_lmc.networks.cnn import MeanImages, nature_features, plain_layers
from sb3_lmc.networks.edits import overridden
from sb3_lmc.networks.encoder import TYPICAL_ACTIVE, DenseEncoder, SparseEncoder, as_table, from_table
from sb3_lmc.networks.ensemble import EnsembleMLP, is_exporting
from sb3_lmc.networks.readings import Readings, convert_inputs
from sb3_lmc.networks.stored_weights import current_head
from sb3_lmc.networks.tiles import TileCode
from sb3_lmc.networks.value_scale import ValueScale, convert_outputs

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
    codes: bool = False  # a `SparseEncoder` reads the observation, in place of the features extractor
    inputs: int | None = None  # that encoder's size, if not the one that suits the space
    centred: bool = False  # `MeanImages` comes before the features extractor
    levels: list[int] | None = None  # each action dimension's choices, if they are factored or cut from a Box
    factored: bool = False

    @property
    def groups(self) -> Groups:
        """Those of the action head."""
        return tuple(self.levels or ()) if self.factored else ()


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
    :ivar encoder: Turns observations into the first layer's inputs. None if the extractor does more than flatten them.
    :ivar scale: Turns the last layer's outputs into the env's units.
    :ivar advantage: The weight of the advantage learning that trains it, whose wider gaps `forward` narrows again.
    :ivar in_bfloat16: Whether the features extractor computes in bfloat16. The learner sets it for its updates.
    :ivar shifts: What moves the images before the features extractor reads them. The learner sets that too.
    """

    in_bfloat16 = _has_pixels = False
    scale, advantage = ValueScale(), 0.0
    shifts: RandomShifts | None = None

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
        self.head = Head(**current_head(head or {}, observation_space))
        arguments = (observation_space, action_space, features_extractor, features_dim)
        if self.head == Head():
            check_size(1, [features_dim, *([64, 64] if net_arch is None else net_arch), int(action_space.n)])
        super().__init__(*arguments, net_arch if self.head == Head() else [], activation_fn, normalize_images)
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.code: Any = self._make_code() if self.head.tiles else None
        self.encoder: Any = None
        if self.head.codes:
            self.encoder = SparseEncoder(observation_space, self.head.inputs)
        elif self.code is None and only_flattens(features_extractor):
            self.encoder = DenseEncoder(observation_space, normalize_images)
        if self.head.centred:
            self.centre = MeanImages(observation_space)
        self.prior: QNetwork | None = None
        self.in_bfloat16, self._has_pixels = False, is_image_space(observation_space)
        if self.head != Head():
            self.q_net = self._make_ensemble()  # type: ignore[assignment]
        if self.head.frozen_features:
            self.features_extractor.requires_grad_(False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "encoder" not in (*state, *self._modules):  # pickled whole in format 1
            self.encoder = None

    @property
    def n_inputs(self) -> int:
        """How many inputs the first layer has."""
        return self.encoder.size if self.head.codes else self.features_dim if self.code is None else self.code.size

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
        steps = [
            np.full(len(box.low), (box.dtype.kind != "f") / scale) for box, scale in zip(flat, scales, strict=True)
        ]
        return TileCode(low, high, isinstance(space, spaces.Discrete), np.concatenate(steps))

    def _make_ensemble(self) -> EnsembleMLP:
        head, hidden = self.head, self.net_arch
        outputs = int(self.action_space.n) + head.dueling
        if head.units_per_action:
            count, sizes = head.members * outputs, [*(max(1, units // outputs) for units in hidden), 1]
        elif head.shared_torso:
            count, sizes = 1, [*hidden, head.members * outputs]
        else:
            count, sizes = head.members, [*hidden, outputs]
        sizes = [self.n_inputs, *sizes]
        check_size(count, sizes)
        return EnsembleMLP(
            count,
            sizes,
            self.activation_fn,
            head.prior_scale,
            head.sigma,
            head.layer_norm,
            min(self.encoder.layout.width, TYPICAL_ACTIVE) if head.codes else None,
        )

    def _extract(self, obs: Any) -> Tensor:
        extractor = self.features_extractor
        is_ours = self._has_pixels and type(self) is QNetwork and "extract_features" not in vars(self)
        layers = is_ours and plain_layers(extractor, obs)
        batch, obs = obs, self.centre(obs) if self.head.centred else obs
        if self.shifts is not None:  # After the centring, or the background would no longer cancel.
            obs = self.shifts.apply(obs, batch, image_sides(self.observation_space, extractor))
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

    def forward(self, obs: PyTorchObs, members: bool = False, noise: Tensor | None = None) -> Tensor:
        """Q-values as (batch, actions), or with `members` as (members, batch, actions).

        :param obs: As SB3's `obs_to_tensor` gives them.
        :param members: Whether to give each member's values, and not their mean.
        :param noise: The noisy layers' factors.
        """
        inputs: Any = obs if self.encoder is None else self.encoder.shifted(obs)
        inputs = inputs if self.head.codes else self.features(inputs)
        inputs = inputs if self.encoder is None else self.encoder(inputs)
        if isinstance(self.q_net, EnsembleMLP):
            outputs = self.q_net(inputs if self.code is None else self.code(inputs), noise)
        else:
            outputs = self.q_net(inputs)
        values = outputs.reshape(-1, self.head.members, outputs.shape[-1] // self.head.members).transpose(0, 1)
        if self.head.dueling:
            # Q is a mean over D dimensions. Unless their advantages add up, the state's value takes the whole network.
            advantages = values[..., :-1] * len(self.head.groups) if self.head.factored else values[..., :-1]
            values = values[..., -1:] + advantages - advantages.mean(-1, keepdim=True)
        values = self.scale.values(values)
        if self.prior is not None:
            values = values + self.head.prior_network_scale * self.prior(obs, members=True)
        values = narrowed(values, self.advantage, None, self.head.groups)
        return values if members else values[0] if self.head.members == 1 else values.mean(0)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return best_legal(self(observation), None, self.head.groups)

    def _edge(self, index: int, of: Callable[[Any], Any] = lambda weight: weight) -> list[tuple[Tensor, Tensor]]:
        """The first or last layer's weight and bias, and then its noise's. A first weight has a row for each input.

        :param of: Gives the tensor that stands for each parameter.
        """
        layers: Any = self.q_net
        if not isinstance(layers, EnsembleMLP):
            return [(of(layers[index].weight).T, of(layers[index].bias))]
        pairs = [
            (layers.weights, layers.biases),
            *[(layers.weight_spreads, layers.bias_spreads)] * bool(layers.noise_size),
        ]
        return [(of(weights[index]), of(biases[index])) for weights, biases in pairs]

    def _has_plain_edges(self) -> bool:
        layers: Any = self.q_net
        if type(layers) not in (EnsembleMLP, nn.Sequential):
            return False
        edges = [layers] if type(layers) is EnsembleMLP else [layers[0], layers[-1]]
        if any(type(one) not in (EnsembleMLP, nn.Linear) or overridden(one, "forward") for one in edges):
            return False
        has_biases = type(layers) is EnsembleMLP or all(one.bias is not None for one in edges)
        return has_biases and len(self._edge(0)[0][0]) == self.n_inputs

    def can_convert(self) -> bool:
        """Whether the first and last layers are plain and trainable, and so can follow the encoder and the scale."""
        if overridden(self, "forward", "features", "extract_features") or not self._has_plain_edges():
            return False
        return all(tensor.requires_grad for index in (0, -1) for pair in self._edge(index) for tensor in pair)

    def use_readings(self, readings: Readings, keeps_values: bool = True) -> bool:
        """Give the encoder these readings, and convert the first layer to them. Return whether a weight changed."""
        changed = keeps_values and convert_inputs(
            self._edge(0), self.encoder.readings, readings, self.encoder.is_clipped
        )
        self.encoder.use(readings)
        return changed | (self.prior is not None and self.prior.use_readings(readings, keeps_values))

    def use_scale(self, scale: ValueScale, keeps_values: bool = True) -> None:
        """Take this scale. If the present one is settled, convert the last layer to it, so that Q stays as it is."""
        if keeps_values and self.scale.is_settled:
            convert_outputs(self._edge(-1), self.scale, scale)
        self.scale = scale
        if self.prior is not None:
            self.prior.use_scale(scale._replace(offset=0.0), keeps_values)

    def _fold(self, of: Callable[[Any], Any]) -> None:
        """Put a dense encoder and the scale into the first and last layers, which are then in the env's units."""
        if not self._has_plain_edges():
            return
        if isinstance(self.encoder, DenseEncoder) and not self.encoder.is_identity:
            convert_inputs(self._edge(0, of), self.encoder.readings, self.encoder.plain, was_clipped=False)
        if not self.scale.is_identity():
            convert_outputs(self._edge(-1, of), self.scale, ValueScale())

    def settle(self) -> None:
        """Take the weights as they are to give Q in the env's units. A later measurement then converts them."""
        self.scale = self.scale._replace(is_settled=True)
        if isinstance(self.encoder, DenseEncoder):
            self.encoder.is_measured = True

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The weights in the env's units, so that they pass to SB3's network. The metadata keep them as they are."""
        state = super().state_dict(*args, destination=destination, prefix=prefix, keep_vars=keep_vars)
        if keep_vars or is_exporting() or not hasattr(state, "_metadata"):
            return state
        copies: dict[Tensor, Tensor] = {}
        self._fold(lambda weight: copies.setdefault(weight, weight.detach().clone()))
        folded = {
            name: (weight.detach(), copies[weight]) for name, weight in self.named_parameters() if weight in copies
        }
        state.update({prefix + name: pair[1] for name, pair in folded.items()})
        exact = state._metadata[prefix[:-1]]
        exact["scale"], exact["advantage"], exact["levels"] = tuple(self.scale), self.advantage, self.head.levels
        exact["layers"] = {name: tuple(map(Tensor.clone, pair)) for name, pair in folded.items()}
        if isinstance(self.encoder, DenseEncoder) and self.encoder.is_measured:
            exact["table"] = as_table(self.encoder.readings)
        return state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        exact = {prefix + name: pair for name, pair in local_metadata.get("layers", {}).items()}
        is_whole = all(
            name in state_dict and torch.equal(state_dict[name].cpu(), exact[name][1].cpu()) for name in exact
        )
        table, is_dense = local_metadata.get("table"), isinstance(self.encoder, DenseEncoder)
        if (
            (levels := local_metadata.get("levels", self.head.levels)) != self.head.levels
            and levels
            and self.head.levels
        ):
            raise InputError(
                f"These weights are for actions with {levels} levels, and this model has {self.head.levels}."
            )
        self.advantage = local_metadata.get("advantage", self.advantage)
        if not any(name.startswith(f"{prefix}q_net.") for name in state_dict):
            pass
        elif "scale" in local_metadata and is_whole and (is_dense or table is None):
            state_dict.update({name: pair[0] for name, pair in exact.items()})
            self.scale = ValueScale(*local_metadata["scale"])
            if is_dense:
                readings = self.encoder.plain if table is None else from_table(table, self.encoder.layout.width)
                self.encoder.use(readings, is_measured=table is not None)
        else:  # They are SB3's, or have been edited. Any layer that they leave out must be in the env's units too.
            self._fold(lambda weight: weight)
            self.scale = ValueScale()
            if is_dense:
                self.encoder.use(self.encoder.plain)
            self.settle()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "head": dataclasses.asdict(self.head)}
