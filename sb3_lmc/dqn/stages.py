"""Stages add an agent's own data to the batches that replay has drawn, and act once the learner has used them."""

import functools
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import Batches
from sb3_lmc.common.memory import require_memory
from sb3_lmc.dqn.actors import layer_noise
from sb3_lmc.dqn.settings import ChainSettings, HeadSettings
from sb3_lmc.optim import prior_step
from sb3_lmc.optim.tensors import derive_key

# The prior step touches every weight, so it waits for this many updates, or until its rates add up to this much.
_PRIOR_PERIOD, _PRIOR_RATE_LIMIT = 256, 0.01
_PAIR_NORMALS = 4099  # pairs share this many draws


class Supplies(NamedTuple):
    """What a stage may draw on."""

    buffer: Any
    normaliser: VecNormalize | None
    network: Any
    rng: np.random.Generator
    networks: tuple[Any, ...] = ()
    """All that read observations: Q, its target, and any others."""
    compiled: bool = False
    learner: Any = None


class Stage:
    """A stage that does nothing. A subclass overrides the steps that it takes part in."""

    def align(self, buffer: Any) -> None:
        """Training is about to go on, perhaps with another buffer."""

    def before_draw(self, supplies: Supplies) -> None:
        """Batches are about to be drawn."""

    def return_steps(self, n_steps: int, buffer: Any) -> int:
        """The most rewards that the next batches' returns sum, given that number without this stage."""
        return n_steps

    def prepare(self, batches: Batches, supplies: Supplies) -> None:
        """Add to freshly drawn batches."""

    def finish(self, batches: Batches, supplies: Supplies) -> None:
        """Called once each of the batches has made its update."""

    def in_env_units(self, values: np.ndarray, network: Any) -> np.ndarray:
        """The network's Q-values, in the units of the env's rewards."""
        return values

    def statistics(self) -> dict[str, float]:
        """What goes into the log."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What `save` keeps."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class LayerNoise(Stage):
    """Each update's noise for the online network's layers, and for the target's.

    :param size: The factors that the layers take.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def prepare(self, batches: Batches, supplies: Supplies) -> None:
        batches.noise = layer_noise(supplies.rng, len(batches.actions), 2, self.size)


