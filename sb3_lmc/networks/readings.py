"""How each coordinate of an observation becomes network inputs, and what a change of that does to the weights."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_lmc.exploration.coordinates import FEW_LEVELS, Description

# A real number's range becomes [-2, 2], and its input is clipped here, so that a new extreme does no harm.
LIMIT = 8.0
# A weight grows by at most this factor when a range widens. Past that, the old input was clipped anyway.
_MOST_GROWTH = LIMIT / 2
_LOUD_NOISES = 4  # More real coordinates than this that are no part of the state share the size of this many.
NO_INPUT = -1


class Reading(NamedTuple):
    """One coordinate's inputs. Each level has one that is 1 where it is the nearest, and its amount may have one."""

    levels: tuple[float, ...] = ()
    inputs: tuple[int, ...] = ()
    """Each level's. One level may have `NO_INPUT`, so that a mostly empty board costs little."""
    amount: int = NO_INPUT
    centre: float = 0.0
    scale: float = 1.0
    origin: float = 0.0
    """What is taken off before the cast to float32. The levels and the centre are relative to it."""

    def used(self) -> list[int]:
        """The inputs that it sets."""
        return list(dict.fromkeys(one for one in (*self.inputs, self.amount) if one != NO_INPUT))

    def values(self, points: np.ndarray) -> np.ndarray:
        """(points, `used` inputs): what it makes of these values of the coordinate."""
        levels, points, used = np.array(self.levels), points - self.origin, np.array(self.used(), int)
        found = np.clip((points - self.centre) * self.scale, -LIMIT, LIMIT)[:, None] * (used == self.amount)
        if self.levels:
            found += np.take(self.inputs, np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, points))[:, None] == used
        return found

    def points(self) -> np.ndarray:
        """Values that stand for the data that it was made for."""
        amounts = [] if self.amount == NO_INPUT else [self.centre - 1 / self.scale, self.centre + 1 / self.scale]
        return np.array([*self.levels, *amounts]) + self.origin


Readings = tuple[Reading, ...]


def _single(value: float) -> float:
    return float(np.float32(value))


def _with_range(old: Reading, low: float, high: float, origin: float, size: float) -> Reading:
    """`old`, if it takes the range to about `size` around 0, or to [0, 1] for a size of 1. Otherwise one that does."""
    centre, scale = low if size == 1 else low / 2 + high / 2, size / (high - low)
    is_near = abs(np.log(old.scale / scale)) < 0.4 and abs(centre - old.centre - old.origin) * scale < size / 4
    if is_near and old.scale != 1:  # The env's own units get no such favour, or they would matter.
        return old
    return old._replace(centre=_single(centre - origin), scale=_single(scale), origin=origin)


def dense_readings(old: Readings, description: Description) -> Readings:
    """For a network with one input for each coordinate: two levels become 0 and 1, and a constant 0."""
    found, origins = list(old), description.origin().tolist()
    for d, (reading, low, high) in enumerate(zip(old, description.low, description.high, strict=True)):
        if reading.amount != NO_INPUT and low < high:
            is_binary = len(description.levels[d]) == 2 and not description.jittered[d]
            found[d] = _with_range(reading, low, high, origins[d], 1 if is_binary else 4)
        elif reading.amount != NO_INPUT and (reading.centre, reading.scale, reading.origin) == (0, 1, 0):
            found[d] = reading._replace(centre=_single(low - origins[d]), origin=origins[d])
    return tuple(found)


def _with_levels(old: Reading, levels: np.ndarray, jittered: bool, free: list[int], spare: int) -> Reading | None:
    """`old` with these levels too, or None if fewer than `spare` of the `free` inputs would be left."""
    values = (levels - old.origin).astype(np.float32).tolist()
    if tuple(values) == old.levels:
        return old
    known = dict(zip(old.levels, old.inputs, strict=True))
    if jittered and known:  # One that is known stands for its whole cluster.
        nearest = np.abs(np.subtract.outer(list(known), values)).argmin(1).tolist()
        kept = dict(zip(nearest[::-1], reversed(known), strict=True))
        values = [kept.get(place, value) for place, value in enumerate(values)]
        known = {value: known[value] for value in values if value in known}
    if not known and len(values) <= FEW_LEVELS:
        known[min(values)] = NO_INPUT
    new = [value for value in dict.fromkeys(values) if value not in known]
    if new and len(new) > len(free) - spare:
        return None
    known |= {value: free.pop() for value in new}
    return old._replace(levels=tuple(sorted(known)), inputs=tuple(known[value] for value in sorted(known)))


