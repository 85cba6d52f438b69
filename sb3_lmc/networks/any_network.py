"""Reads and calls any Q network: ours, SB3's or a user's own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_lmc.networks.encoder import Encoder
from sb3_lmc.networks.q_network import Head, QNetwork
from sb3_lmc.networks.value_scale import ValueScale

_PLAIN = Head()


@contextlib.contextmanager
def as_learned(*networks: Any) -> Iterator[None]:
    """Meanwhile these networks give what they have learned, with advantage learning's gaps as wide as they are."""
    widened = {network: network.advantage for network in networks if getattr(network, "advantage", 0)}
    for network in widened:
        network.advantage = 0.0
    try:
        yield
    finally:
        for network, advantage in widened.items():
            network.advantage = advantage


def our_q_networks(*networks: nn.Module) -> list[QNetwork]:
    """Our Q networks among these and inside them, such as a prior network or what `torch.compile` has wrapped."""
    return [module for network in networks for module in network.modules() if isinstance(module, QNetwork)]


def head_of(network: Any) -> Head:
    """Our network's head, also through a wrapper such as `torch.compile`'s. Any other network has SB3's."""
    head = getattr(network, "head", None)
    return head if isinstance(head, Head) else _PLAIN


def scale_of(network: Any) -> ValueScale:
    """Our network's value scale. Any other network's outputs are its values."""
    scale = getattr(network, "scale", None)
    return scale if isinstance(scale, ValueScale) else ValueScale()


def as_tensors(observations: Any, network: Any, device: torch.device) -> Any:
    """A batch on the device. A float64 part stays on the CPU if the network's encoder will cast it: MPS has none."""
    if isinstance(observations, dict):
        return {key: as_tensors(part, network, device) for key, part in observations.items()}
    stays = observations.dtype == np.float64 and isinstance(getattr(network, "encoder", None), Encoder)
    return torch.as_tensor(observations, device=None if stays else device)


def as_arrays(tensors: Any) -> Any:
    """A batch of observations back in NumPy."""
    return (
        {key: as_arrays(part) for key, part in tensors.items()} if isinstance(tensors, dict) else tensors.cpu().numpy()
    )


def member_values(network: Any, obs: PyTorchObs, noise: Tensor | None = None) -> Tensor:
    """(members, batch, actions). One member is called for as in SB3, so that hooks and overrides see SB3's shapes."""
    options = {} if noise is None else {"noise": noise}
    return network(obs, **options)[None] if head_of(network).members == 1 else network(obs, members=True, **options)


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def noise_size(network: nn.Module) -> int:
    """How many factors the network's noisy layers take, or 0 if it has none."""
    return getattr(getattr(network, "q_net", None), "noise_size", 0)
