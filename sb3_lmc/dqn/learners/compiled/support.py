"""Decides whether the compiled learner supports a model. Anything that it can't do, or would ignore, goes to torch."""

import itertools
from typing import Any

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_lmc.jit.kernels import JIT_IS_OFF
from sb3_lmc.networks.edits import first_edit, overridden
from sb3_lmc.networks.encoder import DenseEncoder, SparseEncoder
from sb3_lmc.networks.ensemble import EnsembleMLP
from sb3_lmc.networks.q_network import QNetwork, only_flattens
from sb3_lmc.networks.tiles import TileCode
from sb3_lmc.optim import LMC, ULMC, AdamLMC, AdamULMC

# Past this many multiply-adds in one forward pass, torch's overhead is a small part of an update and its threads win.
WIDE = 30_000_000
_KNOWN = {QNetwork, EnsembleMLP, TileCode, FlattenExtractor, CombinedExtractor, nn.Flatten, nn.Linear, nn.ReLU, nn.Tanh}
_KNOWN |= {nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, DenseEncoder, SparseEncoder}


def obstacle(policy: Any, batch_size: int | None) -> str | None:
    """Why the compiled learner can't train this policy or, given a `batch_size`, would be slower. None if it does."""
    if JIT_IS_OFF:
        return "NUMBA_DISABLE_JIT is set"
    network, optimizer = policy.q_net, policy.optimizer
    if reason := _network_obstacle(network) or _network_obstacle(policy.q_net_target):
        return reason
    shapes = [[p.shape for p in one.parameters()] for one in (network, policy.q_net_target)]
    parameters = list(network.q_net.parameters())
    if shapes[0] != shapes[1] or vars(network)["activation_fn"] is not vars(policy.q_net_target)["activation_fn"]:
        return "the target network differs from the online one"
    if len(list(policy.parameters())) < 2 * len(shapes[0]):
        return "some weights are shared"
    if name := overridden(policy, "set_training_mode"):
        return f"the policy overrides `{name}`"
    if reason := first_edit([*parameters, optimizer]):
        return reason
    if not _is_supported(optimizer, parameters):
        return f"the optimizer, {type(optimizer).__name__}, is not the agent's own"
    # A dense first layer may turn out to get one-hot inputs, so only the later ones count.
    if batch_size is not None and batch_size * sum(p.numel() for p in parameters[1:]) > WIDE:
        return "the layers are wide enough for torch to be faster"
    return None


def _network_obstacle(network: Any) -> str | None:
    if type(network) is not QNetwork:
        return "the policy builds a Q network of its own"
    if not only_flattens(network.features_extractor):
        return f"the features extractor, {type(network.features_extractor).__name__}, does more than flatten"
    if network.net_arch and network.activation_fn not in (nn.ReLU, nn.Tanh):
        return "the activation is neither ReLU nor tanh"
    modules = list(network.modules())
    if not set(map(type, modules)) <= _KNOWN or not has_its_layers(network):
        return "the network's layers were replaced"
    if reason := first_edit(modules):
        return reason
    for weight in network.parameters():
        if not (weight.is_cpu and weight.dtype == torch.float32):
            return f"the weights are {weight.dtype} on {weight.device}, not float32 on the CPU"
    return None if network.prior is None else _network_obstacle(network.prior)


def has_its_layers(network: QNetwork) -> bool:
    """Whether the layers are of the kinds and shapes that the kernels assume, which check no index."""
    layers: Any = network.q_net
    outputs = network.head.members * (int(network.action_space.n) + network.head.dueling)
    inputs = network.n_inputs
    found = [tuple(parameter.shape) for parameter in layers.parameters()]
    if isinstance(layers, EnsembleMLP):
        count, sizes = layers.count, layers.sizes
        expected = [(sizes[0], count * sizes[1]), *((count, b, a) for a, b in itertools.pairwise(sizes[1:]))]
        expected += [(count * units,) for units in sizes[1:]]
        fits = (sizes[0], count * sizes[-1]) == (inputs, outputs) and found == expected * (1 + (layers.noise_size > 0))
        return fits and [type(one) for one in layers.activations] == [network.activation_fn] * (len(sizes) - 2)
    kinds = [type(layer) for layer in layers] if type(layers) is nn.Sequential else []
    if (
        kinds != [nn.Linear, network.activation_fn] * (len(kinds) // 2) + [nn.Linear]
        or network.code is not None
        or network.head.codes
    ):
        return False
    sizes = [inputs, *(len(layer.weight) for layer in layers[:-1:2]), outputs]
    return found == [shape for a, b in itertools.pairwise(sizes) for shape in ((b, a), (b,))]


def _is_supported(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> bool:
    group = optimizer.param_groups[0]
    if len(optimizer.param_groups) > 1 or list(map(id, group["params"])) != list(map(id, parameters)):
        return False
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        if any(
            getattr(part, "shape", None) != (() if name == "step" else parameter.shape) for name, part in state.items()
        ):
            return False
    if type(optimizer) is torch.optim.Adam:
        steps = {float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}
        return len(steps) == 1 and not (group["amsgrad"] or group["weight_decay"] or group["maximize"])
    is_plain = type(optimizer) in (LMC, ULMC, AdamLMC, AdamULMC) and optimizer.fused  # type: ignore[attr-defined]
    return is_plain and not (group["prior_rate"] or group.get("precondition_noise"))
