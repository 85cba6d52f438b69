"""Follows drawn transitions through the buffer's flat arrays, to the ends of their n-step returns."""

import numpy as np

from sb3_lmc.buffers.batches import NEXT
from sb3_lmc.jit.routines import Flags, Floats, Int32s, Integers, routine


@routine()
def follow(
    slots: Integers,
    size: int,
    stored: tuple[Floats, Flags, Floats, Floats],
    filled: int,
    n_envs: int,
    steps: int,
    gamma: np.float32,
    last: Integers,
    returns: Floats,
    discounts: Floats,
) -> bool:
    """Fill, for each of `size` slots, its return's `last` slot, that return, and the discount of the value after it.

    Return whether all the slots were among the `filled` ones.

    :param stored: Each slot's reward, whether it ends what is stored of its episode, `done`, and whether by a timeout.
    :param steps: The most rewards that a return sums.
    """
    rewards, ends, dones, timeouts = stored
    for i in range(size):
        slot, weight = slots[i], gamma
        if not 0 <= slot < filled:
            return False
        total = rewards[slot]
        for _ in range(1, steps):
            if ends[slot] or dones[slot]:
                break
            slot = (slot + n_envs) % filled
            total += rewards[slot] * weight
            weight *= gamma
        last[i], returns[i], discounts[i] = slot, total, weight if dones[slot] <= timeouts[slot] else np.float32(0)
    return True


@routine()
def fill_trail(
    slots: Integers,
    size: int,
    stored: tuple[Flags, Floats],
    filled: int,
    n_envs: int,
    steps: int,
    gamma: float,
    trail: Integers,
    weights: Floats,
) -> bool:
    """Fill the flat (`steps`, `size`) `trail` of each slot, and its `weights`, which are 0 past an episode's end.

    The other arguments and the result are those of `follow`, but `stored` has only its middle two arrays.
    """
    ends, dones = stored
    for i in range(size):
        slot, weight = slots[i], np.float32(1)
        if not 0 <= slot < filled:
            return False
        for step in range(steps):
            trail[step * size + i], weights[step * size + i] = slot, weight
            if weight > 0 and not (ends[slot] or dones[slot]):
                slot, weight = (slot + n_envs) % filled, np.float32(weight * gamma)
            else:
                weight = np.float32(0)
    return True


@routine()
def number_rows(
    slots: Integers,
    last: Integers,
    size: int,
    kinds: int,
    rows: Int32s,
    seen: Integers,
    stored: int,
    distinct: Integers,
    numbers: Integers,
) -> int:
    """`np.unique(..., return_inverse=True)` of `size` slots' observation rows, without the sort. Return their count.

    That is -1 if a row is not among the `stored` ones.

    :param rows: (slots in the buffer, 3), flat. The NEXT row is read at `last`.
    :param seen: Scratch with an entry for each row of the store. It may hold anything but negative numbers.
    :param numbers: (`kinds`, `size`), flat. It gets each observation's position in `distinct`.
    """
    count = 0
    for which in range(kinds):
        for i in range(size):
            row = rows[3 * (last[i] if which == NEXT else slots[i]) + which]
            if not 0 <= row < stored:
                return -1
            if seen[row] >= count or distinct[seen[row]] != row:
                seen[row], distinct[count] = count, row
                count += 1
            numbers[which * size + i] = seen[row]
    return count
