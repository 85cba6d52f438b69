"""Each part on its own, with no agent."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_lmc.buffers.batches import Batches
from sb3_lmc.buffers.pairs import PairIndex
from sb3_lmc.buffers.selectors import EvenSelector, Selector
from sb3_lmc.dqn import Actor, MlpPolicy, Situation
from sb3_lmc.dqn.actors import SampleActor
from sb3_lmc.dqn.learners import CompiledLearner, TorchLearner
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.optim import LMC

RULE = UpdateRule()


class Table:
    """A learner with two members. The first likes action 0, the second action 1, and their mean action 2."""

    shift = 0

    def values(self, observations, held=None, noise=None):
        table = np.roll([[5.0, 0, 4], [0, 6, 4]], self.shift if held is None else held[0], 1)
        return np.tile(table, (len(observations), 1, 1))

    def snapshot(self):
        return [self.shift]


def situation(rows, learner=None, masks=None, epsilon=0.0):
    return Situation(np.zeros(rows), learner or Table(), 3, masks, epsilon, np.random.default_rng(0))


def test_an_actor_explores_by_the_maximum_and_exploits_by_the_mean():
    actor = Actor()
    assert (actor.explore(situation(1), [{}]).item(), actor.exploit(situation(1), [{}]).item()) == (1, 2)
    actions = actor.explore(situation(9000, masks=np.tile([True, False, True], (9000, 1)), epsilon=0.4), [{}] * 9000)
    assert np.bincount(actions) / 9000 == pytest.approx([0.8, 0, 0.2], abs=0.02)


def test_a_sample_is_held_until_its_episode_ends_and_is_in_the_actors_state():
    learner, actor, twin = Table(), SampleActor(lambda _: 0, hold=True), SampleActor(lambda _: 0, hold=True)
    now = situation(2, learner)
    assert actor.explore(now, actor.recall(now, [True, True])).tolist() == [0, 0]
    learner.shift = 1
    twin.load_state_dict(actor.state_dict())
    assert twin.explore(now, twin.recall(now, [False, True])).tolist() == [0, 1]


def test_selectors_draw_evenly_over_slots_or_over_pairs():
    pairs, rng = PairIndex(), np.random.default_rng(0)
    for slot, key in enumerate([7, 7, 7, 9]):
        pairs.add(key, slot)
    for selector, chances in ((Selector(), [1 / 4] * 4), (EvenSelector(pairs), [1 / 6] * 3 + [1 / 2])):
        assert np.bincount(selector.choose(rng, 4, (2, 10_000)).ravel()) / 20_000 == pytest.approx(chances, abs=0.01)


def linear_policy(members, net_arch=()):
    """Q is zero everywhere if there are no hidden layers, and the optimizer is plain gradient descent at rate 0.1."""
    torch.manual_seed(0)
    head = {"members": members, "frozen_features": True}
    policy = MlpPolicy(spaces.Box(-9, 9, (2,)), spaces.Discrete(2), lambda _: 0.1, net_arch=list(net_arch), head=head)
    for weight in policy.parameters():
        weight.data *= bool(net_arch)
    policy.optimizer = LMC(policy.q_net.parameters(), lr=0.1, inverse_temperature=math.inf)
    return policy


def one_batch(*targets):
    """Action 0 at the observation (2, 2), with a target for each member."""
    table, zeros = np.float32([[2, 2]]), np.zeros((1, 1), np.float32)
    offsets = np.float32([[targets]])
    return Batches(
        np.arange(1),
        table.__getitem__,
        np.zeros((2, 1, 1), int),
        np.zeros((1, 1), int),
        zeros,
        zeros,
        target_offsets=offsets,
    )


@pytest.mark.parametrize("kind", [TorchLearner, CompiledLearner])
def test_each_chains_gradient_is_clipped_by_its_own_norm(kind):
    # A gradient is -2 target (2, 2, 1), of norm 6 |target|. After a step of 0.1, Q is 0.1 * 3 * the clipped norm.
    learner = kind(linear_policy(2))
    assert learner.update(one_batch(0.1, 100), RULE._replace(max_grad_norm=2.0)) == pytest.approx((5000.005, 0))
    assert learner.values(np.float32([[2, 2]]))[0] == pytest.approx(np.array([[0.18, 0], [0.6, 0]]), abs=1e-5)

    def first_chain(other_target):
        learner = kind(linear_policy(3, [4, 5]))
        learner.update(one_batch(9, other_target, other_target), RULE._replace(max_grad_norm=0.5))
        return learner.values(np.float32([[2, 2]]))[0, 0]

    np.testing.assert_array_equal(first_chain(1), first_chain(1e4))


@pytest.mark.parametrize("make", [TorchLearner, CompiledLearner])
def test_a_learners_state_moves_to_another(make):
    learner, twin, point = make(linear_policy(2)), make(linear_policy(2)), np.float32([[2, 2]])
    learner.update(one_batch(3, -1), RULE)
    assert not np.array_equal(twin.values(point), learner.values(point))
    twin.load_state_dict(learner.state_dict())
    np.testing.assert_array_equal(twin.values(point), learner.values(point))
