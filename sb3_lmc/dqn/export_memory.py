"""The loop breaker of `ExplorerActor.exploit` in exportable operators, with its memory as one tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.exploration.image_cells import ImageCells, bands
from sb3_lmc.exploration.state_key import _COARSE_CELLS, StateKey
from sb3_lmc.networks.action_head import best_legal, by_dimension, for_each_choice, outputs_of

_PRIME = 2**31 - 1  # A product of two numbers below it fits in an int64, so no runtime's overflow rules matter.


class _Cells(nn.Module):
    """`ImageCells`, for images of this shape."""

    rows: Tensor
    columns: Tensor
    pixels: Tensor
    areas: Tensor
    starts: Tensor
    levels: Tensor

    def __init__(self, cells: ImageCells, shape: tuple[int, ...]) -> None:
        super().__init__()
        rows, columns = (
            np.eye(count)[bands(count, size)] for count, size in zip(cells.grid[1:], shape[1:], strict=True)
        )
        self.is_grey = cells.grid[0] == 1
        arrays = {
            "rows": rows.T.copy(),
            "columns": columns,
            "pixels": np.ones(1) if cells.pixels is None else cells.pixels.astype(float),
            "areas": shape[0] // cells.grid[0] * np.outer(rows.sum(0), columns.sum(0)),
            "starts": np.arange(0, cells.levels.size, cells.levels.shape[1]),
            "levels": (cells.levels * cells.counted()[:, None]).ravel().astype(np.int64),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.double() * self.pixels
        pixels = pixels.sum(1) if self.is_grey else pixels
        return self.levels[(self.rows @ pixels @ self.columns / self.areas).long().flatten(1) + self.starts]


class StateHash(nn.Module):
    """A positive int64 for each observation. Two get the same one if `StateKey.coarse` makes them equal."""

    origin: Tensor
    exact: Tensor
    resolution: Tensor
    jittered: Tensor
    edges: Tensor
    reals: Tensor
    low: Tensor
    span: Tensor
    factors: Tensor

    def __init__(self, key: StateKey) -> None:
        super().__init__()
        self.names, self.images = list(key.layout.names), list(key.images)
        self.shrink = nn.ModuleList(
            _Cells(key.cells[name], key.layout.forms[name][0]) if name in key.cells else nn.Identity()
            for name in self.images
        )
        exact, jittered = np.flatnonzero(key.exact & ~key.jittered), np.flatnonzero(key.jittered)
        self.kinds = (len(exact) > 0, len(jittered) > 0, len(key.reals) > 0)
        # An exported graph can't read a float's bits, so a level is counted in steps far finer than a float32's.
        size = np.maximum(abs(key.description.low - key.origin), abs(key.description.high - key.origin))[exact]
        edges = [key.table.upper[key.table.starts[d] : key.table.starts[d + 1]] for d in jittered] if key.table else []
        depth = max(map(len, edges), default=0)
        pixels = sum(
            np.prod(key.cells[name].grid if name in key.cells else key.layout.forms[name][0]) for name in self.images
        )
        width = len(exact) + len(jittered) + len(key.reals) + int(pixels)
        arrays = {
            "origin": key.origin.astype(float),
            "exact": exact,
            "resolution": 2.0 ** (np.ceil(np.log2(np.where(size > 0, size, 1))) - 32),
            "jittered": jittered,
            "edges": np.array([np.pad(one, (0, depth - len(one)), "edge") for one in edges], np.float32),
            "reals": key.reals,
            "low": key.low,
            "span": key.span,
            "factors": np.random.default_rng(0).integers(1, _PRIME, (2, width)),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, observations: Any) -> Tensor:
        named, state = observations if isinstance(observations, dict) else {None: observations}, []
        has_exact, has_jittered, has_reals = self.kinds
        if any(self.kinds):
            rows = torch.cat([named[name].unsqueeze(-1).flatten(1).double() for name in self.names], 1)
            rows = (rows - self.origin).float()
        if has_exact:
            state.append((rows.index_select(1, self.exact).double() / self.resolution).long())
        if has_jittered:
            state.append((rows.index_select(1, self.jittered).unsqueeze(-1) > self.edges).long().sum(-1))
        if has_reals:
            state.append(((rows.index_select(1, self.reals) - self.low) / self.span * _COARSE_CELLS).floor().long())
        state += [shrink(named[name]).flatten(1).long() for name, shrink in zip(self.images, self.shrink, strict=True)]
        digests = ((torch.cat(state, 1) % _PRIME).unsqueeze(1) * self.factors % _PRIME).sum(-1) % _PRIME
        return digests[:, 0] * _PRIME + digests[:, 1] + 1


class LoopBreaker(nn.Module):
    """Chooses the best legal action, after a penalty for each time that the episode has taken it in this state.

    The memory is int64 (batch, slots, 1 + actions), and all zeros when an episode begins. A slot holds a state's hash
    and how often each action was taken there. A full memory is cleared.

    :param key: Says which observations are the same state.
    :param weight: The penalty for one repeat, as a fraction of the range of the legal actions' values.
    :param repeats: The allowed repeats, which have no penalty.
    :param slots: How many states the memory holds.
    """

    weight: Tensor
    slots: Tensor
    actions: Tensor

    def __init__(self, key: StateKey, weight: float, repeats: int, slots: int, numbering: ActionNumbers) -> None:
        super().__init__()
        self.state_hash, self.repeats = StateHash(key), min(repeats, _PRIME)
        self.size, self.n_actions, self.groups = slots, numbering.count, numbering.groups
        self.register_buffer("weight", torch.tensor([weight], dtype=torch.float64))
        self.register_buffer("slots", torch.arange(slots))
        self.register_buffer("actions", torch.arange(self.n_actions))

    def locate(self, observations: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The memory with a slot for each row's state, and that slot as a one-hot (batch, slots, 1)."""
        memory = memory * (memory[:, -1:, :1] == 0).long()
        keys, key = memory[:, :, 0], self.state_hash(observations).unsqueeze(1)
        known = (keys == key).long()
        first_free = (self.slots == (keys > 0).long().sum(1, keepdim=True)).long()
        new = first_free * (1 - known.sum(1, keepdim=True))
        return torch.cat([(keys + new * key).unsqueeze(-1), memory[:, :, 1:]], 2), (known + new).unsqueeze(-1)

    def scores(self, values: Tensor, legal: Tensor, memory: Tensor, slot: Tensor) -> Tensor:
        """The values, minus the penalties for the repeats in the slot that `locate` gave."""
        values, excess = values.double(), ((memory[:, :, 1:] * slot).sum(1) - self.repeats).double().clamp(min=0)
        low = by_dimension(values.masked_fill(~legal, torch.inf), self.groups).amin(2)
        spread = by_dimension(values.masked_fill(~legal, -torch.inf), self.groups).amax(2) - low
        low, spread = for_each_choice(low, self.groups), for_each_choice(spread, self.groups)
        spread = spread.masked_fill(spread == 0, 1)
        # With a weight such as 0.5, the best action falls exactly to the worst. As shares of the spread the two then
        # tie in every runtime, where in Q's units the last bit of Q would decide.
        return ((values - low) / spread - self.weight * excess) * spread

    def forward(self, observations: Any, values: Tensor, masks: Tensor | None, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's action, counted from 0, and the next memory."""
        legal = torch.ones_like(values, dtype=torch.bool) if masks is None else masks
        memory, slot = self.locate(observations, memory)
        chosen = best_legal(self.scores(values, legal, memory, slot), legal, self.groups)
        taken = (self.actions == outputs_of(chosen, self.groups).unsqueeze(2)).long().sum(1, keepdim=True)
        tries = memory[:, :, 1:] + slot * taken
        return chosen, torch.cat([memory[:, :, :1], tries], 2)
