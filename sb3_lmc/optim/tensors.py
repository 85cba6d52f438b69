"""The update rules on tensors: in plain torch for any device and dtype, and handed to the kernels where they apply.

Nothing here reads a value back from an accelerator.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sb3_lmc.common.checks import number
from sb3_lmc.jit.kernels import JIT_IS_OFF
from sb3_lmc.optim.kernels import prior_update, sampler_step
from sb3_lmc.optim.noise import fill_normal
from sb3_lmc.optim.rule import EULER, NOISE_ON_WEIGHTS, OVERDAMPED, Rule

STATE_NAMES = ("exp_avg", "exp_avg_sq", "momentum")
_UNUSED = np.empty(0, np.float32)


def derive_key(*words: int) -> int:
    """A non-negative int64 that depends on every bit of `words`."""
    return int(np.random.SeedSequence([word % 2**64 for word in words]).generate_state(1, np.uint64)[0]) >> 1


def working_dtype(tensor: torch.Tensor) -> torch.dtype:
    """At least float32: half precision can hold neither a squared gradient nor a decay of 0.999."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def flat_memory(tensor: torch.Tensor) -> np.ndarray | None:
    """A tensor's memory as a 1-D array, in memory order. None unless kernels can use it: float32, CPU, no gaps."""
    if JIT_IS_OFF or tensor.dtype != torch.float32 or not tensor.is_cpu:
        return None
    array = tensor.detach().numpy()
    if not array.flags.c_contiguous:
        array = array.transpose(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
    return array.reshape(-1) if array.flags.c_contiguous else None


def normals_like(tensors: list[torch.Tensor], key: int, counters: list[int]) -> list[torch.Tensor]:
    """Normals for tensors of one device and dtype, which depend only on the arguments and the tensors' layouts.

    On the CPU they are the kernels'. Elsewhere one draw serves them all.

    :param key: Names the stream of noise.
    :param counters: Each tensor's position in that stream.
    """
    device, dtype = tensors[0].device, working_dtype(tensors[0])
    if device.type == "cpu":
        normals = [torch.empty_like(tensor, dtype=torch.float32) for tensor in tensors]
        for part, counter in zip(normals, counters, strict=True):
            if (memory := flat_memory(part)) is None:
                part.normal_(generator=torch.Generator().manual_seed(derive_key(key, counter)))
            else:
                fill_normal(memory, key, counter)
        return [part.to(dtype) for part in normals]
    sizes = [tensor.numel() for tensor in tensors]
    generator = torch.Generator(device).manual_seed(derive_key(key, counters[0]))
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).normal_(generator=generator).split(sizes)
    return list(map(_viewed_like, tensors, parts))


def _viewed_like(tensor: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    """A multi-tensor operator takes one launch only if its lists agree in their strides."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return flat.as_strided(tensor.shape, tensor.stride())
    return flat.view(tensor.shape)


def torch_step(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    states: list[dict[str, torch.Tensor]],
    rule: Rule,
    key: int,
    counters: list[int],
) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """The reference for `kernels.sampler_step`, on tensors of one device and dtype, with one operator for them all.

    Returns the drift and the noise that it applied. Without noise, that list is empty.
    """
    mean, square, momentum = ([state[name] for state in states if name in state] for name in STATE_NAMES)
    force: Any = [gradient.to(working_dtype(weights[0])) for gradient in gradients]
    if rule.weight_decay:
        force = torch._foreach_add(force, weights, alpha=rule.weight_decay)
    if rule.preconditioned:
        torch._foreach_lerp_(mean, force, 1 - rule.beta1)
        torch._foreach_mul_(square, rule.beta2)
        torch._foreach_addcmul_(square, force, force, 1 - rule.beta2)
        roots = torch._foreach_sqrt(square)
        torch._foreach_add_(roots, rule.eps)
        force = torch._foreach_addcdiv(force, mean, roots, rule.bias_factor)
    drift, noise = torch._foreach_mul(force, rule.lr), []
    if rule.noise_size:
        noise = normals_like(weights, key, counters)
        torch._foreach_mul_(noise, rule.noise_size)
        if rule.preconditions_noise:
            gains = torch._foreach_add(torch._foreach_mul(torch._foreach_reciprocal(roots), rule.bias_factor), 1)
            torch._foreach_mul_(noise, torch._foreach_sqrt(gains))

    def push(sign: int) -> Any:
        """The drift, with the noise times `sign`."""
        return torch._foreach_add(drift, noise, alpha=sign) if noise else drift

    if rule.dynamics == OVERDAMPED:
        torch._foreach_sub_(weights, push(-1))
    elif rule.dynamics == EULER:
        torch._foreach_add_(weights, torch._foreach_mul(momentum, rule.lr))
        torch._foreach_mul_(momentum, rule.keep)
        torch._foreach_sub_(momentum, push(-1))
    elif rule.dynamics == NOISE_ON_WEIGHTS:
        torch._foreach_mul_(momentum, rule.keep)
        torch._foreach_add_(momentum, drift)
        drift = torch._foreach_mul(momentum, rule.lr)
        torch._foreach_sub_(weights, push(-1))
    else:
        torch._foreach_mul_(momentum, rule.keep)
        torch._foreach_add_(momentum, push(1))
        torch._foreach_sub_(weights, torch._foreach_mul(momentum, rule.lr))
    return drift, noise


def fused_step(
    weights: torch.Tensor,
    gradient: torch.Tensor,
    state: dict[str, torch.Tensor],
    settings: np.ndarray,
    key: int,
    counter: int,
    sums: np.ndarray,
) -> bool:
    """Run `kernels.sampler_step` on the tensors' own memory. Returns False, having done nothing, if it can't."""
    memory = flat_memory(weights)
    if memory is None:
        return False
    # State is laid out otherwise after loading it into, or converting, a channels-last network.
    for name in STATE_NAMES:
        if name in state:
            state[name] = _laid_out_like(weights, state[name])
    mean, square, momentum = (flat_memory(state[name]) if name in state else _UNUSED for name in STATE_NAMES)
    slope = flat_memory(_laid_out_like(weights, gradient))
    assert slope is not None and mean is not None and square is not None and momentum is not None
    sampler_step(memory, slope, mean, square, momentum, settings, key, counter, sums)
    # Autograd must still notice when a graph is used after its weights have changed.
    torch.autograd.graph.increment_version(weights)
    return True


def _laid_out_like(weights: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if other.stride() == weights.stride() and other.shape == weights.shape and other.dtype == weights.dtype:
        return other
    return torch.empty_like(weights).copy_(other)


@torch.no_grad()
def prior_step(tensor: torch.Tensor, rate: float, scale: float, key: int, counter: int) -> None:
    """One Langevin step on the prior N(0, scale²), in place:  w ← w - rate w + sqrt(2 rate) scale z.

    Repeated alone, it leaves w with variance scale² / (1 - rate/2).

    :param tensor: The weights w.
    :param rate: The share of w that the step forgets, from 0 to 1.
    :param scale: The prior's standard deviation.
    :param key: Names the stream of noise; an int64.
    :param counter: The position in that stream. Advance it by `tensor.numel()` after each call.
    """
    rate, scale = number("rate", rate, at_least=0, at_most=1), number("scale", scale, at_least=0)
    memory = flat_memory(tensor)
    if memory is None:
        (normals,) = normals_like([tensor], key, [counter])
        tensor.add_(normals.mul_(math.sqrt(2 * rate) * scale).sub_(tensor, alpha=rate))
    else:
        prior_update(memory, rate, scale, key, counter)
        torch.autograd.graph.increment_version(tensor)
