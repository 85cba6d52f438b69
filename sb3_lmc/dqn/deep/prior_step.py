"""Keeps the weights that no transition has touched as random as their prior."""

from typing import Any

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import Batches
from sb3_lmc.dqn.parts import Context, Part, UpdateHook
from sb3_lmc.optim import prior_step
from sb3_lmc.optim.tensors import derive_key

# The prior step touches every weight, so it waits for this many updates, or until its rates add up to this much.
_PRIOR_PERIOD, _PRIOR_RATE_LIMIT = 256, 0.01


class PriorStep(UpdateHook):
    """A Langevin step on the prior alone. It slows as pairs outnumber the batch, so that replay can keep up with it.

    :param rate: For each update, while the batch covers all pairs.
    :param batch_size: The transitions in a batch.
    :param seed: Fixes the noise.
    :param pairs: Once this part `solves` the problem, no weight is left to the prior, and the step stops.
    """

    def __init__(self, rate: float, batch_size: int, seed: int, pairs: Part | None = None) -> None:
        self.rate, self.batch_size, self.key, self.pairs = rate, batch_size, derive_key(seed, 1), pairs
        self.due, self.waited, self.counter = 0.0, 0, 0

    def after_update(self, batches: Batches, context: Context) -> None:
        if self.rate == 0 or getattr(self.pairs, "solves", False):
            return
        buffer, count = context.buffer, len(batches.actions)
        pairs = buffer.pairs if isinstance(buffer, EpisodeReplayBuffer) else None
        known = buffer.size() * buffer.n_envs if pairs is None else len(pairs)
        self.due += count * self.rate * min(1, self.batch_size / known)
        self.waited += count
        if self.waited >= _PRIOR_PERIOD or self.due >= _PRIOR_RATE_LIMIT:
            mlps = context.network.q_net
            for weight, scale in zip(mlps.weights, mlps.prior_scales, strict=True):
                if weight.requires_grad:
                    prior_step(weight.detach(), min(self.due, 1.0), scale, self.key, self.counter)
                self.counter += weight.numel()
            self.due, self.waited = 0.0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"due": self.due, "waited": self.waited, "counter": self.counter}
