"""The parts of the explore preset, against hand-worked cases."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_lmc import EpsilonDQN
from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.selectors import LONGEST_EPISODE, BestEpisodesSelector
from sb3_lmc.dqn import Situation
from sb3_lmc.dqn.explore.actor import ExplorerActor
from sb3_lmc.dqn.explore.intrinsic_value import Explorer
from sb3_lmc.dqn.explore.settings import ExploreSettings
from sb3_lmc.dqn.parts import Context
from sb3_lmc.exploration.episodic_bonus import IDLE, Marks, within_reach
from sb3_lmc.exploration.observations import kinds_in
from sb3_lmc.networks.encoder import InputCode
from tests.dqn.envs import RandomEnv


def dense(code, observations):
    """The code as a dense array, on which the kernel and torch must agree."""
    tensors = {key: torch.tensor(part) for key, part in observations.items()}
    results = []
    for positions, values in (code.encode(observations), code(tensors)):
        results.append(np.zeros((len(positions), code.size), np.float32))
        np.add.at(results[-1], (np.arange(len(positions))[:, None], np.asarray(positions)), np.asarray(values))
    np.testing.assert_allclose(*results, atol=1e-6)
    return results[0]


def test_the_input_code_tells_codes_from_amounts_and_takes_late_values():
    space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Box(0, 255, (2,), np.uint8), c=spaces.Box(0, 1, (1,)))
    code = InputCode(space)
    code.measure({"a": np.array([0, 1]), "b": np.uint8([[1, 0], [2, 5]]), "c": np.float32([[0.25], [0.75]])})
    rows = dense(code, {"a": np.array([-1, 0]), "b": np.uint8([[0, 2], [200, 0]]), "c": np.float32([[0.5], [1.0]])})
    # Three inputs for a, twelve for each number of b, one for c, and then the spare ones.
    assert {place: rows[0, place] for place in np.flatnonzero(rows[0])} == {0: 1, 16: 1}
    first, real, late = np.flatnonzero(rows[1])
    assert (first, real, rows[1, real], rows[1, late]) == (1, 27, 4, 1) and late > 27


def test_a_batch_of_listed_codes_is_encoded_as_in_torch():
    space = spaces.Dict(a=spaces.MultiDiscrete([3, 2, 2], start=[-1, 4, 0]), b=spaces.Box(0, 3, (5,), np.uint8), seed=0)
    samples = [space.sample() for _ in range(40)]
    batch = {key: np.array([sample[key] for sample in samples]) for key in space}
    assert dense(InputCode(space), batch).sum(1).tolist() == (3 + np.count_nonzero(batch["b"], 1)).tolist()


def test_floats_count_as_codes_until_a_fraction_appears():
    env = RandomEnv(one_hot=True)
    model = EpsilonDQN("MlpPolicy", env, input_code="auto", learning_starts=0, seed=0).learn(20)
    assert model.q_net.code.reading[0].all()
    env.one_hot, model._trainer.parts["inputs"].next_measure = False, -1
    assert not model.learn(8).q_net_target.code.reading[0].any()


def marks_of(steps, bonus=0.0, reach=()):
    """Each step is (starts its episode, observation, action, next observation)."""
    marks = Marks(3)
    marks.reach = np.array(reach, int)
    starts, now, actions, then = zip(*steps, strict=True)
    return marks.mark([0] * len(steps), starts, np.array(now), np.array(then), actions, bonus)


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
    selector, actor = BestEpisodesSelector(length, 1, share=1), ExplorerActor(Fixed((0, 0), ExploreSettings()))
    situation, drawn = Situation(np.ones((1, 2)), None, 2, None, 0.0, np.random.default_rng(0)), {}
    for step in range(length):
        (memory,) = actor.recall(situation, [step == 0])
        drawn.setdefault(id(memory), (step, memory))
        actor.observe(np.zeros(1), np.array([False]))
        selector.stored(step, np.array([step == 500], float), np.array([False]))
    assert [step for step, _ in drawn.values()] == [0, LONGEST_EPISODE]
    assert np.flatnonzero(selector.returns == 1).tolist() == list(range(401, 501))


@pytest.mark.parametrize(
    ("rewards", "lifted"), [((0, 0, 1), False), ((-1, -1, 0), False), ((1, 1, 0), True), ((-1, -2, 0), True)]
)
def test_the_loop_breaker_has_no_limit_only_where_steps_pay_on_the_way(rewards, lifted):
    actor = ExplorerActor(Fixed((0, 0), ExploreSettings()))
    situation = Situation(np.ones((1, 2)), None, 2, None, 0.0, np.random.default_rng(0))
    actor.recall(situation, [True])
    for reward, done in zip(rewards, (False, False, True), strict=True):
        actor.observe(np.array([reward]), np.array([done]))
    assert (max(actor.begin_episode(situation)["slack"] for _ in range(50)) > 16) == lifted
    assert (actor.best_slack() > 16) == lifted


@pytest.mark.parametrize(
    ("settings", "ever_new", "games", "share"),
    [
        ({}, True, [(1, 0), (1, 0), (0, 0)] * 4, 1 / 11),  # The odds go from 1 : 1 to 0.1 : 1.
        ({"explore_share": 0.8, "step_back": 0.5}, True, [(1, 0)] * 6, 2 / 3),
        ({}, True, [(1, 0)] * 5, 0.5),
        ({}, True, [(1, 0), (0, 0)] * 8, 0.5),
        ({}, True, [(0, 1)] * 8, 0.5),
        ({}, False, [(1, 0)] * 8, 0.5),
        ({"step_back": 0}, True, [(1, 0)] * 8, 0.5),
        ({"explore_share": 1}, True, [(1, 0)] * 8, 1),
    ],
)
def test_the_explorer_steps_back_only_where_it_scores_on_boards_that_seldom_recur(settings, ever_new, games, share):
    settings = ExploreSettings(**{"explore_share": 0.5, "step_back": 0.9} | settings)
    actor = ExplorerActor(Fixed((0, 0), settings, ever_new=ever_new))
    situation = Situation(np.ones((1, 2)), None, 2, None, 0.0, np.random.default_rng(0))
    for rewards in games:
        actor.recall(situation, [True])[0]["explores"] = True
        for reward, done in zip(rewards, (False, True), strict=True):
            actor.observe(np.array([reward]), np.array([done]))
    episodes = [actor.begin_episode(situation) for _ in range(1000)]
    assert actor.statistics()["rollout/explorer_share"] == pytest.approx(share)
    assert np.mean([episode["explores"] for episode in episodes]) == pytest.approx(share, abs=0.04)
    slacks = {actor.best_slack(), *(episode["slack"] for episode in episodes)}
    assert (slacks == {3}) == (share < settings.explore_share)


@pytest.mark.parametrize(("lead", "slack"), [(0.04, 0), (0.06, 16)])
def test_slack_is_deployed_only_with_a_lead_of_a_standard_error(lead, slack):
    actor = ExplorerActor(Fixed((0, 0), ExploreSettings()))
    for key, mean in {0: 0.5, 16: 0.5 + lead}.items():
        actor.returns[key].extend([mean - 0.2, mean + 0.2] * 8)  # 0.2 / sqrt(16) = 0.05
    assert actor.best_slack() == slack


def test_within_reach_is_what_a_rare_action_changes_locally():
    rng, actions = np.random.default_rng(0), np.arange(300) % 3
    then, works = np.zeros((300, 20)), np.arange(300) < 30
    then[actions == 0, :2] = 1  # always works
    then[works & (actions == 1), 5:7], then[1, 9] = 1, 1  # seldom works, and once changes something else too
    then[works & (actions == 2), 10:] = rng.integers(1, 5, (10, 10))  # seldom works, and changes half of the view
    assert within_reach(np.zeros_like(then), then, actions).tolist() == [5, 6]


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
    buffer = EpisodeReplayBuffer(9, spaces.Discrete(4), spaces.Discrete(2))
    for now, then, ends in ((0, 1, False), (1, 1, False), (1, 2, True)):
        buffer.add(now, then, 0, 1e6, ends, [{}])
    explorer = Explorer(ExploreSettings(explorer_gamma=0.9), None, 2, seed=0)
    explorer.transform(buffer.draw(1, 1), Context(buffer, None, None, None, None))
    explorer.mean_future = 2.0
    batches = explorer.bonus_batch(np.array([[0, 2]]), buffer)
    # The counts are 2 and 1, so the mean bonus is 0.75.
    assert batches.returns[0] == pytest.approx([0.1 * 0.5 / 0.75, 0.1 / 0.75 + 0.9 * 2])
    assert batches.discounts[0] == pytest.approx([0.9, 0])


@dataclasses.dataclass
class Fixed:
    """A learner with the same values everywhere, and a guide whose W it is."""

    row: tuple
    settings: ExploreSettings = None
    wanted: int = 0
    ever_new: bool = False
    aliased = True

    def values(self, observations):
        return np.tile(np.array(self.row, float), (len(observations), 1, 1))

    def learner(self, compiled):
        return self

    def task_weight(self):
        return self.settings.task_weight

    def trials(self, observations):
        return self.wanted, np.zeros(len(observations), np.uint64)


def test_the_explorer_tries_each_action_in_a_context_before_it_trusts_w():
    actor = ExplorerActor(Fixed((4, 0, 3), ExploreSettings(task_weight=0), wanted=2))
    situation = Situation(np.ones((1, 2)), Fixed((0, 1, 0)), 3, None, 0.0, np.random.default_rng(0), training=True)
    assert actor.explore(situation, [{"explores": True, "slack": 0}]) == 0
    assert actor.explore(situation, [{"explores": False, "slack": 0}]) == 1  # The other role's tries count too.
    assert [actor.explore(situation, [{"explores": True, "slack": 0}])[0] for _ in range(6)] == [2, 0, 2, 1, 0, 0]


def test_the_two_roles_and_the_loop_breaker():
    actor = ExplorerActor(Fixed((4, 0, 3.6), ExploreSettings(loop_breaker=0.5)))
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
    actor, state, actions = ExplorerActor(Fixed((), ExploreSettings(loop_breaker=0.4))), None, []
    masks = np.array([[False, True, False, True]])
    situation = Situation(np.ones((1, 2)), Fixed((50, 0, -50, 1)), 4, masks, 0.0, np.random.default_rng(0))
    for _ in range(4):
        action, state = actor.predict(situation, 1, state, None, deterministic=True)
        actions.append(action.item())
    assert actions == [3, 3, 3, 1]


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_advantage_learning_widens_the_gaps_and_reward_units_leave_q_as_it_is(backend):
    def values(**settings):
        plain = {"net_arch": [], "gamma": 0.5, "loss": "mse", "target_update_gradient_steps": 20, "learning_rate": 0.03}
        model = EpsilonDQN("MlpPolicy", RandomEnv(spaces.Discrete(1)), backend=backend, seed=0, **plain | settings)
        for action in [0] * 18 + [1, 2]:  # Action 1 ends the episode, and action 2 costs double.
            model.replay_buffer.add(0, 0, action, -2.0 if action == 2 else -1.0, action == 1, [{}])
        model.train(500, 64)
        return model.q_values(0)[0]

    assert values(normalize_rewards=True) == pytest.approx([-1.5, -1, -2.5], abs=0.05)
    assert values(advantage_learning=0.5) == pytest.approx([-2, -1, -4], abs=0.1)
