"""Measures the observations and rewards in replay, and keeps the encoders and the value scale fitted to them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import CURRENT, NEXT, Batches
from sb3_lmc.dqn.parts import BatchTransform, Context
from sb3_lmc.dqn.settings import CommonSettings
from sb3_lmc.exploration.coordinates import Description, Surprises
from sb3_lmc.exploration.influence import roles, state_coordinates
from sb3_lmc.exploration.observations import Layout
from sb3_lmc.exploration.rewards import RewardSizes
from sb3_lmc.networks.cnn import MeanImages
from sb3_lmc.networks.edits import checksums
from sb3_lmc.networks.encoder import TYPICAL_ACTIVE
from sb3_lmc.networks.q_network import QNetwork
from sb3_lmc.networks.value_scale import ValueScale

# All is measured again each time that the data have doubled, and at least once in this many transitions.
_LONGEST_WAIT = 32_768
_SAMPLE, _SAMPLE_ENTRIES, _PIECE_ENTRIES = 2048, 2**24, 2**22
_STRAYS = 64  # This many observations outside a real coordinate's range are a change, and no longer outliers.
_TOLERATED = 1.5  # The unit changes once it is wrong by this factor.


def observations_at(buffer: Any, slots: np.ndarray, which: int) -> Any:
    """The `CURRENT` or `NEXT` observations of some stored transitions."""
    return buffer.store.read(buffer.rows.take(3 * slots + which))


def in_pieces(buffer: Any, slots: np.ndarray) -> list[np.ndarray]:
    """Slots in runs of whole steps, whose observations are small enough to read at once."""
    size = max(_PIECE_ENTRIES // buffer.entries // buffer.n_envs, 1) * buffer.n_envs
    return [slots[start : start + size] for start in range(0, len(slots), size)]


def sample_slots(buffer: Any, size: int = _SAMPLE) -> np.ndarray:
    """About `size` stored transitions: the latest, so that a change shows, and as many from all over replay."""
    filled, half = buffer.size() * buffer.n_envs, max(min(size, _SAMPLE_ENTRIES // buffer.entries) // 2, 1)
    latest = np.arange(buffer.pos * buffer.n_envs - min(half, filled), buffer.pos * buffer.n_envs) % filled
    return np.union1d(
        latest, np.linspace(0, filled - 1, min(2 * half, filled) - len(latest) * (filled > 2 * half), dtype=int)
    )


class Sample(NamedTuple):
    """Some transitions, with their observations as the network gets them."""

    now: Any
    then: Any
    actions: np.ndarray
    slots: np.ndarray | None = None

    def times(self, buffer: Any) -> np.ndarray | None:
        """Each one's step in its episode, if the buffer is ours. It takes a pass over all of replay."""
        return None if self.slots is None else buffer.times_at(self.slots)


