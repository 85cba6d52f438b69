"""The torch learner: any policy, optimizer and device."""

import functools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

from sb3_lmc.buffers.batches import CURRENT, FIRST, NEXT, Batches
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.dqn.learners.torch.losses import Minibatch, note_errors, td_loss
from sb3_lmc.dqn.learners.torch.passes import extracting_with, is_plain_cnn
from sb3_lmc.networks.action_head import best_values, taken_values
from sb3_lmc.networks.any_network import as_learned, as_tensors, head_of, member_values, scale_of, trainable
from sb3_lmc.networks.ensemble import EnsembleMLP

Loss = Callable[[Minibatch, UpdateRule], tuple[Tensor, Tensor]]


def running_statistics(network: nn.Module) -> list[Tensor]:
    """Those of its batch norms."""
    return [buffer for name, buffer in network.named_buffers() if "running_" in name]


def move_target(network: nn.Module, target: nn.Module, tau: float) -> None:
    """Move the target's weights by `tau` towards the network's, and copy its running statistics, as SB3 does."""
    pairs = [(ours.data, theirs.data) for ours, theirs in zip(network.parameters(), target.parameters(), strict=True)]
    if pairs:
        weights, moved = map(list, zip(*pairs, strict=True))
        torch._foreach_mul_(moved, 1 - tau)
        torch._foreach_add_(moved, weights, alpha=tau)
    polyak_update(running_statistics(network), running_statistics(target), 1.0)


def clip_gradients(network: nn.Module, limit: float) -> None:
    """Clip each member's gradient by its own norm. The weights that members share are clipped as one more."""
    head, mlps, shared = head_of(network), getattr(network, "q_net", None), list(network.parameters())
    if head.members > 1 and not head.shared_torso and isinstance(mlps, EnsembleMLP):
        parts = [p.grad.view(runs, head.members, -1) for p, runs in mlps.by_mlp() if p.grad is not None]
        if parts:
            norms = torch.stack([part.square().sum((0, 2)) for part in parts]).sum(0).sqrt()
            for part in parts:
                part *= (limit / (norms + 1e-6)).clamp(max=1)[:, None]
        shared = list(network.features_extractor.parameters())  # type: ignore[union-attr]
    nn.utils.clip_grad_norm_(shared, limit)


