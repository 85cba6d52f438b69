"""The network's inputs under `input_code="auto"` and "centred", which are both measured from data."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.exploration.observations import are_codes, as_rows, parts
from sb3_lmc.jit.routines import Floats, Integers, routine
from sb3_lmc.networks.ensemble import SparseInput

# A Box's coordinate has inputs of its own for the values 1 to SLOTS. Any other whole number gets one of SPARE.
SLOTS, SPARE = 12, 127
_MOST_COORDINATES = 2048  # a larger Box that isn't known to hold small numbers is taken for an image
TYPICAL_ACTIVE = 50


@routine()
def _encode(
    rows: Floats, size: int, width: int, layout: Integers, reading: Floats, spare: int, out: tuple[Integers, Floats]
) -> int:
    """Find the active inputs of `size` rows of `width` coordinates. Return K, the most that a row has.

    :param layout: (3, coordinates): each one's first input, its number of inputs, and the value that the first means.
    :param reading: (3, coordinates): whether each holds codes, and else its centre and its scale.
    :param out: Room for one more number than `rows` has, whose start gets the (size, K) positions. The same for values.
    """
    positions, values = out
    most: Any = 1
    all_are_plain = True
    for i in range(size):  # no branches, so that it is vectorised
        count, plain = np.int32(width), np.int32(0)
        for d in range(width):
            x, lowest = rows[i * width + d], layout[2 * width + d]
            is_code = (reading[d] != 0) & (x == np.floor(x)) & (abs(x) < 2**24)
            is_listed = (lowest <= x) & (x < lowest + layout[width + d])
            count -= is_code & (x == 0) & ~is_listed
            plain += is_code & ((x == 0) | is_listed)
        most, all_are_plain = max(most, count), all_are_plain and plain == width
    for i in range(size):
        place = i * most
        if all_are_plain:
            # A branch on which cells are empty would be mispredicted. So an empty one is written, and then overwritten.
            for d in range(width):
                offset = np.int64(rows[i * width + d]) - layout[2 * width + d]
                positions[place], values[place] = layout[d] + offset, 1
                place += np.uint64(offset) < np.uint64(layout[width + d])
        else:
            for d in range(width):
                x, position, value, lowest = rows[i * width + d], layout[d], np.float32(1), layout[2 * width + d]
                if reading[d] == 0 or x != np.floor(x) or not abs(x) < 2**24:
                    value = (x - reading[width + d]) * reading[2 * width + d]
                elif 0 <= x - lowest < layout[width + d]:
                    position += np.int64(x) - lowest
                elif x == 0:
                    continue
                else:
                    position = spare + (np.int64(x) + 31 * d) % SPARE
                positions[place], values[place] = position, value
                place += 1
        for rest in range(place, (i + 1) * most):
            positions[rest], values[rest] = 0, 0
    return most


def _layout_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate of one part: its number of inputs, and the value that the first means."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec), np.ravel(space.start)
    highest = np.ravel(np.broadcast_to(getattr(space, "high", 1), space.shape)).astype(float)
    most = 1 if len(highest) > _MOST_COORDINATES and highest.max() > SLOTS else SLOTS
    return np.clip(highest, 1, most).astype(int), np.ones(len(highest), int)


class InputCode(nn.Module):
    """Maps observations to a sparse vector. `measure` decides from data which of a Box's numbers are codes.

    A code of 0 in a Box has no input, so a mostly empty board costs little. Real numbers are scaled so that their range
    so far is [-2, 2], without clipping.
    """

    layout: Tensor
    reading: Tensor
    bounds: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.spaces = parts(dict(space.spaces) if isinstance(space, spaces.Dict) else space)
        layouts = [_layout_of(part) for part in self.spaces]
        self.lengths = [len(counts) for counts, _ in layouts]
        counts, lowest = (np.concatenate(column).astype(np.int64) for column in zip(*layouts, strict=True))
        self.width, self.spare = len(counts), int(counts.sum())
        self.size = self.spare + SPARE
        self.register_buffer("layout", torch.tensor(np.stack([counts.cumsum() - counts, counts, lowest])), False)
        self.register_buffer("reading", torch.tensor([[1.0], [0.0], [1.0]]).repeat(1, self.width))
        self.register_buffer("bounds", torch.tensor([[np.inf], [-np.inf]]).repeat(1, self.width))

    def is_measured(self) -> bool:
        return bool(self.bounds[0, 0] < np.inf)

    def measure(self, sample: Any) -> None:
        """Take the kind of each part, and widen each coordinate's range, from a batch of observations."""
        rows, (low, high) = as_rows(sample), self.bounds.cpu().numpy()
        if not np.isfinite(rows).all():
            raise InputError("An observation holds NaN or infinity, so its range can't be measured. Check the env.")
        low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
        kinds = [
            not isinstance(space, spaces.Box)
            or (are_codes(part) and (length <= _MOST_COORDINATES or part.max() <= SLOTS))
            for space, part, length in zip(self.spaces, parts(sample), self.lengths, strict=True)
        ]
        codes = np.repeat(kinds, self.lengths) & (self.reading[0].cpu().numpy() > 0)
        scale = np.where(codes | (high <= low), 1, 4 / np.maximum(high - low, 1e-30))
        self.reading.copy_(torch.tensor(np.stack([codes, np.where(codes, 0, low / 2 + high / 2), scale])))
        self.bounds.copy_(torch.tensor(np.stack([low, high])))

    def encode(self, observations: Any, arrays: tuple[np.ndarray, np.ndarray] | None = None) -> tuple[np.ndarray, ...]:
        """The positions and values of a batch's active inputs. A caller may keep views of `layout` and `reading`."""
        rows, (layout, reading) = (
            as_rows(observations),
            arrays or (self.layout.cpu().numpy(), self.reading.cpu().numpy()),
        )
        if not layout.shape == reading.shape == (3, rows.shape[1]):
            raise InputError(f"An observation has {rows.shape[1]} numbers, and the network takes {self.width}.")
        out = np.empty(rows.size + 1, np.int64), np.empty(rows.size + 1, np.float32)
        tables = np.asarray(layout, np.int64).ravel(), np.asarray(reading, np.float32).ravel()
        most = _encode(rows.ravel(), len(rows), rows.shape[1], *tables, self.spare, out)
        return out[0][: len(rows) * most].reshape(-1, most), out[1][: len(rows) * most].reshape(-1, most)

    def forward(self, observations: Any) -> SparseInput:
        """The same in torch, with a column for every coordinate."""
        x = torch.cat([part.reshape(part.shape[0], -1).float() for part in parts(observations)], 1)
        if not torch.jit.is_tracing() and x.shape[1] != self.width:
            raise InputError(f"An observation has {x.shape[1]} numbers, and the network takes {self.width}.")
        first, count, lowest = self.layout[0], self.layout[1], self.layout[2]
        is_code = (self.reading[0] > 0) & (x == x.floor()) & (x.abs() < 2**24)
        whole = torch.where(is_code, x, 0.0).long()
        listed = (whole >= lowest) & (whole < lowest + count)
        # The offset is a multiple of SPARE. It keeps the sum positive, on which every runtime's remainder agrees.
        spare = self.spare + (whole + 31 * torch.arange(self.width, device=x.device) + SPARE * 2**24) % SPARE
        positions = torch.where(is_code, torch.where(listed, first + whole - lowest, spare), first)
        values = torch.where(is_code, (listed | (whole != 0)).float(), (x - self.reading[1]) * self.reading[2])
        return SparseInput(positions, values)


class MeanImages(nn.Module):
    """Takes the background out of each image, so that a CNN's gradients are about what differs between observations."""

    GAIN = 8  # What is left is faint: about a tenth of the range of a pixel.

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        named = parts_of(space)
        self.image_keys = [key for key, part in named.items() if is_image_space(part)]
        if not self.image_keys:
            raise InputError('`input_code="centred"` is for images, and these observations hold none. Use "none".')
        for number, key in enumerate(self.image_keys):
            self.register_buffer(f"mean_{number}", torch.full(named[key].shape or (), -1.0))

    def is_measured(self) -> bool:
        return bool(next(self.buffers()).min() >= 0)

    def measure(self, sample: Any) -> None:
        for key, mean in zip(self.image_keys, self.buffers(), strict=True):
            mean.copy_(torch.as_tensor((sample if key is None else sample[key]).mean(0)))

    def forward(self, observations: Any) -> Any:
        named = observations if isinstance(observations, dict) else {None: observations}
        pairs = zip(self.image_keys, self.buffers(), strict=True)
        named = named | {key: (named[key] - mean).mul_(self.GAIN) for key, mean in pairs}
        return named.get(None, named)
