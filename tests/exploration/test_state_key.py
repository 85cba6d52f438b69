"""The description of each coordinate, and the state key that is made from it, on data whose truth is known."""

import numpy as np
import pytest

from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.exploration.image_cells import cell_means
from sb3_lmc.exploration.influence import roles, state_coordinates
from sb3_lmc.exploration.observations import Layout, hashes
from sb3_lmc.exploration.state_key import StateKey

STEPS = 2000


def walk(seed):
    """A random walk over 7 cells, in episodes of 50 steps, and what else its observation might hold."""
    rng = np.random.default_rng(seed)
    actions, cell, speed, battery = rng.integers(2, size=STEPS), [3], [0.0], [100.0]
    for step, action in enumerate(actions):
        cell.append(np.clip(cell[-1] + 2 * action - 1, 0, 6))
        speed.append(0.9 * speed[-1] + action - 0.5)
        battery.append(rng.uniform(90, 100) if step % 50 == 49 else battery[-1] - 0.3 - 0.4 * action)
    parts = {
        "battery": battery,
        "cell": cell,
        "clock": np.arange(STEPS + 1) % 50 / 50,
        "die": rng.integers(6, size=STEPS + 1),
        "hiss": rng.normal(size=STEPS + 1),
        "sensor": np.add(cell, rng.normal(0, 0.01, STEPS + 1)),
        "speed": speed,
    }
    return {name: np.array(part, float)[:, None] for name, part in parts.items()}, actions


def key_of(parts, actions):
    rows, goes_on = (layout := Layout.of(parts)).rows(parts), np.arange(STEPS) % 50 < 49
    now, then = rows[:-1][goes_on], rows[1:][goes_on]
    found = roles(
        description := Description.of(now, then), now, then, actions[goes_on], None, np.arange(STEPS)[goes_on] % 50
    )
    return StateKey.of(layout, description, state_coordinates(description, found), parts), found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (-3, 1e9)])
def test_the_key_counts_what_the_agent_moves_in_any_units(seed, scale, shift):
    parts, actions = walk(seed)
    key, found = key_of({name: scale * part + shift for name, part in parts.items()}, actions)
    assert key.summary(found) == (
        "The explorer counts exactly 'cell' and 'sensor'; counts by cells 'speed'; leaves out, since its actions don't "
        "move them, 'clock' and 'die' and 'hiss'; leaves out, since they only move one way, 'battery'."
    )


def test_observations_are_one_state_if_and_only_if_they_show_the_same_cell():
    parts, actions = walk(0)
    cells = parts.pop("cell")[:, 0]
    del parts["speed"]
    states = hashes(key_of(parts, actions)[0].coarse(parts))
    assert len(set(zip(cells, states, strict=True))) == len(set(states)) == 7


def test_a_clocks_sine_and_cosine_are_left_out_though_the_policy_follows_them():
    phase = 2 * np.pi * np.arange(STEPS + 1) / 24
    actions = np.int64(np.cos(phase[:-1]) > 0) ^ (np.random.default_rng(0).random(STEPS) < 0.2)
    parts = {"cell": np.append(0, np.cumsum(2 * actions - 1))[:, None] % 5.0}
    parts["hour"] = np.float32([np.sin(phase), 7 + 3 * np.cos(phase)]).T
    assert key_of(parts, actions)[0].counted.tolist() == [True, False, False]


def test_a_one_hot_position_is_counted_whole_though_either_action_enters_a_cell():
    parts, actions = walk(0)
    parts = {"cell": np.eye(7)[parts["cell"][:, 0].astype(int)], "die": parts["die"]}
    assert key_of(parts, actions)[0].counted.tolist() == [True] * 7 + [False]


def test_rounding_does_not_split_a_level():
    actions, place = walk(0)[1], [np.float32(0)]
    for action in actions:
        place.append(np.clip(place[-1] + np.float32(0.2 * action - 0.1), 0, 0.9, dtype=np.float32))
    parts = {"place": np.array(place)[:, None]}
    assert len(set(hashes(key_of(parts, actions)[0].coarse(parts)))) == 10 < len(set(place))


def test_a_range_leaves_out_a_glitch_and_levels_outlast_the_data_that_showed_them():
    rng = np.random.default_rng(0)
    rows = np.stack([rng.uniform(-1, 1, 500), rng.integers(3, size=500)], 1)
    rows[7, 0] = 1e12
    first = Description.of(rows[:-1], rows[1:])
    assert (first.low[0], first.high[0]) == pytest.approx((-1, 1), abs=0.05)
    rows[:, 1] = 8
    assert Description.of(rows[:-1], rows[1:], first).levels[1].tolist() == [0, 1, 2, 8]


