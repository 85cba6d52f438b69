"""An agent's own random generators, so that nothing else in the process can change its run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sb3_lmc.persistence.generators import cuda_generators

# `predict` has a generator of its own, so that evaluating never changes training.
_NAMES = ("replay", "acting", "noise", "predict", "setup")


class Generators:
    """One NumPy generator for each use, and `noise_seed`, which seeds the samplers' counter-based streams of noise.

    :param seed: Fixes them all. With None they start from the system's entropy.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        streams = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(len(_NAMES)))
        self.replay, self.acting, self.noise, self.predict, self.setup = streams
        self.noise_seed = int(self.setup.integers(2**62))

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "noise_seed": self.noise_seed} | {
            name: getattr(self, name).bit_generator.state for name in _NAMES
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.noise_seed = state["noise_seed"]
        for name in _NAMES:
            getattr(self, name).bit_generator.state = state[name]


@contextlib.contextmanager
def global_seed(seed: int, numpy: bool) -> Iterator[None]:
    """Seed the global generators for code that uses them, such as dropout and HER, and then put them back.

    :param seed: For torch's generators: the CPU's, and each GPU's.
    :param numpy: Whether to seed NumPy's too.
    """
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *cuda_generators())]
    numpy_state = np.random.get_state() if numpy else None
    for generator, _ in states:
        generator.manual_seed(seed)
    if numpy:
        np.random.seed([seed % 2**32, seed >> 32])
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        if numpy_state is not None:
            np.random.set_state(numpy_state)
