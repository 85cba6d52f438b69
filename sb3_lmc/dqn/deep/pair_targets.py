"""Targets from the record that replay keeps of each (observation, action) pair."""

import functools
from typing import Any

import numpy as np

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import Batches
from sb3_lmc.dqn.deep.settings import DeepSettings
from sb3_lmc.dqn.parts import BatchTransform, Context

_PAIR_NORMALS = 4099  # pairs share this many draws


@functools.lru_cache(maxsize=4)
def _pair_normals(seed: int, chains: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((_PAIR_NORMALS, chains), np.float32)


class PairTargets(BatchTransform):
    """Targets and step fractions from what replay knows of each (observation, action) pair.

    A chain that fits a pair's single outcome has lost its doubt about that pair. That is right in a deterministic env,
    and in a random one it lets one unlucky reward hide the goal for good.

    So once the env has been seen to be random, a pair's reward becomes the mean of its n rewards, plus
    z sqrt(n s² + prior_scale²) / n, where s is their deviation. That term is 0 once two or more rewards were all equal.
    A chain always has the same normal z for a pair, so that its doubts last long enough to reach the first state.
    Only a pair with several successors takes `step_fraction` of a step, to average over them.

    :param settings: The deep preset's.
    :param seed: Fixes each pair's normals.
    """

    def __init__(self, settings: DeepSettings, seed: int) -> None:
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

    def needs_pairs(self) -> bool:
        return self.settings.pair_statistics

    def _applies(self, buffer: Any) -> bool:
        return self.settings.pair_statistics and isinstance(buffer, EpisodeReplayBuffer) and buffer.observations_recur()

    def return_steps(self, n_steps: int, buffer: Any) -> int:
        is_continuous = self.settings.pair_statistics and not self._applies(buffer)
        return self.settings.continuous_n_steps or n_steps if is_continuous else n_steps

    def transform(self, batches: Batches, context: Context) -> None:
        settings, buffer = self.settings, context.buffer
        if not self._applies(buffer):
            if settings.bounded_step:
                batches.step_fractions = np.full(batches.shape, settings.step_fraction, np.float32)
            return
        if not buffer.pairs.random:
            return
        keys = buffer.pair_keys(batches.slots)
        pairs = map(buffer.pairs.__getitem__, keys.ravel().tolist())
        table = [(len(p.slots), p.noisy, p.branches, p.mean_reward(), p.reward_deviation()) for p in pairs]
        count, noisy, branches, mean, deviation = np.array(table).T.reshape(5, *keys.shape)
        # What a user has since added to a stored reward stays in the target.
        drawn = buffer.first_rewards.take(batches.slots)
        if context.normaliser is not None:
            mean, deviation, drawn = map(context.normaliser.normalize_reward, (mean, deviation, drawn))
        doubt, normals = self.doubts(count, deviation, noisy), self.normals(keys)
        batches.target_offsets = ((mean - drawn)[..., None] + doubt[..., None] * normals).astype(np.float32)
        batches.step_fractions = self.fractions(branches, count, batches.actions).astype(np.float32)