def test_a_counters_higher_digits_are_left_out_and_a_rare_switch_is_not():
    parts, actions = walk(0)
    steps, cells = np.arange(STEPS + 1)[:, None] + 3, parts["cell"]
    switch = np.cumsum(np.append(0, (cells[:-1, 0] == 6) & (actions == 1)))[:, None] % 2.0
    parts = {"cell": cells, "digits": steps // [1, 12, 144] % 12.0, "switch": switch}
    assert key_of(parts, actions)[0].counted.tolist() == [True, False, False, False, True]


def test_a_clock_is_left_out_in_any_encoding_and_a_door_that_opens_late_is_not():
    parts, actions = walk(0)
    times, cells = np.arange(STEPS + 1)[:, None] % 50, parts["cell"]
    opens_at = np.random.default_rng(0).integers(45, 50, STEPS // 50 + 1).repeat(50)[: STEPS + 1, None]
    parts = {"cell": cells, "door": times >= opens_at, "hot": times // 10 == range(5), "sine": np.sin(times / 4)}
    key = key_of({name: np.float64(part) for name, part in parts.items()}, actions)[0]
    assert key.counted.tolist() == [True, True] + [False] * 6


def test_a_cells_mean_is_that_of_its_pixels():
    images = np.random.default_rng(0).integers(256, size=(3, 2, 16, 18), dtype=np.uint8)
    assert np.array_equal(cell_means(images, (2, 4, 3)), images.reshape(3, 2, 4, 4, 3, 6).sum((3, 5)) // 24)
    assert np.array_equal(cell_means(images, (1, 1, 4))[:, 0, 0, 1], images[..., 4:9].sum((1, 2, 3)) // 160)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_counter", [False, True])
def test_noisy_pictures_are_one_state_if_and_only_if_they_show_the_same_cell(seed, has_counter):
    parts, actions = walk(seed)
    cells, rng = parts["cell"][:, 0].astype(int), np.random.default_rng(seed)
    screens = np.tile(rng.integers(3, 200, size=(3, 1, 37)), (STEPS + 1, 1, 22, 1))
    screens[:, 0, 3:8] += 50 * (np.arange(37) // 5 == cells[:, None, None])
    if has_counter:
        screens[:, :, 18:] = 3 + 240 * (np.arange(STEPS + 1)[:, None, None, None] % 256 >> np.arange(37) // 4 & 1)
    screens = np.uint8(screens + rng.integers(-3, 4, screens.shape))
    layout, nothing = Layout.of(screens, with_images=False), np.zeros((STEPS, 0))
    arguments = (layout, Description.of(nothing, nothing), np.zeros(0, bool))
    key = StateKey.of(*arguments, screens[1:1501], (screens[:1500], actions[:1500], None))
    states = hashes(StateKey(**key.state_dict()).coarse(screens))
    commonest = [np.unique(states[cells == cell], return_counts=True)[1].max() for cell in range(7)]
    assert sum(commonest) >= 0.99 * len(states) and len(set(zip(cells, states, strict=True))) == len(set(states))
    assert key.categorical == 1 and ("its actions don't change" in key.summary(None)) == has_counter


@pytest.mark.parametrize("noise", [0, 3])
def test_a_timer_is_left_out_though_it_shares_a_cell_with_the_player(noise):
    parts, actions = walk(0)
    cells, rng, times = parts["cell"][:, 0].astype(int), np.random.default_rng(0), np.arange(STEPS + 1) % 50
    screens = np.full((STEPS + 1, 1, 20, 36), 40)
    screens[:, 0, 8:14] += 150 * (np.arange(36) // 5 == cells[:, None, None])
    screens[:, 0, 14:19, 2:9] += 200 * rng.integers(2, size=(50, 5, 7))[times]
    screens = np.uint8(screens + rng.integers(-noise, noise + 1, screens.shape))
    layout, nothing = Layout.of(screens, with_images=False), np.zeros((STEPS, 0))
    arguments = (layout, Description.of(nothing, nothing), np.zeros(0, bool))
    key = StateKey.of(*arguments, screens[1:], (screens[:-1], actions, times[:-1]))
    states = hashes(StateKey(**key.state_dict()).coarse(screens))
    assert len(set(zip(cells, states, strict=True))) == len(set(states)) == 7
    assert "without 35 pixels" in key.summary(None)
