"""Batch transforms that follow the replay as it fills, and scale observations and rewards for the network."""

from typing import Any

import numpy as np
import torch

from sb3_lmc.buffers.batches import CURRENT, NEXT, Batches
from sb3_lmc.dqn.parts import BatchTransform, Context
from sb3_lmc.exploration.observations import are_whole, parts
from sb3_lmc.networks.encoder import TYPICAL_ACTIVE, MeanImages

# The data are measured each time that they double, until there are this many transitions.
_LAST_MEASURE = 32_768
_SAMPLE_ENTRIES = 2**24
_USUAL_SHARE = 0.9


def observations_at(buffer: Any, slots: np.ndarray, which: int) -> Any:
    return buffer.store.read(buffer.rows.take(3 * slots + which))


def sample_slots(buffer: Any) -> np.ndarray:
    """Stored transitions, evenly spaced: all of them, unless their observations are large."""
    slots = np.arange(buffer.size() * buffer.n_envs)
    return slots[:: len(slots) * buffer.entries // _SAMPLE_ENTRIES + 1]


def sample_of(buffer: Any) -> Any:
    return observations_at(buffer, sample_slots(buffer), NEXT)


def in_pieces(buffer: Any, slots: np.ndarray) -> list[np.ndarray]:
    size = max(_SAMPLE_ENTRIES // buffer.entries // buffer.n_envs // 4, 1) * buffer.n_envs
    return [slots[start : start + size] for start in range(0, len(slots), size)]


class Follower(BatchTransform):
    """A transform that takes in the transitions stored since the last update, whoever stored them."""

    def __init__(self) -> None:
        self.cursor = self.total = self.next_measure = 0

    def use_buffer(self, buffer: Any) -> None:
        if buffer.added < self.cursor:  # another buffer, or an emptied one
            self.cursor = 0

    def transform(self, batches: Batches, context: Context) -> None:
        buffer = context.buffer
        self.use_buffer(buffer)
        count = min(buffer.added - self.cursor, buffer.size()) * buffer.n_envs
        if count:
            end = buffer.pos * buffer.n_envs
            self.cursor, self.total = buffer.added, self.total + count
            due = 0 <= self.next_measure <= self.total
            self.take_in(np.arange(end - count, end) % (buffer.buffer_size * buffer.n_envs), due, context)
            if due:
                self.next_measure = min(2 * self.total, _LAST_MEASURE) if self.total < _LAST_MEASURE else -1

    def take_in(self, slots: np.ndarray, measure: bool, context: Context) -> None:
        """`slots` are the new transitions, oldest first. With `measure`, the whole replay is due to be measured."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self.cursor, "total": self.total, "next_measure": self.next_measure}


class InputMeasure(Follower):
    """Keeps each network's `InputCode` up to date.

    At the first measure the first layer is rescaled, as if it had been drawn for the inputs that turned out active.
    """

    def __init__(self) -> None:
        super().__init__()
        self.networks_checked = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.networks_checked = False  # `load` may have added W to a model whose measures are over

    def take_in(self, slots: np.ndarray, measure: bool, context: Context) -> None:
        code, buffer = context.network.code, context.buffer
        if not self.networks_checked and code.is_measured():
            for network in context.networks:
                if not network.code.is_measured():
                    network.code.load_state_dict(code.state_dict())
        self.networks_checked = True
        if measure:
            sample = sample_of(buffer)
        elif any(space.dtype.kind == "f" for space in code.spaces) and code.reading[0].any():
            sample = observations_at(buffer, slots[-1024:], NEXT)
            codes = code.reading[0].cpu().numpy()[np.cumsum(code.lengths) - 1]
            if all(are_whole(part) for part, is_code in zip(parts(sample), codes, strict=True) if is_code):
                return
            sample = sample_of(buffer)  # a fraction has appeared among what seemed to be codes
        else:
            return
        is_first = not code.is_measured()
        code.measure(sample)
        code.measure(observations_at(buffer, slots[:1], CURRENT))
        for network in context.networks:
            network.code.load_state_dict(code.state_dict())
        if is_first and context.network.head.layer_norm:
            active = np.clip(
                np.count_nonzero(code.encode(observations_at(buffer, slots[:256], NEXT))[1], 1).mean(),
                1,
                TYPICAL_ACTIVE,
            )
            with torch.no_grad():
                for network in context.networks:
                    network.q_net.weights[0].mul_(float(np.sqrt(min(code.width, TYPICAL_ACTIVE) / active)))
                    network.q_net.biases[0].mul_(1 if code.reading[0].any() else 10)


class ImageMeasure(BatchTransform):
    """Gives each network's `MeanImages` the mean of replay, once: a later change would undo what it has learned."""

    def __init__(self) -> None:
        self.done = False

    def use_buffer(self, buffer: Any) -> None:
        self.done = False  # The networks may have been given other weights.

    def transform(self, batches: Batches, context: Context) -> None:
        centre = context.network.centre
        if not centre.is_measured():
            centre.measure(sample_of(context.buffer))
        elif self.done:
            return
        self.done = True
        for number, network in enumerate(context.networks):
            for other in network.modules():  # A frozen prior network has one too.
                # Q's target follows Q. W keeps the mean that it has learned with.
                if isinstance(other, MeanImages) and (number < 2 or not other.is_measured()):
                    other.load_state_dict(centre.state_dict())


class RewardUnits(Follower):
    """Learns Q in units in which a usual step pays 0 and the largest reward is `top`. The best policy is the same.

    If nine steps in ten pay the same c, then Q - c/(1 - γ) is the value of the rewards r - c, with -c/(1 - γ) as the
    value of having ended. So -1 for each step until a goal becomes one rare reward at the goal.

    `top` is 1, or 10 for a final reward where observations are real numbers. There a step changes the value little, and
    at 1 the gaps between actions would be no larger than the optimizer's jitter. Rewards that can recur add up anyway.

    The network's `reward_units` holds c, the largest reward and `top`, so that they go wherever its weights go.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def _offset(self, usual: float) -> float:
        return usual / (1 - self.gamma) if self.gamma < 1 else 0.0

    def take_in(self, slots: np.ndarray, measure: bool, context: Context) -> None:
        buffer = context.buffer
        usual, largest, top = earlier = context.network.reward_units.tolist()
        if measure:
            slots = np.arange(buffer.size() * buffer.n_envs)
            top = 1.0 if all(map(are_whole, parts(observations_at(buffer, slots[:256], NEXT)))) else 10.0
            values, counts = np.unique(buffer.rewards.take(slots), return_counts=True)
            usual = float(values[counts.argmax()]) if counts.max() >= _USUAL_SHARE * len(slots) else 0.0
            largest = largest if usual == earlier[0] else 0.0
        elif usual == 0 and not np.count_nonzero(buffer.rewards.take(slots)):
            return
        goes_on = buffer.dones.take(slots) <= buffer.timeouts.take(slots)
        shifted = buffer.rewards.take(slots) - self._offset(usual) * (1 - self.gamma * goes_on)
        found = float((np.abs(shifted) * np.where(goes_on, top, 1)).max())
        # What is left of a usual reward by rounding is no reward.
        largest = max(largest, found if found > 1e-5 * abs(usual) else 0.0)
        if [usual, largest, top] != earlier:
            context.network.reward_units.copy_(torch.tensor([usual, largest, top], dtype=torch.float64))

    def _unit_and_offset(self, network: Any) -> tuple[float, float]:
        usual, largest, top = network.reward_units.tolist()
        return (largest or abs(self._offset(usual)) or 1.0) / top, self._offset(usual)

    def transform(self, batches: Batches, context: Context) -> None:
        super().transform(batches, context)
        unit, offset = self._unit_and_offset(context.network)
        batches.returns = (batches.returns - offset * (1 - batches.discounts) if offset else batches.returns) / unit

    def in_env_units(self, values: np.ndarray, network: Any) -> np.ndarray:
        unit, offset = self._unit_and_offset(network)
        return values * unit + offset