class Survey(BatchTransform):
    """Describes each coordinate and the rewards, and gives all networks the same encoder. It clips outlying returns.

    With a buffer that is not ours, it measures the batches that are drawn.

    :param settings: The agent's.
    :param rescales: Whether to scale real-valued inputs and the values of a network that is otherwise SB3's.
    :param needs_roles: Whether anything but a sparse encoder asks which coordinates are part of the state.
    :ivar fresh: The slots of the transitions that were stored since the last update, oldest first.
    :ivar version: How often the description has been made afresh.
    """

    def __init__(self, settings: CommonSettings, rescales: bool, needs_roles: bool) -> None:
        self.settings, self.rescales = settings, rescales
        self.needs_roles = needs_roles or settings.input_code == "auto" or settings.normalize_rewards
        self.cursor = self.total = self.next_measure = self.strays = self.version = 0
        self.description: Description | None = None
        self.roles: np.ndarray | None = None
        self.sizes, self.drawn, self.fresh = RewardSizes(), dict[str, int](), np.zeros(0, int)
        self._layout: Layout | None = None
        self._surprises: Surprises | None = None
        self._readings: Any = None

    def watch(self, network: Any) -> None:
        """Note the weights as they were drawn. While they stay so, they count as drawn for the measured units."""
        self.drawn = checksums(network)

    def use_buffer(self, buffer: Any) -> None:
        if getattr(buffer, "added", math.inf) < self.cursor:  # another buffer, or an emptied one
            self.cursor = 0

    def layout(self, observations: Any, context: Context) -> Layout:
        """Where the described coordinates are. Images are among them only if an encoder reads them."""
        if self._layout is None:
            self._layout = Layout.of(observations, getattr(context.network, "encoder", None) is not None)
        return self._layout

    def is_state(self) -> np.ndarray:
        """For each coordinate, whether it is part of the state."""
        assert self.description is not None
        return (
            np.ones(len(self.description.low), bool)
            if self.roles is None
            else state_coordinates(self.description, self.roles)
        )

    def sample(self, batches: Batches, context: Context) -> Sample:
        """The transitions to measure."""
        if batches.slots is None:
            now, then = (batches.read(batches.rows[batches.observations[which].ravel()]) for which in (CURRENT, NEXT))
            return Sample(now, then, np.concatenate(batches.actions))
        slots, buffer = np.union1d(sample_slots(context.buffer), self.fresh[-_SAMPLE // 8 :]), context.buffer
        now, then = (batches.read(buffer.rows.take(3 * slots + which)) for which in (CURRENT, NEXT))
        return Sample(now, then, buffer.actions_at(slots), slots)

    def transform(self, batches: Batches, context: Context) -> None:
        buffer, network = context.buffer, context.network
        if self.drawn and self.drawn != checksums(network):
            for one in context.networks[:2]:
                if isinstance(one, QNetwork):
                    one.settle()
        self.drawn, count = {}, math.prod(batches.shape)
        if batches.slots is not None:
            self.use_buffer(buffer)
            count, end = min(buffer.added - self.cursor, buffer.size()) * buffer.n_envs, buffer.pos * buffer.n_envs
            self.fresh, self.cursor = np.arange(end - count, end) % (buffer.buffer_size * buffer.n_envs), buffer.added
        self.total += count
        if is_due := self.total >= self.next_measure:
            self.next_measure = self.total + min(self.total, _LONGEST_WAIT)
        encoder = getattr(network, "encoder", None)
        is_read = encoder is not None and (self.rescales or network.head.codes)
        if self.needs_roles:
            if count or self.description is None:
                self._describe(batches, context, is_due, self._check(batches, context))
        elif count and batches.hot_positions is None:  # One-hot observations need no scaling.
            surprising = self._check(batches, context)
            if is_read:
                self._describe(batches, context, is_due, surprising)
        if isinstance(network, QNetwork):
            if (
                is_read
                and self.description is not None
                and any(one.encoder.readings is not self._readings for one in context.networks)
            ):
                self._fit_encoders(batches, context)
            if network.head.centred:
                _centre_images(context)
            if self.rescales or self.settings.normalize_rewards:
                self._fit_scale(batches, context, is_due, count > 0)

    def _check(self, batches: Batches, context: Context) -> set[int]:
        """Refuse new observations that can't be learned from, and return the coordinates that surprise in them."""
        buffer, surprising = context.buffer, set[int]()
        if batches.slots is None:
            pieces = [batches.rows]
        else:  # The first observation of an episode is no transition's next one.
            pieces = [np.unique(buffer.rows.reshape(-1, 3)[piece, :2]) for piece in in_pieces(buffer, self.fresh)]
        layout = self._layout or self.layout(batches.read(batches.rows[:1]), context)
        for piece in pieces if layout.width else ():
            layout.check(rows := layout.rows(batches.read(piece)))
            if self.description is not None:
                self._surprises = self._surprises or Surprises(self.description, self.needs_roles)
                new, strays = self._surprises.among(rows)
                surprising, self.strays = surprising.union(new.tolist()), self.strays + strays
        return surprising

    def _describe(self, batches: Batches, context: Context, is_due: bool, surprising: set[int]) -> None:
        """Measure all coordinates if that is due, and otherwise the surprising ones."""
        is_due = is_due or self.strays >= _STRAYS or self.description is None
        if not (is_due or surprising):
            return
        sample, buffer = self.sample(batches, context), context.buffer
        layout = self.layout(sample.now, context)
        now, then = layout.rows(sample.now), layout.rows(sample.then)
        only = None if is_due else np.array(sorted(surprising))
        self.description = Description.of(now, then, self.description, only)
        self._surprises = self._readings = None
        if is_due:
            self.strays, self.version = 0, self.version + 1
            self.roles = (
                roles(self.description, now, then, sample.actions, self.roles, sample.times(buffer))
                if self.needs_roles
                else None
            )

    def _fit_encoders(self, batches: Batches, context: Context) -> None:
        leader, networks = context.network, [one for one in context.networks if isinstance(one, QNetwork)]
        if len(networks) < len(context.networks) or not all(one.can_convert() for one in networks):
            return
        readings = leader.encoder.updated(self.description, self.is_state())
        self._readings = readings = (
            leader.encoder.readings if readings == leader.encoder.readings and leader.encoder.is_measured else readings
        )
        for network in networks:
            if network.encoder.readings is readings:
                continue
            is_first = not network.encoder.is_measured
            if network.use_readings(readings, keeps_values=not is_first):
                context.converted.append(network)
            if is_first and network.head.codes and network.head.layer_norm:
                _draw_for_active_inputs(network, batches.read(batches.rows[:256]))

    def _fit_scale(self, batches: Batches, context: Context, is_due: bool, has_news: bool) -> None:
        network, settings, sizes, scale = context.network, self.settings, self.sizes, context.network.scale
        if has_news:
            rewards, discounts = self._rewards(batches, context, self.fresh)
            if not sizes.count and not scale.is_settled and settings.normalize_rewards:
                scale = scale._replace(offset=RewardSizes.offset(rewards, settings.gamma))
            sizes.take_in(scale._replace(unit=1.0).returns(rewards, discounts), discounts == 0, scale.offset)
            if not settings.normalize_rewards and sizes.largest() and (is_due or not sizes.median):
                slots = (
                    np.append(sample_slots(context.buffer, _LONGEST_WAIT), self.fresh)
                    if batches.slots is not None
                    else self.fresh
                )
                sizes.measure(self._rewards(batches, context, slots)[0])
        # What was learned in the units of an outlier is noise in any others, and is not converted.
        was_misled = sizes.has_outlier() and scale.unit > _TOLERATED * settings.n_steps * sizes.largest()
        if was_misled:
            scale = scale._replace(is_settled=False)
        if settings.normalize_rewards:
            assert self.description is not None
            counts = self.description.counts()[self.is_state()]
            final = 10 ** (np.count_nonzero(counts == 0) / max(int(np.sum(counts != 1)), 1))
            unit = max(sizes.top(final), scale.unit * scale.is_settled) or (abs(scale.offset) or 1.0) / final
        else:
            unit = sizes.typical(settings.n_steps) or scale.unit
        if not scale.is_settled or not 1 / _TOLERATED < unit / scale.unit < _TOLERATED:
            scale = ValueScale(float(np.float32(unit)), scale.offset, scale.is_settled or sizes.largest() > 0)
        pair = context.networks[:2]
        if any(getattr(one, "scale", scale) != scale for one in pair) and all(
            isinstance(one, QNetwork) and one.can_convert() for one in pair
        ):
            for one in pair:
                one.use_scale(scale, keeps_values=not was_misled)
            context.converted.append(network)
        if sizes.has_outlier():
            usual, limit = network.scale.offset * (1 - batches.discounts), (settings.n_steps + 3) * sizes.largest()
            batches.returns = np.clip(batches.returns, usual - limit, usual + limit)

    def _rewards(self, batches: Batches, context: Context, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards in some slots, or else in the batches, and the discount that follows each."""
        if batches.slots is None:
            return batches.returns.ravel(), batches.discounts.ravel()
        buffer: EpisodeReplayBuffer = context.buffer
        goes_on = buffer.dones.take(slots) <= buffer.timeouts.take(slots)
        rewards = buffer.rewards.take(slots)
        return rewards if context.normaliser is None else context.normaliser.normalize_reward(
            rewards
        ), self.settings.gamma * goes_on

    def state_dict(self) -> dict[str, Any]:
        keys = ("cursor", "total", "next_measure", "strays", "version", "roles", "drawn")
        described = None if self.description is None else self.description.state_dict()
        return {key: getattr(self, key) for key in keys} | {"description": described, "sizes": self.sizes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.description = state["description"] and Description(**state["description"])
        self.sizes = RewardSizes(**state["sizes"])


def _draw_for_active_inputs(network: QNetwork, observations: Any) -> None:
    """Scale a first layer with a layer norm as if it had been drawn for the inputs that turn out to be active."""
    values, layers = network.encoder.encode(observations)[1], network.q_net
    active = np.clip(np.count_nonzero(values, 1).mean(), 1, TYPICAL_ACTIVE)
    amounts = np.count_nonzero((values != 0) & (values != 1)) / max(int(np.count_nonzero(values)), 1)
    with torch.no_grad():
        layers.weights[0].mul_(math.sqrt(min(network.encoder.layout.width, TYPICAL_ACTIVE) / active))  # type: ignore[index]
        # The norm would hide the size of real inputs, but for biases that are about as large as they are.
        layers.biases[0].mul_(10**amounts)  # type: ignore[index]


def _centre_images(context: Context) -> None:
    """Give each network the mean image of replay, once: a later change would undo what it has learned."""
    centre = context.network.centre
    if is_new := not centre.is_measured():
        centre.measure(observations_at(context.buffer, sample_slots(context.buffer), NEXT))
    for number, network in enumerate(context.networks):
        for other in (module for module in network.modules() if isinstance(module, MeanImages)):
            # Q's target and a frozen prior network follow Q. Any other keeps the mean that it has learned with.
            if (is_new and number < 2) or not other.is_measured():
                other.load_state_dict(centre.state_dict())
