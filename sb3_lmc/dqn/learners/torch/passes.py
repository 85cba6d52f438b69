"""What makes a convolutional network's passes cheaper: fewer of them, fewer rows in them, and a lower precision."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_lmc.networks.any_network import our_q_networks
from sb3_lmc.networks.augmentation import RandomShifts
from sb3_lmc.networks.cnn import MeanImages
from sb3_lmc.networks.edits import first_edit
from sb3_lmc.networks.ensemble import EnsembleMLP
from sb3_lmc.networks.q_network import QNetwork

_ROW_WISE = {QNetwork, EnsembleMLP, NatureCNN, CombinedExtractor, nn.Conv2d, nn.Linear, nn.Flatten, nn.ReLU, nn.Tanh}
_ROW_WISE |= {MeanImages, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList}


def is_plain_cnn(network: nn.Module) -> bool:
    """Whether a network has SB3's CNN, and its passes may be joined or left out with nobody the wiser.

    Dropout, batch statistics, a hook or a user's layer would each notice.
    """
    modules = list(network.modules())
    kinds = set(map(type, modules))
    return NatureCNN in kinds and kinds <= _ROW_WISE and not first_edit(modules)


def joined(first: Any, second: Any) -> PyTorchObs:
    """Two batches of observations as one."""
    if isinstance(first, dict):
        return {key: torch.cat([part, second[key]]) for key, part in first.items()}
    return torch.cat([first, second])


def distinct_rows(observations: Any) -> tuple[PyTorchObs, Tensor | None]:
    """A batch without its repeats, and the index that brings them back.

    Off the CPU the batch stays as it is, with no index, since comparing its rows would wait for the device.
    """
    parts = list(observations.values()) if isinstance(observations, dict) else [observations]
    if not all(part.is_cpu and not part.requires_grad and part.dtype != torch.bfloat16 for part in parts):
        return observations, None
    found: dict[tuple[bytes, ...], int] = {}
    rows = zip(*(part.numpy() for part in parts), strict=True)
    firsts = [found.setdefault(tuple(entries.tobytes() for entries in row), i) for i, row in enumerate(rows)]
    kept, places = torch.tensor(firsts).unique(return_inverse=True)
    if isinstance(observations, dict):
        return {key: part.index_select(0, kept) for key, part in observations.items()}, places
    return observations.index_select(0, kept), places


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 numbers itself. True where torch can't tell."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return True
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)()


@contextlib.contextmanager
def extracting_with(precision: str, random_shift: int, *networks: nn.Module) -> Iterator[None]:
    """Have the features extractors of these Q networks compute in "float32" or "bfloat16", on shifted images."""
    shifts = RandomShifts(random_shift) if random_shift else None
    ours = [] if precision == "float32" and shifts is None else our_q_networks(*networks)
    try:
        for network in ours:
            network.in_bfloat16, network.shifts = precision == "bfloat16", shifts
        yield
    finally:
        for network in ours:
            network.in_bfloat16, network.shifts = False, None
