"""The parts of the explore preset, against hand-worked cases."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

from sb3_lmc import ULMCDQN, EpsilonDQN
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.selectors import LONGEST_EPISODE, BestEpisodesSelector
from sb3_lmc.dqn import Situation
from sb3_lmc.dqn.explore.actor import NO_LIMIT, ExplorerActor
from sb3_lmc.dqn.explore.counting import Counter
from sb3_lmc.dqn.explore.intrinsic_value import Explorer
from sb3_lmc.dqn.explore.settings import ExploreSettings
from sb3_lmc.exploration.detours import Detours
from sb3_lmc.exploration.episodic_bonus import IDLE, EpisodicBonus, within_reach
from sb3_lmc.exploration.observations import kinds_in
from tests.dqn.envs import RandomEnv


def marks_of(steps, bonus=0.0, reach=()):
    """Each step is (starts its episode, observation, action, next observation)."""
    marks = EpisodicBonus(3)
    marks.reach = np.array(reach, int)
    starts, now, actions, then = zip(*steps, strict=True)
    return marks.bonuses([0] * len(steps), starts, np.array(now), np.array(then), list(zip(actions)), bonus)


def test_marks_by_hand():
    # Action 0 changes nothing. Action 1 goes to a new view, then back. Each count starts at 1.
    steps = [(True, [5], 0, [5]), (False, [5], 1, [6]), (False, [6], 1, [5]), (True, [5], 1, [6])]
    assert marks_of(steps) == pytest.approx([0, (4 / 5) / (2 / 2), 0, (6 / 7) / (4 / 4)])


def test_a_rare_action_is_idle_when_it_fails_and_earns_once_with_the_same_kinds():
    a, b, c, d = ([row, [0, 0]] for row in ([1, 2], [2, 1], [0, 1], [1, 0]))
    moves = [(False, a, 0, b), (False, b, 0, a)] * 10
    found = marks_of([(True, a, 0, a), *moves, *[(False, a, 1, a)] * 9, (False, a, 1, c), (False, c, 1, d)])
    assert found[0] == 0 and found[-3] == IDLE
    assert found[-2:] == pytest.approx([(24 / 34) / (2 / 11), 1])


def test_a_discovery_counts_once_an_episode_and_more_when_few_episodes_make_it():
    empty, key, moved = ([row, [0, 0]] for row in ([0, 0], [0, 7], [7, 0]))
    steps = [(True, empty, 0, empty)] * 4 + [(False, empty, 0, key), (False, key, 0, moved), (True, empty, 0, key)]
    assert marks_of(steps, 10) - marks_of(steps) == pytest.approx([0] * 4 + [10 * 4**0.5, 0, 10 * (5 / 2) ** 0.5])
    # The first cell is within reach, so there the key is a discovery again, at half the worth.
    assert (marks_of(steps, 10, [0]) - marks_of(steps, 10))[5] == pytest.approx(5 * 4**0.5)


def test_kinds_ignore_places_in_a_grid_but_not_in_a_vector():
    grid = np.zeros((4, 5, 5, 2), np.uint8)
    grid[0, 0, 0] = grid[1, 3, 4] = grid[1, 2, 2] = (1, 2)
    grid[2, 0, 0], grid[3, 0, 0], grid[3, 1, 1] = (2, 1), (1, 0), (0, 2)
    stacked = np.concatenate([grid] * 4, 3)  # more channels than rows
    forms = (grid, stacked, *(np.moveaxis(one, 3, 1) for one in (grid, stacked)), {"view": grid, "lives": np.ones(4)})
    for form in forms:
        sets = list(map(frozenset, kinds_in(form)))
        assert sets[0] == sets[1] and len(set(sets)) == 3
    assert len(set(map(frozenset, kinds_in(np.array([[1, 2], [2, 1], [1, 1]]))))) == 3


def test_an_endless_episode_starts_afresh_in_each_part():
    length = LONGEST_EPISODE + 1
    marks = marks_of([(step == 0, [step % 2], 0, [1 - step % 2]) for step in range(length)])
    assert np.flatnonzero(marks).tolist() == [0, LONGEST_EPISODE]
    selector, actor = BestEpisodesSelector(length, 1, share=1), actor_of()
    situation, drawn = Situation(np.ones((1, 2)), None, 2, None, 0.0, np.random.default_rng(0)), {}
    for step in range(length):
        (memory,) = actor.recall(situation, [step == 0])
        drawn.setdefault(id(memory), (step, memory))
        actor.observe(np.zeros(1), np.array([False]))
        selector.stored(step, np.array([step == 500], float), np.array([False]))
    assert [step for step, _ in drawn.values()] == [0, LONGEST_EPISODE]
    assert np.flatnonzero(selector.returns == 1).tolist() == list(range(401, 501))


def play(actor, rewards, **memory):
    """An episode with these rewards, and with these entries in its memory. Return that."""
    situation = Situation(np.ones((1, 2)), None, 2, None, 0.0, np.random.default_rng(len(actor.returns[0])))
    (own,) = actor.recall(situation, [True])
    own.update(memory)
    for step, reward in enumerate(rewards, 1):
        actor.observe(np.array([reward]), np.array([step == len(rewards)]))
    return own


@pytest.mark.parametrize(
    ("settings", "unrepeated", "games", "share"),
    [
        ({}, 1, [(1, 0), (1, 0), (0, 0)] * 4, 1 / 11),  # The odds go from 1 : 1 to 0.1 : 1.
        ({"explore_share": 0.8, "step_back": 0.5}, 1, [(1, 0)] * 6, 2 / 3),
        ({}, 1, [(1, 0)], 0.41 / 0.91),  # One game counts as a tenth of the games, which is a fifth of enough.
        ({}, 1, [(0, 1)] * 8, 0.5),
        ({}, 0, [(1, 0)] * 8, 0.5),
        ({"step_back": 0}, 1, [(1, 0)] * 8, 0.5),
        ({"explore_share": 1}, 1, [(1, 0)] * 8, 1),
    ],
)
def test_the_explorer_steps_back_as_far_as_it_scores_on_boards_that_seldom_recur(settings, unrepeated, games, share):
    actor = actor_of(unrepeated=unrepeated, **{"explore_share": 0.5, "step_back": 0.9} | settings)
    for rewards in games:
        play(actor, rewards, explores=True)
    situation = Situation(np.ones((1, 2)), None, 2, None, 0.0, np.random.default_rng(0))
    assert actor.statistics()["rollout/explorer_share"] == pytest.approx(share)
    assert np.mean([actor.begin_episode(situation)["explores"] for _ in range(1000)]) == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize(("lead", "repeats"), [(0.04, 0), (0.06, 16)])
def test_repeats_are_allowed_only_with_a_lead_of_a_standard_error(lead, repeats):
    actor = actor_of()
    for key, mean in {0: 0.5, 16: 0.5 + lead}.items():
        actor.returns[key].extend([mean - 0.2, mean + 0.2] * 8)  # 0.2 / sqrt(16) = 0.05
    assert actor.best_repeats() == repeats


def test_the_deployed_policy_gets_its_share_of_the_steps_and_has_no_epsilon():
    actor = actor_of(loop_breaker=0.5)
    episodes = [play(actor, [0.0] * 10) for _ in range(100)]
    assert sum(one["slack"] == NO_LIMIT for one in episodes) == pytest.approx(8, abs=1)
    situation = Situation(np.ones((2, 2)), Fixed((0, 1, 0)), 3, None, 1.0, np.random.default_rng(0))
    memories = [{"explores": False, "slack": slack, "tries": {}} for slack in (NO_LIMIT, 16)]
    actions = np.array([actor.explore(situation, memories) for _ in range(30)])
    assert [set(column) for column in actions.T] == [{1}, {0, 1, 2}]


@pytest.mark.parametrize(("own", "advised"), [([0, 0, 0, 1, 0], True), ([1, 0, 1, 1, 1], False), ([0, 0], False)])
def test_memory_is_advised_only_where_it_clearly_earns_more(own, advised):
    actor = actor_of(loop_breaker=0.5)
    actor.returns[0].extend([0.9, 1.0] * 5)
    actor.returns[NO_LIMIT].extend(own)
    assert actor.statistics()["deployed/ep_rew_mean"] == np.mean(own)
    assert ("`memory=True`" in (actor.advice() or "")) == advised


def test_a_step_is_a_detour_if_the_episode_soon_comes_back_and_chooses_otherwise():
    # Two bumps into a wall and a turn there and back, then a way on. A state that recurs late is no sign of one.
    steps = [("a", 0), ("a", 0), ("a", 1), ("b", 2), ("a", 3), *[(str(k), 0) for k in range(8)], ("a", 0), ("a", 1)]
    states, actions = zip(*steps, strict=True)
    detours, starts = Detours(20), [True, *[False] * 13, True]
    for piece in (slice(0, 2), slice(2, 15)):
        slots = list(range(15))[piece]
        detours.take_in(slots, [0] * len(slots), starts[piece], list(map(hash, states[piece])), actions[piece])
        detours.load_state_dict(detours.state_dict())
    assert np.flatnonzero(detours.flags).tolist() == [0, 1, 2]


def test_an_episodes_quality_runs_from_the_mean_score_to_halfway_to_the_highest():
    selector = BestEpisodesSelector(capacity=6, n_envs=1, share=1)
    for slot, reward in enumerate([-12, -13, -11, -1, -8]):
        selector.stored(slot, np.array([reward], float), np.array([True]))
    assert selector.quality(np.arange(6)).tolist() == [0, 0, 0, 1, 0.25, 0]


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_margin_parts_an_action_from_its_best_rival(backend):
    class Imitating(EpsilonDQN):
        def _prepare(self, batches):
            batches.margins = 3.0 * (batches.actions == 0)

    plain = {"net_arch": [], "loss": "mse", "learning_rate": 0.02, "backend": backend, "seed": 0}
    model = Imitating("MlpPolicy", RandomEnv(spaces.Discrete(1)), **plain)
    for action, reward in enumerate([0.0, 0.0, -4.0]):
        model.replay_buffer.add(0, 0, action, reward, True, [{}])
    model.train(700, 256)
    # a² + b² + (b + 3 - a)² is least at a = 1, b = -1.
    assert model.q_values(0)[0] == pytest.approx([1, -1, -4], abs=0.1)


def test_within_reach_is_what_a_rare_action_changes_locally():
    rng, actions = np.random.default_rng(0), np.arange(300) % 3
    then, works = np.zeros((300, 20)), np.arange(300) < 30
    then[actions == 0, :2] = 1  # always works
    then[works & (actions == 1), 5:7], then[1, 9] = 1, 1  # seldom works, and once changes something else too
    then[works & (actions == 2), 10:] = rng.integers(1, 5, (10, 10))  # seldom works, and changes half of the view
    assert within_reach(np.zeros_like(then), then, actions[:, None]).tolist() == [5, 6]


def test_a_costly_success_is_among_the_best_episodes_and_doing_nothing_is_not():
    selector, rewards = BestEpisodesSelector(capacity=1200, n_envs=1, share=1), np.full(1200, -0.1)
    rewards[600:900], rewards[1050] = 0, 1
    for slot in range(1200):
        selector.stored(slot, rewards[slot : slot + 1], np.array([slot % 300 == 299]))
    assert set(selector.choose(np.random.default_rng(0), 1200, (50, 40)).flat) == set(range(951, 1051))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (100, -1)])
def test_a_share_of_each_batch_is_from_the_tail_of_the_best_episodes(scale, shift):
    selector = BestEpisodesSelector(capacity=1000, n_envs=1, share=0.25)
    for slot in range(1000):  # episodes of 200 steps: the second pays 1, and the fourth next to nothing
        selector.stored(
            slot, scale * np.array([{399: 1, 799: 0.01}.get(slot, 0) + shift]), np.array([slot % 200 == 199])
        )
    slots = selector.choose(np.random.default_rng(0), 1000, (200, 40))
    assert set(slots[:, :10].flat) == set(range(300, 400))
    assert slots[:, 10:].mean() == pytest.approx(500, abs=15)


@pytest.mark.parametrize("together", [1, 3, 4, 16])
def test_a_new_best_episode_is_drawn_after_16_updates_however_they_are_grouped(together):
    selector, rng = BestEpisodesSelector(capacity=3, n_envs=1, share=1), np.random.default_rng(0)
    for slot in range(2):
        selector.stored(slot, np.zeros(1), np.array([True]))
    selector.choose(rng, 2, (together, 8))
    selector.stored(2, np.ones(1), np.array([True]))
    for _ in range(together, 16, together):
        selector.choose(rng, 3, (together, 8))
    assert (selector.choose(rng, 3, (together, 8)) == 2).all()


def test_ws_target_is_the_bonus_of_the_moment_and_goes_on_past_a_termination():
    env = RandomEnv(spaces.Discrete(4))
    model = ULMCDQN("MlpPolicy", env, preset="explore", explorer_kwargs={"explorer_gamma": 0.9}, seed=0)
    buffer, explorer = model.replay_buffer, model._trainer.parts["explorer"]
    for now, then, ends in ((0, 1, False), (1, 1, False), (1, 2, True)):
        buffer.add(now, then, 0, 1e6, ends, [{}])
    model.train(1, 1)
    explorer.mean_future, explorer.mean_bonus, explorer.updates = 2.0, 0.0, 0
    batches = explorer.bonus_batch(np.array([[0, 2]]), buffer)
    # The counts are 2 and 1, so the mean bonus is 0.75.
    assert batches.returns[0] == pytest.approx([0.1 * 0.5 / 0.75, 0.1 / 0.75 + 0.9 * 2])
    assert batches.discounts[0] == pytest.approx([0.9, 0])


@dataclasses.dataclass
class Fixed:
    """A learner with the same values everywhere."""

    row: tuple

    def values(self, observations):
        return np.tile(np.array(self.row, float), (len(observations), 1, 1))


def actor_of(intrinsic=(0, 0), unrepeated=0, **settings):
    """An actor on categorical observations, whose intrinsic values are the same everywhere."""
    settings = ExploreSettings(**settings)
    explorer = Explorer(settings, Counter(settings, ActionNumbers(spaces.Discrete(len(intrinsic))), seed=0))
    explorer.counter.categorical, explorer.counter.unrepeated = 1.0, unrepeated
    explorer.learner = lambda compiled: Fixed(intrinsic)
    return ExplorerActor(explorer)


def test_the_explorer_tries_each_action_in_a_context_before_it_trusts_w():
    actor = actor_of((4, 0, 3), task_weight=0, first_tries=2)
    actor.explorer.counter.episodic.reach = np.array([0])
    situation = Situation(np.ones((1, 2)), Fixed((0, 1, 0)), 3, None, 0.0, np.random.default_rng(0), training=True)
    assert actor.explore(situation, [{"explores": True, "slack": 0}]) == 0
    assert actor.explore(situation, [{"explores": False, "slack": 0}]) == 1  # The other role's tries count too.
    assert [actor.explore(situation, [{"explores": True, "slack": 0}])[0] for _ in range(6)] == [2, 0, 2, 1, 0, 0]


def test_the_two_roles_and_the_loop_breaker():
    actor = actor_of((4, 0, 3.6), loop_breaker=0.5, memory=True)
    situation = Situation(np.ones((2, 2)), Fixed((0, 1, 0.6)), 3, None, 0.0, np.random.default_rng(0))
    memories = [{"explores": explores, "slack": 0, "tries": {}} for explores in (True, False)]
    assert actor.scores(situation, memories) == pytest.approx(np.array([[1, 0.3, 1.08], [0, 1, 0.6]]))
    actions, state = [], None
    for step in range(7):
        action, state = actor.predict(situation, 2, state, np.array([False, step == 3]), deterministic=True)
        actions.append(action)
    # Each try costs half of the spread, which is 1.
    assert np.transpose(actions).tolist() == [[1, 2, 1, 2, 0, 1, 2], [1, 2, 1, 1, 2, 1, 2]]


def test_an_illegal_action_neither_wins_nor_widens_the_loop_breakers_spread():
    actor, state, actions = actor_of(loop_breaker=0.4, memory=True), None, []
    masks = np.array([[False, True, False, True]])
    situation = Situation(np.ones((1, 2)), Fixed((50, 0, -50, 1)), 4, masks, 0.0, np.random.default_rng(0))
    for step in range(4):
        action, state = actor.predict(situation, 1, state, [step == 0], deterministic=True)
        actions.append(action.item())
    assert actions == [3, 3, 3, 1]


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_advantage_learning_and_the_value_scale_leave_q_in_the_envs_units(backend):
    def values(**settings):
        plain = {"net_arch": [], "gamma": 0.5, "loss": "mse", "target_update_gradient_steps": 20, "learning_rate": 0.03}
        model = EpsilonDQN("MlpPolicy", RandomEnv(spaces.Discrete(1)), backend=backend, seed=0, **plain | settings)
        for action in [0] * 18 + [1, 2]:  # Action 1 ends the episode, and action 2 costs double.
            model.replay_buffer.add(0, 0, action, -2.0 if action == 2 else -1.0, action == 1, [{}])
        model.train(500, 64)
        return model.q_values(0)[0], model._acting_learner().values(np.zeros(1, int))[0, 0]

    assert values(normalize_rewards=True)[0] == pytest.approx([-1.5, -1, -2.5], abs=0.05)
    shown, learned = values(advantage_learning=0.5)
    assert shown == pytest.approx([-1.5, -1, -2.5], abs=0.05)
    assert learned == pytest.approx([-2, -1, -4], abs=0.1)
