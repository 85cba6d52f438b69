"""The tile code."""

import numpy as np
import pytest
import torch

from sb3_lmc.networks.tiles import CELLS, TileCode


def test_tiles_are_shared_in_proportion_to_nearness():
    torch.manual_seed(0)
    code = TileCode(np.array([0.0, -np.inf]), np.array([8.0 * CELLS, np.inf]), one_hot=False)  # cells of 8 by 1/2

    def overlap(shift):
        points = np.random.default_rng(0).uniform(2, 50, (2000, 2)).astype(np.float32)
        (first, values), (second, _) = code.encode(points), code.encode(points + np.float32(shift))
        assert np.square(values).sum(1) == pytest.approx(1)
        return (first == second).mean()

    shifts = [(0, 0), (2, 0), (0, 0.25), (8, 0), (4, 0.25)]
    assert [overlap(shift) for shift in shifts] == pytest.approx([1, 0.75, 0.5, 0, 0.25], abs=0.03)


def test_one_hot_inputs_keep_their_position():
    code = TileCode(np.zeros(3), np.ones(3), one_hot=False)
    positions, values = code.encode(np.eye(4, 3, dtype=np.float32))
    assert positions[:, 0].tolist() == [0, 1, 2, 3]
    assert values.tolist() == [[1] + [0] * 7] * 4


def test_whole_numbers_that_differ_share_no_tile():
    code = TileCode(np.zeros(2), np.full(2, 255), False, steps=1)
    first, second = code.encode(np.array([[2, 5], [3, 5]], np.float32))[0]
    assert not set(first) & set(second)
