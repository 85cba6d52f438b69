"""The observation encoder: the part of a Q network that turns an observation into the first layer's inputs.

It takes each coordinate as `readings.Reading` says. `DenseEncoder` keeps one input for each of SB3's, so that weights
pass to and from `DQN`. `SparseEncoder` gives each level of a coordinate an input of its own.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.exploration.levels import LevelTable, locate
from sb3_lmc.exploration.observations import Layout
from sb3_lmc.jit.routines import Floats, Int32s, Integers, routine
from sb3_lmc.networks.ensemble import SparseInput, is_exporting
from sb3_lmc.networks.readings import LIMIT, NO_INPUT, Reading, Readings, dense_readings, sparse_readings

TYPICAL_ACTIVE = 50
# A sparse encoder has room for this many inputs for each number of a Box, and for this many more.
_EACH, _SPARE = 5, 128


@routine()
def _standardise(rows: Floats, size: int, width: int, centres: Floats, scales: Floats, out: Floats) -> None:
    for i in range(size):
        for d in range(width):
            x = (rows[i * width + d] - centres[d]) * scales[d]
            out[i * width + d] = LIMIT if x > LIMIT else -LIMIT if x < -LIMIT else x  # NaN passes


@routine()
def _active_inputs(
    rows: Floats,
    size: int,
    width: int,
    bounds: tuple[Floats, int, Floats, Int32s, Int32s, int],
    inputs: Int32s,
    amounts: tuple[Integers, Integers, Floats, Floats, int],
    room: int,
    out: tuple[Int32s, Integers, Floats],
) -> int:
    """Write the positions and values of each row's active inputs, `room` apart. Return the most that a row has.

    :param inputs: The input of each place of the `LevelTable` whose `bounds` these are.
    :param amounts: The coordinates that are read by amount, their inputs, centres and scales, and their number.
    """
    places, positions, values = out
    coordinates, of_amounts, centres, scales, n_amounts = amounts
    most: Any = 1
    for i in range(size):
        row, at = rows + i * width, i * room
        locate(row, width, bounds, places)
        for d in range(width):  # A branch would be mispredicted, so a level with no input is written and overwritten.
            positions[at], values[at] = inputs[places[d]], 1
            at += inputs[places[d]] >= 0
        for k in range(n_amounts):
            x = (row[coordinates[k]] - centres[k]) * scales[k]
            positions[at + k], values[at + k] = of_amounts[k], LIMIT if x > LIMIT else -LIMIT if x < -LIMIT else x
        most = max(most, at + n_amounts - i * room)
        for rest in range(at + n_amounts, (i + 1) * room):
            positions[rest], values[rest] = 0, 0
    for i in range(1, size):
        for k in range(most):
            positions[i * most + k], values[i * most + k] = positions[i * room + k], values[i * room + k]
    return most


def as_table(readings: Readings) -> Tensor:
    """Readings as float32 rows of (coordinate, input, level or centre, scale or 0, two halves of the origin)."""
    rows = []
    for d, one in enumerate(readings):
        origin = (coarse := float(np.float32(one.origin)), one.origin - coarse)
        rows += [(d, i, level, 0.0, *origin) for level, i in zip(one.levels, one.inputs, strict=True)]
        rows += [(d, one.amount, one.centre, one.scale, *origin)] * (one.amount != NO_INPUT)
    return torch.from_numpy(np.array(rows, np.float32)).reshape(-1, 6)


def from_table(table: Tensor, width: int) -> Readings:
    """The readings of `width` coordinates that `as_table` was given."""
    levels: list[dict[float, int]] = [{} for _ in range(width)]
    found = [Reading()] * width
    for d, i, value, scale, *origin in table.tolist():
        if scale:
            found[int(d)] = Reading(amount=int(i), centre=value, scale=scale, origin=sum(origin))
        else:
            levels[int(d)][value], found[int(d)] = int(i), found[int(d)]._replace(origin=sum(origin))
    return tuple(
        one._replace(levels=tuple(own), inputs=tuple(own.values())) for one, own in zip(found, levels, strict=True)
    )


class Encoder(nn.Module):
    """What both encoders share.

    :ivar readings: Each coordinate's. Networks that read alike share one tuple.
    :ivar is_measured: Whether they come from data. Until then a Box's numbers are taken as they are.
    """

    offsets: Tensor
    readings: Readings

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.spaces: dict[Any, Any] = parts_of(space)
        self.layout = Layout({name: (part.shape, part.dtype.name) for name, part in self.spaces.items()})

    def _keep(self, name: str, values: Any) -> None:
        """Hold what `forward` needs on the module's device, outside the `state_dict`."""
        device = self._buffers["offsets"].device if self._buffers else None  # type: ignore[union-attr]
        self.register_buffer(
            name, torch.tensor(np.asarray(values), dtype=torch.float32, device=device), persistent=False
        )

    def use(self, readings: Readings, is_measured: bool = True) -> None:
        """Read observations in this way from now on. The caller converts the weights."""
        self.readings, self.is_measured, self.is_clipped = readings, is_measured, True
        self.origin = np.array([one.origin for one in readings])
        self.has_origin = bool(self.origin.any())
        self._keep("offsets", [self.origin.astype(np.float32), self.origin - self.origin.astype(np.float32)])

    def updated(self, description: Description, is_state: np.ndarray) -> Readings:
        """The readings for these data, as like the present ones as they can be."""
        raise NotImplementedError

    def shifted(self, observations: Any) -> Any:
        """A batch of tensors, with each large offset taken off in the batch's own precision and on its own device."""
        named = dict(observations) if isinstance(observations, dict) else {None: observations}
        for name, place in self.layout.slices.items():
            part = named[name]
            if self.origin[place].any():
                part = (
                    part if part.dtype == torch.float64 else part.float() if part.is_floating_point() else part.long()
                )
                coarse, fine = (
                    self.offsets[:, place].to(part.device).to(part.dtype).reshape(2, *self.layout.shapes[name])
                )
                named[name] = (part - coarse - fine).float().to(self.offsets.device)
            elif part.dtype == torch.float64:
                named[name] = part.float().to(self.offsets.device)
        return named.get(None, named)


