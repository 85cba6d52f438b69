"""SB3's three DQN policies, on our Q network."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as sb3
from torch import Tensor

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.masks import checked_masks, joint_masks
from sb3_lmc.networks.action_head import best_legal, env_actions
from sb3_lmc.networks.any_network import as_tensors
from sb3_lmc.networks.edits import overridden
from sb3_lmc.networks.q_network import Head, QNetwork
from sb3_lmc.networks.stored_weights import current_head, current_weights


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
    :param use_action_masks: Whether a call without masks is refused. The agents fill that in.
    :param has_memory: Whether the agent has `memory=True`. This module can't hold that memory, and refuses calls.
    :param kwargs: SB3's further arguments, by name.
    :ivar precision: The agent's setting of this name, which the torch learner reads here.
    """

    precision = "float32"
    use_action_masks = has_memory = False

    def __init__(
        self,
        observation_space: spaces.Space,
        *args: Any,
        head: dict[str, Any] | None = None,
        use_action_masks: bool = False,
        has_memory: bool = False,
        **kwargs: Any,
    ) -> None:
        self.use_action_masks, self.has_memory = use_action_masks, has_memory
        self.head, self.given_space = current_head(head or {}, with_flat_codes(observation_space)), observation_space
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
        head = Head(**self.head)
        self.numbering = ActionNumbers(self.action_space, head.levels, "factored" if head.factored else "joint")
        if not isinstance(self.action_space, spaces.Discrete):
            arguments = {**arguments, "action_space": spaces.Discrete(self.numbering.count)}
        self._net_args = arguments

    def make_q_net(self) -> QNetwork:
        """A new Q network with this policy's head, and with its frozen prior network if the head has one."""

        def make(**changes: Any) -> QNetwork:
            return QNetwork(**self._update_features_extractor(self.net_args), head={**self.head, **changes})

        network = make()
        if Head(**self.head).prior_network_scale > 0:
            network.prior = make().requires_grad_(False)
        return network.to(self.device)

    def _check_call(self, has_masks: bool) -> None:
        """Refuse a call that would choose other actions than the agent does, for lack of its memory or its masks."""
        if self.has_memory:
            raise InputError(
                "This model has `memory=True`, and `model.policy` holds no memory. Use `model.predict` or "
                "`model.export`, or load the model with `memory=False`."
            )
        if self.use_action_masks and not has_masks:
            raise InputError(
                "This policy was trained with action masks, and would play illegal actions without them. Call or "
                "export it with `(observations, masks)`, give `action_masks=` to `predict`, or use `model.export`."
            )

    def forward(
        self, obs: PyTorchObs, deterministic: bool | Tensor = True, action_masks: Tensor | None = None
    ) -> Tensor:
        """The env's actions for a batch.

        :param obs: As `obs_to_tensor` gives them.
        :param deterministic: As in SB3. A tensor here is taken as the masks, since exporters pass inputs by position.
        :param action_masks: The legal actions, with a row for each observation.
        """
        if isinstance(deterministic, Tensor) and deterministic.ndim:
            return self.forward(obs, action_masks=deterministic)
        self._check_call(action_masks is not None)
        if action_masks is None:
            return self._predict(obs, deterministic)  # type: ignore[arg-type]
        if method := self._own_choice():
            raise InputError(f"The policy's own `{method}` chooses the actions, and it can't be given the masks.")
        masks = joint_masks(action_masks, self.numbering)
        return env_actions(best_legal(self.q_net(obs), masks, self.numbering.groups), self.numbering)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, where a DQN policy is always greedy.

        :param observation: One observation, or a batch.
        :param state: It is returned unchanged.
        :param episode_start: It is not used.
        :param deterministic: It is passed to `_predict`.
        :param action_masks: The legal actions. A policy that was trained with masks needs them.
        """
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        tensors, is_batch = self.obs_to_tensor(observation)
        rows = len(next(iter(tensors.values())) if isinstance(tensors, dict) else tensors)
        masks = torch.as_tensor(checked_masks(action_masks, rows, self.numbering), device=self.device)
        with torch.no_grad():
            actions = self(tensors, action_masks=masks).cpu().numpy()
        return actions if is_batch else actions.squeeze(0), state

    def _own_choice(self) -> str | None:
        return overridden(self, "predict", "_predict") or overridden(self.q_net, "_predict")

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> Tensor:
        # The agent calls a user's own choice without masks, and checks its answer against them.
        if (self.use_action_masks or self.has_memory) and not self._own_choice():
            self._check_call(has_masks=False)
        return env_actions(super()._predict(obs, deterministic), self.numbering)

    def _flat(self, observation: Any) -> Any:
        """The observation as SB3 takes it: each `MultiDiscrete` flattened, and without the text that training omits."""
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
        observation = self._flat(observation)
        named = observation if isinstance(observation, dict) else {None: observation}
        if self.device.type == "cpu" or not any(np.asarray(part).dtype == np.float64 for part in named.values()):
            return super().obs_to_tensor(observation)
        on_cpu: Any = SimpleNamespace(observation_space=self.observation_space, device="cpu")
        tensors, is_batch = BasePolicy.obs_to_tensor(on_cpu, observation)
        arrays = {key: part.numpy() for key, part in tensors.items()} if isinstance(tensors, dict) else tensors.numpy()
        return as_tensors(arrays, self.q_net, self.device), is_batch

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """As in torch. It takes the weights that earlier releases saved too."""
        return super().load_state_dict(current_weights(state_dict, self.observation_space, gamma=0.99), *args, **kwargs)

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
        needs = {name: True for name in ("use_action_masks", "has_memory") if getattr(self, name)}
        own = {"observation_space": self.given_space, "head": self.head}
        return super()._get_constructor_parameters() | own | needs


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