def sparse_readings(
    old: Readings, description: Description, is_state: np.ndarray, fixed: np.ndarray, size: int
) -> Readings:
    """For a network with `size` inputs to share out. Each level keeps the input that it has.

    Where inputs run out, a coordinate is read by its amount, which tells its levels apart too.

    :param is_state: For each coordinate, whether it is part of the state key.
    :param fixed: For each, whether its space lists its levels.
    """
    free = sorted(set(range(size)) - {one for reading in old for one in reading.used()}, reverse=True)
    counts, origins, found = description.counts(), description.origin().tolist(), list(old)
    noise = 4 * min((_LOUD_NOISES / max(int(np.sum(~is_state & (counts == 0))), 1)) ** 0.5, 1)
    waiting = sum(not reading.used() for reading in old)  # Each coordinate must be able to get one input.
    for d in sorted(np.flatnonzero(~fixed).tolist(), key=lambda d: counts[d] > FEW_LEVELS):
        reading, levels, low, high = old[d], description.levels[d], description.low[d], description.high[d]
        if (is_used := bool(reading.used())) and low == high:
            continue  # It has learned from other data.
        if not is_used:
            waiting -= 1
            reading = reading._replace(
                levels=tuple(_single(v + reading.origin - origins[d]) for v in reading.levels), origin=origins[d]
            )
        leveled = None
        if 0 < counts[d] <= FEW_LEVELS or (counts[d] and is_state[d]):
            leveled = _with_levels(reading, levels, description.jittered[d], free, waiting + 1)
        # A range within one level may be a signal that has had rare outliers.
        is_narrow = description.jittered[d] and np.count_nonzero((low <= levels) & (levels <= high)) <= 1
        if leveled is not None and counts[d] <= FEW_LEVELS and not is_narrow:
            if leveled is reading and is_used and reading.amount == NO_INPUT:
                continue
            found[d] = leveled._replace(amount=NO_INPUT, centre=0.0, scale=1.0)
            waiting += not found[d].used()
            continue
        if leveled is not None or (counts[d] and is_state[d] and (free or reading.amount != NO_INPUT)):
            reading = leveled or reading
        else:
            free, reading = free + reading._replace(amount=NO_INPUT).used(), reading._replace(levels=(), inputs=())
        if low < high and (free or reading.amount != NO_INPUT):
            origin = reading.origin if reading.levels else origins[d]
            reading = _with_range(reading, low, high, origin, 4 if is_state[d] or counts[d] > FEW_LEVELS else noise)
            reading = reading._replace(amount=free.pop()) if reading.amount == NO_INPUT else reading
        found[d] = reading
    return tuple(found)


def _conversion(old: Reading, new: Reading, was_clipped: bool) -> tuple[list[int], list[int], np.ndarray, np.ndarray]:
    """Some old and new inputs, a matrix and a shift: w[new] = matrix @ w[old], and the biases gain shift @ w[old]."""
    if not (old.levels or new.levels) and NO_INPUT not in (old.amount, new.amount):
        growth = min(old.scale / new.scale, _MOST_GROWTH if was_clipped else np.inf)
        shift = growth * new.scale * ((new.centre - old.centre) + (new.origin - old.origin))
        return [old.amount], [new.amount], np.array([[growth]]), np.array([shift])
    # A fit on the values that the old reading knew. An input that is 0 on all of them keeps its weights.
    points = old.points()
    if old.amount != NO_INPUT and new.levels:
        points = np.append(np.add(new.levels, new.origin), points if new.amount != NO_INPUT else [])
    given, wanted = (dict(zip(one.used(), one.values(points).T, strict=True)) for one in (new, old))
    same = {i for i in given.keys() & wanted.keys() if (given[i] == wanted[i]).all()}
    olds, news = [i for i in wanted if i not in same], [i for i in given if i not in same and given[i].any()]
    ins, outs = (
        np.reshape([table[i] for i in chosen], (-1, len(points))).T for table, chosen in ((given, news), (wanted, olds))
    )
    matrix = np.linalg.lstsq(ins - ins.mean(0), outs - outs.mean(0), 1e-9)[0].clip(-LIMIT, LIMIT)
    return olds, news, matrix, (outs - ins @ matrix).mean(0)


@torch.no_grad()
def convert_inputs(layer: list[tuple[Tensor, Tensor]], old: Readings, new: Readings, was_clipped: bool) -> bool:
    """Change a first layer to give the same outputs under new readings, on the data that the old were made for.

    :param layer: Its weight, with a row for each input, and its bias. Then those of its noise, if it has any.
    :param was_clipped: Whether the old amounts were clipped.
    :return: Whether that took a change.
    """
    pairs = (pair for pair in zip(old, new, strict=True) if pair[0] != pair[1] and len(pair[0].points()))
    found = [one for one in (_conversion(*pair, was_clipped) for pair in pairs) if one[0] or one[1]]
    for number, (weight, bias) in enumerate(layer if found else ()):
        before = weight.cpu().double().numpy()
        after, gained = before.copy(), np.zeros(len(bias))
        for olds, news, matrix, shift in found:
            after[news], gained = matrix @ before[olds], gained + shift @ before[olds] * (number == 0)
        weight.copy_(torch.as_tensor(after).to(weight.dtype))
        bias.copy_((bias.cpu().double() + torch.as_tensor(gained)).to(bias.dtype))
    return any(one[0] for one in found)