class DenseEncoder(Encoder):
    """Centres and scales the features that SB3 flattens an observation into. One-hot features stay as they are.

    :param normalize_images: Whether SB3 divides images by 255.
    :ivar is_identity: Whether it leaves every feature as it is.
    """

    centres: Tensor
    scales: Tensor

    def __init__(self, space: spaces.Space, normalize_images: bool) -> None:
        super().__init__(space)
        self.size, by_name, self.gains = 0, {}, np.ones(self.layout.width)
        for name, part in self.spaces.items():  # SB3's order of the parts need not be the layout's.
            count, is_box = math.prod(part.shape or ()), isinstance(part, spaces.Box)
            self.gains[self.layout.slices[name]] = gain = 255 if normalize_images and is_image_space(part) else 1
            by_name[name] = [
                Reading(amount=self.size + k, scale=1 / gain) if is_box else Reading() for k in range(count)
            ]
            self.size += spaces.flatdim(part)
        self.plain = tuple(one for name in self.layout.names for one in by_name[name])
        self.use(self.plain, is_measured=False)

    def use(self, readings: Readings, is_measured: bool = True) -> None:
        super().use(readings, is_measured)
        self.is_identity, self.arrays = readings == self.plain, np.array([[0], [1]], np.float32).repeat(self.size, 1)
        self.is_clipped = not self.is_identity
        for one, gain in zip(readings, self.gains, strict=True) if not self.is_identity else ():
            if one.amount != NO_INPUT:
                self.arrays[:, one.amount] = one.centre / gain, one.scale * gain
        self._keep("centres", self.arrays[0])
        self._keep("scales", self.arrays[1])

    def updated(self, description: Description, is_state: np.ndarray) -> Readings:
        found = dense_readings(self.readings, description)
        return tuple(new if gain == 1 else old for new, old, gain in zip(found, self.plain, self.gains, strict=True))

    def encode(self, features: np.ndarray) -> np.ndarray:
        """`forward` for a contiguous (rows, size) float32 array."""
        out = np.empty_like(features)
        _standardise(features.ravel(), len(features), self.size, self.arrays[0], self.arrays[1], out.ravel())
        return out

    def forward(self, features: Tensor) -> Tensor:
        return features if self.is_identity else ((features - self.centres) * self.scales).clamp(-LIMIT, LIMIT)


