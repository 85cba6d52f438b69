"""Keeps the explorer's state key up to date, and counts by it each transition that replay stores."""

import math
from inspect import iscode
from typing import Any

import numpy as np

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import CURRENT, NEXT, Batches
from sb3_lmc.common.checks import InputError, known_names
from sb3_lmc.dqn.explore.settings import ExploreSettings
from sb3_lmc.dqn.parts import Context
from sb3_lmc.dqn.survey import Survey, in_pieces, observations_at, sample_slots
from sb3_lmc.exploration import MEASURES, AutomaticCounts, Novelty
from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.exploration.detours import Detours
from sb3_lmc.exploration.episodic_bonus import EpisodicBonus, within_reach
from sb3_lmc.exploration.observations import Layout, hashes
from sb3_lmc.exploration.state_key import StateKey

_REACH_SAMPLE = 32_768  # What a rare action changes shows only in many steps. It is measured until there are so many.
_MOST_PAIRS = 2**18
_PLAIN_STATE = ("version", "categorical", "tabular", "unrepeated", "pairs", "examples")


class Counter:
    """The counts, the episodic bonuses, and the key that says which observations are the same state to them.

    :param survey: Describes the observations.
    :param verbose: Whether to print what is counted, at first and whenever that changes.
    :ivar categorical: The key's, or 0 before there is one.
    :ivar unrepeated: From 0 where states often recur to 1 where a sample has fewer than two of each.
    :ivar tabular: How far the state is an index, in any form: the rest of the key's `exactness`.
    """

    survey: Survey

    def __init__(self, settings: ExploreSettings, numbering: ActionNumbers, seed: int, verbose: bool = False) -> None:
        self.settings, self.numbering, self.seed, self.verbose = settings, numbering, seed, verbose
        self.first_reward_step, self.said = -1, ""
        self._start()

    def _start(self) -> None:
        given = self.settings.novelty
        self.novelty: Novelty = MEASURES[given](self.seed) if isinstance(given, str) else given
        self.episodic = EpisodicBonus(self.numbering.count)
        self.version, self.categorical, self.tabular = -1, 0.0, 0.0
        self.key: StateKey | None = None
        self.unrepeated, self.detours = 0.0, Detours()
        self.pairs: dict[int, int] = {}  # for each (state, action) pair, its place in `examples`
        self.examples = np.zeros(0, np.int64)  # each pair's latest slot

    def configure(self, settings: ExploreSettings, survey: Survey) -> None:
        """Go on with these settings. With another key or novelty measure, replay is counted again."""
        earlier, self.settings, self.survey = self.settings, settings, survey
        if (settings.novelty, settings.state_key) != (earlier.novelty, earlier.state_key):
            self._start()

    def selected(self, observations: Any) -> Any:
        """A batch as the user's `state_key` gives it, or else as it is."""
        given = self.settings.state_key
        if given is None:
            return observations
        if not callable(given):
            if not isinstance(observations, dict):
                raise InputError("A `state_key` of names needs a Dict observation. Give a function of a batch instead.")
            known_names("name in `state_key`,", given, observations)
            return {name: observations[name] for name in given}
        found, rows = (
            given(observations),
            len(next(iter(observations.values())) if isinstance(observations, dict) else observations),
        )
        found = (
            {name: np.asarray(part) for name, part in found.items()} if isinstance(found, dict) else np.asarray(found)
        )
        if not all(
            part.shape[:1] == (rows,) and part.dtype.kind in "biuf"
            for part in (found.values() if isinstance(found, dict) else [found])
        ):
            raise InputError(
                "`state_key` gets a batch of observations, and must give an array of numbers with a row for each."
            )
        return found

    def states(self, observations: Any) -> Any:
        """A batch with nothing but its state in it."""
        selected = self.selected(observations)
        return selected if self.key is None else self.key.coarse(selected)

    def novelty_at(self, buffer: Any, slots: np.ndarray) -> np.ndarray:
        """The novelty of these transitions' next observations."""
        found = np.asarray(self.novelty.bonus(self.selected(observations_at(buffer, slots, NEXT))))
        if found.shape != slots.shape or not 0 <= found.min() <= found.max() < math.inf:
            raise InputError(
                f"{type(self.novelty).__name__}.bonus must give one finite number, 0 or more, for each row."
            )
        return found

    def draw(self, rng: np.random.Generator, filled: int, shape: tuple[int, int]) -> np.ndarray:
        """Slots to learn the bonus from. The share `tabular` is even over (state, action) pairs.

        In a table the edge of what is known is a few transitions among all, which a uniform draw would seldom reach.
        """
        slots, even = rng.integers(filled, size=shape), round(self.tabular * shape[1]) * bool(self.pairs)
        if even:
            slots[:, :even] = self.examples[rng.integers(len(self.pairs), size=(shape[0], even))] % filled
        return slots

    def catch_up(self, batches: Batches, context: Context) -> None:
        """Count the transitions that were stored since the last update."""
        buffer, survey, is_counted = context.buffer, self.survey, False
        if buffer.marks is None:
            buffer.marks = np.ones(buffer.rewards.shape, np.float32)
        if len(self.detours.flags) != buffer.marks.size:
            self.detours = Detours(buffer.marks.size)
        fresh = survey.fresh
        if self.version != survey.version:
            self.version = survey.version
            if is_counted := self._make_key(batches, context):
                for piece in in_pieces(buffer, np.arange(buffer.size() * buffer.n_envs)):
                    self._count(buffer, piece, self.selected(observations_at(buffer, piece, NEXT)))
        for piece in in_pieces(buffer, fresh):
            then = self.selected(observations_at(buffer, piece, NEXT))
            if not is_counted:
                self._count(buffer, piece, then)
            self._store_bonuses(buffer, piece, then)
        if self.first_reward_step < 0 and len(paid := np.flatnonzero(buffer.rewards.take(fresh) > 0)):
            self.first_reward_step = survey.total - len(fresh) + int(paid[0]) + 1

    def _make_key(self, batches: Batches, context: Context) -> bool:
        """Return whether the counts were dropped, and replay must be counted again."""
        survey, buffer, earlier = self.survey, context.buffer, self.key
        sample = survey.sample(batches, context)
        now, then = self.selected(sample.now), self.selected(sample.then)
        if self.settings.state_key is None:
            layout, description, counted = survey.layout(then, context), survey.description, survey.is_state()
        else:
            layout = Layout.of(then, with_images=False)
            description, counted = Description.of(layout.rows(now), layout.rows(then)), np.ones(layout.width, bool)
        assert description is not None
        steps = (now, sample.actions, sample.times(buffer)) if self.settings.state_key is None else None
        self.key = key = StateKey.of(layout, description, counted, then, steps, earlier)
        self.categorical, self.tabular = key.categorical, key.exactness - key.categorical
        self.unrepeated = min(2 * len(np.unique(digests := hashes(key.coarse(then)))) / len(digests), 1) ** 4
        if self.verbose and survey.total >= 500:
            summary = key.summary(survey.roles if self.settings.state_key is None else None)
            is_own = callable(self.settings.state_key)
            if summary != self.said:
                print(summary.replace("the observation", "what `state_key` gives") if is_own else summary)
            self.said = summary
        is_new = earlier is None or earlier.signature() != key.signature()
        if is_new:
            self.pairs = {}
        if self.categorical and (is_new or survey.total <= _REACH_SAMPLE):
            slots = sample_slots(buffer, _REACH_SAMPLE)
            before, after = (self.states(observations_at(buffer, slots, which)) for which in (CURRENT, NEXT))
            self.episodic.reach = within_reach(before, after, self.numbering.outputs(buffer.actions_at(slots)))
        elif is_new:
            self.episodic.reach = np.zeros(0, int)
        if isinstance(self.novelty, AutomaticCounts):
            return self.novelty.use_key(key)
        return (survey.total <= 2 * _REACH_SAMPLE and self.novelty.calibrate(then)) or earlier is None

    def _count(self, buffer: Any, slots: np.ndarray, then: Any) -> None:
        """Count these transitions' next observations, and the first ones of the episodes that begin among them."""
        self.novelty.observe(then)
        if len(firsts := slots[buffer.starts_at(slots)]):
            self.novelty.observe(self.selected(observations_at(buffer, firsts, CURRENT)))

    def _store_bonuses(self, buffer: Any, slots: np.ndarray, then: Any) -> None:
        """Give these transitions their episodic bonuses, and note each as an example of its pair."""
        buffer.marks.put(slots, 1)
        if self.key is None or not self.key.exactness:
            return
        now, actions = self.states(observations_at(buffer, slots, CURRENT)), buffer.actions_at(slots)
        choices = list(map(tuple, self.numbering.outputs(actions).tolist()))
        actions = hashes(actions).view(np.int64) if self.numbering.groups else actions
        if self.categorical:
            envs, starts = (slots % buffer.n_envs).tolist(), buffer.starts_at(slots).tolist()
            states = (now, self.key.coarse(then))
            buffer.marks.put(
                slots, self.episodic.bonuses(envs, starts, *states, choices, self.settings.discovery_bonus)
            )
            if self.settings.imitation_margin:
                self.detours.take_in(slots.tolist(), envs, starts, hashes(now).tolist(), actions.tolist())
        if self.tabular and len(self.pairs) < _MOST_PAIRS:
            pairs = (hashes(now).view(np.int64) + actions).tolist()
            places = [self.pairs.setdefault(pair, len(self.pairs)) for pair in pairs]
            if len(self.examples) < len(self.pairs):
                self.examples = np.resize(self.examples, 2 * len(self.pairs))
            self.examples[places] = slots

    def statistics(self) -> dict[str, float]:
        """What goes into the log."""
        found = {
            "explore/distinct_states": self.novelty.distinct(),
            "explore/first_reward_step": self.first_reward_step,
        }
        return {name: round(value) for name, value in found.items() if value is not None and value >= 0}

    def state_dict(self) -> dict[str, Any]:
        """What `save` keeps."""
        state = {key: getattr(self, key) for key in (*_PLAIN_STATE, "first_reward_step")}
        state |= {"key": self.key and self.key.state_dict(), "episodic": self.episodic.state_dict()}
        return state | {
            "detours": self.detours.state_dict(),
            "novelty": self.novelty.state_dict(),
            "by": self._counted_by(),
        }

    def _counted_by(self) -> tuple[str, Any]:
        given = self.settings.state_key
        if code := getattr(given, "__code__", None):
            given = [code.co_code.hex(), *code.co_names, *(repr(one) for one in code.co_consts if not iscode(one))]
        return type(self.novelty).__name__, type(given).__name__ if callable(given) else given

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave, unless that was counted by another key or measure."""
        self.first_reward_step = state["first_reward_step"]
        if state["by"] == self._counted_by():
            vars(self).update({key: state[key] for key in _PLAIN_STATE})
            self.key = state["key"] and StateKey(**state["key"])
            self.episodic.load_state_dict(state["episodic"])
            self.detours.load_state_dict(state["detours"])
            self.novelty.load_state_dict(state["novelty"])
            if isinstance(self.novelty, AutomaticCounts):
                self.novelty.key, self.novelty.has_own_key = self.key, False
