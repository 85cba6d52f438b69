"""SB3's three DQN policies, on our Q network."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as sb3
from torch import Tensor

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.networks.q_network import Head, QNetwork


def with_flat_codes(space: Any) -> Any:
    """The space with each `MultiDiscrete` as a vector, which is the only shape of it that SB3 can encode."""
    if isinstance(space, spaces.Dict):
        parts = {key: with_flat_codes(part) for key, part in space.items()}
        return space if all(parts[key] is space[key] for key in parts) else spaces.Dict(list(parts.items()))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
        return spaces.MultiDiscrete(space.nvec.ravel(), start=space.start.ravel())
    return space


def _flatten_codes(observation: Any, space: Any) -> Any:
    """One observation of `space`, or a batch, in the shape that `with_flat_codes` gives."""
    if isinstance(space, spaces.Dict) and isinstance(observation, dict):
        return {key: _flatten_codes(part, space.spaces.get(key)) for key, part in observation.items()}
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
        batch = np.shape(observation)[: np.ndim(observation) - space.nvec.ndim]
        if np.shape(observation) == (*batch, *space.shape):
            return np.reshape(observation, (*batch, -1))
    return observation


class MlpPolicy(sb3.DQNPolicy):
    """SB3's policy of this name, which also takes `head`: the fields of `Head`. The agents fill that in.

    :param observation_space: The env's.
    :param args: SB3's further arguments, by position.
    :param head: The fields of `Head`. By default the network is SB3's.
    :param kwargs: SB3's further arguments, by name.
    :ivar precision: The agent's setting of this name, which the torch learner reads here.
    """

    combinations: Tensor
    precision = "float32"

    def __init__(
        self, observation_space: spaces.Space, *args: Any, head: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.head, self.given_space = head or {}, observation_space
        super().__init__(with_flat_codes(observation_space), *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "net_args" in state:  # pickled whole by 0.1.1
            self.given_space, self.net_args = self.observation_space, vars(self).pop("net_args")

    @property
    def net_args(self) -> dict[str, Any]:
        """What each Q network is built from."""
        return self._net_args

    @net_args.setter
    def net_args(self, arguments: dict[str, Any]) -> None:
        """The network sees numbered actions. This is set before `_build`, which a subclass may replace."""
        self.numbering = ActionNumbers(self.action_space)
        if self.numbering.table is not None:
            arguments = {**arguments, "action_space": spaces.Discrete(self.numbering.count)}
            self.register_buffer("combinations", torch.as_tensor(self.numbering.table), persistent=False)
        self._net_args = arguments

    def make_q_net(self) -> QNetwork:
        """A new Q network with this policy's head, and with its frozen prior network if the head has one."""

        def make(**changes: Any) -> QNetwork:
            return QNetwork(**self._update_features_extractor(self.net_args), head={**self.head, **changes})

        network = make()
        if Head(**self.head).prior_network_scale > 0:
            network.prior = make().requires_grad_(False)
        return network.to(self.device)

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> Tensor:
        numbers = super()._predict(obs, deterministic)
        return numbers + self.numbering.start if self.numbering.table is None else self.combinations[numbers]

    def _flat(self, observation: Any) -> Any:
        """The observation as SB3 takes it: with flat codes, and without the text that training left out."""
        if isinstance(observation, dict) and isinstance(space := self.observation_space, spaces.Dict):
            observation = {
                k: part
                for k, part in observation.items()
                if k in space.spaces or np.asarray(part).dtype.kind not in "UO"
            }
        return (
            observation if self.given_space is self.observation_space else _flatten_codes(observation, self.given_space)
        )

    def obs_to_tensor(self, observation: Any) -> tuple[PyTorchObs, bool]:
        """The observation as a batch on the policy's device, and whether it was a batch already.

        :param observation: One observation as the env gives it, or a batch.
        """
        return super().obs_to_tensor(self._flat(observation))

    def is_vectorized_observation(self, observation: Any) -> bool:
        """Whether the observation is a batch.

        :param observation: One observation as the env gives it, or a batch.
        """
        return super().is_vectorized_observation(self._flat(observation))

    def set_training_mode(self, mode: bool) -> None:
        """Put the online network into training mode or out of it.

        :param mode: True for training, which layers such as dropout notice.
        """
        # SB3 calls this for every rollout, and setting each module's flag costs more than a compiled step.
        modules: list[Any] = [self._modules["q_net"]]
        for module in modules:
            if module is not None:
                if module.training != mode or self.training != mode:
                    return super().set_training_mode(mode)
                modules += module._modules.values()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "observation_space": self.given_space, "head": self.head}


class CnnPolicy(MlpPolicy, sb3.CnnPolicy):
    """SB3's policy of this name, with `head`."""


class MultiInputPolicy(MlpPolicy, sb3.MultiInputPolicy):
    """SB3's policy of this name, with `head`."""


POLICIES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
}
OUR_VERSION_OF = {sb3.MlpPolicy: MlpPolicy, sb3.CnnPolicy: CnnPolicy, sb3.MultiInputPolicy: MultiInputPolicy}