class TorchLearner:
    """Acts and trains through the policy's own modules.

    :param policy: Has `q_net`, `q_net_target` and `optimizer`, and may have a `precision` for the updates.
    :param compute_loss: Replaces `losses.td_loss`.
    """

    def __init__(self, policy: Any, compute_loss: Loss | None = None) -> None:
        self.policy, self.network, self.target = policy, policy.q_net, policy.q_net_target
        self.compute_loss = compute_loss or functools.partial(td_loss, self.network)
        self.device, self.groups = policy.device, head_of(self.network).groups
        self._uploaded: dict[int, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"policy": self.policy.state_dict(), "policy.optimizer": self.policy.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self.policy.optimizer.load_state_dict(state["policy.optimizer"])

    def _tensor(self, array: np.ndarray | None) -> Any:
        return None if array is None else torch.as_tensor(array, device=self.device)

    def _on_device(self, held: np.ndarray) -> Tensor:
        """A snapshot is uploaded once, and its copy lasts as long as it does. The CPU needs no copy."""
        if self.device.type == "cpu":
            return self._tensor(held)
        if id(held) not in self._uploaded:
            self._uploaded[id(held)] = self._tensor(held)
            weakref.finalize(held, self._uploaded.pop, id(held))
        return self._uploaded[id(held)]

    @torch.no_grad()
    def codes(self, observations: Any) -> tuple[np.ndarray, np.ndarray]:
        features = self.network.features(as_tensors(observations, self.network, self.device))
        return self.network.code.encode(features.float().contiguous().cpu().numpy())

    def snapshot(self) -> np.ndarray:
        weights = [weight.detach().flatten() for weight in trainable(self.network).values()]
        return torch.cat(weights).cpu().numpy() if weights else np.zeros(0, np.float32)

    @torch.no_grad()
    def values(self, observations: Any, held: np.ndarray | None = None, noise: np.ndarray | None = None) -> np.ndarray:
        tensors, factors = as_tensors(observations, self.network, self.device), self._tensor(noise)
        network = self.network
        if held is not None:
            weights = trainable(self.network)
            parts = self._on_device(held).split([weight.numel() for weight in weights.values()])
            replaced = {name: part.view(weights[name].shape) for name, part in zip(weights, parts, strict=False)}

            def network(*args: Any, **kwargs: Any) -> Tensor:
                return torch.func.functional_call(self.network, replaced, args, kwargs)

            network.head = head_of(self.network)  # type: ignore[attr-defined]
        with as_learned(self.network):
            return member_values(network, tensors, factors).transpose(0, 1).cpu().numpy()

    def _futures(
        self, following: Any, masks: Tensor | None, noise: Tensor | None, target_noise: Tensor | None, rule: UpdateRule
    ) -> Tensor:
        """Each member's value of the observations that the targets bootstrap from."""
        target = self.network if rule.own_targets else self.target
        values = member_values(target, following, target_noise)
        if not rule.double_q or (rule.own_targets and noise is None and is_plain_cnn(target)):
            return best_values(values, masks, None, self.groups)  # A second pass would give the same values.
        return best_values(values, masks, member_values(self.network, following, noise), self.groups)

    def _minibatch(self, batches: Batches, g: int, rule: UpdateRule) -> Minibatch:
        def read(which: int) -> PyTorchObs:
            return as_tensors(batches.read(batches.rows[batches.observations[which, g]]), self.network, self.device)

        def part(array: np.ndarray | None) -> Any:
            return None if array is None else self._tensor(array[g])

        next_masks, first_masks = (None, None) if batches.masks is None else self._tensor(batches.masks[:, g])
        noise, target_noise = (None, None) if batches.noise is None else part(batches.noise)
        with torch.no_grad():
            futures = self._futures(read(NEXT), next_masks, noise, target_noise, rule)
            targets = part(batches.returns) + part(batches.discounts) * futures
            if batches.futures is not None:
                batches.futures[g] = futures.mean(0).cpu().numpy()
            if rule.advantage:
                values = member_values(self.network if rule.own_targets else self.target, read(CURRENT), target_noise)
                best = best_values(values, part(batches.current_masks), None, self.groups)
                targets = targets - rule.advantage * (best - taken_values(values, part(batches.actions), self.groups))
        return Minibatch(
            observations=read(CURRENT),
            actions=part(batches.actions),
            targets=targets if batches.target_offsets is None else targets + part(batches.target_offsets).T,
            first_observations=read(FIRST) if rule.feel_good else None,
            first_masks=first_masks,
            member_weights=None if batches.member_weights is None else part(batches.member_weights).T,
            noise=noise,
            weights=part(batches.weights),
            errors=None if batches.errors is None else torch.full_like(targets[0], -1),
            margins=part(batches.margins),
            masks=part(batches.current_masks),
        )

    def _step(self, batch: Minibatch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
        loss, first_value = self.compute_loss(batch, rule)
        if batch.errors is not None and batch.errors[0] < 0:  # a user's loss has not filled them in
            warnings.warn(
                "Your `compute_loss` doesn't call ours, so make sure that it weights each term by "
                "`batch.member_weights`. Otherwise it drops the importance weights of prioritized replay.",
                stacklevel=1,
            )
            with torch.no_grad():
                values = member_values(self.network, batch.observations, batch.noise)
                note_errors(batch, taken_values(values, batch.actions, self.groups))
        self.policy.optimizer.zero_grad()
        if math.isfinite(rule.max_grad_norm):  # A weight that the optimizer lacks would pile up its gradient.
            self.network.zero_grad()
        # Members are summed, so that each chain follows the loss that it would follow alone.
        # The gradient is that of the same loss on the network's outputs, which the value scale keeps of order 1.
        (len(batch.targets) / scale_of(self.network).unit ** 2 * (loss - rule.feel_good * first_value)).backward()
        if math.isfinite(rule.max_grad_norm):
            clip_gradients(self.network, rule.max_grad_norm)
        self.policy.optimizer.step()
        return loss, first_value

    def update(self, batches: Batches, rule: UpdateRule) -> tuple[float, float]:
        head = head_of(self.network)
        noise_size = self.network.q_net.noise_size if head.sigma is not None else 0
        batches.conform(head.members, None, noise_size, len(self.groups))
        self.policy.set_training_mode(True)
        count, totals, pair = len(batches.actions), torch.zeros(2, device=self.device), (self.network, self.target)
        precision = getattr(self.policy, "precision", "float32")
        for g in range(count):
            if hasattr(self.policy.optimizer, "track"):
                self.policy.optimizer.track = g == count - 1
            with extracting_with(precision, rule.random_shift, *pair), as_learned(*pair):
                batch = self._minibatch(batches, g, rule)
                totals += torch.stack(self._step(batch, rule)).detach()
            if batches.errors is not None and batch.errors is not None:
                batches.errors[g] = batch.errors.cpu().numpy()
            if rule.sync_period and (rule.updates_done + g + 1) % rule.sync_period == 0:
                move_target(self.network, self.target, rule.tau)
        self.policy.set_training_mode(False)
        loss, first_value = (totals / count).tolist()
        return loss, first_value
