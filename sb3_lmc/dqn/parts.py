"""The two ways in which an agent adds to an update: a transform of its batches, and a hook that follows it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lmc.buffers.batches import Batches
from sb3_lmc.common.memory import require_memory
from sb3_lmc.dqn.actors import layer_noise
from sb3_lmc.dqn.learners import Learner
from sb3_lmc.dqn.settings import HeadSettings


class Context(NamedTuple):
    """What a transform or a hook may draw on."""

    buffer: Any
    normaliser: VecNormalize | None
    network: Any
    """The online Q network."""
    rng: np.random.Generator
    learner: Learner
    networks: tuple[Any, ...] = ()
    """All that read observations: Q, its target, and the parts' own."""
    converted: list[Any] = []  # noqa: RUF012  The trainer gives each update its own.
    """Those whose weights a transform has just converted to another encoder or value scale."""


class Part:
    """What transforms and hooks share: a state that is saved with the model, and figures for the log."""

    def networks(self) -> tuple[Any, ...]:
        """The part's own networks."""
        return ()

    def watch(self, network: Any) -> None:
        """The agent is new, and this is its Q network as it was drawn."""

    def use_buffer(self, buffer: Any) -> None:
        """Training is about to go on, perhaps with another buffer."""

    def statistics(self) -> dict[str, float]:
        """What goes into the log."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What `save` keeps."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take those of the keys of `state_dict` that `state` has, each as the attribute of its name."""
        for name in self.state_dict().keys() & state.keys():
            setattr(self, name, state[name])


class BatchTransform(Part, ABC):
    """Adds an agent's data to the batches that replay has drawn."""

    @abstractmethod
    def transform(self, batches: Batches, context: Context) -> None:
        """Change freshly drawn batches in place."""


class UpdateHook(Part, ABC):
    """Does what follows an update.

    :ivar works_beside: Whether `beside_update` has work that is worth a second thread.
    """

    works_beside = False

    def beside_update(self, batches: Batches, context: Context) -> None:
        """Work that neither reads what Q's update writes, nor writes what it reads. The two may run at once."""

    @abstractmethod
    def after_update(self, batches: Batches, context: Context) -> None:
        """Called once each of the batches has made its update."""


class LayerNoise(BatchTransform):
    """Each update's noise for the online network's layers, and for the target's.

    :param size: The factors that the layers take.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def transform(self, batches: Batches, context: Context) -> None:
        batches.noise = layer_noise(context.rng, len(batches.actions), 2, self.size)


class HeadMasks(BatchTransform):
    """Which heads train on each slot. Masks are independent of the data, so a new transition may inherit one.

    :param settings: The heads' number and chance.
    :param seed: Fixes the masks.
    """

    def __init__(self, settings: HeadSettings, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self.masks = np.zeros((0, settings.n_heads), bool)

    def transform(self, batches: Batches, context: Context) -> None:
        slots, heads = context.buffer.buffer_size * context.buffer.n_envs, self.settings.n_heads
        if len(self.masks) != slots:
            require_memory(slots * heads, "A mask for each head and transition", "Use fewer heads or a smaller replay")
            masks, rng = np.empty((slots, heads), bool), np.random.default_rng(self.seed)
            for part in np.array_split(masks, masks.size // 2**22 + 1):
                part[:] = rng.random(part.shape, np.float32) < self.settings.mask_probability
            self.masks = masks
        batches.member_weights = self.masks[batches.slots].astype(np.float32)
