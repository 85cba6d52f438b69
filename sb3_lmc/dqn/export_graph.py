"""The deployed policy as one torch module, from the env's observations to the env's actions."""

import copy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.dqn.export_memory import LoopBreaker
from sb3_lmc.dqn.masks import joint_masks
from sb3_lmc.networks.action_head import best_legal, env_actions


def moments_of(statistics: VecNormalize | None) -> dict[Any, Any]:
    """The running mean and variance of each part of an observation that is normalised."""
    if statistics is None:
        return {}
    return dict(statistics.obs_rms) if isinstance(statistics.obs_rms, dict) else {None: statistics.obs_rms}


class Preprocess(nn.Module):
    """Normalises and transposes one part of the env's observation, as the env's wrappers do in training.

    :param shape: The part's shape, as the network takes it.
    :param channels_last: Whether it is an image that the env gives with its channels last.
    :param statistics: The `VecNormalize`, if there is one.
    :param name: The part's key, or None.
    :ivar given_shape: The part's shape, as the env gives it.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: tuple[int, ...], channels_last: bool, statistics: VecNormalize | None, name: Any) -> None:
        super().__init__()
        self.given_shape, self.channels_last = (*shape[1:], shape[0]) if channels_last else shape, channels_last
        self.clip: float | None = None
        if statistics is not None and (moments := moments_of(statistics).get(name)) is not None:
            self.clip = float(statistics.clip_obs)
            self.register_buffer("mean", torch.tensor(moments.mean, dtype=torch.float64))
            self.register_buffer("deviation", torch.tensor(np.sqrt(moments.var + statistics.epsilon)).double())

    def forward(self, part: Tensor) -> Tensor:
        part = part.expand(-1, *self.given_shape)  # TorchScript checks no shapes, and would read any layout.
        if self.clip is not None:
            part = ((part.double() - self.mean) / self.deviation).clamp(-self.clip, self.clip).float()
        return part.permute(0, 3, 1, 2) if self.channels_last else part


class DeployedPolicy(nn.Module):
    """Takes observations, then masks if it is `masked`, then the memory if it has a loop breaker.

    It gives the actions and, with a loop breaker, the next memory. It holds a copy of the Q network, on the CPU.

    :param parts: Each part's preprocessing, by its Dict key. An observation that is not a dict has the key None.
    """

    def __init__(
        self,
        q_net: nn.Module,
        parts: dict[Any, Preprocess],
        numbering: ActionNumbers,
        masked: bool,
        loop_breaker: LoopBreaker | None,
    ) -> None:
        super().__init__()
        self.q_net = copy.deepcopy(q_net._modules.get("_orig_mod") or q_net).cpu()
        for weight in self.q_net.parameters():  # The compiled learner's weights are views of one larger array.
            weight.data, weight.grad = weight.data.clone(memory_format=torch.contiguous_format), None
        self.names, self.parts = list(parts), nn.ModuleList(parts.values())
        self.numbering, self.masked, self.loop_breaker = numbering, masked, loop_breaker
        self.eval().requires_grad_(False)

    def observed(self, observation: Any) -> Any:
        """The env's observations as the agent sees them."""
        if self.names == [None]:
            return self.parts[0](observation)
        return {name: part(observation[name]) for name, part in zip(self.names, self.parts, strict=True)}

    def forward(self, observation: Any, first: Any = None, second: Any = None) -> Any:
        seen = self.observed(observation)
        values, masks = self.q_net(seen), joint_masks(first, self.numbering) if self.masked else None
        if self.loop_breaker is None:
            return env_actions(best_legal(values, masks, self.numbering.groups), self.numbering)
        numbers, memory = self.loop_breaker(seen, values, masks, second if self.masked else first)
        return env_actions(numbers, self.numbering), memory