class HeadMasks(Stage):
    """Which heads train on each slot. Masks are independent of the data, so a new transition may inherit one.

    :param settings: The heads' number and chance.
    :param seed: Fixes the masks.
    """

    def __init__(self, settings: HeadSettings, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self.masks = np.zeros((0, settings.n_heads), bool)

    def prepare(self, batches: Batches, supplies: Supplies) -> None:
        slots, heads = supplies.buffer.buffer_size * supplies.buffer.n_envs, self.settings.n_heads
        if len(self.masks) != slots:
            require_memory(slots * heads, "A mask for each head and transition", "Use fewer heads or a smaller replay")
            masks, rng = np.empty((slots, heads), bool), np.random.default_rng(self.seed)
            for part in np.array_split(masks, masks.size // 2**22 + 1):
                part[:] = rng.random(part.shape, np.float32) < self.settings.mask_probability
            self.masks = masks
        batches.member_weights = self.masks[batches.slots].astype(np.float32)


@functools.lru_cache(maxsize=4)
def _pair_normals(seed: int, chains: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((_PAIR_NORMALS, chains), np.float32)


class PairTargets(Stage):
    """Targets and step fractions from what replay knows of each (observation, action) pair.

    A chain that fits a pair's single outcome has lost its doubt about that pair. That is right in a deterministic env,
    and in a random one it lets one unlucky reward hide the goal for good.

    So once the env has been seen to be random, a pair's reward becomes the mean of its n rewards, plus
    z sqrt(n s² + prior_scale²) / n, where s is their deviation. That term is 0 once two or more rewards were all equal.
    A chain always has the same normal z for a pair, so that its doubts last long enough to reach the first state.
    Only a pair with several successors takes `step_fraction` of a step, to average over them.

    :param settings: The chains'.
    :param seed: Fixes each pair's normals.
    """

    def __init__(self, settings: ChainSettings, seed: int) -> None:
        self.settings, self.seed, self.spread = settings, seed, settings.prior_scale

    def doubts(self, counts: np.ndarray, deviations: np.ndarray, noisy: np.ndarray) -> np.ndarray:
        """The deviation of the term that each pair's reward gains."""
        return np.sqrt(counts * deviations**2 + self.spread**2) / counts * np.logical_or(noisy, counts == 1)

    def normals(self, keys: np.ndarray) -> np.ndarray:
        """Each chain's z for the pairs with these keys, on a new last axis."""
        return _pair_normals(self.seed, self.settings.n_chains)[keys % _PAIR_NORMALS]

    def fractions(self, branches: np.ndarray, counts: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The share of a step that each transition takes."""
        return np.where(branches, self.settings.step_fraction, 1)

    def _applies(self, buffer: Any) -> bool:
        return self.settings.pair_statistics and isinstance(buffer, EpisodeReplayBuffer) and buffer.observations_recur()

    def return_steps(self, n_steps: int, buffer: Any) -> int:
        return n_steps if self._applies(buffer) else self.settings.continuous_n_steps or n_steps

    def prepare(self, batches: Batches, supplies: Supplies) -> None:
        settings, buffer = self.settings, supplies.buffer
        if not self._applies(buffer):
            if settings.bounded_step:
                batches.step_fractions = np.full(batches.actions.shape, settings.step_fraction, np.float32)
            return
        if not buffer.pairs.random:
            return
        keys = buffer.pair_keys(batches.slots)
        pairs = map(buffer.pairs.__getitem__, keys.ravel().tolist())
        table = [(len(p.slots), p.noisy, p.branches, p.mean_reward(), p.reward_deviation()) for p in pairs]
        count, noisy, branches, mean, deviation = np.array(table).T.reshape(5, *keys.shape)
        # What a user has since added to a stored reward stays in the target.
        drawn = buffer.first_rewards.take(batches.slots)
        if supplies.normaliser is not None:
            mean, deviation, drawn = map(supplies.normaliser.normalize_reward, (mean, deviation, drawn))
        doubt, normals = self.doubts(count, deviation, noisy), self.normals(keys)
        batches.target_offsets = ((mean - drawn)[..., None] + doubt[..., None] * normals).astype(np.float32)
        batches.step_fractions = self.fractions(branches, count, batches.actions).astype(np.float32)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may be that of `SolvedTargets`, from before `solve_cycles` was turned off."""
        super().load_state_dict({name: state[name] for name in state.keys() & self.state_dict().keys()})


class PriorStep(Stage):
    """A Langevin step on the prior alone. It slows as pairs outnumber the batch, so that replay can keep up with it.

    :param rate: For each update, while the batch covers all pairs.
    :param batch_size: The transitions in a batch.
    :param seed: Fixes the noise.
    :param pairs: Once this stage `solves` the problem, no weight is left to the prior, and the step stops.
    """

    def __init__(self, rate: float, batch_size: int, seed: int, pairs: Stage | None = None) -> None:
        self.rate, self.batch_size, self.key, self.pairs = rate, batch_size, derive_key(seed, 1), pairs
        self.due, self.waited, self.counter = 0.0, 0, 0

    def finish(self, batches: Batches, supplies: Supplies) -> None:
        if self.rate == 0 or getattr(self.pairs, "solves", False):
            return
        buffer, count = supplies.buffer, len(batches.actions)
        pairs = buffer.pairs if isinstance(buffer, EpisodeReplayBuffer) else None
        known = buffer.size() * buffer.n_envs if pairs is None else len(pairs)
        self.due += count * self.rate * min(1, self.batch_size / known)
        self.waited += count
        if self.waited >= _PRIOR_PERIOD or self.due >= _PRIOR_RATE_LIMIT:
            towers = supplies.network.q_net
            for weight, scale in zip(towers.weights, towers.prior_scales, strict=True):
                if weight.requires_grad:
                    prior_step(weight.detach(), min(self.due, 1.0), scale, self.key, self.counter)
                self.counter += weight.numel()
            self.due, self.waited = 0.0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"due": self.due, "waited": self.waited, "counter": self.counter}