def _listed(space: Any) -> list[range]:
    """The levels of each coordinate of a space that lists them."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        return [range(start, start + n) for start, n in zip(np.ravel(space.start).tolist(), sizes, strict=True)]
    return []


def _room(space: Any) -> int:
    """The inputs to hold ready for a part. A few integers may be indices, and so get many."""
    if listed := _listed(space):
        return sum(map(len, listed))
    count = math.prod(space.shape)
    if space.dtype.kind == "f":
        return _EACH * count
    spans = np.broadcast_to(np.asarray(getattr(space, "high", 1), float) - getattr(space, "low", 0), space.shape)
    return int(np.clip(spans, 1, max(_EACH, 1024 // count)).sum())


@functools.lru_cache(1)  # An agent's four networks take each new set of readings in turn.
def _lookups(readings: Readings) -> tuple[LevelTable, np.ndarray, tuple, dict[str, Tensor]]:
    """What `SparseEncoder.encode` needs of these readings, and then the tensors that its `forward` needs."""
    levels = LevelTable([np.array(one.levels) for one in readings], np.zeros(len(readings)))
    level_inputs = np.array([i for one in readings for i in one.inputs or [NO_INPUT]], np.int32)
    rows = [(d, one.amount, one.centre, one.scale) for d, one in enumerate(readings) if one.amount != NO_INPUT]
    columns, active = np.reshape(rows, (-1, 4)).T, level_inputs != NO_INPUT
    places, sizes = columns[:2].astype(np.int64, order="C"), columns[2:].astype(np.float32, order="C")
    lower = np.append(-np.inf, np.where(levels.upper == np.inf, -np.inf, levels.upper)[:-1])
    arrays = {
        "lower": lower[active].astype(np.float32),
        "upper": levels.upper[active],
        "owners": np.append(levels.owners[active], places[0]),
        "inputs": np.append(level_inputs[active], places[1]),
        "amounts": sizes,
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()} | {"table": as_table(readings)}
    return levels, level_inputs, (places[0], places[1], sizes[0], sizes[1], len(rows)), tensors


class SparseEncoder(Encoder):
    """Gives each level of a coordinate an input, and each real number one. A constant has none until it moves.

    :param size: The number of inputs, if not the one that suits the space.
    """

    table: Tensor
    lower: Tensor
    upper: Tensor
    owners: Tensor
    inputs: Tensor
    amounts: Tensor

    def __init__(self, space: spaces.Space, size: int | None = None) -> None:
        super().__init__(space)
        self.size = size or sum(map(_room, self.spaces.values())) + _SPARE
        readings, used = [], 0
        for name in self.layout.names:
            for levels in _listed(self.spaces[name]) or [range(0)] * math.prod(self.layout.shapes[name]):
                inputs = tuple(range(used, used + len(levels)))
                readings.append(Reading(tuple(map(float, levels)), inputs) if levels else Reading(amount=used))
                used += len(levels) or 1
        self.fixed = np.array([bool(one.levels) for one in readings])
        self.plain = tuple(readings)
        self.use(self.plain, is_measured=False)

    def use(self, readings: Readings, is_measured: bool = True) -> None:
        super().use(readings, is_measured)
        self.levels, self.level_inputs, self.amount_arrays, tensors = _lookups(readings)
        tensors = tensors if is_measured else tensors | {"table": torch.zeros(0, 6)}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.to(self.offsets.device, copy=True), persistent=name == "table")

    def updated(self, description: Description, is_state: np.ndarray) -> Readings:
        pairs = zip(self.readings, self.fixed, strict=True)
        old = self.readings if self.is_measured else tuple(one if fixed else Reading() for one, fixed in pairs)
        return sparse_readings(old, description, is_state, self.fixed, self.size)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (table := state_dict.get(f"{prefix}table")) is not None:
            self.use(from_table(table, self.layout.width) if len(table) else self.plain, len(table) > 0)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def encode(self, observations: Any) -> tuple[np.ndarray, np.ndarray]:
        """The (rows, K) positions and values of a batch's active inputs."""
        rows = self.layout.rows(observations, self.origin)
        if not math.isfinite(rows.sum()):
            self.layout.check(rows)
        (size, width), room = rows.shape, rows.shape[1] + self.amount_arrays[-1] + 1
        out = np.empty(width, np.int32), np.empty(size * room, np.int64), np.empty(size * room, np.float32)
        most = _active_inputs(
            rows.ravel(), size, width, self.levels.bounds, self.level_inputs, self.amount_arrays, room, out
        )
        return out[1][: size * most].reshape(-1, most), out[2][: size * most].reshape(-1, most)

    def forward(self, observations: Any) -> SparseInput:
        """The same in torch, with a column for every input that is in use."""
        parts = [self.layout.part(observations, name) for name in self.layout.names]
        x = torch.cat([part.flatten(1).float() if part.ndim > 1 else part[:, None].float() for part in parts], 1)
        if not is_exporting() and (x.shape[1] != self.layout.width or not x.isfinite().all()):
            self.layout.check(x.numpy(force=True))
        levels, amounts = x.index_select(1, self.owners).split([len(self.lower), self.amounts.shape[1]], 1)
        values = [((levels > self.lower) & (levels <= self.upper)).float()]
        values.append(((amounts - self.amounts[0]) * self.amounts[1]).clamp(-LIMIT, LIMIT))
        return SparseInput(self.inputs, torch.cat(values, 1))
