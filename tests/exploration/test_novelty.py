"""The novelty measures against plain counting."""

import pickle
from collections import Counter

import numpy as np
import pytest

from sb3_lmc.common.checks import InputError
from sb3_lmc.exploration import AutomaticCounts, CellCounts, ExactCounts, FrameCounts

RNG = np.random.default_rng(0)


def test_exact_counts_are_a_counter_of_whole_observations():
    batch = {
        "view": RNG.integers(2, size=(500, 11), dtype=np.uint8) * (np.arange(11) % 5 == 0),
        "way": RNG.integers(3, size=500),
    }
    keys = [(view.tobytes(), way) for view, way in zip(*batch.values(), strict=True)]
    measure, twin, counts = ExactCounts(), ExactCounts(), Counter(keys)
    measure.observe(batch)
    twin.load_state_dict(measure.state_dict())
    assert twin.bonus(batch) == pytest.approx([1 / counts[key] for key in keys])
    assert twin.distinct() == len(counts) == 24


def test_cells_are_shared_in_proportion_to_nearness():
    measure = CellCounts(grids=2000, bins=8)
    measure.calibrate(np.array([[0.0], [80.0]]))  # cells of width 10
    measure.observe(np.full((4, 1), 33.0))
    shared = np.array([1, 0.75, 0.5, 0])
    assert measure.bonus(np.array([[33.0], [35.5], [28.0], [200.0]])) == pytest.approx(
        shared / 4 + 1 - shared, abs=0.03
    )


def test_a_pickled_measure_is_small_and_keeps_its_counts():
    measure, points = CellCounts(), np.array([[0.0], [9.0], [9.0]])
    measure.observe(points)
    packed = pickle.dumps(measure)
    assert len(packed) < 10_000
    assert pickle.loads(packed).bonus(points).tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("name", ["grids", "coordinates", "bins"])
def test_cells_need_some_of_each(name):
    with pytest.raises(InputError, match=name):
        CellCounts(**{name: 0})


def test_frames_ignore_speckles_and_see_a_moved_block():
    image = np.full((1, 1, 80, 88), 16, np.uint8)
    measure, speckled, moved = FrameCounts(), image + RNG.integers(9, size=image.shape, dtype=np.uint8), image.copy()
    moved[..., :10, :8] = 200
    measure.observe(np.repeat(image, 5, 0))
    assert measure.bonus(np.concatenate([speckled, moved])).tolist() == [0.2, 1]


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        (RNG.integers(11, size=(200, 3, 7, 7), dtype=np.uint8), "exact"),
        (np.eye(400, dtype=np.float32), "exact"),
        (np.arange(200).repeat(3), "exact"),
        (RNG.integers(11, size=(36, 3, 20, 20), dtype=np.uint8), "exact"),
        (RNG.integers(99, size=(50, 2)).repeat(4, 0), "exact"),
        (RNG.normal(size=(200, 4)), "cells"),
        (RNG.integers(256, size=(200, 128), dtype=np.uint8), "cells"),
        (RNG.integers(256, size=(4, 3, 20, 20), dtype=np.uint8).repeat(9, 0), "exact"),
        (RNG.integers(256, size=(36, 3, 20, 20), dtype=np.uint8), "frames"),
    ],
)
def test_the_kind_of_count_follows_the_data(sample, name):
    measure = AutomaticCounts()
    measure.calibrate(sample)
    key = measure.key
    assert name == ("cells" if len(key.reals) else "exact" if all(key.images.values()) else "frames")
