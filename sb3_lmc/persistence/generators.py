"""Keeping the global generators of Python, NumPy and torch as their owner left them."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def cuda_generators() -> tuple[torch.Generator, ...]:
    """Each GPU's global generator, which `torch.get_rng_state` leaves out. Asking never starts CUDA."""
    return tuple(torch.cuda.default_generators) if torch.cuda.is_initialized() else ()


@contextlib.contextmanager
def generators_kept() -> Iterator[range]:
    """Put the global generators back afterwards. Yields the CUDA devices whose generators are among them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield devices
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
