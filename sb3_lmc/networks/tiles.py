"""A fixed, sparse code for observations, under which distinct ones are nearly orthogonal."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_lmc.common.checks import InputError
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.networks.ensemble import SparseInput, is_exporting

TILINGS = 8
TABLE_SIZE = 16384
CELLS = 8  # across the range of a bounded coordinate
UNBOUNDED_RANGE = 4.0  # the range assumed for a coordinate without bounds
_SALT, _MULTIPLIER, _SHIFT = 0xD1B54A32D192ED03, 0x9E3779B97F4A7C15, 29


@kernel()
def _encode(features: np.ndarray, grid: np.ndarray, positions: np.ndarray, values: np.ndarray, size: int) -> int:
    """Fill the (rows, K) `positions` and `values`. Cell d of tiling k is floor(x[d] grid[0,k,d] + grid[1,k,d]).

    Return -1, or the first row that has no cell because an int64 can't number it.
    """
    tilings, inputs = grid.shape[1:]
    for row in range(len(features)):
        x = features[row]
        nonzero = 0
        for d in range(inputs):
            nonzero += x[d] != 0
        hot = inputs
        if nonzero == 1:
            for d in range(inputs):
                if x[d] != 0:
                    hot = d
        if nonzero == 0 or (nonzero == 1 and x[hot] == 1):
            for k in range(tilings):
                positions[row, k], values[row, k] = hot, k == 0
            continue
        for k in range(tilings):
            digest = np.uint64(k + 1) * np.uint64(_SALT)
            for d in range(inputs):
                cell = np.floor(x[d] * grid[0, k, d] + grid[1, k, d])
                if not abs(cell) < 2.0**63:
                    return row
                digest = (digest ^ np.uint64(np.int64(cell))) * np.uint64(_MULTIPLIER)
                digest ^= digest >> np.uint64(_SHIFT)
            positions[row, k], values[row, k] = digest % np.uint64(size), tilings**-0.5
    return -1


def _bits(numbers: Tensor, count: int) -> Tensor:
    """The lowest bits of whole floats, in two's complement, on a new last axis. Halving a float is exact."""
    halved = (numbers[..., None] * numbers.new_tensor([2.0**-bit for bit in range(count + 1)])).floor()
    return halved[..., :-1] - 2 * halved[..., 1:]


def _times_multiplier(bits: Tensor) -> Tensor:
    """The product modulo 2^64, in four parts of 16 bits. Every sum is below 2^24, and so exact in a float."""
    parts = [[(_MULTIPLIER << bit >> 16 * part) % 2**16 for part in range(4)] for bit in range(64)]
    sums = list((bits[..., None] * bits.new_tensor(parts)).sum(-2).unbind(-1))
    for part in range(1, 4):
        sums[part] = sums[part] + (sums[part - 1] * 2.0**-16).floor()
    return _bits(torch.stack(sums, -1), 16).flatten(-2)


def encode_in_torch(features: Tensor, grid: Tensor, size: int) -> SparseInput:
    """`_encode` for export. It hashes bit by bit in floats, since exporters lack unsigned and bitwise operators."""
    tilings, inputs = (int(length) for length in grid.shape[1:])
    cells = (features[:, None] * grid[0] + grid[1]).floor()
    digest = features.new_tensor([[(k + 1) * _SALT >> bit & 1 for bit in range(64)] for k in range(tilings)])
    for cell in _bits(cells, 64).unbind(2):
        digest = _times_multiplier((digest - cell).abs())
        digest = (digest - nn.functional.pad(digest[..., _SHIFT:], (0, _SHIFT))).abs()
    places = torch.tensor([2**bit % size for bit in range(64)], device=features.device)
    hashed = (digest.long() * places).sum(-1) % size
    nonzero = (features != 0).float()
    count = nonzero.sum(1, keepdim=True)
    keeps = (count == 0) | ((count == 1) & (features.sum(1, keepdim=True) == 1))
    hot = torch.where(count == 0, inputs, nonzero.argmax(1, keepdim=True))
    alone, even = features.new_tensor([1.0] + [0.0] * (tilings - 1)), features.new_tensor([tilings**-0.5] * tilings)
    return SparseInput(torch.where(keeps, hot, hashed), torch.where(keeps, alone, even))


class TileCode(nn.Module):
    """Maps a vector to a sparse one of unit length.

    A one-hot vector keeps its position, and the zero vector gets the position after the last. Any other vector
    falls into one cell in each of several shifted grids, and each cell is hashed to a position. Near vectors share
    some cells, and far ones share none.

    :param low: The least value of each coordinate, and `high` the largest.
    :param high: The largest.
    :param one_hot: Whether all inputs are known to be one-hot, so that no room is needed for cells.
    :param steps: For a coordinate that holds whole numbers, their distance, and else 0. Each has a cell of its own.
    """

    grid: Tensor

    def __init__(self, low: np.ndarray, high: np.ndarray, one_hot: bool, steps: Any = 0) -> None:
        super().__init__()
        self.size = len(low) + 1 if one_hot else max(len(low) + 1, TABLE_SIZE)
        span = high.astype(np.float64) - low
        span = np.where((span > 0) & (span < 1e6), span, UNBOUNDED_RANGE)
        span = np.where(steps, CELLS * np.asarray(steps), span)
        density = torch.as_tensor(CELLS / span, dtype=torch.float32).expand(TILINGS, -1)
        # Along each coordinate the grids are shifted by even steps, in a random order.
        shifts = (torch.rand(TILINGS, len(low)).argsort(0) + torch.rand(len(low))) / TILINGS
        self.register_buffer("grid", torch.stack([density, shifts]))

    def encode(self, features: np.ndarray, grid: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The positions and values for a (rows, inputs) float32 array. A caller may keep a NumPy view of `grid`.

        :param features: Contiguous.
        :param grid: That view, which saves reading the tensor.
        """
        grid = self.grid.cpu().numpy() if grid is None else grid
        if features.ndim != 2 or grid.ndim != 3 or (len(grid), features.shape[1]) != (2, grid.shape[2]):
            raise InputError(f"The tile code takes {grid.shape[-1]} numbers a row, and got the shape {features.shape}.")
        shape = (len(features), grid.shape[1])
        positions, values = np.empty(shape, np.int64), np.empty(shape, np.float32)
        if (row := _encode(features, grid, positions, values, self.size)) >= 0:
            raise InputError(
                f"An observation is NaN or huge, and so falls into no tile: {features[row]}. Fix the env, or clip "
                "its observations."
            )
        return positions, values

    def forward(self, features: Tensor) -> SparseInput:
        if is_exporting():
            return encode_in_torch(features.float(), self.grid, self.size)
        code = self.encode(features.detach().float().contiguous().cpu().numpy())
        return SparseInput(*(torch.as_tensor(part, device=features.device) for part in code))
