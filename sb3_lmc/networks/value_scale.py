"""The value scale: the part of a Q network that turns its outputs into the env's units."""

from typing import Any, NamedTuple

import numpy as np
import torch


class ValueScale(NamedTuple):
    """Q = `unit` * output + `offset`. The network learns outputs of order 1, whatever the rewards' scale."""

    unit: float = 1.0
    offset: float = 0.0
    is_settled: bool = False
    """Whether the outputs stand for values in the env's units. Until a reward has shown the unit, they don't."""

    def is_identity(self) -> bool:
        return self.unit == 1 and not self.offset

    def values(self, outputs: Any) -> Any:
        """An array's or a tensor's outputs, in the env's units."""
        scaled = outputs if self.unit == 1 else outputs * self.unit
        return scaled + self.offset if self.offset else scaled

    def outputs(self, values: np.ndarray) -> np.ndarray:
        """The reverse."""
        return (values - self.offset) / self.unit

    def returns(self, returns: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        """The n-step returns that give the outputs their targets, where the env's give the values theirs."""
        return (returns - self.offset * (1 - discounts) if self.offset else returns) / self.unit


@torch.no_grad()
def convert_outputs(layer: list[tuple[torch.Tensor, torch.Tensor]], old: ValueScale, new: ValueScale) -> None:
    """Change a last layer to give the same values under another scale, as PopArt does (van Hasselt et al. 2016).

    :param layer: Its weight and bias, and then those of its noise if it has any.
    """
    for number, (weight, bias) in enumerate(layer):
        weight.mul_(old.unit / new.unit)
        bias.mul_(old.unit / new.unit).add_((old.offset - new.offset) / new.unit * (number == 0))
